"""The workflow that the state machine runs, in every shape that a fan-out can take."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fanflow import Future, step, wait_for, workflow


@dataclass(frozen=True)
class Shape:
    count: int
    cap: int | None
    drains: bool
    tolerates: bool
    max_failures: int | None
    stops_on_failure: bool
    children: bool
    generated: bool
    concurrent: bool
    limited: bool
    waits: bool
    deadline: float | None


@step
def listing(count: int) -> list[int]:
    return list(range(count))


@step
def generating(count: int) -> Iterator[int]:
    yield from range(count)


@step(max_reclaims=1)
def double(number: int) -> int:
    return 2 * number


@step
def join(values: Any) -> Any:
    return values


@step
def tidy() -> None:
    pass


@workflow
def doubling(number: int) -> Future[int]:
    return double.do(number)


@workflow
def shaped(shape: Shape) -> Future[Any]:
    numbers = (generating if shape.generated else listing).do(shape.count, id="numbers")
    target = doubling if shape.children else double
    options = {
        "id": "items",
        "max_parallel": shape.cap,
        "on_item_failure": "drain" if shape.drains else "cancel",
    }
    if shape.tolerates:
        tolerance = {"max_failures": shape.max_failures, "stop_on_failure": shape.stops_on_failure}
        doubled = target.try_each(numbers, **options, **tolerance)
    else:
        doubled = target.for_each(numbers, **options)
    tidy.at_end()
    return join.do(doubled, after=wait_for("go", int, max_wait=500) if shape.waits else None)

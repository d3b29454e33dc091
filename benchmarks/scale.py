"""Time other shapes of work at two sizes, ten times apart. Exits with 1 if one grows much faster."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

from pydantic import BaseModel

from fanflow import Fanflow, Future, Permanent, gather, step, workflow
from tests.support.cluster import Cluster
from tests.support.servers import PrivateRedis, fresh_postgres_database
from tests.support.waiting import wait_until

TIMEOUT = 600
WORST_GROWTH = 15


class Line(BaseModel):
    sku: str
    quantity: int
    tags: list[str]


class Order(BaseModel):
    number: int
    lines: list[Line]


@step
def orders(count: int, kilobytes: int) -> Iterator[Order]:
    lines = [Line(sku=f"sku-{n:08}", quantity=n, tags=["fragile", "cold"]) for n in range(16 * kilobytes)]
    for number in range(count):
        yield Order(number=number, lines=lines)


@step
def count_lines(order: Order) -> int:
    return len(order.lines)


@step
def look_up(number: int, table: dict[str, int]) -> int:
    return table[f"key-{number % len(table):08}"]


@step
def successor(number: int) -> int:
    return number + 1


@step
def fail_some(number: int) -> int:
    if number % 1000 == 999:
        raise Permanent("one in a thousand")
    return number


@step
def count(values: list[Any]) -> int:
    return len(values)


@workflow
def models(size: tuple[int, int]) -> Future[int]:
    return count.do(count_lines.for_each(orders.do(*size)))


@workflow
def shared(items: int) -> Future[int]:
    return count.do(look_up.for_each(range(items), {f"key-{n:08}": n for n in range(48_000)}))


@workflow
def chain(length: int) -> Future[int]:
    value = successor.do(0)
    for _ in range(length - 1):
        value = successor.do(value)
    return value


@workflow
def graph(nodes: int) -> Future[int]:
    return count.do(gather(*map(successor.do, range(nodes))))


@workflow
def flawed(items: int) -> Future[int]:
    return count.do(fail_some.try_each(range(items), id="items", max_failures=items // 1000 - 1))


def timed(call: Callable[[], Any], expected: Any) -> float:
    start = time.perf_counter()
    result = call()
    elapsed = time.perf_counter() - start
    if result != expected:
        raise AssertionError(f"Expected {expected!r:.80}, got {result!r:.80}.")
    return elapsed


def of_run(target: Any, make_input: Callable[[int], Any] = int) -> Callable[[Fanflow, int], dict[str, float]]:
    return lambda flow, size: {"": timed(lambda: flow.submit(target, make_input(size)).result(TIMEOUT), size)}


def concurrent_runs(flow: Fanflow, size: int) -> dict[str, float]:
    def all_results() -> set[int]:
        return {run.result(TIMEOUT) for run in [flow.submit(chain, 3) for _ in range(size)]}

    return {"": timed(all_results, {3})}


def jobs(flow: Fanflow, size: int) -> dict[str, float]:
    flow.purge(older_than=0)
    times = {"enqueue_many": timed(lambda: len(flow.enqueue_many(successor, range(size))), size)}
    times["running them"] = timed(
        lambda: bool(wait_until(lambda: not flow.runs(state="running", limit=1), "the jobs", TIMEOUT)), True
    )
    times["runs()"] = timed(lambda: len(flow.runs()), 100)
    return times | {"purge": timed(lambda: flow.purge(older_than=0), size)}


def large_fan_out(flow: Fanflow, size: int) -> dict[str, float]:
    flow.purge(older_than=0)
    run = flow.submit(flawed, size)
    run.wait(TIMEOUT)
    times = {
        "steps(state=discarded)": timed(lambda: len(list(run.steps(state="discarded"))), size // 1000 + 1),
        "steps()": timed(lambda: sum(1 for _ in run.steps()), size + 2),
        "retry": timed(run.retry, None),
    }
    run.wait(TIMEOUT)
    return times | {"purge": timed(lambda: flow.purge(older_than=0), 1)}


SHAPES: dict[str, tuple[str, int, Callable[[Fanflow, int], dict[str, float]]]] = {
    "small-models": ("items that are nested models of 1 KB", 20_000, of_run(models, lambda n: (n, 1))),
    "large-models": ("items that are nested models of 100 KB", 500, of_run(models, lambda n: (n, 100))),
    "shared": ("items with a shared input of 1 MB", 50_000, of_run(shared)),
    "chain": ("steps in a chain", 1_000, of_run(chain)),
    "graph": ("do nodes, gathered", 5_000, of_run(graph)),
    "runs": ("runs of three steps at once", 1_000, concurrent_runs),
    "jobs": ("jobs", 100_000, jobs),
    "fan-out": ("items stored", 1_000_000, large_fan_out),
}

START_EMBEDDED = "from fanflow import Fanflow; Fanflow.embedded().close()"


def show_start_up(database_url: str) -> None:
    commands = {
        "python itself": ["-c", "pass"],
        "import fanflow": ["-c", "import fanflow"],
        "from fanflow import Fanflow": ["-c", "from fanflow import Fanflow"],
        "start and stop embedded mode": ["-c", START_EMBEDDED],
        "fanflow --help": ["-m", "fanflow", "--help"],
        "fanflow runs": ["-m", "fanflow", "--database", database_url, "runs"],
    }
    for label, arguments in commands.items():
        command = [sys.executable, *arguments]
        times = [timed(lambda: subprocess.run(command, capture_output=True).returncode, 0) for _ in range(5)]  # noqa: B023
        print(f"{label:<58}{median(times) * 1000:>10,.0f} ms", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("shapes", nargs="*", help=f"from: {', '.join(SHAPES)}, start-up")
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this")
    arguments = parser.parse_args()
    chosen, grew_too_fast = arguments.shapes or [*SHAPES, "start-up"], False
    with (
        PrivateRedis() as redis,
        fresh_postgres_database() as url,
        Cluster(["benchmarks.scale"], url, redis.url) as cluster,
    ):
        cluster.start_worker(concurrency=2, arguments=["--loglevel=CRITICAL"])
        cluster.flow.submit(graph, 20).result(TIMEOUT)
        for name in filter(SHAPES.__contains__, chosen):
            label, size, measure = SHAPES[name]
            size //= arguments.shrink
            small, large = measure(cluster.flow, size // 10), measure(cluster.flow, size)
            for part, seconds in large.items():
                growth = seconds / small[part]
                grew_too_fast |= growth > WORST_GROWTH
                title = f"{size:,} {label}{': ' if part else ''}{part}"
                tenth = f"a tenth: {small[part] * 1000:>8,.0f} ms"
                print(f"{title:<58}{seconds * 1000:>10,.0f} ms   {tenth}   {growth:4.1f}x", flush=True)
        if "start-up" in chosen:
            show_start_up(url)
    return int(grew_too_fast)


if __name__ == "__main__":
    # Workers know the steps under the module's own name.
    from benchmarks import scale

    sys.exit(scale.main())

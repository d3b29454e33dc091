"""A limit that holds across runs, steps and workers."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fanflow.errors import BuildError
from fanflow.graph.durations import Duration, to_seconds
from fanflow.graph.options import checked_integer, checked_name


@dataclass(frozen=True, init=False)
class Limit:
    """At most `concurrency` calls at once, and `rate` starts in any `per` seconds.

    `key` maps a step's first input to text, and each such text has the whole allowance.
    """

    name: str
    concurrency: int | None
    rate: int | None
    per: float
    key: Callable[[Any], str] | None

    def __init__(
        self,
        name: str,
        concurrency: int | None = None,
        rate: int | None = None,
        per: Duration = 1.0,
        key: Callable[[Any], str] | None = None,
    ) -> None:
        name = checked_name(name, "a limit's name")
        of = f"of limit {name!r}"
        if concurrency is None and rate is None:
            raise BuildError(f"limit {name!r} limits nothing; give it concurrency=, rate= or both")
        if concurrency is not None:
            concurrency = checked_integer(concurrency, f"concurrency {of}", 1)
        if rate is not None:
            rate = checked_integer(rate, f"rate {of}, its starts in each `per` seconds,", 1)
        per = to_seconds(per, f"per {of}")
        if per == 0:
            raise BuildError(f"per {of} must be more than 0")
        if not (key is None or callable(key)):
            raise BuildError(f"key {of} must be a function of the first input, not {reprlib.repr(key)}")
        vars(self).update(name=name, concurrency=concurrency, rate=rate, per=per, key=key)

    @property
    def allowance(self) -> str:
        """The numbers in words. Limits of one name must agree on them."""
        parts = [f"concurrency={self.concurrency}"] if self.concurrency else []
        return ", ".join([*parts, f"rate={self.rate}, per={self.per}"] if self.rate else parts)

"""The claim that a lane has in hand, shared with the keeper under one lock and with no I/O."""

import threading
from collections.abc import Callable, Sequence
from time import monotonic

from fanflow.store.transitions.recording import Failure, Report

COMMIT_WINDOW = 0.02
"""Seconds for which a claim's items may go on starting, and so about how much a crash repeats."""


class Hand:
    """Its first item is running from the start. Each later one starts as the one before finishes."""

    def __init__(
        self,
        sequence: int,
        first: int,
        attempts: Sequence[int],
        claimed_at: float,
        locked_at: float,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        """`claimed_at` is on the database's clock; `locked_at` is on `clock`, just before the commit."""
        self.unwanted = threading.Event()
        self.taken_at = clock()
        self._sequence, self._first, self._attempts = sequence, first, attempts
        self._clock = clock
        self._to_database_time = claimed_at - self.taken_at
        self._closes_at = locked_at + COMMIT_WINDOW
        self._lock = threading.Lock()
        self._outputs: list[str] = []
        self._times = [claimed_at]
        self._failure: Failure | None = None
        self._ended = False

    def finish(self, output: str) -> bool:
        """Note the running item's output, and return whether the next item is to start."""
        with self._lock:
            now = self._clock()
            self._outputs.append(output)
            self._times.append(now + self._to_database_time)
            self._ended = now >= self._closes_at or len(self._outputs) == len(self._attempts)
            return not self._ended

    def fail(self, failure: Failure) -> None:
        with self._lock:
            self._failure, self._ended = failure, True
            self._times.append(self._clock() + self._to_database_time)

    def forget_after(self, count: int) -> None:
        """Once ended: treat all but the first `count` items as never started."""
        if len(self._times) > count + 1:
            del self._outputs[count:], self._times[count + 1 :]
            self._failure = None

    def report(self) -> Report:
        with self._lock:
            return self._report()

    def report_if_stuck(self) -> Report | None:
        """A report, if a slow item is holding up others. The window has closed, so none of them can start."""
        with self._lock:
            stuck = not self._ended and self._clock() >= self._closes_at + COMMIT_WINDOW
            return self._report() if stuck and len(self._attempts) > 1 else None

    def _report(self) -> Report:
        times = self._times if self._ended else [*self._times, self._clock() + self._to_database_time]
        return Report(self._sequence, self._first, self._attempts, self._outputs[:], times, self._failure)

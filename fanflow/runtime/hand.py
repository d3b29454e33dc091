"""The claim that a lane has in hand, shared with the keeper under one lock and with no I/O."""

import threading
from collections.abc import Callable, Sequence
from time import monotonic_ns

from fanflow.store.ranges import Ranges
from fanflow.store.report import Completions, Failure, Report

COMMIT_WINDOW = 0.02
"""Seconds for which a claim's items may go on starting, and so about how much a crash repeats."""
_WINDOW_NS = int(COMMIT_WINDOW * 1e9)


class Hand:
    """Its items run one at a time, in order. A limit may make it pass over some."""

    def __init__(
        self,
        sequence: int,
        indexes: Sequence[int],
        attempts: Sequence[int],
        claimed_at: float,
        locked_at: float,
        clock: Callable[[], int] = monotonic_ns,
    ) -> None:
        """The claim's time is `claimed_at` on the database's clock, and `locked_at` seconds on `clock`."""
        self._sequence, self._indexes, self._attempts = sequence, indexes, attempts
        self._clock = clock
        self._epoch, self._zero = claimed_at, int(locked_at * 1e9)
        self._lock = threading.Lock()
        self._offsets: list[int] = []
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._outputs: list[str] = []
        self._failure: Failure | None = None

    @property
    def is_open(self) -> bool:
        """Whether another item may start. The first always may."""
        return self._clock() - self._zero < _WINDOW_NS

    def start(self, offset: int) -> None:
        with self._lock:
            self._offsets.append(offset)
            self._starts.append(self._clock() - self._zero)

    def finish(self, output: str) -> bool:
        """Note the running item's output, and return `is_open`."""
        with self._lock:
            now = self._clock() - self._zero
            self._outputs.append(output)
            self._ends.append(now)
            return now < _WINDOW_NS

    def fail(self, failure: Failure) -> None:
        with self._lock:
            failure.started_at = self._epoch + self._starts[-1] / 1e9
            self._failure = failure

    def forget_after(self, count: int) -> None:
        """With nothing running: treat all but the first `count` starts as never made."""
        with self._lock:
            if len(self._offsets) > count:
                del self._offsets[count:], self._starts[count:], self._ends[count:], self._outputs[count:]
                self._failure = None

    def report(self) -> Report:
        with self._lock:
            return self._report()

    def report_if_stuck(self) -> Report | None:
        """A report, if a slow item is holding up others. The window has closed, so none of them can start."""
        with self._lock:
            stuck = self._is_running() and self._clock() - self._zero >= 2 * _WINDOW_NS
            return self._report() if stuck and len(self._indexes) > 1 else None

    def _is_running(self) -> bool:
        return len(self._offsets) > len(self._outputs) and self._failure is None

    def _report(self) -> Report:
        count = len(self._outputs)
        indexes, attempts = self._indexes[:count], self._attempts[:count]
        if count and self._offsets[count - 1] >= count:
            indexes = [self._indexes[offset] for offset in self._offsets[:count]]
            attempts = [self._attempts[offset] for offset in self._offsets[:count]]
        done = Completions(
            indexes, attempts, self._outputs[:], self._starts[:count], self._ends[:], self._epoch
        )
        report = Report(self._sequence, done, [self._failure] if self._failure else ())
        if self._is_running():
            report.running = Ranges.of([self._indexes[self._offsets[-1]]])
            report.running_attempt = self._attempts[self._offsets[-1]]
            report.running_since = self._epoch + self._starts[-1] / 1e9
        return report

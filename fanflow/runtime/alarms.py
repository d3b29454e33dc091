"""Short timers, so that a brief backoff, sleep or limit need not wait for the next sweep."""

import heapq
import threading
from collections.abc import Callable
from itertools import count
from time import monotonic

from fanflow.runtime.per_process import PerProcess

_SLACK = 0.001
"""So that the database's clock has surely got there too."""


class Alarms:
    """They are lost with the process, and the sweep then does their work."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._heap: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()
        self._running = False

    def set(self, seconds: float, action: Callable[[], object]) -> None:
        """`action` must not raise."""
        with self._changed:
            heapq.heappush(self._heap, (monotonic() + seconds + _SLACK, next(self._order), action))
            self._changed.notify()
            if not self._running:
                self._running = True
                threading.Thread(target=self._ring, name="fanflow-alarms", daemon=True).start()

    def _ring(self) -> None:
        while action := self._next():
            action()

    def _next(self) -> Callable[[], object] | None:
        with self._changed:
            while self._heap and (left := self._heap[0][0] - monotonic()) > 0:
                self._changed.wait(left)
            self._running = bool(self._heap)
            return heapq.heappop(self._heap)[2] if self._heap else None


alarms = PerProcess(Alarms)

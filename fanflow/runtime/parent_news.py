"""Passing on to parents that their children have ended, in batches for a parent that can wait."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic

from fanflow.runtime.alarms import alarms

_BATCH_TIME = 0.04
_PATIENCE_LASTS = 0.1


class ParentNews:
    """What is lost with the process, the sweep passes on."""

    def __init__(self, tell: Callable[[int, list[str]], object]) -> None:
        self._tell = tell
        self._lock = threading.Lock()
        self._patient_until: dict[int, float] = {}
        self._held: dict[int, list[str]] = {}

    def note_patience(self, node_id: int) -> None:
        with self._lock:
            now = monotonic()
            self._patient_until = {node: until for node, until in self._patient_until.items() if until > now}
            self._patient_until[node_id] = now + _PATIENCE_LASTS

    def urgent(self, parents: Mapping[str, int | None]) -> list[tuple[int | None, list[str]]]:
        """Return the nodes to tell now, each with its children. The others are told shortly."""
        now: dict[int | None, list[str]] = defaultdict(list)
        for child_id, node_id in parents.items():
            with self._lock:
                if node_id is None or self._patient_until.get(node_id, 0) < monotonic():
                    now[node_id].append(child_id)
                    continue
                if node_id not in self._held:
                    alarms().set(_BATCH_TIME, partial(self._release, node_id))
                self._held.setdefault(node_id, []).append(child_id)
        return list(now.items())

    def _release(self, node_id: int) -> None:
        with self._lock:
            child_ids = self._held.pop(node_id)
        self._tell(node_id, child_ids)

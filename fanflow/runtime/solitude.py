"""Lets one lane have its process to itself, to find out whether its item is what kills it."""

import threading

from fanflow.runtime.per_process import PerProcess


class Room:
    """Lanes share it, until one asks to be alone. From then on no other enters."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside: set[object] = set()
        self._asking: set[object] = set()
        self._alone: object = None

    def wants_out(self, lane: object) -> bool:
        return bool(self._asking) and self._alone is not lane

    def share(self, lane: object) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._asking and self._alone is None)
            self._inside.add(lane)

    def take(self, lane: object, patience: float) -> bool:
        """Wait for the others to leave. A lane that gives up is outside."""
        with self._changed:
            self._leave(lane)
            self._asking.add(lane)
            try:
                if not self._changed.wait_for(lambda: not self._inside, patience):
                    return False
                self._inside.add(lane)
                self._alone = lane
                return True
            finally:
                self._asking.remove(lane)
                self._changed.notify_all()

    def stop_being_alone(self, lane: object) -> None:
        with self._changed:
            self._leave(lane)
            self._inside.add(lane)

    def leave(self, lane: object) -> None:
        with self._changed:
            self._leave(lane)

    def _leave(self, lane: object) -> None:
        self._inside.discard(lane)
        if self._alone is lane:
            self._alone = None
        self._changed.notify_all()


room = PerProcess(Room)

"""What lanes know of the worker that they run in."""

import mmap

_STOPPING, _UNCONTESTED = range(2)


class WorkerState:
    def __init__(self, slots: int = 1, processes: int = 1, *, is_running: bool = False) -> None:
        self.slots = slots
        self.processes = processes
        self.is_running = is_running
        """False in a process that is only a client."""
        # Made before the pool forks, so that its children see what the parent writes.
        self._flags = mmap.mmap(-1, 2)

    @property
    def stopping(self) -> bool:
        return bool(self._flags[_STOPPING])

    @stopping.setter
    def stopping(self, value: bool) -> None:
        self._flags[_STOPPING] = value

    @property
    def uncontested(self) -> bool:
        """No task is waiting for one of this worker's slots."""
        return bool(self._flags[_UNCONTESTED])

    @uncontested.setter
    def uncontested(self, value: bool) -> None:
        self._flags[_UNCONTESTED] = value

"""One stay in a worker slot, which may take in the work that follows its own."""

from time import monotonic

from fanflow.runtime.engine import Engine
from fanflow.store.effects import Effects, Wake

TIME_SLICE = 0.25
_LONGEST_TURN = 60.0


class Turn:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._began = monotonic()
        self._next: Wake | None = None

    @property
    def is_over(self) -> bool:
        """With no task waiting the slot is kept: a re-queued lane might land behind a busy worker."""
        worker = self.engine.worker
        allowed = _LONGEST_TURN if worker.uncontested else TIME_SLICE
        return worker.stopping or monotonic() - self._began >= allowed

    def carry_out(self, effects: Effects) -> None:
        """For a transition that leaves this slot free. Keeping one wake-up saves a trip to the broker."""
        if self._next is None and not self.is_over:
            for wake in effects.wakes:
                # Only the broker can weigh a priority against what else is waiting.
                if wake.lanes == 1 and wake.priority is None and self.engine.can_run(wake):
                    effects.wakes.remove(wake)
                    self._next = wake
                    break
        self.engine.carry_out(effects)

    def take_next(self) -> Wake | None:
        wake, self._next = self._next, None
        return wake

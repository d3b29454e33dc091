"""One stay in a worker slot, which may take in the work that follows its own."""

import logging
from contextlib import ExitStack
from time import monotonic
from typing import Self

from fanflow.runtime.engine import Engine
from fanflow.runtime.solitude import room

TIME_SLICE = 0.25
_LONGEST_TURN = 60.0

logger = logging.getLogger("fanflow")


class Turn:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._room = room()
        self._slice = ExitStack()

    def __enter__(self) -> Self:
        self._room.share(self)
        self._began = self._slice_began = monotonic()
        return self

    def __exit__(self, *exception: object) -> None:
        self._room.leave(self)
        self._end_slice()

    @property
    def must_end(self) -> bool:
        return self.engine.worker.stopping or self._room.wants_out(self)

    @property
    def is_over(self) -> bool:
        """With no task waiting the slot is kept: a re-queued lane might land behind a busy worker."""
        allowed = _LONGEST_TURN if self.engine.worker.uncontested else TIME_SLICE
        return monotonic() - self._began >= allowed or self.must_end

    def before_work(self) -> None:
        """Enter the application's hooks for a slice, anew for each slice of a long turn."""
        if hooks := self.engine.hooks.around_slice:
            now = monotonic()
            if self._slice_began == self._began or now - self._slice_began >= TIME_SLICE:
                self._slice_began = now
                self._end_slice()
                for hook in hooks:
                    self._slice.enter_context(hook())

    def _end_slice(self) -> None:
        try:
            self._slice.close()
        except Exception:
            # A lane that raised would keep its chord from calling back.
            logger.exception("A hook raised at the end of a time slice")

    def be_alone(self, patience: float) -> bool:
        return self._room.take(self, patience)

    def stop_being_alone(self) -> None:
        self._room.stop_being_alone(self)

"""A lane: it claims a node's items, runs them and records them, a round at a time."""

import logging
import os
import secrets
import socket
import time
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from fanflow.errors import DatabaseUnavailable
from fanflow.graph.step import Step
from fanflow.runtime.calls import Caller
from fanflow.runtime.hand import COMMIT_WINDOW, Hand
from fanflow.runtime.keeper import keeper
from fanflow.runtime.solitude import room
from fanflow.runtime.turn import Turn
from fanflow.store.database import Committed
from fanflow.store.effects import Wake
from fanflow.store.transitions import recovery, rounds
from fanflow.store.transitions.rounds import Claim, NoClaim, Round

_LARGEST_BATCH = 1_000
"""Also bounds how many items a crash leaves to be rerun one by one."""
_BATCH_GROWTH = 16
_MOST_REFUSALS = 4
_SHORTEST_PATIENCE = 30.0
_RETRY_INTERVAL = 0.25

logger = logging.getLogger("fanflow")

_seconds_per_item: WeakKeyDictionary[Step[Any], float] = WeakKeyDictionary()


def run_lane(turn: Turn, wake: Wake) -> NoClaim:
    """Returns why the lane ended. One that fails just ends, and the sweep replaces it."""
    try:
        step = turn.engine.registry.find(wake.step, wake.version)
        if step is not None:
            return _Lane(turn, wake, step).run()
        logger.warning("This worker lacks step %r at version %d, and leaves it.", wake.step, wake.version)
    except DatabaseUnavailable as error:
        logger.warning("A lane of step %r gave up. %s", wake.step, error)
    except Exception:
        logger.exception("A lane of step %r failed", wake.step)
    return NoClaim.NOTHING_DUE


class _Lane:
    def __init__(self, turn: Turn, wake: Wake, step: Step[Any]) -> None:
        self._turn, self._engine, self._wake, self._step = turn, turn.engine, wake, step
        self._round = Round(
            node_id=wake.node_id,
            lease_id=secrets.randbits(63),
            holder=f"{socket.gethostname()}:{os.getpid()}",
            lease_seconds=self._engine.settings.lease,
            slots=self._engine.worker.slots,
        )
        self._caller: Caller | None = None
        self._last_batch = 1

    def run(self) -> NoClaim:
        try:
            room().share(self)
            return self._run_rounds()
        finally:
            keeper().let_go(self._round)
            room().leave(self)

    def _run_rounds(self) -> NoClaim:
        round, refusals = self._round, 0
        while refusals < _MOST_REFUSALS:
            round.batch = self._next_batch()
            round.has_place = (
                round.queued and self._wake.capped and self._engine.board.take_place(round.node_id)
            )
            outcome, effects, locked_at = self._advance()
            round.sequence += 1
            round.report, round.queued = None, not isinstance(outcome, Claim)
            if isinstance(outcome, Claim):
                hand = Hand(outcome.sequence, outcome.first, outcome.attempts, outcome.claimed_at, locked_at)
                keeper().hold(self._engine, round, hand)
                self._engine.carry_out(effects)
                self._work(outcome, hand)
                refusals = 0
            elif outcome in (NoClaim.NEEDS_PLACE, NoClaim.NEEDS_TO_BE_ALONE):
                self._engine.carry_out(effects)
                refusals += 1
                if outcome is NoClaim.NEEDS_TO_BE_ALONE:
                    round.alone = room().take(self, patience=round.lease_seconds)
                    if not round.alone:
                        break
            else:
                self._turn.carry_out(effects)
                return outcome
        return NoClaim.REQUEUE

    def _next_batch(self) -> int:
        # A lane that has only just come gets one round, unless its worker is stopping.
        over = self._engine.worker.stopping if self._round.queued else self._turn.is_over
        if over or room().wants_out(self):
            return 0
        if self._step.commit_each or self._step not in _seconds_per_item:
            return 1
        fits = int(COMMIT_WINDOW / max(_seconds_per_item[self._step], 1e-9))
        return max(1, min(fits, self._last_batch * _BATCH_GROWTH, _LARGEST_BATCH))

    def _advance(self) -> Committed[Claim | NoClaim]:
        """Finished work is worth waiting out a database restart for."""
        round = self._round
        round.repeated = False
        gives_up_at = time.monotonic() + max(round.lease_seconds, _SHORTEST_PATIENCE)
        while True:
            try:
                return self._engine.database.change(rounds.advance, round)
            except DatabaseUnavailable:
                nothing_to_lose = round.report is None and round.repeated
                if nothing_to_lose or time.monotonic() >= gives_up_at:
                    raise
                round.repeated = True
                time.sleep(_RETRY_INTERVAL)

    def _work(self, claim: Claim, hand: Hand) -> None:
        round = self._round
        if round.alone and not claim.alone:
            round.alone = False
            room().stop_being_alone(self)
        if self._caller is None:
            self._caller = Caller(self._engine, self._step, claim)
            round.needs_inputs = False
        try:
            self._caller.work_through(claim, hand)
        except BaseException:
            self._abandon(hand)
            raise
        round.report = report = hand.report()
        self._last_batch = len(report.times) - 1
        _seconds_per_item[self._step] = (report.times[-1] - report.times[0]) / self._last_batch

    def _abandon(self, hand: Hand) -> None:
        """The process is ending. Save what finished, and spare others the wait for the lease."""
        with suppress(DatabaseUnavailable):
            self._engine.commit_unless_busy(rounds.checkpoint, self._round, hand.report())
            self._engine.commit_unless_busy(
                recovery.reclaim, self._round.node_id, self._round.lease_id, abandoned=True
            )

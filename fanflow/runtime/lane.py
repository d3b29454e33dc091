"""A lane: it claims a node's items, has them run and records them, a round at a time."""

import logging
import os
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fanflow.errors import DatabaseUnavailable
from fanflow.graph.step import Step
from fanflow.graph.workflow import Workflow
from fanflow.runtime.children import Children
from fanflow.runtime.concurrent import Concurrent
from fanflow.runtime.crew import Crew
from fanflow.runtime.hand import COMMIT_WINDOW
from fanflow.runtime.keeper import keeper
from fanflow.runtime.serial import Serial
from fanflow.runtime.turn import Turn
from fanflow.store.effects import Wake
from fanflow.store.report import Report
from fanflow.store.rows import node_id_of
from fanflow.store.transaction import Transaction
from fanflow.store.transitions import collecting, recovery, rounds
from fanflow.store.transitions.claiming import Claim, NoClaim, Round

_MOST_REFUSALS = 4
_SHORTEST_PATIENCE = 30.0
_RETRY_INTERVAL = 0.25
_ENDINGS = (NoClaim.NOTHING_DUE, NoClaim.COLLECTABLE, NoClaim.COLLECTABLE_BUT_LANES_QUEUED)

logger = logging.getLogger("fanflow")


class Lane:
    def __init__(self, turn: Turn, wake: Wake, target: Step[Any] | Workflow[Any]) -> None:
        self.wake = wake
        self.follower: Lane | None = None
        """Once it has ended, a lane for work that it released, to run next in the same slot."""
        self._turn, self._engine = turn, turn.engine
        engine = turn.engine
        holder = f"{socket.gethostname()}:{os.getpid()}"
        self._round = round = Round(
            wake.node_id, secrets.randbits(63), holder, engine.settings.lease, engine.worker.slots
        )
        self._crew: Crew
        if isinstance(target, Workflow):
            round.concurrent, self._crew = True, Children(engine, target)
        else:
            round.limited, round.concurrent = bool(target.limit), target.is_async and not target.generates
            self._crew = (
                Concurrent(engine, target, round, wake.max_parallel)
                if round.concurrent
                else Serial(engine, target, round)
            )
        self._outcome: Claim | NoClaim | None = None
        self._locked_at = 0.0

    @classmethod
    def answering(cls, turn: Turn, wake: Wake) -> "Lane | None":
        """None if this worker lacks the code, which leaves the node to the sweep of one that has it."""
        if target := turn.engine.find_target(wake):
            return cls(turn, wake, target)
        logger.warning("This worker lacks %r at version %d, and leaves it.", wake.step, wake.version)
        return None

    @property
    def is_quick(self) -> bool:
        """Whether it is known to take less time than a message would."""
        return not self.wake.fan_out and isinstance(self._crew, Serial) and self._crew.is_quick

    def run(self) -> NoClaim:
        """Returns why it ended. One that fails just ends, and the sweep replaces it."""
        try:
            return self._run_rounds()
        except DatabaseUnavailable as error:
            logger.warning("A lane of %r gave up. %s", self.wake.step, error)
        except Exception:
            logger.exception("A lane of %r failed", self.wake.step)
        finally:
            keeper().let_go(self._round)
            self._crew.close()
            if self._round.alone:
                self._turn.stop_being_alone()
        return NoClaim.NOTHING_DUE

    def _run_rounds(self) -> NoClaim:
        round, refusals = self._round, 0
        while refusals < _MOST_REFUSALS:
            if self._outcome is None:
                self._prepare(
                    take_place=round.queued and (self.wake.max_parallel is not None or refusals > 0)
                )
                self._commit_round()
            outcome, self._outcome = self._outcome, None
            assert outcome is not None
            round.sequence += 1
            round.report, round.queued = None, not isinstance(outcome, Claim)
            if isinstance(outcome, Claim):
                self._work(outcome)
                refusals = 0
            elif outcome is NoClaim.NEEDS_TO_BE_ALONE:
                refusals += 1
                round.alone = self._turn.be_alone(patience=round.lease_seconds)
                if not round.alone:
                    break
            elif outcome is NoClaim.NEEDS_PLACE:
                refusals += 1
            else:
                return outcome
        return NoClaim.REQUEUE

    def _prepare(self, take_place: bool) -> None:
        round = self._round
        # A lane that has only just come gets one round, however much of the turn has gone.
        yielding = self._turn.must_end if round.queued else self._turn.is_over
        round.batch = 0 if yielding else self._crew.room()
        round.has_place = take_place and self._engine.board.take_place(round.node_id)
        round.repeated = False

    def _commit_round(self) -> None:
        """Finished work is worth waiting out a database restart for."""
        round = self._round
        gives_up_at = time.monotonic() + max(round.lease_seconds, _SHORTEST_PATIENCE)
        while True:
            try:
                self.follower = _commit(self._turn, self._advance, self)
                return
            except DatabaseUnavailable:
                nothing_to_lose = round.report is None and round.repeated
                if nothing_to_lose or time.monotonic() >= gives_up_at:
                    raise
                round.repeated = True
                time.sleep(_RETRY_INTERVAL)

    def _advance(self, tx: Transaction) -> bool:
        self._outcome = rounds.advance(tx, self._round)
        return self._outcome in _ENDINGS

    def _note_commit(self, locked_at: float) -> None:
        self._locked_at = locked_at
        if isinstance(self._outcome, Claim):
            keeper().hold(self._engine, self._round, locked_at)

    def _work(self, claim: Claim) -> None:
        round = self._round
        if round.alone and not claim.alone:
            round.alone = False
            self._turn.stop_being_alone()
        if not claim.node.spec.fan_out:
            round.successors = [node_id_of(claim.run.id, name) for name in claim.node.spec.successors]
        if claim.inputs:
            self._crew.begin(claim)
        self._turn.before_work()
        # Hooks and messages may have used up the window, in which a pause or a cancel could have come.
        if claim.items and (age := time.monotonic() - self._locked_at) > COMMIT_WINDOW:
            self._locked_at += age
            claim = replace(claim, claimed_at=claim.claimed_at + age)
            if not self._is_still_wanted(claim):
                round.report = Report(claim.sequence, running=self._crew.running())
                return
        round.report = self._crew.work(claim, self._locked_at)

    def _is_still_wanted(self, claim: Claim) -> bool:
        try:
            return self._engine.database.read(recovery.may_start, claim.run.id, self._round.lease_id)
        except DatabaseUnavailable:
            return False


def collect(turn: Turn, node_id: int) -> Lane | None:
    """The chord callback's work. Returns a lane to run next in the same slot, if it released one."""

    def settle(tx: Transaction) -> bool:
        collecting.settle(tx, node_id)
        return True

    try:
        return _commit(turn, settle, None)
    except DatabaseUnavailable as error:
        logger.warning("A fan-out is left for the sweep to collect. %s", error)
        return None


def _commit(turn: Turn, transition: Callable[[Transaction], bool], lane: Lane | None) -> Lane | None:
    """`transition` returns whether it leaves the slot free. If so, one of its wake-ups is kept and returned.

    That saves a trip to the broker, and claiming for it in the same transaction saves a commit.
    """

    def with_follower(tx: Transaction) -> Lane | None:
        follower = _keep_a_wake(turn, tx.effects.wakes) if transition(tx) and tx.effects.wakes else None
        # A place must first be asked of Redis, which is not done under a lock.
        if follower and follower.wake.max_parallel is None:
            follower._prepare(take_place=False)
            follower._advance(tx)
        return follower

    follower, effects, locked_at = turn.engine.database.change(with_follower)
    for each in filter(None, (lane, follower)):
        each._note_commit(locked_at)
    turn.engine.carry_out(effects)
    return follower


def _keep_a_wake(turn: Turn, wakes: list[Wake]) -> Lane | None:
    if turn.is_over:
        return None
    queues = turn.engine.courier.served_queues()
    for wake in wakes:
        # Only the broker can weigh a priority against what else is waiting.
        is_ours = wake.lanes == 1 and wake.priority is None and (queues is None or wake.queue in queues)
        if is_ours and (target := turn.engine.find_target(wake)):
            wakes.remove(wake)
            return Lane(turn, wake, target)
    return None

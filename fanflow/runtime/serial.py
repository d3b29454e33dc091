"""Running a claim's items one after another, on the lane's own thread."""

import asyncio
from contextlib import suppress
from time import monotonic
from types import CoroutineType
from typing import Any
from weakref import WeakKeyDictionary

from fanflow.errors import DatabaseUnavailable
from fanflow.graph.directives import Continue, Stop
from fanflow.graph.plan import Plan
from fanflow.graph.step import Step
from fanflow.runtime.admission import Admission
from fanflow.runtime.calls import Caller, ends_process, scope_of
from fanflow.runtime.crew import LARGEST_BATCH, batch_by_size
from fanflow.runtime.engine import Engine
from fanflow.runtime.event_loop import loop_thread
from fanflow.runtime.generators import store_list
from fanflow.runtime.hand import COMMIT_WINDOW, Hand
from fanflow.runtime.interruption import Interrupted
from fanflow.runtime.keeper import keeper
from fanflow.step_context import Scope, StepContext, current
from fanflow.store.ranges import NOTHING, Ranges
from fanflow.store.report import Report
from fanflow.store.transitions import recovery, rounds
from fanflow.store.transitions.claiming import Claim, Round

_BATCH_GROWTH = 16
_QUICK = 0.002
_CHECKING_ALLOWANCE = 0.002
_HANDLERS_OWN = (Exception, BaseExceptionGroup, SystemExit, asyncio.CancelledError, Interrupted)

_seconds_per_item: WeakKeyDictionary[Step[Any], float] = WeakKeyDictionary()


class Serial:
    _caller: Caller

    def __init__(self, engine: Engine, step: Step[Any], round: Round) -> None:
        self._engine, self._step, self._round = engine, step, round
        self._admission = step.limit and Admission(engine, step.limit, round)
        self._last_batch, self._most_by_size = 1, LARGEST_BATCH
        self._halt_index: int | None = None
        self._extension: Plan | None = None
        self._checking = 0.0

    @property
    def is_quick(self) -> bool:
        return _seconds_per_item.get(self._step, 1) < _QUICK

    def room(self) -> int:
        step = self._step
        # Under a limit a claim starts one item at most, and the rest of it can be turned away in bulk.
        singly = step.commit_each and not (step.limit and step.max_reclaims)
        if singly or step not in _seconds_per_item:
            return 1
        fits = int(COMMIT_WINDOW / max(_seconds_per_item[step], 1e-9))
        return max(1, min(fits, self._last_batch * _BATCH_GROWTH, self._most_by_size))

    def begin(self, claim: Claim) -> None:
        self._caller = Caller(self._engine, self._step, claim, in_turn=True)

    def running(self) -> Ranges:
        return NOTHING

    def work(self, claim: Claim, locked_at: float) -> Report:
        indexes, rows = claim.items.indexes(), claim.answer.rows
        hand = Hand(claim.sequence, indexes, [row[1] for row in rows], claim.claimed_at, locked_at)
        scope = scope_of(self._engine, claim)
        self._halt_index, self._extension, self._checking = None, None, 0.0
        began = monotonic()
        keeper().watch(self._round, hand, scope.unwanted)
        try:
            handled = self._work_through(hand, scope, indexes, rows)
        except BaseException:
            self._abandon(hand)
            raise
        self._last_batch = handled
        _seconds_per_item[self._step] = (monotonic() - began) / handled
        report = hand.report()
        self._most_by_size = batch_by_size(claim, report)
        report.extension = self._extension
        report.halt_index = self._halt_index if self._halt_index in report.done.indexes[-1:] else None
        if self._admission:
            self._admission.add_to(report)
        return report

    def close(self) -> None:
        if self._admission:
            self._admission.close()

    def _work_through(self, hand: Hand, scope: Scope, indexes: Any, rows: Any) -> int:
        """Returns how many items it started or turned away."""
        caller, admission, around = self._caller, self._admission, self._engine.hooks.around_step
        one_start = self._step.commit_each or bool(admission and admission.limit.concurrency)
        unchecked = started = 0
        for offset, row in enumerate(rows):
            unadmitted = None
            if admission:
                try:
                    key = admission.scope_for(lambda: caller.first_input(row[0]))  # noqa: B023
                except Exception as error:
                    unadmitted = error
                if not (unadmitted or admission.admit(key, [indexes[offset]])):
                    if hand.is_open:
                        continue
                    break
            context = caller.context(scope, indexes[offset], row[1])
            token = current.set(context)
            hand.start(offset)
            started += 1
            try:
                if unadmitted:
                    raise unadmitted
                if around:
                    with self._engine.hooks.around(context):
                        output = self._call(row[0], context)
                else:
                    output = self._call(row[0], context)
            except _HANDLERS_OWN as error:
                if ends_process(error):
                    raise
                hand.fail(failure := caller.judge(error, context, row))
                if admission and failure.postponed:
                    admission.hold_back(key, failure.retry_in or 0)
                break
            finally:
                current.reset(token)
            if not hand.finish(output) or one_start or self._halt_index is not None:
                break
            if caller.shared and caller.shared.reused:
                unchecked = unchecked or self._check_shared_inputs(started)
        if caller.shared and caller.shared.were_changed() and unchecked:
            hand.forget_after(unchecked)
        return offset + 1

    def _check_shared_inputs(self, started: int) -> int:
        """Returns 0 if it checked. Otherwise later calls may have seen a change, and then do not count."""
        began = monotonic()
        # Checking a huge input after each of many quick calls would take far longer than they do.
        if self._checking > _CHECKING_ALLOWANCE:
            return started
        assert self._caller.shared is not None
        self._caller.shared.were_changed()
        self._checking += monotonic() - began
        return 0

    def _call(self, item: str | None, context: StepContext) -> str:
        caller = self._caller
        arguments = caller.arguments(item)
        if caller.timeout is None:
            value = caller.function(*arguments)
        else:
            with caller.interruption(context):
                value = caller.function(*arguments)
        if type(value) is CoroutineType:
            value = loop_thread().run(value, context)
        if self._step.generates:
            store_list(self._engine, self._round, caller, value, context)
            return "null"
        if type(value) is Stop:
            value, self._halt_index = value.output, context.item_index
        elif type(value) is Continue:
            extension = caller.extension(value)
            output = caller.encode(value.output, context)
            self._extension = extension
            return output
        return caller.encode(value, context)

    def _abandon(self, hand: Hand) -> None:
        """The process is ending. Save what finished, and spare others the wait for the lease."""
        round = self._round
        with suppress(DatabaseUnavailable):
            self._engine.commit_unless_busy(rounds.checkpoint, round, hand.report())
            self._engine.commit_unless_busy(recovery.reclaim, round.node_id, round.lease_id, abandoned=True)

"""Running many items of an async step at once, on the process's event loop."""

import asyncio
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable
from math import ceil
from typing import Any

from fanflow.errors import BuildError
from fanflow.graph.directives import Continue, Stop
from fanflow.graph.step import Step
from fanflow.runtime.admission import Admission
from fanflow.runtime.calls import Caller, scope_of
from fanflow.runtime.crew import LARGEST_BATCH
from fanflow.runtime.engine import Engine
from fanflow.runtime.event_loop import loop_thread
from fanflow.runtime.keeper import look_interval
from fanflow.step_context import Scope, StepContext, current
from fanflow.store.ranges import Ranges
from fanflow.store.report import Completions, Failure, Report
from fanflow.store.transitions.claiming import Claim, Round

CALLS_PER_PROCESS = 500
"""A cap that one worker's processes could not reach with so few raises it."""
_MOST_CALLS_PER_PROCESS = 10_000
_LINGER = 0.002
"""Once a call has ended, others get this long to be recorded with it."""


@dataclass(slots=True)
class _Call:
    index: int
    row: tuple[Any, ...]
    key: int | None = None
    unadmitted: Exception | None = None
    start: int = 0
    end: int = 0
    output: str | None = None
    halts: bool = False
    failure: Failure | None = None


class Concurrent:
    """The lane's thread only waits and records. It learns from its rounds that calls are no longer wanted."""

    _caller: Caller
    _scope: Scope

    def __init__(self, engine: Engine, step: Step[Any], round: Round, max_parallel: int | None) -> None:
        self._engine, self._step, self._round, self._cap = engine, step, round, max_parallel
        self._admission = step.limit and Admission(engine, step.limit, round)
        self._running: set[int] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._ended: list[_Call] = []
        self._news = threading.Condition()

    def room(self) -> int:
        share = ceil((self._cap or 0) / self._engine.worker.processes)
        bound = min(max(CALLS_PER_PROCESS, share), _MOST_CALLS_PER_PROCESS)
        # A lane with nothing running always gets one, so that a full process starves no run.
        return min(max(bound - loop_thread().calls, 0 if self._running else 1), LARGEST_BATCH)

    def begin(self, claim: Claim) -> None:
        self._caller = Caller(self._engine, self._step, claim, in_turn=False)
        self._scope = scope_of(self._engine, claim)

    def running(self) -> Ranges:
        return Ranges.of(self._running)

    def work(self, claim: Claim, locked_at: float) -> Report:
        node, now = claim.node, claim.claimed_at
        self._cap = node.max_parallel
        calls = self._admit(
            [_Call(index, row) for index, row in zip(claim.items.indexes(), claim.answer.rows, strict=True)]
        )
        self._start(calls)
        may_claim = node.free_places != 0 and self.room() and not claim.alone
        if len(calls) < len(claim.items) or (claim.items and may_claim and node.startable):
            patience = 0.0
        else:
            timers = [
                at - now
                for at in (node.retry_at, node.gate_at)
                if at is not None and (at > now or claim.items)
            ]
            patience = min([look_interval(self._engine), *timers])
        return self._report(claim.sequence, self._wait(patience), epoch=now - locked_at)

    def close(self) -> None:
        if self._running:
            self._scope.unwanted.set()
            loop_thread().loop.call_soon_threadsafe(lambda: [task.cancel() for task in self._tasks])
            while self._running:
                self._wait(None)
        if self._admission:
            self._admission.close()

    def _admit(self, calls: list[_Call]) -> list[_Call]:
        if not (admission := self._admission):
            return calls
        by_key = defaultdict(list)
        for call in calls:
            try:
                call.key = admission.scope_for(partial(self._caller.first_input, call.row[0]))
                by_key[call.key].append(call.index)
            except Exception as error:
                call.unadmitted = error
        admitted = {index for key, indexes in by_key.items() for index in admission.admit(key, indexes)}
        return [call for call in calls if call.unadmitted or call.index in admitted]

    def _start(self, calls: list[_Call]) -> None:
        if not calls:
            return
        thread = loop_thread()
        self._running.update(call.index for call in calls)
        thread.count_calls(len(calls))
        all_started = threading.Event()

        def spawn() -> None:
            for call in calls:
                task = thread.loop.create_task(self._run(call))
                task.add_done_callback(partial(self._note_end, call))
                self._tasks.add(task)
            thread.loop.call_soon(all_started.set)

        thread.loop.call_soon_threadsafe(spawn)
        if self._admission and self._admission.limit.rate:
            all_started.wait(look_interval(self._engine))
            self._admission.date_starts_from_now()

    async def _run(self, call: _Call) -> None:
        caller, task = self._caller, asyncio.current_task()
        assert task is not None
        context = caller.context(self._scope, call.index, call.row[1])
        current.set(context)
        timer = (
            None if caller.timeout is None else task.get_loop().call_later(caller.timeout + 1e-3, task.cancel)
        )
        call.start = time.monotonic_ns()
        try:
            if call.unadmitted:
                raise call.unadmitted
            if self._engine.hooks.around_step:
                with self._engine.hooks.around(context):
                    output = await self._call(call, context)
            else:
                output = await self._call(call, context)
            call.output = output
        except BaseException as error:  # SystemExit would otherwise stop the loop.
            call.failure = caller.judge(error, context, call.row)
        finally:
            call.end = time.monotonic_ns()
            if timer:
                timer.cancel()

    async def _call(self, call: _Call, context: StepContext) -> str:
        value = self._caller.function(*self._caller.arguments(call.row[0]))
        if isawaitable(value):
            value = await value
        if type(value) is Stop:
            value, call.halts = value.output, True
        elif type(value) is Continue:
            raise BuildError("an async step cannot return Continue; do that from a plain one")
        return self._caller.encode(value, context)

    def _note_end(self, call: _Call, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        with self._news:
            self._ended.append(call)
            self._news.notify()

    def _wait(self, patience: float | None) -> list[_Call]:
        with self._news:
            self._news.wait_for(lambda: self._ended or not self._running, patience)
        if 0 < len(self._ended) < len(self._running) and not self._step.commit_each:
            time.sleep(_LINGER)
        with self._news:
            ended, self._ended = self._ended, []
        self._running.difference_update(call.index for call in ended)
        loop_thread().count_calls(-len(ended))
        return ended

    def _report(self, sequence: int, ended: list[_Call], epoch: float) -> Report:
        done = sorted((call for call in ended if call.output is not None), key=lambda call: call.index)
        report = Report(sequence, running=self.running())
        report.done = Completions(
            Ranges.of(call.index for call in done).indexes(),
            [call.row[1] for call in done],
            [call.output for call in done],
            [call.start for call in done],
            [call.end for call in done],
            epoch,
        )
        report.halt_index = next((call.index for call in done if call.halts), None)
        failures: list[Failure] = []
        report.failures = failures
        for call in ended:
            if failure := call.failure:
                failure.started_at = epoch + call.start / 1e9
                failures.append(failure)
                if self._admission and failure.postponed and call.key is not None:
                    self._admission.hold_back(call.key, failure.retry_in or 0)
        if self._admission:
            self._admission.add_to(report)
        return report

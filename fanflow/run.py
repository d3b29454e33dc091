"""A handle on one run, from which to look at it and control it."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from math import inf
from time import monotonic
from typing import Any, Generic, TypeVar

from fanflow.arguments import count_or_none, one_of
from fanflow.errors import DatabaseUnavailable
from fanflow.graph.annotations import list_of
from fanflow.graph.codec import codec_for
from fanflow.graph.durations import Duration, to_seconds
from fanflow.graph.references import type_of
from fanflow.reports import Progress, RunStatus, StepStatus
from fanflow.runtime.engine import Engine
from fanflow.states import StepState
from fanflow.store import naming
from fanflow.store.queries import runs, steps, values
from fanflow.store.transitions import controls, retrying

R_co = TypeVar("R_co", covariant=True)
T = TypeVar("T")

UNKNOWN_TYPE = object()
_PAGE = 1_000
_ASYNC_POLL_RANGE = (0.005, 0.25)


class Run(Generic[R_co]):
    """Values come back typed when their steps are included in this process, and otherwise as plain JSON."""

    def __init__(
        self, engine: Engine, id: str, result_type: Any = UNKNOWN_TYPE, listed: RunStatus | None = None
    ) -> None:
        self.id = id
        self.listed = listed
        """Its status when `flow.runs()` or `flow.run()` found it."""
        self._engine = engine
        self._read = engine.database.read
        self._result_type = result_type

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def status(self) -> RunStatus:
        return self._read(runs.status, self.id, explain=True)

    def wait(self, timeout: Duration | None = None) -> RunStatus:
        """The final status, however the run ends."""
        return self._wait_for(self._final_status, timeout)

    def result(self, timeout: Duration | None = None) -> R_co:
        """Raises `RunNotCompleted` if the run fails or is cancelled, and `TimeoutError` if it is not done."""
        return self._decode_result(self._wait_for(self._stored_result, timeout))

    async def aresult(self, timeout: Duration | None = None) -> R_co:
        # It polls, so that any number of waiters hold no thread.
        began, until = monotonic(), _until(timeout)
        shortest, longest = _ASYNC_POLL_RANGE
        patient = False
        while (result := await asyncio.to_thread(self._look, self._stored_result, patient)) is None:
            patient = True
            if (now := monotonic()) >= until:
                raise self._timed_out(timeout)
            await asyncio.sleep(min(shortest + (now - began) / 10, longest, until - now))
        return await asyncio.to_thread(self._decode_result, result)

    def output(self, node: str) -> Any:
        """The output of a completed step, fan-out or item."""
        text, found, index = self._read(values.output, self.id, node)
        annotation = self._output_type(found.step, found.version, collected=found.fan_out and index is None)
        return codec_for(annotation).decode(text)

    def output_json(self, node: str | None = None) -> str:
        """The same as JSON text; with no `node`, the result of a run that has ended."""
        if node is not None:
            return self._read(values.output, self.id, node).text
        return self._wait_for(self._stored_result, 0).text

    def input(self, node: str | None = None) -> Any:
        """The run's input; or a step's first input, a fan-out's list or an item's element."""
        registry = self._engine.registry
        if node is None:
            name, text = self._read(values.run_input, self.id)
            if workflow := registry.find_workflow(name):
                return workflow.input_codec.decode(text)
            if [status.step for status in self.steps(items=False)] != [name]:
                return codec_for(Any).decode(text)
            node = name  # A job, whose one node has its input.
        text, found, index = self._read(values.node_input, self.id, node)
        step = registry.find(found.step, found.version)
        annotation = step.input_codecs[0].annotation if step and step.input_codecs else Any
        return codec_for(list_of(annotation) if found.fan_out and index is None else annotation).decode(text)

    def progress(self, node: str) -> Progress:
        return self._read(steps.progress, self.id, node)

    def steps(
        self,
        *,
        node: str | None = None,
        state: StepState | str | None = None,
        limit: int | None = None,
        after: str | None = None,
        items: bool = True,
    ) -> Iterator[StepStatus]:
        """Each node in graph order, a fan-out followed by its items. `after` is the id last seen."""
        wanted = None if state is None else one_of(StepState, state, "state")
        limit = count_or_none(limit, "limit")
        graph = self._read(steps.of_nodes, self.id, node)
        page = min(limit or _PAGE, _PAGE)
        # Within a node, its own row counts as index -1.
        first, last = -1, inf
        if node is not None and (index := naming.split(node)[1]) is not None:
            first, last, page = index, index, 1
        if after is not None:
            (passed,) = self._read(steps.of_nodes, self.id, after)
            names = [status.node for status in graph]
            if passed.node in names:
                graph = graph[names.index(passed.node) :]
                index = naming.split(after)[1]
                first = max(first, 0 if index is None else index + 1)
        rows = (
            self._rows_of(status, wanted, first if n == 0 else -1, last if items else -1, page)
            for n, status in enumerate(graph)
        )
        return islice(chain.from_iterable(rows), limit)

    def pause(self) -> None:
        self._engine.commit(controls.pause, self.id)

    def resume(self) -> None:
        self._engine.commit(controls.resume, self.id)

    def cancel(self) -> None:
        self._engine.commit(controls.cancel, self.id)

    def retry(self, node: str | None = None, *, new_limits: bool = False) -> None:
        """Run what failed again. `new_limits` gives the run this client's `max_items` and `output_bytes`."""
        settings = self._engine.settings
        limits = (settings.max_items, settings.output_bytes) if new_limits else None
        self._engine.commit(retrying.retry, self.id, node, limits)

    def _rows_of(
        self, node: StepStatus, state: StepState | None, first: int, last: float, page: int
    ) -> Iterator[StepStatus]:
        if first < 0 and state in (None, node.state):
            yield node
        first = max(first, 0)
        while node.items and first <= min(last, node.items.total - 1):
            found = self._read(steps.of_items, self.id, node.node, state, first, page)
            yield from (item for item in found if (item.item_index or 0) <= last)
            if not found:
                return
            first = (found[-1].item_index or 0) + 1

    def _wait_for(self, look: Callable[[], T | None], timeout: Duration | None) -> T:
        for looks, _ in enumerate(self._engine.board.moments_to_look(self.id, _until(timeout))):
            if (found := self._look(look, patient=looks > 0)) is not None:
                return found
        raise self._timed_out(timeout)

    def _look(self, look: Callable[[], T | None], patient: bool) -> T | None:
        """Once a wait has begun, it outlasts a restart of the database."""
        try:
            return look()
        except DatabaseUnavailable:
            if not patient:
                raise
            return None

    def _timed_out(self, timeout: Duration | None) -> TimeoutError:
        status = self.status()
        waits = "".join(f"; {wait}" for wait in status.waiting_for[:3])
        return TimeoutError(f"Run {self.id} is still {status.state} after {timeout} s{waits}.")

    def _final_status(self) -> RunStatus | None:
        status = self._read(runs.status, self.id)
        return status if status.state.final else None

    def _stored_result(self) -> values.Result | None:
        return self._read(values.result, self.id)

    def _decode_result(self, result: values.Result) -> R_co:
        annotation = self._result_type
        if annotation is UNKNOWN_TYPE:
            annotation = Any
            if result.reference is not None:
                by_name = {status.node: status for status in self.steps(items=False)}
                annotation = type_of(result.reference, partial(self._type_of_node, by_name))
        value: R_co = codec_for(annotation).decode(result.text)
        return value

    def _type_of_node(self, by_name: dict[str, StepStatus], name: str) -> Any:
        status = by_name[name]
        return self._output_type(status.step, status.version, collected=status.items is not None)

    def _output_type(self, name: str, version: int, collected: bool) -> Any:
        step = self._engine.registry.find(name, version)
        if step is None:
            return Any
        return list_of(step.output_type) if collected and not step.is_action else step.output_type


def _until(timeout: Duration | None) -> float:
    return inf if timeout is None else monotonic() + to_seconds(timeout, "timeout")

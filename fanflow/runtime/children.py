"""Building the child workflow of each item of a claim. The store then makes the runs."""

from time import monotonic
from typing import Any

from fanflow.errors import BuildError
from fanflow.graph.builder import NO_INPUT, build
from fanflow.graph.plan import Plan
from fanflow.graph.references import resolve
from fanflow.graph.workflow import Workflow
from fanflow.runtime.calls import check_plan, describe_failure, scope_of
from fanflow.runtime.engine import Engine
from fanflow.runtime.hand import COMMIT_WINDOW
from fanflow.states import ErrorKind
from fanflow.step_context import StepContext
from fanflow.store.ranges import NOTHING, Ranges
from fanflow.store.report import Report
from fanflow.store.transitions.claiming import Claim, Inputs

DEEPEST = 32
_BATCH = 50


class Children:
    def __init__(self, engine: Engine, workflow: Workflow[Any]) -> None:
        self._engine, self._workflow = engine, workflow
        self._inputs: Inputs | None = None

    def room(self) -> int:
        return _BATCH

    def begin(self, claim: Claim) -> None:
        self._inputs = claim.inputs

    def running(self) -> Ranges:
        return NOTHING

    def work(self, claim: Claim, locked_at: float) -> Report:
        plans, failures, scope = {}, [], scope_of(self._engine, claim)
        for index, (item, attempt, _, _) in zip(claim.items.indexes(), claim.answer.rows, strict=True):
            try:
                with self._engine.hooks.surroundings():
                    plans[index] = self._build(claim, item)
            except Exception as error:
                # A workflow function only builds a graph from its input, so it would fail again.
                context = StepContext(scope, index if claim.node.spec.fan_out else None, attempt)
                failures.append(describe_failure(error, context, ErrorKind.PERMANENT, None))
            if failures or monotonic() - locked_at > COMMIT_WINDOW:
                break
        return Report(claim.sequence, failures=failures, children=plans)

    def close(self) -> None:
        pass

    def _build(self, claim: Claim, item: str | None) -> Plan:
        if claim.run.depth >= DEEPEST:
            raise BuildError(
                f"child workflows are nested more than {DEEPEST} deep; make the recursion end sooner"
            )
        inputs = self._inputs
        text = resolve(inputs.references[0], inputs.outputs) if inputs and inputs.references else item
        value = NO_INPUT if text is None else self._workflow.input_codec.decode(text)
        return check_plan(self._engine, build(self._workflow, value, self._engine.registry))

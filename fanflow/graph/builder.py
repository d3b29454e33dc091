"""Runs a workflow function on its input, and gives the plan that it made."""

import enum
from types import NoneType
from typing import Any, Final

from fanflow.errors import BuildError, InvalidValue
from fanflow.graph.codec import codec_for
from fanflow.graph.draft import Draft
from fanflow.graph.future import active_draft
from fanflow.graph.plan import Plan
from fanflow.graph.registry import Registry
from fanflow.graph.signature import Signature
from fanflow.graph.step import Step
from fanflow.graph.workflow import Workflow


class NoInput(enum.Enum):
    NO_INPUT = enum.auto()


NO_INPUT: Final = NoInput.NO_INPUT


def build(workflow: Workflow[Any], input: Any, registry: Registry) -> Plan:
    if not isinstance(workflow, Workflow):
        raise BuildError(f"{workflow!r} is not a workflow; decorate its function with @workflow")
    owner = f"workflow {workflow.name!r}"
    arguments, text = _accept(workflow.signature, input, owner)
    draft = Draft(registry)
    token = active_draft.set(draft)
    try:
        result = workflow.function(*arguments)
    finally:
        draft.finished = True
        active_draft.reset(token)
    nodes = tuple(draft.nodes.values())
    if result is None:
        return Plan(workflow.name, text, nodes, None, NoneType)
    draft.check_future(result, f"what {owner} returns")
    codec_for(result.annotation)  # An as_type that cannot be decoded should fail before the run, not after.
    return Plan(workflow.name, text, nodes, result.reference, result.annotation)


def build_job(step: Step[Any], input: Any, registry: Registry) -> Plan:
    """The plan of one call of one step."""
    if not isinstance(step, Step):
        raise BuildError(f"{step!r} is not a step; decorate its function with @step")
    arguments, text = _accept(step.signature, input, f"step {step.name!r}")
    draft = Draft(registry)
    result = draft.add(step, arguments, {}, fan_out=False)
    return Plan(step.name, text, tuple(draft.nodes.values()), result.reference, result.annotation)


def _accept(signature: Signature, input: Any, owner: str) -> tuple[tuple[Any, ...], str]:
    """The arguments of the function, and the JSON text of the run's input."""
    if input is NO_INPUT or (input is None and not signature.input_names):
        signature.check_input_count(0)
        if not signature.input_names:
            return (), "null"
        input = signature.defaults[0]  # Stored like any other, so that the run shows what it was built from.
    signature.check_input_count(1)
    codec = signature.input_codecs[0]
    try:
        value = codec.from_plain_data(input)
        return (value,), codec.encode(value)
    except InvalidValue as error:
        raise BuildError(f"input {signature.input_names[0]!r} of {owner} is {error}") from None

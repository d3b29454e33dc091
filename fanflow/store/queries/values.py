"""Inputs, outputs and results, as JSON text."""

from typing import NamedTuple

from pydantic_core import from_json
from sqlalchemy import select

from fanflow.errors import InvalidState, RunNotCompleted
from fanflow.graph.references import Reference, nodes_in, resolve
from fanflow.states import RunState, StepState
from fanflow.store import payloads
from fanflow.store.change import THE_RUN, no_such_run
from fanflow.store.dialects.base import THE_ITEM
from fanflow.store.queries import nodes as node_queries
from fanflow.store.queries import runs as run_queries
from fanflow.store.rows import Node, Phase, node_id_of
from fanflow.store.sql import Statement
from fanflow.store.tables import items, runs
from fanflow.store.transaction import Transaction

_RESULT = Statement(select(*runs.c["state", "result", "error", "failed_node"]).where(THE_RUN))
_RUN_INPUT = Statement(select(*runs.c["workflow", "input"]).where(THE_RUN))
_ITEM = Statement(select(*items.c["state", "input", "output", "error"]).where(THE_ITEM))


class Result(NamedTuple):
    text: str
    reference: Reference | None


class NodeValue(NamedTuple):
    text: str
    node: Node
    item_index: int | None


def result(tx: Transaction, run_id: str) -> Result | None:
    """None while the run is unfinished."""
    for state, stored_reference, error, failed_node in tx.read(_RESULT, run=run_id):
        if state == RunState.FAILED:
            failure = RunNotCompleted(
                f"Run {run_id} failed, because {error}\nMend the cause and retry the run."
            )
            for stored, _, details, _ in tx.read(_ITEM, node=node_id_of(run_id, failed_node), index=0):
                failure.partial = from_json(details) if details and stored == StepState.DISCARDED else None
            raise failure
        if state == RunState.CANCELLED:
            raise RunNotCompleted(f"Run {run_id} was cancelled, so it has no result.")
        if state != RunState.COMPLETED:
            return None
        reference = from_json(stored_reference)
        return Result("null" if reference is None else _resolve(tx, run_id, reference), reference)
    raise no_such_run(tx, run_id)


def output(tx: Transaction, run_id: str, name: str) -> NodeValue:
    tx.begin()
    states, index = node_queries.find(tx, run_id, name)
    node = states.node
    state, error = (node.phase if node.finished else "unfinished"), node.error
    if index is None and node.phase == Phase.COMPLETED:
        text = payloads.Outputs(tx, run_id).read([name]).get(name)
        return NodeValue(text or payloads.collect(tx, node, 0, node.collected_count), node, None)
    if index is not None and node.total is not None:
        for stored, _, text, error in tx.read(_ITEM, node=node.id, index=index):  # noqa: B007
            if (state := states.of(index, stored)) is StepState.COMPLETED:
                return NodeValue(text, node, index)
    cause = error if state == StepState.DISCARDED else run_queries.status(tx, run_id).error
    raise RunNotCompleted(
        f"{name} of run {run_id} is {state}, so it has no output" + (f": {cause}" if cause else ".")
    )


def run_input(tx: Transaction, run_id: str) -> tuple[str, str]:
    """The workflow's name, and its input."""
    for workflow, text in tx.read(_RUN_INPUT, run=run_id):
        return workflow, text
    raise no_such_run(tx, run_id)


def node_input(tx: Transaction, run_id: str, name: str) -> NodeValue:
    """A step's first input, a fan-out's list, or an item's element."""
    tx.begin()
    states, index = node_queries.find(tx, run_id, name)
    node = states.node
    if node.blockers or (index is not None and node.total is None):
        raise InvalidState(
            f"{name} of run {run_id} has no input yet. Ask once the steps before it have completed."
        )
    if index is not None:
        return NodeValue(tx.read(_ITEM, node=node.id, index=index)[0][1], node, index)
    references = [payloads.source_of(tx, node)] if node.spec.fan_out else payloads.inputs_of(tx, node)
    if references and references[0].get("stream"):
        return NodeValue(output(tx, run_id, references[0]["node"]).text, node, None)
    return NodeValue(_resolve(tx, run_id, references[0]) if references else "null", node, None)


def _resolve(tx: Transaction, run_id: str, reference: Reference) -> str:
    names = set(nodes_in(reference))
    outputs = payloads.Outputs(tx, run_id).read(names)
    if len(outputs) < len(names):  # Purged since its state was read.
        raise no_such_run(tx, run_id)
    return resolve(reference, outputs)

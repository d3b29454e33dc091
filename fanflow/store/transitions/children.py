"""Child runs: creating one for an item, and the crossings between it and its parent.

A run notes in its own transaction that it owes its parent or its children a crossing. That is then
made in another, right after the commit or else by the sweep, and is safe to repeat.
"""

from collections.abc import Mapping

from pydantic_core import from_json
from sqlalchemy import bindparam, exists, select, update

from fanflow.graph.plan import Plan
from fanflow.graph.references import nodes_in, resolve
from fanflow.states import ErrorKind, RunState, StepState
from fanflow.store.change import Change
from fanflow.store.dialects.base import THE_ITEM
from fanflow.store.report import Completions, Failure
from fanflow.store.rows import Node, Phase
from fanflow.store.sql import Statement, among
from fanflow.store.tables import items, nodes, runs
from fanflow.store.transaction import Transaction
from fanflow.store.transitions import (
    collecting,
    controls,
    leasing,
    lifecycle,
    recording,
    retrying,
    submitting,
)

_CHILDREN_PER_CROSSING = 100

_EXISTING = Statement(
    select(runs.c.parent_index, runs.c.id).where(
        runs.c.parent_node == bindparam("node"), among(runs.c.parent_index, "indexes")
    )
)
_DELEGATE = Statement(
    update(items)
    .where(leasing.THESE_ITEMS)
    .values(state=StepState.RUNNING.value, started_at=bindparam("now"))
)
_ITEM = Statement(select(items.c.state, items.c.attempts + 1, items.c.started_at).where(THE_ITEM))
_RESULT = Statement(select(runs.c.result).where(runs.c.id == bindparam("run")))
_IN_STATE = (
    select(runs.c.id)
    .where(runs.c.parent_run == bindparam("run"), among(runs.c.state, "states"))
    .limit(_CHILDREN_PER_CROSSING)
)
_WANTED = exists().where(nodes.c.id == runs.c.parent_node, nodes.c.phase == Phase.OPEN.value)
_CHILDREN = Statement(_IN_STATE)
_UNWANTED_CHILDREN = Statement(_IN_STATE.where(~_WANTED))


def delegate(change: Change, node: Node, plans: Mapping[int, Plan]) -> None:
    """Give each item its child: a new one, or after a retry the one that it had."""
    tx, run = change.tx, change.run
    existing = dict(tx.read(_EXISTING, node=node.id, indexes=list(plans))) if run.retries else {}
    tx.write(_DELEGATE, node=node.id, indexes=list(plans), now=change.now)
    node.delegated += len(plans)
    run.has_children = True
    for index, plan in plans.items():
        if index in existing:
            _revive(Change.of_run(tx, existing[index]), RunState(run.state))
        else:
            terms = (run.max_items, run.output_bytes, run.retention)
            submission = submitting.Submission(submitting.new_run_id(), plan, *terms, trace=run.trace)
            submitting.create(tx, change.now, submission, parent=(run, node, index))


def tell_parent(tx: Transaction, child_id: str, node_id: int | None) -> None:
    """Record a child's ending as that of its item."""
    parent = None if node_id is None else Change.of_node(tx, node_id)
    child = Change.of_run(tx, child_id)
    if parent and node_id and child.run.finished_at is not None and child.run.parent_node == node_id:
        node, index = parent.nodes[node_id], child.run.parent_index or 0
        ((state, attempt, started_at),) = tx.read(_ITEM, node=node_id, index=index)
        if node.phase == Phase.OPEN and state == StepState.RUNNING:
            node.delegated -= 1
            _record(parent, node, child, index, attempt, started_at)
            parent.schedule()
    child.run.owes_parent = False
    child.schedule()


def tell_children(tx: Transaction, run_id: str) -> None:
    """Bring some children into line with their parent."""
    change = Change.of_run(tx, run_id)
    run, unfinished = change.run, [RunState.RUNNING.value, RunState.PAUSED.value]
    if not run.owes_children:
        return
    found = tx.read(_UNWANTED_CHILDREN, run=run_id, states=unfinished)
    more = len(found) == _CHILDREN_PER_CROSSING
    _switch(tx, [child_id for (child_id,) in found], RunState.CANCELLED)
    if not more and run.finished_at is None:
        found = tx.read(_CHILDREN, run=run_id, states=[each for each in unfinished if each != run.state])
        more = len(found) == _CHILDREN_PER_CROSSING
        _switch(tx, [child_id for (child_id,) in found], RunState(run.state))
    run.owes_children, run.due_at = more, change.now
    change.schedule()


def _switch(tx: Transaction, child_ids: list[str], state: RunState) -> None:
    for child_id in child_ids:
        if (child := Change.of_run(tx, child_id)).run.finished_at is None:
            controls.switch(tx, child_id, state)
            # The parent knows, or does not care.
            child.run.owes_parent = False
            child.schedule()


def _revive(child: Change, state: RunState) -> None:
    if child.run.state == RunState.COMPLETED:
        child.run.owes_parent = True
    elif child.run.finished_at is not None:
        retrying.reopen(child, None)
    _switch(child.tx, [child.run.id], state)
    child.schedule()


def _record(parent: Change, node: Node, child: Change, index: int, attempt: int, started_at: float) -> None:
    run = child.run
    if run.state == RunState.COMPLETED:
        result = from_json(child.tx.read(_RESULT, run=run.id)[0][0])
        output = "null" if result is None else resolve(result, child.outputs.read(nodes_in(result)))
        took = int((parent.now - started_at) * 1e9)
        done = Completions(range(index, index + 1), [attempt], [output], [0], [took], started_at)
        recording.record_outputs(parent, node, done)
        if not node.spec.fan_out:
            lifecycle.complete(parent, node, output)
    else:
        kind = ErrorKind(run.error_kind or ErrorKind.PERMANENT)
        message = f"in child run {run.id}, {run.error}" if run.error else f"child run {run.id} was cancelled"
        failure = Failure(index, attempt, kind, "RunNotCompleted", message, started_at=started_at)
        recording.record_failure(parent, node, failure)
    recording.conclude(parent, node)
    # Its lanes are long gone, so no chord will call back.
    collecting.collect(parent, node)

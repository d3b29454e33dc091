"""Child runs: creating one for an item, and the crossings between it and its parent.

A run notes in its own transaction that it owes its parent or its children a crossing. That is then
made in another, right after the commit or else by the sweep, and is safe to repeat.
"""

from collections.abc import Mapping

from pydantic_core import from_json
from sqlalchemy import bindparam, func, select, update

from fanflow.errors import InvalidValue
from fanflow.graph.plan import Plan
from fanflow.graph.references import nodes_in, resolve
from fanflow.states import ErrorKind, RunState, StepState
from fanflow.store import payloads
from fanflow.store.change import Change
from fanflow.store.ranges import Ranges
from fanflow.store.report import Completions, Failure
from fanflow.store.rows import Node, Phase, RunRow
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
_FEW = 16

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
_ITEMS = Statement(
    select(items.c.position, items.c.attempts + 1, items.c.started_at).where(
        leasing.THESE_ITEMS, items.c.state == StepState.RUNNING.value
    )
)
_RESULTS = Statement(select(runs.c.id, runs.c.result).where(among(runs.c.id, "ids")))
_IN_STATE = (
    select(runs.c.id)
    .where(runs.c.parent_run == bindparam("run"), among(runs.c.state, "states"))
    .limit(_CHILDREN_PER_CROSSING)
)
_PARENTS_PHASE = select(nodes.c.phase).where(nodes.c.id == runs.c.parent_node).scalar_subquery()
_CHILDREN = Statement(_IN_STATE)
_UNWANTED_CHILDREN = Statement(_IN_STATE.where(func.coalesce(_PARENTS_PHASE, "") != Phase.OPEN.value))


def delegate(change: Change, node: Node, plans: Mapping[int, Plan]) -> None:
    """Give each item its child: a new one, or after a retry the one that it had."""
    tx, run = change.tx, change.run
    existing = dict(tx.read(_EXISTING, node=node.id, indexes=list(plans))) if run.retries else {}
    tx.write(_DELEGATE, node=node.id, indexes=list(plans), now=change.now)
    node.delegated += len(plans)
    run.has_children = True
    for index, plan in plans.items():
        if index in existing:
            _revive(Change.of_run(tx, existing[index]), run)
        else:
            terms = (run.max_items, run.output_bytes, run.retention)
            submission = submitting.Submission(submitting.new_run_id(), plan, *terms, trace=run.trace)
            submitting.create(tx, change.now, submission, parent=(run, node, index))


def tell_parent(tx: Transaction, node_id: int | None, child_ids: list[str]) -> None:
    """Record the endings of some of a node's children as those of their items."""
    parent = None if node_id is None else Change.of_node(tx, node_id)
    ended = {}
    for child in Change.of_runs(tx, child_ids):
        child.run.owes_parent = False
        child.schedule()
        if child.run.finished_at is not None and child.run.parent_node == node_id:
            ended[child.run.parent_index or 0] = child.run
    if parent and (node := parent.nodes[node_id]).phase == Phase.OPEN:
        _record(parent, node, ended)
        parent.schedule()
        if node.phase == Phase.OPEN and node.max_parallel is None and node.delegated > _FEW:
            tx.effects.patient_parent = node.id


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


def _revive(child: Change, parent: RunRow) -> None:
    child.run.max_items, child.run.output_bytes = parent.max_items, parent.output_bytes
    if child.run.state == RunState.COMPLETED:
        child.run.owes_parent = True
    elif child.run.finished_at is not None:
        retrying.reopen(child, None)
    _switch(child.tx, [child.run.id], RunState(parent.state))
    child.schedule()


def _record(parent: Change, node: Node, ended: Mapping[int, RunRow]) -> None:
    tx = parent.tx
    waiting = tx.later(_ITEMS, node=node.id, indexes=list(ended))
    completed = [run.id for run in ended.values() if run.state == RunState.COMPLETED]
    results = {run_id: from_json(result) for run_id, result in tx.read(_RESULTS, ids=completed)}
    outputs = payloads.read_outputs(
        tx, {run_id: nodes_in(result or {}) for run_id, result in results.items()}
    )
    done, failures = [], []
    for index, attempt, started_at in sorted(waiting.rows):
        run = ended[index]
        failure = Failure(index, attempt, ErrorKind.PERMANENT, "RunNotCompleted", "", started_at=started_at)
        if run.id not in results:
            failure.kind = ErrorKind(run.error_kind or failure.kind)
            failure.message = (
                f"in child run {run.id}, {run.error}" if run.error else f"child run {run.id} was cancelled"
            )
            failures.append(failure)
            continue
        try:
            output = resolve(results[run.id], outputs[run.id]) if results[run.id] else "null"
            done.append((index, attempt, output, int((started_at - parent.now) * 1e9)))
        except InvalidValue as error:
            failure.type, failure.message, failure.exception = (
                "InvalidValue",
                f"in child run {run.id}, {error}",
                error,
            )
            failures.append(failure)
    node.delegated -= len(waiting.rows)
    if done:
        indexes, attempts, texts, starts = zip(*done, strict=True)
        completions = Completions(
            Ranges.of(indexes).indexes(), attempts, texts, starts, [0] * len(done), parent.now
        )
        recording.record_outputs(parent, node, completions)
        if not node.spec.fan_out:
            lifecycle.complete(parent, node, texts[0])
    for failure in failures:
        recording.record_failure(parent, node, failure)
    recording.conclude(parent, node)
    # Its lanes are long gone, so no chord will call back.
    collecting.collect(parent, node)

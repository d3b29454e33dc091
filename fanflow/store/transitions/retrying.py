"""Reopening what a failure ended."""

from sqlalchemy import bindparam, null, select, update

from fanflow.errors import InvalidState
from fanflow.states import EventType, RunState, StepState
from fanflow.store import naming
from fanflow.store.change import Change
from fanflow.store.ranges import only
from fanflow.store.rows import Node, Phase
from fanflow.store.sql import Statement
from fanflow.store.tables import items
from fanflow.store.transaction import Transaction
from fanflow.store.transitions import leasing, lifecycle

_OF_NODE = items.c.node_id == bindparam("node")
_DISCARDED = Statement(
    select(items.c.position).where(
        _OF_NODE, items.c.error_kind.is_not(None), items.c.state == StepState.DISCARDED.value
    )
)
_RESET_ITEMS = Statement(
    update(items)
    .where(_OF_NODE, items.c.state != StepState.COMPLETED.value)
    .where((items.c.attempts > 0) | items.c.error_kind.is_not(None))
    .values(state=StepState.PENDING.value, attempts=0, failures=0, reclaims=0)
    .values(
        dict.fromkeys(("started_at", "finished_at", "error", "error_kind", "error_type", "traceback"), null())
    )
)


def retry(tx: Transaction, run_id: str, name: str | None, limits: tuple[int, int | None] | None) -> None:
    """Reopen one node, or all failed ones. `limits` replaces `max_items` and `output_bytes`."""
    change = Change.of_run(tx, run_id)
    run = change.run
    if run.state == RunState.CANCELLED:
        raise InvalidState(
            f"Run {run_id} was cancelled, which is final. Submit the workflow to run it again."
        )
    graph = change.all_nodes()
    target = None if name is None else naming.find(run_id, graph, name)[0]
    reopened = _what_to_reopen(change, graph, target)
    if not reopened or (target is not None and target not in reopened):
        if run.retries:
            return  # Another caller was first.
        raise InvalidState(
            f"Nothing has failed in {name or f'run {run_id}'}, so there is nothing to retry. "
            f"`fanflow steps {run_id}` shows the state of each step."
        )
    if limits:
        run.max_items, run.output_bytes = limits
    if run.finished_at is not None:
        run.state, run.finished_at = RunState.RUNNING, None
        run.failed_node = run.error = run.error_kind = None
        run.start_deadline(change.now)
    run.retries += 1
    change.announce(EventType.RETRIED)
    for node in reopened:
        _reopen(change, node)
    run.lacks_result = any(
        node.in_result and node.finished and node.phase != Phase.COMPLETED for node in graph
    )
    for node in reopened:
        lifecycle.refuse_if_oversized(change, node)
    lifecycle.release(change, [node for node in reopened if not node.blockers])
    change.save()


def _what_to_reopen(change: Change, graph: list[Node], target: Node | None) -> list[Node]:
    """All that was discarded or cancelled, less the branches of tolerated failures not asked for."""
    reopened = []
    left_cancelled: set[str] = set()
    for node in graph:
        left_failed = (
            node.phase == Phase.DISCARDED
            and target not in (None, node)
            and lifecycle.is_tolerated(change, node)
        )
        if left_failed or node.name in left_cancelled:
            left_cancelled.update(node.successor_names)
        elif node.phase in (Phase.DISCARDED, Phase.CANCELLED):
            reopened.append(node)
    return reopened


def _reopen(change: Change, node: Node) -> None:
    change.run.unfinished_nodes += 1
    node.phase = Phase.WAITING if node.total is None else Phase.OPEN
    node.error = node.error_kind = node.finished_at = node.stop_index = None
    node.discarded = node.queued_lanes = 0
    if node.total is not None:
        leasing.end_backoffs(change, node)
        discarded = change.tx.read(_DISCARDED, node=node.id)
        node.unclaimed = node.unclaimed.plus(*(only(index) for (index,) in discarded))
        change.tx.write(_RESET_ITEMS, node=node.id)

"""Reopening what a failure ended, and running tolerated failures again."""

from collections.abc import Sequence

from sqlalchemy import bindparam, null, select, update

from fanflow.errors import InvalidState
from fanflow.states import EventType, RunState, StepState
from fanflow.store import naming
from fanflow.store.change import Change
from fanflow.store.ranges import Ranges
from fanflow.store.rows import Node, Phase
from fanflow.store.sql import Statement
from fanflow.store.tables import items, runs
from fanflow.store.transaction import Transaction
from fanflow.store.transitions import collecting, gates, leasing, lifecycle, recording

_DISCARDED = Statement(
    select(items.c.position).where(
        leasing.OF_NODE, items.c.error_kind.is_not(None), items.c.state == StepState.DISCARDED.value
    )
)
_FRESH = {
    "state": StepState.PENDING.value,
    **dict.fromkeys(("attempts", "failures", "reclaims", "postponements"), 0),
    **dict.fromkeys(
        ("started_at", "finished_at", "output", "error", "error_kind", "error_type", "traceback"), null()
    ),
}
_RESET_THESE = Statement(update(items).where(leasing.THESE_ITEMS).values(_FRESH))
_RESET_STARTED = Statement(
    update(items)
    .where(leasing.OF_NODE, items.c.state == StepState.PENDING.value, items.c.started_at.is_not(None))
    .values(_FRESH)
)
_DETACH_CHILDREN = Statement(
    update(runs).where(runs.c.parent_node == bindparam("node")).values(parent_node=null())
)


def retry(tx: Transaction, run_id: str, name: str | None, limits: tuple[int, int | None] | None) -> None:
    """Reopen one node, or all failed ones. `limits` replaces `max_items` and `output_bytes`."""
    change = Change.of_run(tx, run_id)
    run = change.run
    target = None if name is None else naming.find(run_id, change.all_nodes(), name)[0]
    if limits:
        run.max_items, run.output_bytes = limits
    if target and target.spec.at_end and target.phase == Phase.DISCARDED:
        lifecycle.run_ending(change, target)
        change.schedule()
        return
    _refuse_if_cancelled(change)
    # A run that has been retried before may have been so by another caller just now.
    if not reopen(change, target) and not run.retries:
        raise InvalidState(
            f"Nothing has failed in {name or f'run {run_id}'}, so there is nothing to retry. "
            "For the failures that a try_each tolerated, use rerun_failed."
        )
    change.schedule()


def rerun_failed(tx: Transaction, run_id: str, name: str, indexes: Sequence[int] | None) -> int:
    """Run a completed `try_each`'s failed items again, and all that follows it. Returns how many."""
    change = Change.of_run(tx, run_id)
    run = change.run
    node, index = naming.find(run_id, change.all_nodes(), name)
    if not node.spec.tolerates or (node.phase != Phase.COMPLETED and not run.retries):
        raise InvalidState(f"{name} is not a try_each that has completed. For a failed run, use retry.")
    _refuse_if_cancelled(change)
    if node.phase != Phase.COMPLETED:
        return 0
    failed = _discarded(change, node)
    indexes = indexes if index is None else [index]
    asked = failed if indexes is None else Ranges.of(indexes)
    for span in asked - failed:
        raise InvalidState(f"{node.item_name(span.start)} has not failed, so it cannot be rerun.")
    if not asked:
        return 0
    _reopen_run(change)
    _rerun(change, node, failed if node.spec.stops_on_failure else asked)
    # If the run had failed, what that ended must go on too, or it could never end well.
    _reopen_nodes(change, _what_to_reopen(change, node))
    change.schedule()
    return len(asked)


def reopen(change: Change, target: Node | None) -> bool:
    """Returns whether there was anything to reopen."""
    reopened = _what_to_reopen(change, target)
    # A fan-out that a failure cut short is the cause of the failure of the step that took its outcomes.
    failed = {node.name for node in reopened if node.phase == Phase.DISCARDED}
    cut_short = [
        node
        for node in change.all_nodes()
        if node.spec.stops_on_failure and node.phase == Phase.COMPLETED and node.discarded
        if failed.intersection(node.spec.successors)
    ]
    if not reopened or (target is not None and target not in reopened + cut_short):
        return False
    _reopen_run(change)
    for node in cut_short:
        _rerun(change, node, _discarded(change, node))
    _reopen_nodes(change, _what_to_reopen(change, target))
    return True


def _refuse_if_cancelled(change: Change) -> None:
    if change.run.state == RunState.CANCELLED:
        raise InvalidState(
            f"Run {change.run.id} was cancelled, which is final. Submit the workflow to run it again."
        )


def _what_to_reopen(change: Change, target: Node | None) -> list[Node]:
    """All that was discarded or cancelled, less the branches of tolerated failures not asked for."""
    reopened = []
    left_cancelled: set[str] = set()
    for node in change.all_nodes():
        passed_over = target is not None and target is not node and node.phase == Phase.DISCARDED
        if node.name in left_cancelled or (passed_over and lifecycle.is_tolerated(change, node)):
            left_cancelled.update(node.spec.successors)
        elif node.phase in (Phase.DISCARDED, Phase.CANCELLED) and not node.spec.at_end:
            reopened.append(node)
    return reopened


def _reopen_run(change: Change) -> None:
    run = change.run
    if run.finished_at is not None:
        run.state, run.finished_at, run.owes_parent = RunState.RUNNING, None, False
        run.failed_node = run.error = run.error_kind = None
        run.start_deadline(change.now)
    run.retries += 1
    change.announce(EventType.RETRIED)


def _reopen_nodes(change: Change, reopened: list[Node]) -> None:
    for node in reopened:
        _reopen_node(change, node, _discarded(change, node))
    ended_badly = (Phase.DISCARDED, Phase.CANCELLED)
    change.run.lacks_result = any(
        node.spec.in_result and node.phase in ended_badly for node in change.all_nodes()
    )
    for node in reopened:
        recording.conclude(change, node)
        collecting.collect(change, node)
    lifecycle.release(change, [node for node in reopened if not node.blockers])


def _reopen_node(change: Change, node: Node, failed: Ranges) -> None:
    change.run.unfinished_nodes += 1
    node.phase = Phase.WAITING if node.total is None else Phase.OPEN
    node.error = node.error_kind = node.finished_at = None
    node.stop_index, node.queued_lanes = node.halt_index, 0
    if node.total is not None:
        leasing.end_backoffs(change, node)
        leasing.end_delegations(change, node)
        gates.dissolve(change, node)
        change.tx.write(_RESET_STARTED, node=node.id)
        change.tx.write(_RESET_THESE, node=node.id, indexes=list(failed.indexes()))
        node.unclaimed |= failed
        node.discarded -= len(failed)


def _rerun(change: Change, fan_out: Node, failed: Ranges) -> None:
    """Reopen a completed fan-out. What follows it is wiped and left cancelled, to be reopened."""
    behind = {fan_out.name}
    for node in change.all_nodes():
        if node.name not in behind or node.spec.at_end:
            continue
        if node.spec.continued:
            raise InvalidState(f"The run has gone on from the outcomes of {fan_out.name}. Submit it again.")
        behind.update(node.spec.successors)
        for successor in change.successors(node):
            successor.blockers += node.phase == Phase.COMPLETED
            if successor.spec.at_end and successor.phase == Phase.OPEN:
                lifecycle.cancel(change, successor)
        if node is fan_out:
            change.outputs.delete(node)
            _reopen_node(change, node, failed)
            continue
        if not node.finished:
            lifecycle.close(change, node, Phase.CANCELLED)
        change.tx.write(_DETACH_CHILDREN, node=node.id)
        lifecycle.reset(change, node)
        node.phase = Phase.CANCELLED


def _discarded(change: Change, node: Node) -> Ranges:
    return Ranges.of(
        index for (index,) in (change.tx.read(_DISCARDED, node=node.id) if node.discarded else ())
    )

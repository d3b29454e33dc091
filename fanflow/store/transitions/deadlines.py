"""Failing a run whose deadline has passed."""

from sqlalchemy import null, update

from fanflow.states import ErrorKind, EventType, RunState, StepState
from fanflow.store import payloads
from fanflow.store.change import Change
from fanflow.store.dialects.base import parameters_for
from fanflow.store.ranges import NOTHING, Ranges
from fanflow.store.rows import Node, Phase
from fanflow.store.sql import Statement
from fanflow.store.tables import items
from fanflow.store.transitions import leasing, lifecycle

_DISCARD_ITEMS = Statement(
    update(items)
    .where(payloads.IN_SPAN)
    .values(
        state=StepState.DISCARDED.value, error_kind=ErrorKind.DEADLINE.value, traceback=null(), output=null()
    )
    .values(parameters_for(items, ("error", "error_type", "finished_at")))
)


def enforce(change: Change) -> None:
    run = change.run
    if run.deadline_at is None or run.deadline_at > change.now or run.finished_at is not None:
        return
    error = TimeoutError(f"the run passed its deadline of {run.deadline:g} s; retry() runs what is left")
    text = f"{type(error).__name__}: {error}"
    caught = [node for node in change.all_nodes() if node.phase == Phase.OPEN and not node.spec.at_end]
    for node in caught:
        overdue = _take_items_in_play(change, node)
        for span in overdue:
            change.tx.write(
                _DISCARD_ITEMS,
                node=node.id,
                start=span.start,
                stop=span.stop,
                error=text,
                error_type=type(error).__name__,
                finished_at=change.now,
            )
            change.announce_items(EventType.DISCARDED, node, ((index, None) for index in span), error)
        node.discarded += len(overdue)
        if overdue and not node.spec.fan_out:
            node.error, node.error_kind = text, ErrorKind.DEADLINE
            lifecycle.close(change, node, Phase.DISCARDED)
    run.failed_node, run.error_kind = caught[0].name, ErrorKind.DEADLINE
    run.error = f"{caught[0].name} was unfinished when {error}"
    lifecycle.end_run(change, RunState.FAILED)


def _take_items_in_play(change: Change, node: Node) -> Ranges:
    """Remove the available, running and retrying items from the node's sets, and return them."""
    overdue = NOTHING
    for lease in change.leases_of(node):
        overdue |= lease.running
    places, running = node.free_places, change.run.state == RunState.RUNNING
    if running and places is not None:
        overdue |= node.startable.lowest(places)
    leasing.revoke_all(change, node)
    if running and places is None:
        overdue |= node.startable
    overdue |= leasing.end_backoffs(change, node) | leasing.end_delegations(change, node)
    node.unclaimed, node.suspects = node.unclaimed - overdue, node.suspects - overdue
    return overdue

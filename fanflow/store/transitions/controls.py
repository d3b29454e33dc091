"""Pause, resume, cancel and a change of cap. Each does nothing to a run that is already as asked."""

from fanflow.errors import InvalidState
from fanflow.states import EventType, RunState
from fanflow.store import naming, wakeups
from fanflow.store.change import Change
from fanflow.store.transaction import Transaction
from fanflow.store.transitions import lifecycle

_EVENTS = {
    RunState.PAUSED: EventType.PAUSED,
    RunState.RUNNING: EventType.RESUMED,
    RunState.CANCELLED: EventType.CANCELLED,
}


def switch(tx: Transaction, run_id: str, state: RunState) -> None:
    """Make a run paused, running or cancelled."""
    change = Change.of_run(tx, run_id)
    run = change.run
    if run.state == state:
        return
    _require_unfinished(change, _EVENTS[state])
    if state == RunState.CANCELLED:
        lifecycle.end_run(change, state)
    else:
        run.state, run.owes_children = state, run.has_children
        change.announce(_EVENTS[state])
        # Scheduling wakes the nodes that have work, or stops the sweep from doing so.
        for node in change.all_nodes():
            node.queued_lanes = 0
    change.schedule()


def set_max_parallel(tx: Transaction, run_id: str, name: str, cap: int | None) -> None:
    change = Change.of_run(tx, run_id)
    node, index = naming.find(run_id, change.all_nodes(), name)
    if index is not None or not node.spec.fan_out:
        raise InvalidState(f"{name} is not a fan-out, so it has no cap. Name a for_each or try_each node.")
    node.max_parallel = cap
    wakeups.publish_places(tx.effects, node)
    change.schedule()


def _require_unfinished(change: Change, event: EventType) -> None:
    run = change.run
    if run.finished_at is not None:
        next_step = "Retry it" if run.state == RunState.FAILED else "Submit the workflow"
        raise InvalidState(
            f"Run {run.id} has ended as {run.state}, so it cannot be {event}. {next_step} to run it again."
        )

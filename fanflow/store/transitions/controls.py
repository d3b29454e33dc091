"""Pause, resume and cancel. Each does nothing to a run that is already as asked."""

from fanflow.errors import InvalidState
from fanflow.states import EventType, RunState
from fanflow.store.change import Change
from fanflow.store.transaction import Transaction
from fanflow.store.transitions import lifecycle


def pause(tx: Transaction, run_id: str) -> None:
    _switch(tx, run_id, RunState.PAUSED, EventType.PAUSED)


def resume(tx: Transaction, run_id: str) -> None:
    _switch(tx, run_id, RunState.RUNNING, EventType.RESUMED)


def cancel(tx: Transaction, run_id: str) -> None:
    change = Change.of_run(tx, run_id)
    if change.run.state != RunState.CANCELLED:
        _require_unfinished(change, EventType.CANCELLED)
        lifecycle.end_run(change, RunState.CANCELLED)
        change.save()


def _switch(tx: Transaction, run_id: str, state: RunState, event: EventType) -> None:
    change = Change.of_run(tx, run_id)
    if change.run.state != state:
        _require_unfinished(change, event)
        change.run.state = state
        change.announce(event)
        # Saving wakes the nodes that have work, or stops the sweep from doing so.
        for node in change.all_nodes():
            node.queued_lanes = 0
        change.save()


def _require_unfinished(change: Change, event: EventType) -> None:
    run = change.run
    if run.finished_at is not None:
        next_step = "Retry it" if run.state == RunState.FAILED else "Submit the workflow"
        raise InvalidState(
            f"Run {run.id} has ended as {run.state}, so it cannot be {event}. {next_step} to run it again."
        )

"""Leases that are renewed or lost, timers that have run out, and wake-ups that are sent again."""

from sqlalchemy import bindparam, select, update

from fanflow.errors import StepLost
from fanflow.states import ErrorKind, EventType, RunState
from fanflow.store import wakeups
from fanflow.store.change import Change
from fanflow.store.ranges import Ranges
from fanflow.store.report import Failure
from fanflow.store.rows import Lease, Node
from fanflow.store.sql import NOW, Statement, among
from fanflow.store.tables import items, leases, runs
from fanflow.store.transaction import Transaction
from fanflow.store.transitions import collecting, deadlines, leasing, recording, waits

_RENEWED = NOW + bindparam("seconds")
_RENEW = Statement(
    update(leases)
    .where(among(leases.c.id, "ids"), leases.c.expires_at < _RENEWED)
    .values(expires_at=_RENEWED)
)
_LIVE = Statement(select(leases.c.id).where(among(leases.c.id, "ids")))
_RUN_STATE = Statement(select(runs.c.state).where(runs.c.id == bindparam("run")))
_COUNTS = Statement(
    select(items.c.position, items.c.attempts + 1, items.c.reclaims).where(leasing.THESE_ITEMS)
)
_CHARGE = Statement(update(items).where(leasing.THESE_ITEMS).values(reclaims=items.c.reclaims + 1))


def renew_leases(tx: Transaction, ids: list[int], seconds: float) -> None:
    # One statement and no transaction, so a keeper frozen by a handler holds no lock.
    tx.count(_RENEW, ids=ids, seconds=seconds)


def live_leases(tx: Transaction, ids: list[int]) -> set[int]:
    return {lease_id for (lease_id,) in tx.read(_LIVE, ids=ids)}


def may_start(tx: Transaction, run_id: str, lease_id: int) -> bool:
    state = tx.later(_RUN_STATE, run=run_id)
    return bool(live_leases(tx, [lease_id])) and state.rows[0][0] != RunState.PAUSED


def reclaim(tx: Transaction, node_id: int, lease_id: int, *, abandoned: bool = False) -> None:
    """Take back a lease that has expired, or that its dying process has abandoned."""
    if change := Change.of_lease(tx, node_id, lease_id):
        node, lease = change.nodes[node_id], change.leases[lease_id]
        if abandoned or lease.expires_at <= change.now:
            _lose(change, node, lease)
            recording.conclude(change, node)
            collecting.collect(change, node)
            wakeups.publish_places(tx.effects, node)
            # Queued lanes may have died with the same worker.
            node.queued_lanes = 0
            change.schedule()


def attend_to_node(tx: Transaction, node_id: int) -> None:
    """Its time has come: a backoff or a wait has ended, a gate is due, or its chord never called back."""
    if change := Change.of_node(tx, node_id):
        node = change.nodes[node_id]
        if node.due_at is not None and node.due_at <= change.now:
            deadlines.enforce(change)
            if node.is_wait:
                waits.time_is_up(change, node)
            collecting.collect(change, node)
            change.schedule()


def attend_to_run(tx: Transaction, run_id: str) -> None:
    """Enforce its deadline, and ask again for the crossings that it owes."""
    change = Change.of_run(tx, run_id)
    deadlines.enforce(change)
    change.schedule()


def resend(tx: Transaction, node_id: int, woken_at: float) -> None:
    """Give up on a node's queued lanes, unless something has woken it since `woken_at`."""
    if (change := Change.of_node(tx, node_id)) and change.nodes[node_id].woken_at == woken_at:
        change.nodes[node_id].queued_lanes = 0
        change.schedule()


def _lose(change: Change, node: Node, lease: Lease) -> None:
    allowed, indexes = node.spec.max_reclaims, list(lease.running.indexes())
    running = change.tx.read(_COUNTS, node=node.id, indexes=indexes)
    # Only an item that was alone in its process is known to be what died.
    if allowed == 0 or (lease.alone and running[0][2] >= allowed):
        error = StepLost(
            f"its worker died or stalled while it ran, more than max_reclaims ({allowed}) allows. "
            f"The last was {lease.holder}; look there for a crash or an out-of-memory kill."
        )
        leasing.hold(change, node, lease, lease.held - Ranges.of(indexes))
        for index, attempt, _ in running:
            failure = Failure(
                index, attempt, ErrorKind.LOST, "StepLost", str(error), error, started_at=lease.started_at
            )
            recording.record_failure(change, node, failure)
    else:
        if lease.alone:
            change.tx.write(_CHARGE, node=node.id, indexes=indexes)
        leasing.count_starts(change, lease, lease.running)
        change.announce_items(EventType.RECLAIMED, node, [(index, attempt) for index, attempt, _ in running])
    leasing.give_back(change, node, lease, lease.held, suspect=True)

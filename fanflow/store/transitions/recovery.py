"""Leases that are renewed or lost, and wake-ups that are sent again."""

from sqlalchemy import bindparam, select, update

from fanflow.errors import StepLost
from fanflow.states import ErrorKind, EventType
from fanflow.store import wakeups
from fanflow.store.change import Change
from fanflow.store.dialects.base import THE_ITEM
from fanflow.store.rows import Lease, Node
from fanflow.store.sql import NOW, Statement, among
from fanflow.store.tables import items, leases
from fanflow.store.transaction import Transaction
from fanflow.store.transitions import collecting, leasing, recording

_RENEWED = NOW + bindparam("seconds")
_RENEW = Statement(
    update(leases)
    .where(among(leases.c.id, "ids"), leases.c.expires_at < _RENEWED)
    .values(expires_at=_RENEWED)
)
_LIVE = Statement(select(leases.c.id).where(among(leases.c.id, "ids")))
_COUNTS = Statement(select(items.c.attempts + 1, items.c.reclaims).where(THE_ITEM))
_CHARGE = Statement(update(items).where(THE_ITEM).values(reclaims=items.c.reclaims + 1))


def renew_leases(tx: Transaction, ids: list[int], seconds: float) -> None:
    # One statement and no transaction, so a keeper frozen by a handler holds no lock.
    tx.count(_RENEW, ids=ids, seconds=seconds)


def live_leases(tx: Transaction, ids: list[int]) -> set[int]:
    return {lease_id for (lease_id,) in tx.read(_LIVE, ids=ids)}


def reclaim(tx: Transaction, node_id: int, lease_id: int, *, abandoned: bool = False) -> None:
    """Take back a lease that has expired, or that its dying process has abandoned."""
    if change := Change.of_lease(tx, node_id, lease_id):
        node, lease = change.nodes[node_id], change.leases[lease_id]
        if abandoned or lease.expires_at <= change.now:
            _lose(change, node, lease)
            recording.conclude(change, node)
            wakeups.publish_places(tx.effects, node)
            # Queued lanes may have died with the same worker.
            node.queued_lanes = 0
            change.save()


def attend(tx: Transaction, node_id: int) -> None:
    """See to a node whose time has come: a backoff has ended, or its chord never called back."""
    if change := Change.of_node(tx, node_id):
        node = change.nodes[node_id]
        if node.due_at is not None and node.due_at <= change.now:
            collecting.collect(change, node)
            node.queued_lanes = 0
            change.save()


def resend(tx: Transaction, node_id: int, woken_at: float) -> None:
    """Give up on a node's queued lanes, unless something has woken it since `woken_at`."""
    if (change := Change.of_node(tx, node_id)) and change.nodes[node_id].woken_at == woken_at:
        change.nodes[node_id].queued_lanes = 0
        change.save()


def _lose(change: Change, node: Node, lease: Lease) -> None:
    index = lease.start
    ((attempt, reclaims),) = change.tx.read(_COUNTS, node=node.id, index=index)
    # Only an item that was alone in its process is known to be what died.
    if node.max_reclaims == 0 or (lease.alone and reclaims >= node.max_reclaims):
        error = StepLost(
            f"its worker died or stalled while it ran, more than max_reclaims ({node.max_reclaims}) allows. "
            f"The last was {lease.holder}; look there for a crash or an out-of-memory kill."
        )
        lease.start += 1
        leasing.give_back(change, node, lease, suspect=True)
        failure = recording.Failure(error, ErrorKind.LOST, str(error))
        recording.record_failure(change, node, index, attempt, failure, (lease.started_at, change.now))
        return
    if lease.alone:
        change.tx.write(_CHARGE, node=node.id, index=index)
    leasing.count_start(change, lease)
    leasing.give_back(change, node, lease, suspect=True)
    change.announce_items(EventType.RECLAIMED, node, [(index, attempt)])

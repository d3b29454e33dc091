"""Moving items between leases, backoff and a node's sets of waiting items."""

from sqlalchemy import bindparam, null, select, update

from fanflow.states import StepState
from fanflow.store.change import Change
from fanflow.store.dialects.base import THE_ITEM
from fanflow.store.ranges import only
from fanflow.store.rows import Lease, Node
from fanflow.store.sql import Statement
from fanflow.store.tables import items

_IN_BACKOFF = (items.c.node_id == bindparam("node")) & items.c.retry_at.is_not(None)
_FROM_INDEX = items.c.position >= bindparam("first")
_NOT_IN_BACKOFF = {"state": StepState.PENDING.value, "retry_at": null()}

_COUNT_START = Statement(
    update(items).where(THE_ITEM).values(attempts=items.c.attempts + 1, started_at=bindparam("started"))
)
_BACKOFFS = select(items.c.position, items.c.retry_at).where(_IN_BACKOFF)
_ALL_BACKOFFS = Statement(_BACKOFFS)
_NEXT_BACKOFFS = Statement(_BACKOFFS.order_by(items.c.retry_at, items.c.position).limit(2))
_END_BACKOFF = Statement(update(items).where(THE_ITEM).values(_NOT_IN_BACKOFF))
_END_BACKOFFS = Statement(update(items).where(_IN_BACKOFF, _FROM_INDEX).values(_NOT_IN_BACKOFF))


def give_back(change: Change, node: Node, lease: Lease, *, suspect: bool = False) -> None:
    """End a lease. What it still holds waits for another claim."""
    held = range(lease.start, lease.stop)
    if held and (suspect or lease.alone):
        node.suspects = node.suspects.plus(held)
    elif held:
        node.unclaimed = node.unclaimed.plus(held)
    node.leases -= 1
    del change.leases[lease.id]


def count_start(change: Change, lease: Lease) -> None:
    """Record that the running item of a lease started, though its end will never be."""
    change.tx.write(_COUNT_START, node=lease.node_id, index=lease.start, started=lease.started_at)


def revoke_all(change: Change, node: Node) -> None:
    for lease in change.leases_of(node):
        count_start(change, lease)
        give_back(change, node, lease)


def take_due_retry(change: Change, node: Node) -> int:
    (index, _), *later = change.tx.read(_NEXT_BACKOFFS, node=node.id)
    change.tx.write(_END_BACKOFF, node=node.id, index=index)
    node.retrying -= 1
    node.retry_at = later[0][1] if later else None
    return int(index)


def end_backoffs(change: Change, node: Node, first: int = 0) -> list[range]:
    """Items in backoff, from index `first` on, give up their places and become unclaimed."""
    if not node.retrying:
        return []
    backoffs = change.tx.read(_ALL_BACKOFFS, node=node.id)
    change.tx.write(_END_BACKOFFS, node=node.id, first=first)
    ended = [only(index) for index, _ in backoffs if index >= first]
    kept = [retry_at for index, retry_at in backoffs if index < first]
    node.unclaimed = node.unclaimed.plus(*ended)
    node.retrying, node.retry_at = len(kept), min(kept, default=None)
    return ended

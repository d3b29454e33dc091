"""Moving items between leases, backoff, child runs and a node's sets of waiting items."""

from sqlalchemy import Integer, bindparam, null, select, update

from fanflow.states import StepState
from fanflow.store.change import Change
from fanflow.store.ranges import NOTHING, Ranges
from fanflow.store.rows import Lease, Node
from fanflow.store.sql import Statement, among
from fanflow.store.tables import items, permits

OF_NODE = items.c.node_id == bindparam("node")
THESE_ITEMS = OF_NODE & among(items.c.position, "indexes")

_COUNT_STARTS = Statement(
    update(items).where(THESE_ITEMS).values(attempts=items.c.attempts + 1, started_at=bindparam("started"))
)
_BACKOFFS = select(items.c.position, items.c.retry_at).where(OF_NODE, items.c.retry_at.is_not(None))
_ALL_BACKOFFS = Statement(_BACKOFFS)
_NEXT_BACKOFFS = Statement(
    _BACKOFFS.order_by(items.c.retry_at, items.c.position).limit(bindparam("most", type_=Integer()))
)
_MAKE_PENDING = Statement(
    update(items).where(THESE_ITEMS).values(state=StepState.PENDING.value, retry_at=null())
)
_KEEP_PERMITS = Statement(
    update(permits).where(permits.c.lease_id == bindparam("lease")).values(kept_until=bindparam("until"))
)
_DELEGATED = Statement(select(items.c.position).where(OF_NODE, items.c.state == StepState.RUNNING.value))


def hold(change: Change, node: Node, lease: Lease, held: Ranges) -> None:
    """Set what a lease holds. One that holds nothing does not exist."""
    node.leases += bool(held) - bool(lease.held)
    node.leased_places += len(held) - len(lease.held) if lease.concurrent else bool(held) - bool(lease.held)
    lease.held = held
    if held:
        change.leases[lease.id] = lease
    else:
        change.leases.pop(lease.id, None)


def give_back(change: Change, node: Node, lease: Lease, returned: Ranges, *, suspect: bool = False) -> None:
    if not returned:
        return
    if suspect or lease.alone:
        node.suspects |= returned
    else:
        node.unclaimed |= returned
    hold(change, node, lease, lease.held - returned)


def count_starts(change: Change, lease: Lease, started: Ranges) -> None:
    """Record that items started, though their ends never will be."""
    if started:
        change.tx.write(
            _COUNT_STARTS, node=lease.node_id, indexes=list(started.indexes()), started=lease.started_at
        )


def revoke_all(change: Change, node: Node) -> None:
    for lease in change.leases_of(node):
        count_starts(change, lease, lease.running)
        change.tx.write(_KEEP_PERMITS, lease=lease.id, until=lease.expires_at)
        give_back(change, node, lease, lease.held)


def take_due_retries(change: Change, node: Node, most: int) -> Ranges:
    backoffs = change.tx.read(_NEXT_BACKOFFS, node=node.id, most=most + 1)
    due = [index for index, retry_at in backoffs[:most] if retry_at <= change.now]
    change.tx.write(_MAKE_PENDING, node=node.id, indexes=due)
    node.retrying -= len(due)
    node.retry_at = next((retry_at for _, retry_at in backoffs[len(due) :]), None)
    return Ranges.of(due)


def end_backoffs(change: Change, node: Node, first: int = 0) -> Ranges:
    """Items in backoff, from index `first` on, give up their places and become unclaimed."""
    if not node.retrying:
        return NOTHING
    backoffs = change.tx.read(_ALL_BACKOFFS, node=node.id)
    kept = [retry_at for index, retry_at in backoffs if index < first]
    node.retrying, node.retry_at = len(kept), min(kept, default=None)
    return _make_unclaimed(change, node, [index for index, _ in backoffs if index >= first])


def end_delegations(change: Change, node: Node) -> Ranges:
    """Items that wait for child runs become unclaimed."""
    if not node.delegated:
        return NOTHING
    node.delegated, change.run.owes_children = 0, True
    return _make_unclaimed(change, node, [index for (index,) in change.tx.read(_DELEGATED, node=node.id)])


def _make_unclaimed(change: Change, node: Node, indexes: list[int]) -> Ranges:
    change.tx.write(_MAKE_PENDING, node=node.id, indexes=indexes)
    freed = Ranges.of(indexes)
    node.unclaimed |= freed
    return freed

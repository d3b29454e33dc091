"""Taking permits under a limit's concurrency. They belong to a lease, and are void once it is lost."""

from collections.abc import Sequence
from functools import cache
from itertools import count, islice

from sqlalchemy import bindparam, delete, exists, select

from fanflow.store.dialects.base import Dialect, parameters_for
from fanflow.store.sql import NOW, Statement, among
from fanflow.store.tables import leases, permits
from fanflow.store.transaction import Transaction

_OF_SCOPE = permits.c.scope == bindparam("scope")
# Asked here and not in the DELETE, where MySQL would lock the leases and deadlock with their rounds.
_IS_LIVE = exists().where(leases.c.id == permits.c.lease_id) | (permits.c.kept_until > NOW)
_TAKEN = Statement(select(*permits.c["number", "lease_id", "position"], _IS_LIVE).where(_OF_SCOPE))
_DROP = Statement(delete(permits).where(_OF_SCOPE, among(permits.c.lease_id, "leases")))
_RETURN_ALL = Statement(delete(permits).where(permits.c.lease_id == bindparam("lease")))


@cache
def _take(dialect: Dialect) -> Statement:
    return Statement(
        dialect.insert_unless_taken(permits).values(
            parameters_for(permits, ("scope", "number", "lease_id", "position"))
        )
    )


def return_permits(tx: Transaction, lease_id: int) -> None:
    """For a lane that is ending. A round returns them too, but not after its lease has been revoked."""
    tx.count(_RETURN_ALL, lease=lease_id)


def take_permits(
    tx: Transaction, scope: int, concurrency: int, lease_id: int, indexes: Sequence[int]
) -> set[int]:
    """Return those of the items that have a permit."""
    wanted = set(indexes)
    # It goes round again to learn what it won, and to try other numbers for what it lost to a rival.
    while True:
        found = tx.read(_TAKEN, scope=scope)
        # Its own stay even if its lease has just been lost, or it would take and drop them for ever.
        if void := [holder for _, holder, _, is_live in found if not is_live and holder != lease_id]:
            tx.write(_DROP, scope=scope, leases=void)
        taken = [row[:3] for row in found if row[1] not in void]
        ours = {index for _, holder, index in taken if holder == lease_id} & wanted
        lacking = [index for index in indexes if index not in ours][: max(0, concurrency - len(taken))]
        if not lacking:
            return ours
        numbers = {number for number, _, _ in taken}
        free = islice((number for number in count() if number not in numbers), len(lacking))
        for number, index in zip(free, lacking, strict=True):
            tx.write(_take(tx.dialect), scope=scope, number=number, lease_id=lease_id, position=index)

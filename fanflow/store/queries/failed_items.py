"""How many items of each run have failed, from the counts on its nodes."""

from collections.abc import Sequence

from sqlalchemy import func, select

from fanflow.store.sql import Statement, among
from fanflow.store.tables import nodes
from fanflow.store.transaction import Transaction

_BY_RUN = Statement(
    select(nodes.c.run_id, func.sum(nodes.c.discarded))
    .where(among(nodes.c.run_id, "ids"), nodes.c.discarded > 0)
    .group_by(nodes.c.run_id)
)


def by_run(tx: Transaction, run_ids: Sequence[str]) -> dict[str, int]:
    return {run_id: int(count) for run_id, count in tx.read(_BY_RUN, ids=run_ids)}

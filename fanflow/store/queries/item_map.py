"""Where in a fan-out the items of each state are, without reading those that completed."""

from collections import Counter
from math import ceil

from sqlalchemy import ColumnElement, Integer, bindparam, func, literal_column, select

from fanflow.reports import Progress
from fanflow.states import StepState
from fanflow.store.queries import nodes as node_queries
from fanflow.store.sql import Statement
from fanflow.store.tables import items
from fanflow.store.transaction import Transaction


def _counts(*conditions: ColumnElement[bool]) -> Statement:
    slice_number = (items.c.position // bindparam("width", type_=Integer())).label("slice_number")
    query = select(slice_number, items.c.state, func.count())
    return Statement(
        query.where(items.c.node_id == bindparam("node"), *conditions).group_by(
            literal_column("slice_number"), items.c.state
        )
    )


_FAILED = _counts(
    items.c.error_kind.is_not(None),
    items.c.state.in_([literal_column("'discarded'"), literal_column("'retrying'")]),
)
_GATED = _counts(items.c.gate.is_not(None), items.c.state == "pending")
_DELEGATED = _counts(items.c.state == "running")


def slices(tx: Transaction, run_id: str, name: str, most: int) -> list[Progress]:
    tx.begin()
    states, _ = node_queries.find(tx, run_id, name)
    node = states.node
    if not node.total:
        return []
    width = ceil(node.total / most)
    counts: list[Counter[str]] = [Counter() for _ in range(ceil(node.total / width))]
    unstarted = {StepState.CANCELLED: node.unclaimed | node.suspects}
    for state, ranges in (unstarted if node.finished else states.derived).items():
        for span in ranges:
            for number in range(span.start // width, (span.stop - 1) // width + 1):
                counts[number][state] += min(span.stop, (number + 1) * width) - max(
                    span.start, number * width
                )
    stored = ((_FAILED, node.discarded + node.retrying), (_GATED, node.gated), (_DELEGATED, node.delegated))
    for statement, expected in stored:
        for number, stored_state, count in tx.read(statement, node=node.id, width=width) if expected else ():
            cancelled = node.finished and stored_state != StepState.DISCARDED
            counts[int(number)][StepState.CANCELLED if cancelled else stored_state] += count
    totals = (min(width, node.total - first) for first in range(0, node.total, width))
    return [
        Progress(total=total, completed=total - count.total(), **count)
        for total, count in zip(totals, counts, strict=True)
    ]

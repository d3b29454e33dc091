"""A run's nodes with their leases, as of one moment."""

from collections import defaultdict
from collections.abc import Iterable

from sqlalchemy import ColumnElement, bindparam, select

from fanflow.store import naming
from fanflow.store.change import THE_RUN, no_such_run
from fanflow.store.mapping import LEASE, NODE
from fanflow.store.queries.item_states import ItemStates
from fanflow.store.rows import Lease, node_id_of
from fanflow.store.sql import Statement, among
from fanflow.store.tables import leases, nodes, runs
from fanflow.store.transaction import Transaction


def _with_leases(which: ColumnElement[bool]) -> Statement:
    joined = runs.outerjoin(nodes, which)
    query = select(runs.c.state, *NODE.columns, *LEASE.columns)
    return Statement(
        query.select_from(joined.outerjoin(leases, leases.c.node_id == nodes.c.id)).where(THE_RUN)
    )


_ALL = _with_leases(nodes.c.run_id == bindparam("run"))
_ONE = _with_leases(nodes.c.id == bindparam("node"))
_NAMES = Statement(select(nodes.c.name).where(among(nodes.c.id, "ids")))
_LEASE_AT = 1 + len(NODE.columns)


def all_nodes(tx: Transaction, run_id: str) -> list[ItemStates]:
    return _load(tx, run_id, _ALL, None)


def find(tx: Transaction, run_id: str, name: str) -> tuple[ItemStates, int | None]:
    """The node of that id, or the fan-out and index of that item."""
    # The whole graph is read only to suggest what was meant.
    found = _load(tx, run_id, _ONE, node_id_of(run_id, naming.split(name)[0])) or all_nodes(tx, run_id)
    _, index = naming.find(run_id, (states.node for states in found), name)
    return found[0], index


def names_taken(tx: Transaction, run_id: str, names: Iterable[str]) -> list[str]:
    return [name for (name,) in tx.read(_NAMES, ids=[node_id_of(run_id, name) for name in names])]


def _load(tx: Transaction, run_id: str, statement: Statement, node_id: int | None) -> list[ItemStates]:
    rows = tx.read(statement, run=run_id, node=node_id)
    if not rows:
        raise no_such_run(tx, run_id)
    held: dict[int, list[Lease]] = defaultdict(list)
    for row in rows:
        if row[_LEASE_AT] is not None:
            held[row[1]].append(LEASE.load(row[_LEASE_AT:]))
    distinct = {row[1]: row[1:_LEASE_AT] for row in rows if row[1] is not None}
    graph = sorted(map(NODE.load, distinct.values()), key=lambda node: node.position)
    return [ItemStates(rows[0][0], node, held[node.id]) for node in graph]

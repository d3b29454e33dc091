"""A run under its lock: the rows that transitions read and edit, written back at the commit."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import Select, bindparam, select

from fanflow.errors import RunNotFound
from fanflow.graph.plan import GRAPH_FORMAT
from fanflow.reports import Event
from fanflow.states import EventType
from fanflow.store import wakeups
from fanflow.store.mapping import LEASE, NODE, RUN, Tracked
from fanflow.store.payloads import Outputs
from fanflow.store.rows import DELETING, Lease, Node, RunRow, node_id_of
from fanflow.store.sql import NOW, Statement, among
from fanflow.store.tables import leases, nodes, runs
from fanflow.store.transaction import Transaction

VISIBLE_RUN = (runs.c.namespace == bindparam("namespace")) & (runs.c.state != DELETING)
KNOWN_FORMAT = runs.c.graph_format <= GRAPH_FORMAT
THE_RUN = (runs.c.id == bindparam("run")) & VISIBLE_RUN

# Node and lease are locked along with the run, since only a locked row is read anew after a wait.
# Each is found by its own key. A join condition would let the planner scan for one of them.
_IS_RUN_OF_NODE = (
    runs.c.id
    == select(nodes.c.run_id).where(nodes.c.id == bindparam("node")).correlate(None).scalar_subquery()
)
_RUN_AND_NODE: Select[Any] = (
    select(NOW, *RUN.columns, *NODE.columns)
    .join_from(runs, nodes, nodes.c.id == bindparam("node"))
    .where(_IS_RUN_OF_NODE, KNOWN_FORMAT, runs.c.state != DELETING)
    .with_for_update()
)
_LOCK_RUN = Statement(select(NOW, *RUN.columns).where(THE_RUN, KNOWN_FORMAT).with_for_update())
_LOCK_RUNS = Statement(
    select(NOW, *RUN.columns).where(among(runs.c.id, "ids"), VISIBLE_RUN, KNOWN_FORMAT).with_for_update()
)
_LOCK_RUN_OF_NODE = Statement(select(runs.c.id).where(_IS_RUN_OF_NODE).with_for_update())
_LOCK_NODE = Statement(_RUN_AND_NODE)
_LOCK_LEASE = Statement(
    _RUN_AND_NODE.add_columns(*LEASE.columns).join(leases, leases.c.id == bindparam("lease"))
)
_NODES_BY_ID = Statement(select(*NODE.columns).where(among(nodes.c.id, "ids")))
_ALL_NODES = Statement(select(*NODE.columns).where(nodes.c.run_id == bindparam("run")))
_LEASES = Statement(select(*LEASE.columns).where(leases.c.node_id == bindparam("node")).with_for_update())

_NODE_AT = 1 + len(RUN.columns)
_LEASE_AT = _NODE_AT + len(NODE.columns)


def no_such_run(tx: Transaction, run_id: str) -> RunNotFound:
    return RunNotFound(
        f"No run has the id {run_id!r} in namespace {tx.namespace!r}. "
        "It may have been purged; `fanflow runs` lists those that are kept."
    )


class Change:
    """A transaction that locks two runs locks the parent first."""

    run: RunRow

    def __init__(self, tx: Transaction, now: float, run_id: str) -> None:
        self.tx = tx
        self.now = now
        self.runs = Tracked(RUN)
        self.nodes = Tracked(NODE)
        self.leases = Tracked(LEASE)
        self.outputs = Outputs(tx, run_id)
        self._has_all_nodes = False
        tx.changes[run_id] = self

    @classmethod
    def of_new_run(cls, tx: Transaction, now: float, run: RunRow) -> "Change":
        change = cls(tx, now, run.id)
        change.runs[run.id] = change.run = run
        change._has_all_nodes = True
        return change

    @classmethod
    def of_run(cls, tx: Transaction, run_id: str) -> "Change":
        change = tx.changes.get(run_id) or cls._lock(tx, _LOCK_RUN, run=run_id)
        if change is None:
            raise no_such_run(tx, run_id)
        return change

    @classmethod
    def of_node(cls, tx: Transaction, node_id: int) -> "Change | None":
        locked = (change for change in tx.changes.values() if node_id in change.nodes)
        return next(locked, None) or cls._lock(tx, _LOCK_NODE, node=node_id)

    @classmethod
    def of_runs(cls, tx: Transaction, run_ids: list[str]) -> "list[Change]":
        """Those that exist."""
        tx.begin()
        return [cls._adopt(tx, row) for row in tx.read(_LOCK_RUNS, ids=run_ids)]

    @classmethod
    def of_lease(
        cls, tx: Transaction, node_id: int, lease_id: int, also: Sequence[int] = ()
    ) -> "Change | None":
        """`also` names other nodes of the run that will be needed, to read them in the same round trip."""
        return cls._lock(tx, _LOCK_LEASE, also, node=node_id, lease=lease_id)

    @classmethod
    def _lock(
        cls, tx: Transaction, statement: Statement, also: Sequence[int] = (), **parameters: Any
    ) -> "Change | None":
        tx.begin()
        if "node" in parameters and not tx.dialect.locks_joins_in_order:
            tx.later(_LOCK_RUN_OF_NODE, **parameters)
        locked = tx.later(statement, **parameters)
        others = tx.read(_NODES_BY_ID, ids=list(also)) if also else ()
        tx.flush()
        if not locked.rows:
            return None
        change = cls._adopt(tx, locked.rows[0])
        for row in others:
            change.nodes.adopt(row)
        return change

    @classmethod
    def _adopt(cls, tx: Transaction, row: Sequence[Any]) -> "Change":
        change: Change = tx.changes.get(row[1]) or cls(tx, row[0], row[1])
        change.runs.adopt(row[1:_NODE_AT])
        change.run = change.runs[row[1]]
        if node := row[_NODE_AT:_LEASE_AT]:
            change.nodes.adopt(node)
        if lease := row[_LEASE_AT:]:
            change.leases.adopt(lease)
        return change

    def successors(self, node: Node) -> list[Node]:
        ids = [node_id_of(self.run.id, name) for name in node.spec.successors]
        if missing := [node_id for node_id in ids if node_id not in self.nodes]:
            for row in self.tx.read(_NODES_BY_ID, ids=missing):
                self.nodes.adopt(row)
        return [self.nodes[node_id] for node_id in ids]

    def all_nodes(self) -> list[Node]:
        """Each after its dependencies."""
        if not self._has_all_nodes:
            self._has_all_nodes = True
            for row in self.tx.read(_ALL_NODES, run=self.run.id):
                self.nodes.adopt(row)
        return sorted(self.nodes.values(), key=lambda node: node.position)

    def leases_of(self, node: Node) -> list[Lease]:
        if not node.leases:
            return []
        for row in self.tx.read(_LEASES, node=node.id):
            self.leases.adopt(row)
        return [lease for lease in self.leases.values() if lease.node_id == node.id]

    def announce(self, kind: EventType, node: Node | None = None, error: BaseException | None = None) -> None:
        event = Event(kind, self.run.id, None if node is None else node.name)
        self.tx.effects.notices.append([(event, error)])

    def announce_items(
        self,
        kind: EventType,
        node: Node,
        attempts: Iterable[tuple[int, int | None]],
        error: BaseException | None = None,
    ) -> None:
        """`attempts` pairs each item's index with its attempt. It is not read before the commit."""
        run_id, fan_out = self.run.id, node.spec.fan_out
        self.tx.effects.notices.append(
            (Event(kind, run_id, node.item_name(index), index if fan_out else None, attempt), error)
            for index, attempt in attempts
        )

    def schedule(self, demand: wakeups.Demand = wakeups.ONE_LANE) -> None:
        """Every transition ends with this, which asks for the lanes and timers that are now needed."""
        wakeups.schedule_run(self.tx.effects, self.run, self.now)
        for node in self.nodes.values():
            wakeups.schedule_node(self.tx.effects, self.run, node, self.now, demand)

    def write(self) -> None:
        self.runs.save(self.tx)
        self.nodes.save(self.tx)
        self.leases.save(self.tx)

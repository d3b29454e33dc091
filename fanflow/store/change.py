"""A run under its lock: the rows that a transition reads and edits, written back when it ends."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import Select, bindparam, select

from fanflow.errors import RunNotFound
from fanflow.graph.plan import GRAPH_FORMAT
from fanflow.reports import Event
from fanflow.states import EventType
from fanflow.store import wakeups
from fanflow.store.mapping import LEASE, NODE, RUN, Tracked
from fanflow.store.rows import DELETING, Lease, Node, RunRow, node_id_of
from fanflow.store.sql import NOW, Statement, among
from fanflow.store.tables import leases, nodes, outputs, runs
from fanflow.store.transaction import Transaction

VISIBLE_RUN = (runs.c.namespace == bindparam("namespace")) & (runs.c.state != DELETING)
KNOWN_FORMAT = runs.c.graph_format <= GRAPH_FORMAT
THE_RUN = (runs.c.id == bindparam("run")) & VISIBLE_RUN

# Node and lease are locked along with the run, since only a locked row is read anew after a wait.
_RUN_AND_NODE: Select[Any] = (
    select(NOW, *RUN.columns, *NODE.columns)
    .join_from(runs, nodes, nodes.c.run_id == runs.c.id)
    .where(nodes.c.id == bindparam("node"), KNOWN_FORMAT)
    .with_for_update()
)
_LOCK_RUN = Statement(select(NOW, *RUN.columns).where(THE_RUN, KNOWN_FORMAT).with_for_update())
_LOCK_NODE = Statement(_RUN_AND_NODE)
_LOCK_LEASE = Statement(
    _RUN_AND_NODE.add_columns(*LEASE.columns).join(
        leases, (leases.c.id == bindparam("lease")) & (leases.c.node_id == nodes.c.id)
    )
)
_NODES_BY_ID = Statement(select(*NODE.columns).where(among(nodes.c.id, "ids")))
_ALL_NODES = Statement(select(*NODE.columns).where(nodes.c.run_id == bindparam("run")))
_LEASES = Statement(select(*LEASE.columns).where(leases.c.node_id == bindparam("node")).with_for_update())
_OUTPUTS = Statement(select(outputs.c.node_id, outputs.c.output).where(among(outputs.c.node_id, "ids")))
_ADD_OUTPUT = Statement(outputs.insert().values(node_id=bindparam("node"), output=bindparam("output")))

_NODE_AT = 1 + len(RUN.columns)
_LEASE_AT = _NODE_AT + len(NODE.columns)


def no_such_run(tx: Transaction, run_id: str) -> RunNotFound:
    return RunNotFound(
        f"No run has the id {run_id!r} in namespace {tx.namespace!r}. "
        "It may have been purged; `fanflow runs` lists those that are kept."
    )


def read_outputs(tx: Transaction, run_id: str, names: Iterable[str]) -> dict[str, str]:
    by_id = {node_id_of(run_id, name): name for name in names}
    rows = tx.peek(_OUTPUTS, ids=list(by_id)) if by_id else []
    return {by_id[node_id]: output for node_id, output in rows}


class Change:
    run: RunRow

    def __init__(self, tx: Transaction, now: float) -> None:
        self.tx = tx
        self.now = now
        self.runs = Tracked(RUN)
        self.nodes = Tracked(NODE)
        self.leases = Tracked(LEASE)
        self.new_outputs: dict[str, str] = {}
        self._has_all_nodes = False

    @classmethod
    def of_new_run(cls, tx: Transaction, now: float, run: RunRow) -> "Change":
        change = cls(tx, now)
        change.runs[run.id] = change.run = run
        change._has_all_nodes = True
        return change

    @classmethod
    def of_run(cls, tx: Transaction, run_id: str) -> "Change":
        change = cls._lock(tx, _LOCK_RUN, run=run_id)
        if change is None:
            raise no_such_run(tx, run_id)
        return change

    @classmethod
    def of_node(cls, tx: Transaction, node_id: int) -> "Change | None":
        return cls._lock(tx, _LOCK_NODE, node=node_id)

    @classmethod
    def of_lease(cls, tx: Transaction, node_id: int, lease_id: int) -> "Change | None":
        return cls._lock(tx, _LOCK_LEASE, node=node_id, lease=lease_id)

    @classmethod
    def _lock(cls, tx: Transaction, statement: Statement, **parameters: Any) -> "Change | None":
        tx.begin()
        for row in tx.read(statement, **parameters):
            change = cls(tx, row[0])
            change.runs.adopt(row[1:_NODE_AT])
            change.run = change.runs[row[1]]
            if node := row[_NODE_AT:_LEASE_AT]:
                change.nodes.adopt(node)
            if lease := row[_LEASE_AT:]:
                change.leases.adopt(lease)
            return change
        return None

    def successors(self, node: Node) -> list[Node]:
        ids = [node_id_of(self.run.id, name) for name in node.successor_names]
        if missing := [node_id for node_id in ids if node_id not in self.nodes]:
            for row in self.tx.peek(_NODES_BY_ID, ids=missing):
                self.nodes.adopt(row)
        return [self.nodes[node_id] for node_id in ids]

    def all_nodes(self) -> list[Node]:
        """Each after its dependencies."""
        if not self._has_all_nodes:
            self._has_all_nodes = True
            for row in self.tx.peek(_ALL_NODES, run=self.run.id):
                self.nodes.adopt(row)
        return sorted(self.nodes.values(), key=lambda node: node.position)

    def leases_of(self, node: Node) -> list[Lease]:
        if not node.leases:
            return []
        for row in self.tx.peek(_LEASES, node=node.id):
            self.leases.adopt(row)
        return [lease for lease in self.leases.values() if lease.node_id == node.id]

    def outputs_of(self, names: Iterable[str]) -> dict[str, str]:
        stored = (name for name in names if name not in self.new_outputs)
        return read_outputs(self.tx, self.run.id, stored) | self.new_outputs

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
        """`attempts` pairs each item's index with its attempt."""
        run_id = self.run.id
        self.tx.effects.notices.append(
            (Event(kind, run_id, node.item_name(index), index if node.fan_out else None, attempt), error)
            for index, attempt in attempts
        )

    def save(self, demand: wakeups.Demand = wakeups.ONE_LANE) -> None:
        for node in self.nodes.values():
            wakeups.schedule(self.tx.effects, self.run, node, self.now, demand)
        self.runs.save(self.tx)
        self.nodes.save(self.tx)
        self.leases.save(self.tx)
        for name, output in self.new_outputs.items():
            self.tx.write(_ADD_OUTPUT, node=node_id_of(self.run.id, name), output=output)

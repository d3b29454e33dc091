"""Items that a limit has turned away. They wait at a gate, one for each node and key, holding nothing."""

from collections import Counter

from sqlalchemy import Integer, bindparam, delete, func, null, select, update

from fanflow.store.change import Change
from fanflow.store.ranges import NOTHING, Ranges
from fanflow.store.report import Deferral, Report
from fanflow.store.rows import Lease, Node
from fanflow.store.sql import Statement, among
from fanflow.store.tables import gates, items, permits
from fanflow.store.transaction import Transaction
from fanflow.store.transitions.leasing import OF_NODE, THESE_ITEMS

# A freed permit opens a gate. The timer is only for when that is lost, so a long line looks rarely.
_RECHECK, _RECHECK_PER_GATE, _LONGEST_RECHECK = 1.0, 0.05, 60.0

_MOST = bindparam("most", type_=Integer())
_GATES_OF_NODE = gates.c.node_id == bindparam("node")
_THE_GATE = _GATES_OF_NODE & (gates.c.id == bindparam("gate"))
_OF_SCOPE = gates.c.scope == bindparam("scope")

_FIRST_DUE = Statement(
    select(gates.c.id, gates.c.due_at).where(_GATES_OF_NODE).order_by(gates.c.due_at).limit(1)
)
_LONGEST_WAITING = Statement(
    select(gates.c.node_id, gates.c.id)
    .where(_OF_SCOPE, gates.c.due_at > bindparam("now"))
    .order_by(gates.c.since)
    .limit(_MOST)
)
_IN_LINE = Statement(
    select(func.count()).select_from(
        select(gates.c.id).where(_OF_SCOPE).limit(int(_LONGEST_RECHECK / _RECHECK_PER_GATE)).subquery()
    )
)
_SET_DUE = Statement(update(gates).where(_THE_GATE).values(due_at=bindparam("due")))
_SEND_TO_BACK = Statement(
    update(gates).where(_THE_GATE).values(due_at=bindparam("now"), since=bindparam("now"))
)
_REMOVE = Statement(delete(gates).where(_THE_GATE))
_REMOVE_ALL = Statement(delete(gates).where(_GATES_OF_NODE))
_SET_GATE = Statement(update(items).where(THESE_ITEMS).values(gate=bindparam("gate")))
_AT_GATE = Statement(
    select(items.c.position)
    .where(OF_NODE, items.c.gate == bindparam("gate"))
    .order_by(items.c.position)
    .limit(_MOST)
)
_AT_ANY_GATE = OF_NODE & items.c.gate.is_not(None)
_ALL_GATED = Statement(select(items.c.position).where(_AT_ANY_GATE))
_UNGATE_ALL = Statement(update(items).where(_AT_ANY_GATE).values(gate=null()))
_PERMITS_TAKEN = Statement(select(func.count()).where(permits.c.scope == bindparam("scope")))
_RETURN_PERMITS = Statement(
    delete(permits).where(permits.c.lease_id == bindparam("lease"), among(permits.c.position, "indexes"))
)


def record(change: Change, node: Node, lease: Lease, report: Report) -> Ranges:
    """Apply what a report says of limits, and return the items that now wait at gates."""
    if report.permits:
        change.tx.write(_RETURN_PERMITS, lease=lease.id, indexes=list(report.permits))
    gated = NOTHING
    for scope, deferral in report.deferred.items():
        if waiting := (Ranges.of(deferral.indexes) & lease.held).below(node.stop_index):
            # A suspect has a gate of its own, so that it still runs alone.
            _defer(change, node, -scope if lease.alone else scope, waiting, deferral)
            gated |= waiting
    for scope, freed in Counter(report.permits.values()).items():
        if scope not in report.deferred or report.deferred[scope].concurrency:
            _pass_permits_on(change, node, scope, freed)
    if gated or report.permits:
        _note_first_due(change, node)
    return gated


def first_due(change: Change, node: Node) -> int:
    return int(change.tx.read(_FIRST_DUE, node=node.id)[0][0])


def is_for_suspects(gate: int) -> bool:
    return gate < 0


def take(change: Change, node: Node, gate: int, most: int) -> Ranges:
    found = [index for (index,) in change.tx.read(_AT_GATE, node=node.id, gate=gate, most=most + 1)]
    change.tx.write(_SET_GATE, node=node.id, indexes=found[:most], gate=None)
    change.tx.write(_SEND_TO_BACK if found[most:] else _REMOVE, node=node.id, gate=gate, now=change.now)
    node.gated -= len(found[:most])
    _note_first_due(change, node)
    return Ranges.of(found[:most])


def remove(change: Change, node: Node) -> None:
    """Take an ending node out of the line. Its items are left as they are, since they may be many."""
    if node.gate_at is not None:
        change.tx.write(_REMOVE_ALL, node=node.id)
        node.gate_at = None


def dissolve(change: Change, node: Node) -> None:
    """All of a node's gated items become unclaimed."""
    remove(change, node)
    if node.gated:
        node.unclaimed |= Ranges.of(index for (index,) in change.tx.read(_ALL_GATED, node=node.id))
        change.tx.write(_UNGATE_ALL, node=node.id)
        node.gated = 0


def open_gate(tx: Transaction, node_id: int, gate: int) -> None:
    if change := Change.of_node(tx, node_id):
        tx.write(_SET_DUE, node=node_id, gate=gate, due=change.now)
        _note_first_due(change, change.nodes[node_id])
        change.schedule()


def _defer(change: Change, node: Node, gate: int, waiting: Ranges, deferral: Deferral) -> None:
    tx, scope, wait = change.tx, abs(gate), deferral.retry_in
    # A permit may have been freed since the refusal, when there was no gate to open.
    if deferral.concurrency and tx.read(_PERMITS_TAKEN, scope=scope)[0][0] >= deferral.concurrency:
        wait = _RECHECK + _RECHECK_PER_GATE * tx.read(_IN_LINE, scope=scope)[0][0]
    tx.write(_SET_GATE, node=node.id, indexes=list(waiting.indexes()), gate=gate)
    node.gated += len(waiting)
    due_at = change.now + wait
    if not tx.count(_SET_DUE, node=node.id, gate=gate, due=due_at):
        tx.insert(
            gates, [{"node_id": node.id, "id": gate, "scope": scope, "since": change.now, "due_at": due_at}]
        )


def _pass_permits_on(change: Change, node: Node, scope: int, freed: int) -> None:
    for node_id, gate in change.tx.read(_LONGEST_WAITING, scope=scope, now=change.now, most=freed):
        if node_id == node.id:
            change.tx.write(_SET_DUE, node=node_id, gate=gate, due=change.now)
        else:
            change.tx.effects.gates_to_open.append((node_id, gate))


def _note_first_due(change: Change, node: Node) -> None:
    node.gate_at = next((due_at for _, due_at in change.tx.read(_FIRST_DUE, node=node.id)), None)

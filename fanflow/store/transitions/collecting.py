"""Ending a fan-out whose items are all complete."""

from sqlalchemy import bindparam, select

from fanflow.store.change import Change
from fanflow.store.rows import Node
from fanflow.store.sql import Statement
from fanflow.store.tables import items
from fanflow.store.transaction import Transaction
from fanflow.store.transitions import deadlines, lifecycle

_OUTPUTS = Statement(
    select(items.c.output).where(items.c.node_id == bindparam("node")).order_by(items.c.position)
)


def settle(tx: Transaction, node_id: int) -> None:
    """Collect the outputs in order if they are all there. Safe to call early, late or twice."""
    if change := Change.of_node(tx, node_id):
        collect(change, change.nodes[node_id])
        change.save()


def collect(change: Change, node: Node) -> None:
    deadlines.enforce(change)
    if node.collectable and node.is_action:
        lifecycle.complete(change, node, "null")
    elif node.collectable:
        outputs = ",".join([output for (output,) in change.tx.read(_OUTPUTS, node=node.id)])
        lifecycle.complete(change, node, f"[{outputs}]")

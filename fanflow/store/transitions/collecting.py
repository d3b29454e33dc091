"""Ending a fan-out whose items are all complete."""

from fanflow.store import payloads
from fanflow.store.change import Change
from fanflow.store.rows import Node, Phase
from fanflow.store.transaction import Transaction
from fanflow.store.transitions import deadlines, lifecycle


def settle(tx: Transaction, node_id: int) -> None:
    """Collect the outputs in order if they are all there. Safe to call early, late or twice."""
    if change := Change.of_node(tx, node_id):
        deadlines.enforce(change)
        collect(change, change.nodes[node_id])
        change.schedule()


def collect(change: Change, node: Node) -> None:
    if not node.collectable:
        return
    spec, output = node.spec, None
    if spec.is_action and not spec.tolerates:
        output = "null"
    elif spec.collects:
        output = payloads.collect(change.tx, node, 0, node.collected_count)
        if spec.tolerates:
            lifecycle.refuse_if_oversized(change, node, len(output.encode()))
    if node.phase == Phase.OPEN:
        lifecycle.complete(change, node, output)

"""Storing a generator's list a page at a time, out of sight until the generator has ended."""

from collections.abc import Sequence

from fanflow.errors import TooManyItems
from fanflow.store import payloads
from fanflow.store.change import Change
from fanflow.store.rows import Node, Phase
from fanflow.store.transaction import Transaction
from fanflow.store.transitions import lifecycle


def add_page(tx: Transaction, node_id: int, lease_id: int, page: int, elements: Sequence[str]) -> bool:
    """Return whether the generator is still wanted. Page 0 wipes what an earlier attempt left."""
    change = Change.of_lease(tx, node_id, lease_id)
    if change is None:
        return False
    node = change.nodes[node_id]
    if page == 0:
        change.outputs.delete(node)
    change.outputs.add_page(node, page, f"[{','.join(elements)}]")
    for successor in change.successors(node):
        if successor.spec.fan_out and _lists(change, successor, node):
            _stage(change, successor, page, elements)
    change.schedule()
    return node.phase == Phase.OPEN


def _lists(change: Change, fan_out: Node, generator: Node) -> bool:
    source = payloads.source_of(change.tx, fan_out)
    return source.get("node") == generator.name and "path" not in source


def _stage(change: Change, fan_out: Node, page: int, elements: Sequence[str]) -> None:
    """Writing its items now spares the run one long transaction when the generator ends."""
    if fan_out.phase != Phase.WAITING or page == 0:
        lifecycle.unstage(change, fan_out)
        fan_out.staged = 0 if fan_out.phase == Phase.WAITING else None
    if fan_out.staged is not None:
        try:
            lifecycle.add_items(change, fan_out, fan_out.staged, elements)
            fan_out.staged += len(elements)
        except TooManyItems as error:
            lifecycle.unstage(change, fan_out)
            lifecycle.refuse(change, fan_out, error)

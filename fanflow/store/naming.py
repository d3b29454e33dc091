"""Finding a node or an item from the id that a user gives."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from fanflow.errors import UnknownNode
from fanflow.store.rows import Node

_ITEM = re.compile(r"(.+)\[([0-9]{1,18})\]", re.DOTALL)


def split(name: str) -> tuple[str, int | None]:
    if not isinstance(name, str):
        raise UnknownNode(
            f"A node is named by its id, as text such as 'process' or 'process[3]', not by {name!r:.60}."
        )
    match = _ITEM.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, None)


def find(run_id: str, graph: Iterable[Node], name: str) -> tuple[Node, int | None]:
    by_name = {node.name: node for node in graph}
    node_name, index = split(name)
    node = by_name.get(node_name)
    if node is None:
        hint = "".join(f" The closest is {close!r}." for close in get_close_matches(node_name, by_name, 1))
        raise UnknownNode(f"Run {run_id} has no node {name!r}.{hint} `fanflow steps {run_id}` lists them.")
    if index is not None and not (node.spec.fan_out and (node.total is None or index < node.total)):
        has = f"{node.total:,} items, counted from 0" if node.spec.fan_out else "no items, being a plain step"
        raise UnknownNode(f"Run {run_id} has no item {name!r}: {node_name} has {has}.")
    return node, index

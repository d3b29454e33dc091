"""How nodes open and end, and how that ends a run. The transitions are made of these."""

from collections import deque
from collections.abc import Iterable, Sequence

from pydantic_core import from_json
from sqlalchemy import bindparam, select

from fanflow.errors import FanflowError, InvalidValue, PayloadTooLarge, TooManyItems
from fanflow.graph.references import nodes_in, resolve, split_items
from fanflow.states import ErrorKind, EventType, RunState
from fanflow.store.change import Change
from fanflow.store.ranges import Ranges
from fanflow.store.rows import Node, Phase, storable
from fanflow.store.sql import Statement
from fanflow.store.tables import nodes
from fanflow.store.transitions import leasing

LONGEST_ERROR = 8_000
_ITEMS_PER_INSERT = 20_000
_SOURCE = Statement(select(nodes.c.source).where(nodes.c.id == bindparam("node")))


def release(change: Change, ready: Iterable[Node]) -> None:
    """Open nodes whose dependencies are complete, and those behind any that has nothing to do."""
    waiting = deque(ready)
    while waiting:
        node = waiting.popleft()
        if node.phase != Phase.WAITING:
            continue
        try:
            _open(change, node, _items_of(change, node) if node.fan_out else [None])
        except (TooManyItems, InvalidValue) as error:
            refuse(change, node, error)
        if node.total == 0:
            waiting.extend(_complete(change, node, "null" if node.is_action else "[]"))


def complete(change: Change, node: Node, output: str) -> None:
    release(change, _complete(change, node, output))


def refuse(change: Change, node: Node, error: FanflowError) -> None:
    """Discard a fan-out for a fault of its own rather than of an item."""
    node.error = storable(f"{type(error).__name__}: {error}", LONGEST_ERROR)
    node.error_kind = ErrorKind.PERMANENT
    discard(change, node, error)


def refuse_if_oversized(change: Change, node: Node) -> None:
    limit = change.run.output_bytes
    # `output_size` counts a comma or the closing bracket after each item, but not the opening one.
    if limit is not None and node.output_size >= limit and node.phase == Phase.OPEN:
        message = (
            f"the outputs of {node.name} come to more than output_bytes ({limit:,}). "
            "Return less from each item, such as a key to data stored elsewhere, or raise the limit."
        )
        refuse(change, node, PayloadTooLarge(message))


def discard(change: Change, node: Node, error: BaseException | None = None) -> None:
    """End a node whose `error` and `error_kind` are set. A plain step's item has announced it."""
    close(change, node, Phase.DISCARDED)
    if node.fan_out:
        change.announce(EventType.DISCARDED, node, error)
    if not is_tolerated(change, node):
        fail_run(change, node)
        return
    behind = deque(change.successors(node))
    while behind:
        if not (successor := behind.popleft()).finished:
            cancel(change, successor)
            behind.extend(change.successors(successor))
    end_if_done(change)


def is_tolerated(change: Change, node: Node) -> bool:
    successors = change.successors(node)
    return bool(successors) and all(successor.cancels_branch for successor in successors)


def cancel(change: Change, node: Node) -> None:
    close(change, node, Phase.CANCELLED)
    change.announce(EventType.CANCELLED, node)


def close(change: Change, node: Node, phase: Phase) -> None:
    leasing.revoke_all(change, node)
    node.phase, node.finished_at = phase, change.now
    change.run.unfinished_nodes -= 1
    if node.in_result and phase != Phase.COMPLETED:
        change.run.lacks_result = True


def fail_run(change: Change, culprit: Node) -> None:
    run = change.run
    run.failed_node, run.error_kind = culprit.name, culprit.error_kind
    run.error = f"{culprit.name} failed: {culprit.error}"
    end_run(change, RunState.FAILED)


def end_run(change: Change, state: RunState) -> None:
    run = change.run
    if run.unfinished_nodes:
        for node in change.all_nodes():
            if not node.finished:
                cancel(change, node)
    run.state, run.finished_at, run.due_at = state, change.now, change.now + run.retention
    change.announce(EventType(state))
    change.tx.effects.ended_runs.append(run.id)


def end_if_done(change: Change) -> None:
    if change.run.unfinished_nodes:
        return
    if change.run.lacks_result:
        fail_run(change, _why_no_result(change))
    else:
        end_run(change, RunState.COMPLETED)


def _why_no_result(change: Change) -> Node:
    leading_to_result: dict[str, Node] = {}
    for node in reversed(change.all_nodes()):
        if node.in_result or any(name in leading_to_result for name in node.successor_names):
            leading_to_result[node.name] = node
    return next(node for node in reversed(leading_to_result.values()) if node.phase == Phase.DISCARDED)


def _items_of(change: Change, node: Node) -> list[str]:
    if node.id in change.nodes.fixed:
        source = from_json(change.nodes.fixed[node.id]["source"])
    else:
        source = from_json(change.tx.peek(_SOURCE, node=node.id)[0][0])
    inputs = split_items(resolve(source, change.outputs_of(nodes_in(source))))
    if len(inputs) > change.run.max_items:
        raise TooManyItems(
            f"{node.name} has {len(inputs):,} items, more than max_items ({change.run.max_items:,}). "
            "Give each item more of the work, or raise the limit."
        )
    return inputs


def _open(change: Change, node: Node, inputs: Sequence[str | None]) -> None:
    for first in range(0, len(inputs), _ITEMS_PER_INSERT):
        page = inputs[first : first + _ITEMS_PER_INSERT]
        change.tx.queue(change.tx.dialect.add_items(node.id, first, page))
    node.phase, node.total = Phase.OPEN, len(inputs)
    node.unclaimed = Ranges().plus(range(len(inputs)))
    if node.fan_out:
        change.announce(EventType.EXPANDED, node)


def _complete(change: Change, node: Node, output: str) -> list[Node]:
    close(change, node, Phase.COMPLETED)
    change.new_outputs[node.name] = output
    if node.fan_out:
        change.announce(EventType.COMPLETED, node)
    successors = change.successors(node)
    for successor in successors:
        successor.blockers -= 1
    end_if_done(change)
    return [successor for successor in successors if not successor.blockers]

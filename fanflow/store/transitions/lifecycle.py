"""How nodes open and end, and how that ends a run. The transitions are made of these."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, fields

from sqlalchemy import bindparam, delete, select

from fanflow.errors import InvalidValue, PayloadTooLarge, TooManyItems
from fanflow.graph.references import nodes_in, resolve, split_items
from fanflow.states import ErrorKind, EventType, RunState
from fanflow.store import payloads
from fanflow.store.change import Change
from fanflow.store.ranges import Ranges
from fanflow.store.rows import Node, Phase, storable
from fanflow.store.sql import Statement
from fanflow.store.tables import items, signals
from fanflow.store.transitions import gates, leasing

LONGEST_ERROR = 8_000
_ITEMS_PER_INSERT = 20_000
_UNOPENED = {field.name: field.default for field in fields(Node) if field.default is not MISSING}
_DELETE_ITEMS = Statement(delete(items).where(items.c.node_id == bindparam("node")))
_SIGNAL = Statement(
    select(signals.c.value).where(signals.c.run_id == bindparam("run"), signals.c.name == bindparam("name"))
)


def release(change: Change, ready: Iterable[Node]) -> None:
    """Open nodes whose dependencies are complete, and those behind any that has nothing to do."""
    waiting = deque(ready)
    while waiting:
        node = waiting.popleft()
        if node.phase == Phase.WAITING and not node.spec.at_end:
            try:
                output = _open(change, node)
            except (TooManyItems, InvalidValue) as error:
                refuse(change, node, error)
                continue
            if output is not None:
                waiting.extend(_complete(change, node, output))


def complete(change: Change, node: Node, output: str | None) -> None:
    """`output` is None for one that is stored in pages, or left with the items."""
    release(change, _complete(change, node, output))


def add_items(change: Change, node: Node, first: int, inputs: Sequence[str]) -> None:
    if (count := first + len(inputs)) > change.run.max_items:
        raise TooManyItems(
            f"{node.name} has {count:,} items or more, past max_items ({change.run.max_items:,}). "
            "Give each item more of the work, or raise the limit."
        )
    for start in range(0, len(inputs), _ITEMS_PER_INSERT):
        page = inputs[start : start + _ITEMS_PER_INSERT]
        change.tx.run(change.tx.dialect.add_items(node.id, first + start, page))


def unstage(change: Change, node: Node) -> None:
    if node.staged:
        change.tx.write(_DELETE_ITEMS, node=node.id)
    node.staged = None


def reset(change: Change, node: Node) -> None:
    """Forget all that a node, which no lease holds, has done."""
    change.tx.write(_DELETE_ITEMS, node=node.id)
    change.outputs.delete(node)
    for name, value in _UNOPENED.items():
        setattr(node, name, value)


def refuse(change: Change, node: Node, error: Exception, kind: ErrorKind = ErrorKind.PERMANENT) -> None:
    """Discard a node for a fault of its own rather than of an item."""
    node.error, node.error_kind = storable(f"{type(error).__name__}: {error}", LONGEST_ERROR), kind
    discard(change, node, error)


def refuse_if_oversized(change: Change, node: Node, size: int) -> None:
    if node.phase != Phase.OPEN or not node.spec.collects:
        return
    try:
        if (limit := change.run.output_bytes) is not None and size > limit:
            raise PayloadTooLarge(
                f"the outputs of {node.name} come to more than output_bytes ({limit:,}). "
                "Return less from each item, take them as an Iterable, or raise the limit."
            )
        change.tx.dialect.check_size(f"the output of {node.name}", size)
    except PayloadTooLarge as error:
        refuse(change, node, error)


def discard(change: Change, node: Node, error: BaseException | None = None) -> None:
    """End a node whose `error` and `error_kind` are set."""
    close(change, node, Phase.DISCARDED)
    _announce_unless_item_did(change, node, EventType.DISCARDED, error)
    if node.spec.at_end:
        return
    if not is_tolerated(change, node):
        fail_run(change, node)
        return
    behind = deque(_followers(change, node))
    while behind:
        if not (successor := behind.popleft()).finished:
            cancel(change, successor)
            behind.extend(_followers(change, successor))
    end_if_done(change)


def is_tolerated(change: Change, node: Node) -> bool:
    followers = _followers(change, node)
    return bool(followers) and all(each.spec.on_dep_failure == "cancel_branch" for each in followers)


def cancel(change: Change, node: Node) -> None:
    close(change, node, Phase.CANCELLED)
    change.announce(EventType.CANCELLED, node)


def close(change: Change, node: Node, phase: Phase) -> None:
    run = change.run
    leasing.revoke_all(change, node)
    gates.remove(change, node)
    node.phase, node.finished_at = phase, change.now
    if node.spec.at_end:
        run.unfinished_endings -= 1
        change.tx.effects.ended_runs.append(run.id)
    else:
        run.unfinished_nodes -= 1
    if node.delegated:
        run.owes_children = True
    if node.spec.in_result and phase != Phase.COMPLETED:
        run.lacks_result = True


def fail_run(change: Change, culprit: Node) -> None:
    run = change.run
    run.failed_node, run.error_kind = culprit.name, culprit.error_kind
    run.error = f"{culprit.name} failed: {culprit.error}"
    end_run(change, RunState.FAILED)


def end_run(change: Change, state: RunState) -> None:
    run = change.run
    graph = change.all_nodes() if run.unfinished_nodes or run.has_endings else []
    for node in graph:
        if not (node.finished or node.spec.at_end):
            cancel(change, node)
    run.state, run.finished_at, run.owes_parent = state, change.now, run.parent_run is not None
    change.announce(EventType(state))
    # Hardly anyone waits on a child, and one who does finds out by polling.
    if run.parent_run is None:
        change.tx.effects.ended_runs.append(run.id)
    for node in graph:
        if node.spec.at_end:
            run_ending(change, node)


def run_ending(change: Change, node: Node) -> None:
    """Start an `at_end` node afresh, or skip it if it is not for this ending or lacks an input."""
    if change.run.state in node.spec.at_end and not node.blockers:
        if node.phase == Phase.OPEN:
            close(change, node, Phase.CANCELLED)
        reset(change, node)
        change.run.unfinished_endings += 1
        _open(change, node)
    elif node.phase == Phase.WAITING:
        node.phase, node.finished_at = Phase.CANCELLED, change.now


def end_if_done(change: Change) -> None:
    if change.run.unfinished_nodes or change.run.finished_at is not None:
        return
    if change.run.lacks_result:
        fail_run(change, _why_no_result(change))
    else:
        end_run(change, RunState.COMPLETED)


def _followers(change: Change, node: Node) -> list[Node]:
    return [successor for successor in change.successors(node) if not successor.spec.at_end]


def _why_no_result(change: Change) -> Node:
    leading_to_result: dict[str, Node] = {}
    for node in reversed(change.all_nodes()):
        if node.spec.in_result or any(name in leading_to_result for name in node.spec.successors):
            leading_to_result[node.name] = node
    return next(node for node in reversed(leading_to_result.values()) if node.phase == Phase.DISCARDED)


def _open(change: Change, node: Node) -> str | None:
    """Returns the node's output if there is nothing to wait for."""
    spec = node.spec
    if node.is_wait:
        node.phase, node.started_at = Phase.OPEN, change.now
        node.retry_at = None if spec.timeout is None else change.now + spec.timeout
        signalled = change.tx.read(_SIGNAL, run=change.run.id, name=node.step) if spec.kind == "wait" else ()
        return next((value for (value,) in signalled), None)
    if not spec.fan_out:
        change.tx.insert(items, [{"node_id": node.id, "position": 0}])
        total = 1
    elif node.staged is not None:
        total = node.staged
    else:
        source = payloads.source_of(change.tx, node)
        inputs = split_items(resolve(source, change.outputs.read(nodes_in(source))))
        add_items(change, node, 0, inputs)
        total = len(inputs)
    node.phase, node.total, node.unclaimed = Phase.OPEN, total, Ranges.of(range(total))
    if spec.fan_out:
        change.announce(EventType.EXPANDED, node)
    return None if total else "null" if spec.is_action and not spec.tolerates else "[]"


def _complete(change: Change, node: Node, output: str | None) -> list[Node]:
    close(change, node, Phase.COMPLETED)
    if output is not None:
        change.outputs.add(node, output)
    _announce_unless_item_did(change, node, EventType.COMPLETED)
    successors = change.successors(node)
    for successor in successors:
        successor.blockers -= 1
    end_if_done(change)
    return [successor for successor in successors if not successor.blockers]


def _announce_unless_item_did(
    change: Change, node: Node, kind: EventType, error: BaseException | None = None
) -> None:
    if node.spec.fan_out or node.is_wait:
        change.announce(kind, node, error)

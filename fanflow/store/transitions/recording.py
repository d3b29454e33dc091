"""Writing down how attempts ended, and what that means for their node."""

from dataclasses import replace
from math import floor, inf

from sqlalchemy import bindparam, update

from fanflow.states import EventType, StepState
from fanflow.store.change import Change
from fanflow.store.dialects.base import THE_ITEM, parameters_for
from fanflow.store.report import Completions, Failure
from fanflow.store.rows import Node, Phase, storable
from fanflow.store.sql import Statement
from fanflow.store.tables import items
from fanflow.store.transitions import gates, leasing, lifecycle

_LONGEST_TRACEBACK = 32_000
_FAIL_ITEM = Statement(
    update(items)
    .where(THE_ITEM)
    .values(
        attempts=items.c.attempts + bindparam("started"), failures=items.c.failures + bindparam("started")
    )
    .values(postponements=items.c.postponements + bindparam("postponed"))
    .values(parameters_for(items, ("state", "started_at", "finished_at", "retry_at", "output")))
    .values(parameters_for(items, ("error", "error_kind", "error_type", "traceback")))
)


def record_outputs(change: Change, node: Node, done: Completions) -> None:
    if not done.indexes:
        return
    spec = node.spec
    # A plain node's output is kept once, as the node's.
    change.tx.run(
        change.tx.dialect.complete_items(node.id, done if spec.fan_out else replace(done, outputs=[None]))
    )
    node.completed += len(done.indexes)
    if spec.fan_out and not spec.is_action:
        node.output_size += len(",".join(done.outputs).encode()) + 1
    change.announce_items(EventType.COMPLETED, node, zip(done.indexes, done.attempts, strict=True))


def record_failure(change: Change, node: Node, failure: Failure) -> None:
    """Put an item, which nothing holds any more, into backoff or discard it."""
    index = failure.index
    error = storable(f"{failure.type}: {failure.message}".removesuffix(": "), lifecycle.LONGEST_ERROR)
    retry_at = None if failure.retry_in is None else change.now + failure.retry_in
    change.tx.write(
        _FAIL_ITEM,
        node=node.id,
        index=index,
        started=int(not failure.postponed),
        postponed=int(failure.postponed),
        state=(StepState.DISCARDED if retry_at is None else StepState.RETRYING).value,
        started_at=failure.started_at,
        finished_at=change.now if retry_at is None else None,
        retry_at=retry_at,
        output=failure.details,
        error=error,
        error_kind=failure.kind.value,
        error_type=failure.type,
        traceback=failure.traceback and storable(failure.traceback, _LONGEST_TRACEBACK),
    )
    if retry_at is None:
        change.announce_items(EventType.DISCARDED, node, [(index, failure.attempt)], failure.exception)
        _count_discard(change, node, failure, error)
    else:
        change.announce_items(EventType.RETRYING, node, [(index, failure.attempt)])
        node.retrying += 1
        node.retry_at = min(retry_at, node.retry_at or retry_at)
        if node.stop_index is not None and index > node.stop_index:
            leasing.end_backoffs(change, node, first=node.stop_index)


def record_halt(change: Change, node: Node, index: int) -> None:
    node.halt_index = min(index, index if node.halt_index is None else node.halt_index)
    _stop_at(change, node, index)


def conclude(change: Change, node: Node) -> None:
    """Discard an open node if what has been recorded calls for it."""
    if node.phase == Phase.OPEN and node.error and (node.spec.on_item_failure != "drain" or node.drained):
        lifecycle.discard(change, node)
    # `output_size` has a comma or the closing bracket for each item, but not the opening one.
    lifecycle.refuse_if_oversized(change, node, node.output_size + bool(node.output_size))


def _count_discard(change: Change, node: Node, failure: Failure, error: str) -> None:
    spec = node.spec
    node.discarded += 1
    allowed = _allowed_failures(node)
    fails = node.discarded > allowed
    if fails and (node.error is None or failure.index < (node.stop_index or 0)):
        node.error_kind = failure.kind
        node.error = f"{node.item_name(failure.index)}: {error}" if spec.fan_out else error
        if spec.tolerates:
            node.error += f" (more than the {allowed} failed items that it tolerates)"
    if spec.on_item_failure == "drain" if fails else spec.stops_on_failure:
        _stop_at(change, node, failure.index)


def _allowed_failures(node: Node) -> float:
    spec = node.spec
    if not spec.tolerates:
        return 0
    # Rounded first, since 0.29 * 100 is just under 29.
    by_ratio = (
        inf if spec.max_failure_ratio is None else floor(round(spec.max_failure_ratio * (node.total or 0), 6))
    )
    return min(by_ratio, inf if spec.max_failures is None else spec.max_failures)


def _stop_at(change: Change, node: Node, index: int) -> None:
    if node.stop_index is None or index < node.stop_index:
        node.stop_index = index
        leasing.end_backoffs(change, node, first=index)
        gates.dissolve(change, node)

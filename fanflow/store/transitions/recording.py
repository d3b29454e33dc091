"""Writing down how attempts ended, and what that means for their node."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import bindparam, update

from fanflow.states import ErrorKind, EventType, StepState
from fanflow.store.change import Change
from fanflow.store.dialects.base import THE_ITEM, parameters_for
from fanflow.store.ranges import only
from fanflow.store.rows import Lease, Node, Phase, storable
from fanflow.store.sql import Statement
from fanflow.store.tables import items
from fanflow.store.transitions import leasing, lifecycle

_LONGEST_TRACEBACK = 32_000
_FAIL_ITEM = Statement(
    update(items)
    .where(THE_ITEM)
    .values(attempts=items.c.attempts + 1, failures=items.c.failures + bindparam("charge"))
    .values(parameters_for(items, ("state", "started_at", "finished_at", "retry_at")))
    .values(parameters_for(items, ("error", "error_kind", "error_type", "traceback")))
)


@dataclass(frozen=True, slots=True)
class Failure:
    exception: BaseException
    kind: ErrorKind
    message: str
    traceback: str | None = None
    retry_in: float | None = None
    """None when the item is to be discarded."""


@dataclass(frozen=True, slots=True)
class Report:
    """All that has happened to a claim so far. Sending it twice does no harm."""

    sequence: int
    first: int
    attempts: Sequence[int]
    """The attempt that each item of the claim is on."""
    outputs: Sequence[str]
    times: Sequence[float]
    """The start of each item that has started, and then the time of the report."""
    failure: Failure | None = None
    """Of the item after the last output."""


def record_outputs(change: Change, node: Node, lease: Lease, report: Report) -> None:
    """Complete the items that the lease still holds and the report has outputs for."""
    known = lease.start - report.first
    outputs = report.outputs[known:]
    done = range(lease.start, lease.start + len(outputs))
    if not done:
        return
    # A plain step's output is kept once, as its node's.
    kept: Sequence[str | None] = outputs if node.fan_out else [None]
    change.tx.queue(change.tx.dialect.complete_items(node.id, done.start, kept, report.times[known:]))
    node.completed += len(done)
    if node.fan_out and not node.is_action:
        node.output_size += len(",".join(outputs).encode()) + 1
    lease.start = done.stop
    started = range(done.start + 1, report.first + len(report.times) - 1)
    change.announce_items(EventType.STARTED, node, zip(started, report.attempts[known + 1 :], strict=False))
    change.announce_items(EventType.COMPLETED, node, zip(done, report.attempts[known:], strict=False))


def record_failure(
    change: Change, node: Node, index: int, attempt: int, failure: Failure, times: Sequence[float]
) -> None:
    """Put an item, which no lease holds any more, into backoff or discard it."""
    error_type = type(failure.exception).__name__
    error = storable(f"{error_type}: {failure.message}".removesuffix(": "), lifecycle.LONGEST_ERROR)
    retry_at = None if failure.retry_in is None else change.now + failure.retry_in
    change.tx.write(
        _FAIL_ITEM,
        node=node.id,
        index=index,
        charge=1,
        state=StepState.DISCARDED if retry_at is None else StepState.RETRYING,
        started_at=times[0],
        finished_at=times[1] if retry_at is None else None,
        retry_at=retry_at,
        error=error,
        error_kind=failure.kind,
        error_type=error_type,
        traceback=failure.traceback and storable(failure.traceback, _LONGEST_TRACEBACK),
    )
    if retry_at is None:
        change.announce_items(EventType.DISCARDED, node, [(index, attempt)], failure.exception)
        node.discarded += 1
        if node.stop_index is None or index < node.stop_index:
            node.stop_index, node.error_kind = index, failure.kind
            node.error = f"{node.item_name(index)}: {error}" if node.fan_out else error
    else:
        change.announce_items(EventType.RETRYING, node, [(index, attempt)])
        node.retrying += 1
        node.retry_at = min(retry_at, node.retry_at or retry_at)
    if node.drains and node.stop_index is not None:
        leasing.end_backoffs(change, node, first=node.stop_index)


def conclude(change: Change, node: Node) -> None:
    """Discard an open node if what has been recorded calls for it."""
    if node.phase == Phase.OPEN and node.discarded:
        drained = not (node.leases or node.retrying or node.startable)
        if drained or not node.drains:
            lifecycle.discard(change, node)
    lifecycle.refuse_if_oversized(change, node)


def record(change: Change, node: Node, lease: Lease, report: Report) -> None:
    """Apply a lane's last report on its claim, which ends the lease."""
    record_outputs(change, node, lease, report)
    failed = only(lease.start) if report.failure else range(0)
    lease.start += len(failed)
    leasing.give_back(change, node, lease)
    if report.failure:
        attempt = report.attempts[failed.start - report.first]
        record_failure(change, node, failed.start, attempt, report.failure, report.times[-2:])
    elif report.outputs and not node.fan_out:
        lifecycle.complete(change, node, report.outputs[0])

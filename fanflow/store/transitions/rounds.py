"""A lane's transitions: record what has finished and claim what comes next."""

from itertools import chain

from fanflow.states import EventType
from fanflow.store import wakeups
from fanflow.store.change import Change
from fanflow.store.ranges import NOTHING, Ranges
from fanflow.store.report import Report
from fanflow.store.rows import Lease, Node
from fanflow.store.transaction import Transaction
from fanflow.store.transitions import (
    children,
    claiming,
    deadlines,
    gates,
    leasing,
    lifecycle,
    recording,
    submitting,
)
from fanflow.store.transitions.claiming import Claim, NoClaim, Round

_QUEUED_AGAIN = (NoClaim.REQUEUE, NoClaim.NEEDS_PLACE, NoClaim.NEEDS_TO_BE_ALONE)


def advance(tx: Transaction, round: Round) -> Claim | NoClaim:
    report = round.report
    change = (
        Change.of_lease(tx, round.node_id, round.lease_id, round.successors)
        if report or round.repeated
        else None
    )
    change = change or Change.of_node(tx, round.node_id)
    if change is None:
        return NoClaim.NOTHING_DUE
    node = change.nodes[round.node_id]
    # Redis knows of a place that the lane took there, and of nothing else that happens here.
    redis_says = node.free_places and node.free_places - round.has_place
    deadlines.enforce(change)
    node.queued_lanes = max(0, node.queued_lanes - round.queued)

    keeps_place, had_lease = False, round.lease_id in change.leases
    if lease := change.leases.get(round.lease_id):
        if report and report.sequence == lease.sequence:
            _record(change, node, lease, report, round)
            keeps_place = round.concurrent or not report.failures
        else:
            # The lane never heard the answer to its last round, so none of that claim has started.
            leasing.give_back(change, node, lease, lease.held - (report.running if report else NOTHING))
        recording.conclude(change, node)
    lease = change.leases.get(round.lease_id) or Lease(
        round.lease_id, node.id, round.holder, round.concurrent, 0, NOTHING, False, change.now, 0
    )

    # A lane whose lease is gone starts afresh: its calls must end first, and its inputs may be out of date.
    batch = round.batch if had_lease or not report else 0
    outcome = claiming.claim(change, node, lease, round, batch, has_place=keeps_place or round.has_place)
    lease.sequence, lease.expires_at = round.sequence, claiming.expiry(change, node, round)
    if lease.held and not isinstance(outcome, Claim):
        outcome = claiming.describe(change, node, round, NOTHING, lease.alone)
    node.queued_lanes += outcome in _QUEUED_AGAIN
    if node.free_places != redis_says or round.has_place > bool(lease.held) or outcome is NoClaim.NEEDS_PLACE:
        wakeups.publish_places(tx.effects, node)
    demand = wakeups.Demand(round.slots, max(round.batch, len(lease.running)), round.concurrent)
    change.schedule(demand if lease.held else wakeups.ONE_LANE)
    return outcome


def checkpoint(tx: Transaction, round: Round, report: Report) -> None:
    """While one item is slow, record those before it and give back those after it."""
    change = Change.of_lease(tx, round.node_id, round.lease_id)
    if change and (lease := change.leases[round.lease_id]).sequence == report.sequence:
        node = change.nodes[round.node_id]
        _record(change, node, lease, report, round)
        lease.expires_at = claiming.expiry(change, node, round)
        recording.conclude(change, node)
        change.schedule(wakeups.Demand(round.slots, batch=1))


def _record(change: Change, node: Node, lease: Lease, report: Report, round: Round) -> None:
    """Leaves the lease with only what is still running."""
    done = report.done.within(lease.held)
    _announce_starts(change, node, lease, report, round)
    settled = Ranges.of(done.indexes)
    if report.children or report.failures:
        settled |= Ranges.of(chain(report.children, (each.index for each in report.failures)))
    if round.limited:
        settled |= gates.record(change, node, lease, report)
    leasing.hold(change, node, lease, lease.held - settled)
    leasing.give_back(change, node, lease, lease.held - report.running)
    lease.started_at = report.running_since or lease.started_at

    recording.record_outputs(change, node, done)
    if report.children:
        children.delegate(change, node, report.children)
    if report.halt_index is not None:
        recording.record_halt(change, node, report.halt_index)
    for failure in report.failures:
        recording.record_failure(change, node, failure)
    if done.indexes and not node.spec.fan_out:
        added = submitting.extend(change, node, report.extension) if report.extension else []
        lifecycle.complete(change, node, None if node.spec.generates else done.outputs[0])
        lifecycle.release(change, [each for each in added if not each.blockers])


def _announce_starts(change: Change, node: Node, lease: Lease, report: Report, round: Round) -> None:
    """Of the items that started since the last word of them, which was the claim or a checkpoint."""
    held, announced = lease.held, NOTHING if round.limited else lease.running
    started = chain(
        zip(report.done.indexes, report.done.attempts, strict=True),
        ((failure.index, failure.attempt) for failure in report.failures),
        () if round.limited else ((index, report.running_attempt) for index in report.running.indexes()),
    )
    unannounced = ((index, attempt) for index, attempt in started if index in held and index not in announced)
    change.announce_items(EventType.STARTED, node, unannounced)

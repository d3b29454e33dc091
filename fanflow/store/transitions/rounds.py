"""A lane's transitions: record what has finished and claim what comes next."""

from dataclasses import dataclass
from enum import Enum, auto

from pydantic_core import from_json
from sqlalchemy import bindparam, select

from fanflow.graph.references import Reference, nodes_in
from fanflow.states import EventType, RunState
from fanflow.store import wakeups
from fanflow.store.change import Change
from fanflow.store.ranges import only
from fanflow.store.rows import Lease, Node, Phase
from fanflow.store.sql import Statement
from fanflow.store.tables import items, nodes
from fanflow.store.transaction import Transaction
from fanflow.store.transitions import deadlines, leasing, recording
from fanflow.store.transitions.recording import Report

_TIMEOUT_MARGIN = 1.0
_CLAIMED_ITEMS = Statement(
    select(items.c.input, items.c.attempts + 1, items.c.failures)
    .where(
        items.c.node_id == bindparam("node"),
        items.c.position >= bindparam("start"),
        items.c.position < bindparam("stop"),
    )
    .order_by(items.c.position)
)
_INPUTS = Statement(select(nodes.c.inputs).where(nodes.c.id == bindparam("node")))


@dataclass(slots=True)
class Round:
    """What a lane brings to a round."""

    node_id: int
    lease_id: int
    holder: str
    lease_seconds: float
    slots: int
    sequence: int = 0
    """The number to give the next claim."""
    batch: int = 1
    """The most items to claim. With 0 the lane is handing back its worker slot."""
    report: Report | None = None
    repeated: bool = False
    """The last try of this round may have been committed."""
    queued: bool = True
    """The node counts this lane among its queued ones."""
    has_place: bool = False
    alone: bool = False
    """Nothing else runs in the lane's process."""
    needs_inputs: bool = True


@dataclass(frozen=True, slots=True)
class Inputs:
    """The inputs that all of a node's items share, with the outputs that they refer to."""

    references: list[Reference]
    outputs: dict[str, str]


@dataclass(frozen=True, slots=True)
class Claim:
    run_id: str
    node: Node
    sequence: int
    first: int
    items: tuple[str | None, ...]
    attempts: tuple[int, ...]
    failures: tuple[int, ...]
    claimed_at: float
    output_bytes: int | None
    alone: bool
    inputs: Inputs | None


class NoClaim(Enum):
    # The lane has ended.
    NOTHING_DUE = auto()
    COLLECTABLE = auto()
    COLLECTABLE_BUT_LANES_QUEUED = auto()
    # The node counts the lane as queued again.
    REQUEUE = auto()
    NEEDS_PLACE = auto()
    NEEDS_TO_BE_ALONE = auto()


def advance(tx: Transaction, round: Round) -> Claim | NoClaim:
    change = Change.of_lease(tx, round.node_id, round.lease_id) if round.report or round.repeated else None
    change = change or Change.of_node(tx, round.node_id)
    if change is None:
        return NoClaim.NOTHING_DUE
    node = change.nodes[round.node_id]
    free_before = node.free_places
    deadlines.enforce(change)
    if round.queued:
        node.queued_lanes = max(0, node.queued_lanes - 1)
    keeps_place = False
    if lease := change.leases.get(round.lease_id):
        if round.report and round.report.sequence == lease.sequence:
            recording.record(change, node, lease, round.report)
            keeps_place = round.report.failure is None
        else:
            # The lane never heard of this claim, so none of it has started.
            leasing.give_back(change, node, lease)
        recording.conclude(change, node)

    outcome = _claim(change, node, round, has_place=keeps_place or round.has_place)
    if outcome in (NoClaim.REQUEUE, NoClaim.NEEDS_PLACE, NoClaim.NEEDS_TO_BE_ALONE):
        node.queued_lanes += 1
    # Redis knows of a place that the lane took there and now uses, and of nothing else.
    expected = free_before if free_before is None or not round.has_place else free_before - 1
    if node.free_places != expected or outcome is NoClaim.NEEDS_PLACE:
        wakeups.publish_places(tx.effects, node)
    change.save(wakeups.Demand(round.slots, round.batch) if isinstance(outcome, Claim) else wakeups.ONE_LANE)
    return outcome


def checkpoint(tx: Transaction, round: Round, report: Report) -> None:
    """While one item is slow, record those before it and give back those after it."""
    change = Change.of_lease(tx, round.node_id, round.lease_id)
    if change is None or (lease := change.leases[round.lease_id]).sequence != report.sequence:
        return
    node = change.nodes[round.node_id]
    recording.record_outputs(change, node, lease, report)
    node.unclaimed = node.unclaimed.plus(range(lease.start + 1, lease.stop))
    lease.stop, lease.started_at = lease.start + 1, report.times[-2]
    lease.expires_at = _expiry(change, node, round)
    recording.conclude(change, node)
    change.save(wakeups.Demand(round.slots, batch=1))


def _claim(change: Change, node: Node, round: Round, has_place: bool) -> Claim | NoClaim:
    if node.collectable and round.report:
        return NoClaim.COLLECTABLE_BUT_LANES_QUEUED if node.queued_lanes else NoClaim.COLLECTABLE
    if node.phase != Phase.OPEN or change.run.state != RunState.RUNNING:
        return NoClaim.NOTHING_DUE
    retry_is_due = node.retry_is_due(change.now)
    if not retry_is_due and not (node.startable and node.free_places != 0):
        return NoClaim.NOTHING_DUE
    if not round.batch:
        return NoClaim.REQUEUE
    if retry_is_due:
        return _lease(change, node, round, only(leasing.take_due_retry(change, node)))
    if node.max_parallel is not None and not has_place:
        return NoClaim.NEEDS_PLACE
    if suspects := node.suspects.below(node.stop_index):
        if not round.alone:
            return NoClaim.NEEDS_TO_BE_ALONE
        index = next(iter(suspects)).start
        node.suspects = node.suspects.starting_at(index + 1)
        return _lease(change, node, round, only(index), alone=True)
    claimed = next(iter(node.unclaimed.below(node.stop_index)))[: round.batch]
    node.unclaimed = node.unclaimed.starting_at(claimed.stop)
    return _lease(change, node, round, claimed)


def _lease(change: Change, node: Node, round: Round, claimed: range, alone: bool = False) -> Claim:
    change.leases[round.lease_id] = Lease(
        id=round.lease_id,
        node_id=node.id,
        holder=round.holder,
        sequence=round.sequence,
        start=claimed.start,
        stop=claimed.stop,
        alone=alone,
        started_at=change.now,
        expires_at=_expiry(change, node, round),
    )
    node.leases += 1
    node.started_at = node.started_at or change.now
    # No waiting write changes these columns: taking a retry has sent any failure of this round.
    rows = change.tx.peek(_CLAIMED_ITEMS, node=node.id, start=claimed.start, stop=claimed.stop)
    texts, attempts, failures = zip(*rows, strict=True)
    change.announce_items(EventType.STARTED, node, [(claimed.start, attempts[0])])
    return Claim(
        run_id=change.run.id,
        node=node,
        sequence=round.sequence,
        first=claimed.start,
        items=texts,
        attempts=attempts,
        failures=failures,
        claimed_at=change.now,
        output_bytes=change.run.output_bytes,
        alone=alone,
        inputs=_inputs(change, node) if round.needs_inputs else None,
    )


def _inputs(change: Change, node: Node) -> Inputs:
    references = from_json(change.tx.peek(_INPUTS, node=node.id)[0][0])
    return Inputs(references, change.outputs_of(name for each in references for name in nodes_in(each)))


def _expiry(change: Change, node: Node, round: Round) -> float:
    # A handler that never lets the keeper run still gets all of its timeout.
    return change.now + max(round.lease_seconds, node.timeout + _TIMEOUT_MARGIN if node.timeout else 0)

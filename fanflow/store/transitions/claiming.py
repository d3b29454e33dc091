"""Choosing the items that a lane runs next."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from sqlalchemy import select

from fanflow.graph.references import Reference, nodes_in
from fanflow.states import EventType
from fanflow.store import payloads, wakeups
from fanflow.store.change import Change
from fanflow.store.ranges import Ranges
from fanflow.store.report import Report
from fanflow.store.rows import Lease, Node, RunRow
from fanflow.store.session import Command
from fanflow.store.sql import Statement
from fanflow.store.tables import items
from fanflow.store.transitions import gates, leasing

_TIMEOUT_MARGIN = 1.0
_CLAIMED = select(items.c.input, items.c.attempts + 1, items.c.failures, items.c.postponements).order_by(
    items.c.position
)
_CLAIMED_SPAN = Statement(_CLAIMED.where(payloads.IN_SPAN))
_CLAIMED_SOME = Statement(_CLAIMED.where(leasing.THESE_ITEMS))


@dataclass(slots=True)
class Round:
    """What a lane brings to a round."""

    node_id: int
    lease_id: int
    holder: str
    lease_seconds: float
    slots: int = 1
    concurrent: bool = False
    limited: bool = False
    """A limit may turn its items away, so a claim is not yet a start."""
    sequence: int = 0
    batch: int = 1
    """The most items to claim. With 0 the lane is handing back its worker slot."""
    gate_batch: int = 1
    report: Report | None = None
    repeated: bool = False
    """The last try of this round may have been committed."""
    queued: bool = True
    """The node counts this lane among its queued ones."""
    has_place: bool = False
    alone: bool = False
    """Nothing else runs in the lane's process."""
    successors: Sequence[int] = ()
    """The ids of the nodes that a report may release."""


@dataclass(frozen=True, slots=True)
class Inputs:
    """The inputs that all of a node's items share, with the outputs that they refer to."""

    references: list[Reference]
    outputs: dict[str, str]


@dataclass(frozen=True, slots=True)
class Claim:
    run: RunRow
    node: Node
    sequence: int
    items: Ranges
    """Empty when there are no more, but the lane still has others running."""
    answer: Command
    """Once committed, its rows hold each item's input, attempt, failures and postponements."""
    claimed_at: float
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


def claim(
    change: Change, node: Node, lease: Lease, round: Round, batch: int, has_place: bool
) -> Claim | NoClaim:
    if node.collectable and round.report:
        return NoClaim.COLLECTABLE_BUT_LANES_QUEUED if node.queued_lanes else NoClaim.COLLECTABLE
    retry_is_due = node.retry_is_due(change.now)
    others_can_start = node.free_places != 0 and (node.gate_is_due(change.now) or bool(node.startable))
    if not (wakeups.is_active(change.run, node) and (retry_is_due or others_can_start)):
        return NoClaim.NOTHING_DUE
    if not batch or (lease.alone and lease.held):
        return NoClaim.REQUEUE
    room = batch
    if round.concurrent and node.free_places is not None:
        room = min(room, node.free_places)
    if retry_is_due:
        # Each brings its own place, of which a lane that runs items in turn holds one.
        taken, alone = leasing.take_due_retries(change, node, batch if round.concurrent else 1), False
    elif node.max_parallel is not None and not has_place:
        return NoClaim.NEEDS_PLACE
    else:
        gate = gates.first_due(change, node) if node.gate_is_due(change.now) else None
        suspects = node.suspects.below(node.stop_index)
        alone = bool(suspects) or (gate is not None and gates.is_for_suspects(gate))
        if alone and (lease.held or not round.alone):
            return NoClaim.NEEDS_TO_BE_ALONE
        if suspects:
            taken = suspects.lowest(1)
            node.suspects -= taken
        elif gate is not None:
            taken = gates.take(change, node, gate, 1 if alone else min(room, round.gate_batch))
        else:
            taken = node.unclaimed.below(node.stop_index).lowest(room)
            node.unclaimed -= taken
    lease.alone, lease.started_at = alone, change.now
    leasing.hold(change, node, lease, lease.held | taken)
    return describe(change, node, round, taken, alone)


def expiry(change: Change, node: Node, round: Round) -> float:
    # A handler that never lets the keeper run still gets all of its timeout.
    timeout = node.spec.timeout
    return change.now + max(round.lease_seconds, timeout + _TIMEOUT_MARGIN if timeout else 0)


def describe(change: Change, node: Node, round: Round, taken: Ranges, alone: bool) -> Claim:
    if not taken:
        return Claim(change.run, node, round.sequence, taken, Command(""), change.now, alone, None)
    node.started_at = node.started_at or change.now
    inputs = _inputs(change, node) if round.queued else None
    indexes = taken.indexes()
    if isinstance(indexes, range):
        answer = change.tx.later(_CLAIMED_SPAN, node=node.id, start=indexes.start, stop=indexes.stop)
    else:
        answer = change.tx.later(_CLAIMED_SOME, node=node.id, indexes=indexes)
    if not round.limited:
        started = enumerate(indexes if round.concurrent else indexes[:1])
        change.announce_items(EventType.STARTED, node, ((index, answer.rows[n][1]) for n, index in started))
    return Claim(change.run, node, round.sequence, taken, answer, change.now, alone, inputs)


def _inputs(change: Change, node: Node) -> Inputs:
    references = payloads.inputs_of(change.tx, node)
    whole = (reference for reference in references if not reference.get("stream"))
    return Inputs(references, change.outputs.read(name for each in whole for name in nodes_in(each)))

"""Which lanes a node needs, and when the sweep must look at it or its run, derived from state alone."""

from math import ceil
from typing import NamedTuple

from fanflow.states import RunState
from fanflow.store.effects import Effects, Wake
from fanflow.store.rows import Node, Phase, RunRow

GRACE = 1.0
"""Seconds that a chord callback, or a crossing between runs, gets before the sweep does its work."""
_ALARM_HORIZON = 5.0
_LARGEST_FIRST_CHORD = 16


class Demand(NamedTuple):
    """What a lane at work knows about how many more would be of use."""

    slots: int
    """The concurrency of its worker."""
    batch: int
    """The items that one lane takes at a time."""
    concurrent: bool = False


ONE_LANE = Demand(slots=1, batch=1)


def is_active(run: RunRow, node: Node) -> bool:
    return node.phase == Phase.OPEN and (run.state == RunState.RUNNING or bool(node.spec.at_end))


def schedule_run(effects: Effects, run: RunRow, now: float) -> None:
    if run.owes_parent:
        effects.parents_to_tell[run.id] = run.parent_node
    else:
        effects.parents_to_tell.pop(run.id, None)
    if run.owes_children:
        effects.children_to_tell.add(run.id)
    if run.owes_parent or run.owes_children:
        run.due_at = min(run.due_at or now + GRACE, now + GRACE)
    elif run.finished_at is None:
        run.due_at = run.deadline_at
    else:
        # A child is kept for as long as its parent.
        run.due_at = None if run.unfinished_endings or run.parent_run else run.finished_at + run.retention


def schedule_node(effects: Effects, run: RunRow, node: Node, now: float, demand: Demand) -> None:
    active = is_active(run, node)
    useful = _useful_lanes(node, now, demand) if active else 0
    if node.collectable:
        node.due_at = node.due_at or now + GRACE
    else:
        _set_timer(effects, node, now, active and not useful)
    if not useful:
        node.woken_at = None
    elif node.queued_lanes or not (lanes := min(useful, _growth(node, demand))):
        node.woken_at = node.woken_at or now
    else:
        node.queued_lanes, node.woken_at = lanes, now
        spec = node.spec
        effects.wakes.append(
            Wake(
                node.id,
                node.step,
                node.version,
                node.queue,
                spec.priority,
                spec.fan_out,
                node.max_parallel,
                lanes,
            )
        )
        publish_places(effects, node)


def publish_places(effects: Effects, node: Node) -> None:
    if node.free_places is not None:
        effects.free_places[node.id] = node.free_places


def _set_timer(effects: Effects, node: Node, now: float, wanted: bool) -> None:
    # A gate that is due and lacks only a place opens when one is freed.
    gate_at = None if node.gate_is_due(now) else node.gate_at
    due_at = min((at for at in (node.retry_at, gate_at) if at is not None), default=None) if wanted else None
    if due_at is not None and due_at != node.due_at and due_at - now < _ALARM_HORIZON:
        effects.alarms[node.id] = due_at - now
    node.due_at = due_at


def _useful_lanes(node: Node, now: float, demand: Demand) -> int:
    items = len(node.startable) + (node.gated if node.gate_is_due(now) else 0)
    places = items if node.free_places is None else node.free_places
    retries = node.retrying if node.retry_is_due(now) else 0
    if demand.concurrent:
        return ceil((min(items, places) + retries) / demand.batch)
    return min(ceil(items / demand.batch), places) + retries


def _growth(node: Node, demand: Demand) -> int:
    """The cluster's size is unknown, so each time that every queued lane has found a slot, more are sent."""
    to_fill_this_worker = min(demand.slots, _LARGEST_FIRST_CHORD) - node.leases
    if demand.concurrent:
        # A spare lane would make the others drain to give it a slot. Idle workers' sweeps join in.
        return max(to_fill_this_worker, 0)
    return max(to_fill_this_worker, ceil(node.leases / 2), 1)

"""Which lanes a node needs, and when the sweep must look at it, derived from its state alone."""

from math import ceil
from typing import NamedTuple

from fanflow.states import RunState
from fanflow.store.effects import Effects, Wake
from fanflow.store.rows import Node, Phase, RunRow

CALLBACK_GRACE = 1.0
"""Seconds that the chord gets to collect a finished fan-out before the sweep does."""
_LARGEST_FIRST_CHORD = 16


class Demand(NamedTuple):
    """What a lane that has just claimed knows about how many more would be of use."""

    slots: int
    """The concurrency of its worker."""
    batch: int
    """The items that one claim would take."""


ONE_LANE = Demand(slots=1, batch=1)


def schedule(effects: Effects, run: RunRow, node: Node, now: float, demand: Demand) -> None:
    active = node.phase == Phase.OPEN and run.state == RunState.RUNNING
    useful = _useful_lanes(node, now, demand.batch) if active else 0
    if node.collectable:
        node.due_at = node.due_at or now + CALLBACK_GRACE
    else:
        node.due_at = node.retry_at if active and not useful else None
    if not useful:
        node.woken_at = None
    elif node.queued_lanes:
        node.woken_at = node.woken_at or now
    else:
        # The cluster's size is unknown. Each time every queued lane has found a slot, send more.
        lanes = min(
            useful, max(min(demand.slots, _LARGEST_FIRST_CHORD) - node.leases, ceil(node.leases / 2), 1)
        )
        node.queued_lanes, node.woken_at = lanes, now
        capped = node.max_parallel is not None
        effects.wakes.append(
            Wake(node.id, node.step, node.version, node.queue, node.priority, node.fan_out, capped, lanes)
        )
        publish_places(effects, node)


def publish_places(effects: Effects, node: Node) -> None:
    if node.free_places is not None:
        effects.free_places[node.id] = node.free_places


def _useful_lanes(node: Node, now: float, batch: int) -> int:
    lanes = ceil(len(node.startable) / batch)
    if node.free_places is not None:
        lanes = min(lanes, node.free_places)
    return lanes + (node.retrying if node.retry_is_due(now) else 0)

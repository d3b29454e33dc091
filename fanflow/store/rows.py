"""Runs, nodes and leases as transitions see them: the columns of their tables, less the payloads."""

from dataclasses import dataclass, field
from enum import StrEnum
from hashlib import blake2b

from pydantic_core import from_json

from fanflow.store.ranges import Ranges

DELETING = "deleting"
"""The stored state of a run that is being purged. No reader sees it."""


class Phase(StrEnum):
    WAITING = "waiting"
    OPEN = "open"
    COMPLETED = "completed"
    DISCARDED = "discarded"
    CANCELLED = "cancelled"


@dataclass(slots=True)
class RunRow:
    id: str
    state: str
    unfinished_nodes: int
    max_items: int
    output_bytes: int | None
    retention: float
    deadline: float | None
    deadline_at: float | None = None
    due_at: float | None = None
    lacks_result: bool = False
    retries: int = 0
    failed_node: str | None = None
    error: str | None = None
    error_kind: str | None = None
    finished_at: float | None = None

    def start_deadline(self, now: float) -> None:
        self.due_at = self.deadline_at = None if self.deadline is None else now + self.deadline


@dataclass(slots=True)
class Node:
    """A plain step, which has one item, or a fan-out.

    Each unfinished item is in exactly one of `unclaimed`, `suspects`, a lease and backoff.
    """

    id: int
    position: int
    name: str
    step: str
    version: int
    queue: str
    """Empty for the Celery app's default queue."""
    priority: int | None
    timeout: float | None
    max_reclaims: int
    is_action: bool
    fan_out: bool
    max_parallel: int | None
    drains: bool
    cancels_branch: bool
    in_result: bool
    successors: str
    blockers: int
    """Dependencies that have not completed."""
    phase: str = Phase.WAITING
    total: int | None = None
    """None until its items exist."""
    unclaimed: Ranges = field(default_factory=Ranges)
    suspects: Ranges = field(default_factory=Ranges)
    """Items of lost leases. Each runs alone in its process, in case it is what killed the last."""
    leases: int = 0
    retrying: int = 0
    completed: int = 0
    discarded: int = 0
    queued_lanes: int = 0
    """Lanes sent and not yet started. An estimate, since messages get lost and doubled."""
    output_size: int = 0
    stop_index: int | None = None
    """While draining, the lowest failed index."""
    error: str | None = None
    error_kind: str | None = None
    started_at: float | None = None
    finished_at: float | None = None
    retry_at: float | None = None
    """When the first item in backoff is due."""
    due_at: float | None = None
    """When the sweep must act, because no message will."""
    woken_at: float | None = None
    """Since when it has had work for a lane that has not come."""

    @property
    def finished(self) -> bool:
        return self.phase not in (Phase.WAITING, Phase.OPEN)

    @property
    def successor_names(self) -> list[str]:
        names: list[str] = from_json(self.successors)
        return names

    @property
    def free_places(self) -> int | None:
        """None without a cap. A lease and an item in backoff each hold a place."""
        return None if self.max_parallel is None else self.max_parallel - self.leases - self.retrying

    @property
    def startable(self) -> Ranges:
        """The waiting items that may still start, given places."""
        waiting = self.unclaimed.plus(*self.suspects) if self.suspects else self.unclaimed
        return waiting.below(self.stop_index)

    @property
    def collectable(self) -> bool:
        return self.phase == Phase.OPEN and self.completed == self.total

    def retry_is_due(self, now: float) -> bool:
        return self.retry_at is not None and self.retry_at <= now

    def item_name(self, index: int) -> str:
        return f"{self.name}[{index}]" if self.fan_out else self.name


@dataclass(slots=True)
class Lease:
    """A lane's hold on the items from `start` up to `stop`. The one at `start` is running."""

    id: int
    node_id: int
    holder: str
    sequence: int
    """Counts the holder's claims, so that a report is applied once and only to its own claim."""
    start: int
    stop: int
    alone: bool
    started_at: float
    expires_at: float


def node_id_of(run_id: str, name: str) -> int:
    """Derived rather than assigned, so that a whole graph is inserted without a round trip."""
    digest = blake2b(f"{run_id}/{name}".encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def storable(text: str, limit: int) -> str:
    """Free text as every database takes it: no NUL, no lone surrogate, and its middle cut if long."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[{len(text) - limit} characters left out]\n{text[-(limit // 2) :]}"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")

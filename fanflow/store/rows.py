"""Runs, nodes and leases as transitions see them: the columns of their tables, less the payloads."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from hashlib import blake2b

from pydantic_core import from_json, to_json

from fanflow.store.ranges import NOTHING, Ranges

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
    trace: str | None
    depth: int
    state: str
    max_items: int
    output_bytes: int | None
    retention: float
    deadline: float | None = None
    deadline_at: float | None = None
    parent_run: str | None = None
    parent_node: int | None = None
    parent_index: int | None = None
    node_count: int = 0
    unfinished_nodes: int = 0
    unfinished_endings: int = 0
    """The `at_end` nodes that are open. They are not among `unfinished_nodes`."""
    has_endings: bool = False
    has_children: bool = False
    owes_children: bool = False
    """Its children may not have followed its last change."""
    owes_parent: bool = False
    lacks_result: bool = False
    retries: int = 0
    failed_node: str | None = None
    error: str | None = None
    error_kind: str | None = None
    finished_at: float | None = None
    due_at: float | None = None

    def start_deadline(self, now: float) -> None:
        self.deadline_at = None if self.deadline is None else now + self.deadline


@dataclass(frozen=True, slots=True)
class Spec:
    """What a node is, apart from its inputs. `PlannedNode` explains the fields."""

    kind: str
    priority: int | None
    timeout: float | None
    max_reclaims: int
    is_action: bool
    fan_out: bool
    on_dep_failure: str
    on_item_failure: str
    signal_schema: str | None
    tolerates: bool
    max_failures: int | None
    max_failure_ratio: float | None
    stops_on_failure: bool
    collects: bool
    generates: bool
    at_end: Sequence[str]
    in_result: bool
    successors: Sequence[str]
    continued: bool = False
    """Its handler added its successors to the run."""
    has_secrets: bool = True

    @staticmethod
    @lru_cache(maxsize=512)
    def parse(text: str) -> "Spec":
        # A later release may add options that this one can do without.
        return Spec(**{name: value for name, value in from_json(text).items() if name in Spec.__slots__})

    def __str__(self) -> str:
        return to_json({name: getattr(self, name) for name in Spec.__slots__}).decode()


@dataclass(slots=True)
class Node:
    """A fan-out, or a plain node, which has one item.

    Each unfinished item is in just one of `unclaimed`, `suspects`, a lease, backoff, a gate or a child run.
    """

    id: int
    position: int
    name: str
    step: str
    version: int
    queue: str
    """Empty for the Celery app's default queue."""
    spec: Spec
    source: str | None
    inputs: str | None
    """None, as is `source`, when the two are too long to be read along with the rest."""
    blockers: int
    """Dependencies that have not completed."""
    max_parallel: int | None
    phase: str = Phase.WAITING
    total: int | None = None
    """None until its items exist."""
    staged: int | None = None
    """How many items a generator has written ahead for it."""
    unclaimed: Ranges = NOTHING
    suspects: Ranges = NOTHING
    """Items of lost leases. Each runs alone in its process, in case it is what killed the last."""
    leases: int = 0
    leased_places: int = 0
    retrying: int = 0
    delegated: int = 0
    gated: int = 0
    completed: int = 0
    discarded: int = 0
    queued_lanes: int = 0
    """Lanes sent and not yet started. An estimate, since messages get lost and doubled."""
    output_size: int = 0
    stop_index: int | None = None
    """No item starts from this index on, since this one failed or returned `Stop`."""
    halt_index: int | None = None
    """The lowest item that returned `Stop`, which a retry does not undo."""
    error: str | None = None
    """Set while it is still open, it is draining."""
    error_kind: str | None = None
    started_at: float | None = None
    finished_at: float | None = None
    retry_at: float | None = None
    """When its first item in backoff is due, or its wait ends."""
    gate_at: float | None = None
    due_at: float | None = None
    """When the sweep must act, because no message will."""
    woken_at: float | None = None
    """Since when it has had work for a lane that has not come."""

    @property
    def finished(self) -> bool:
        return self.phase != Phase.OPEN and self.phase != Phase.WAITING

    @property
    def is_wait(self) -> bool:
        return self.spec.kind in ("wait", "sleep")

    @property
    def free_places(self) -> int | None:
        """None without a cap."""
        if self.max_parallel is None:
            return None
        return max(0, self.max_parallel - self.leased_places - self.retrying - self.delegated)

    @property
    def startable(self) -> Ranges:
        """The waiting items that may still start, given places."""
        return (self.unclaimed | self.suspects).below(self.stop_index)

    @property
    def drained(self) -> bool:
        return not (self.leases or self.retrying or self.delegated or self.gated or self.startable)

    @property
    def collectable(self) -> bool:
        return self.phase == Phase.OPEN and self.spec.fan_out and self.error is None and self.drained

    @property
    def collected_count(self) -> int:
        return (self.total or 0) if self.stop_index is None else self.stop_index + 1

    def retry_is_due(self, now: float) -> bool:
        return bool(self.retrying) and self.retry_at is not None and self.retry_at <= now

    def gate_is_due(self, now: float) -> bool:
        return self.gate_at is not None and self.gate_at <= now

    def item_name(self, index: int) -> str:
        return f"{self.name}[{index}]" if self.spec.fan_out else self.name


@dataclass(slots=True)
class Lease:
    """A lane's hold on some items."""

    id: int
    node_id: int
    holder: str
    concurrent: bool
    """All of them run at once, each in a place of its own. Otherwise they take turns in one."""
    sequence: int
    """Counts the holder's rounds, so that a report is applied once and only to its own claim."""
    held: Ranges
    alone: bool
    started_at: float
    expires_at: float

    @property
    def running(self) -> Ranges:
        return self.held if self.concurrent else self.held.lowest(1)


def node_id_of(run_id: str, name: str) -> int:
    """Derived rather than assigned, so that a whole graph is inserted without a round trip."""
    return number_for(f"{run_id}/{name}")


def number_for(text: str) -> int:
    """A 63-bit hash."""
    return int.from_bytes(blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()) >> 1


def storable(text: str, limit: int) -> str:
    """Free text as every database takes it: no NUL, no lone surrogate, and its middle cut if long."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[{len(text) - limit} characters left out]\n{text[-(limit // 2) :]}"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")

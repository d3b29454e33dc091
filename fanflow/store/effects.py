"""What a transition leaves to be done after its commit. Any of it may be lost; the sweep makes up."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from fanflow.reports import Event

Notice = tuple[Event, BaseException | None]
"""An event, with the exception behind it if the error hooks are to be told."""


class Wake(NamedTuple):
    """Lanes for a node. It holds just enough to route them and to turn them down unread."""

    node_id: int
    step: str
    version: int
    queue: str
    priority: int | None
    fan_out: bool
    max_parallel: int | None
    lanes: int = 1


@dataclass(slots=True)
class Effects:
    wakes: list[Wake] = field(default_factory=list)
    free_places: dict[int, int] = field(default_factory=dict)
    """What the place counters of these nodes should now read."""
    ended_runs: list[str] = field(default_factory=list)
    alarms: dict[int, float] = field(default_factory=dict)
    """Nodes to attend to in that many seconds, which is too soon to leave to the sweep."""
    # Each of these four calls for a further transaction, under a lock that this one did not hold.
    signalled_runs: list[str] = field(default_factory=list)
    parents_to_tell: dict[str, int | None] = field(default_factory=dict)
    """Child runs that have ended, each with its parent's node."""
    children_to_tell: set[str] = field(default_factory=set)
    """The ids of their parents."""
    gates_to_open: list[tuple[int, int]] = field(default_factory=list)
    patient_parent: int | None = None
    """A node with so many children under way that news of them can wait, and go together."""
    notices: list[Iterable[Notice]] = field(default_factory=list)
    """Lazy, so that items cost nothing here unless a hook listens."""

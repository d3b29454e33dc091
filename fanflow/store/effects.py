"""What a transition leaves to be done after its commit. Any of it may be lost; the sweep makes up."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from fanflow.reports import Event

Notice = tuple[Event, BaseException | None]
"""An event, with the exception behind it if the error hooks are to be told."""


@dataclass(frozen=True, slots=True)
class Wake:
    """Lanes for a node. It holds just enough to route them and to turn them down unread."""

    node_id: int
    step: str
    version: int
    queue: str
    priority: int | None
    fan_out: bool
    capped: bool
    lanes: int = 1


@dataclass(slots=True)
class Effects:
    wakes: list[Wake] = field(default_factory=list)
    free_places: dict[int, int] = field(default_factory=dict)
    """What the place counters of these nodes should now read."""
    ended_runs: list[str] = field(default_factory=list)
    notices: list[Iterable[Notice]] = field(default_factory=list)
    """Lazy, so that items cost nothing here unless a hook listens."""

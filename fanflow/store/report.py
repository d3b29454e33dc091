"""What a lane tells the store about the items that it holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from fanflow.graph.plan import Plan
from fanflow.states import ErrorKind
from fanflow.store.ranges import NOTHING, Ranges


@dataclass(slots=True)
class Completions:
    """Items that gave an output, as parallel lists. Times are nanoseconds after `epoch`."""

    indexes: Sequence[int] = ()
    attempts: Sequence[int] = ()
    outputs: Sequence[Any] = ()
    starts: Sequence[int] = ()
    ends: Sequence[int] = ()
    epoch: float = 0.0

    def within(self, wanted: Ranges) -> "Completions":
        if not Ranges.of(self.indexes) - wanted:
            return self
        kept = [index in wanted for index in self.indexes]
        columns = (self.indexes, self.attempts, self.outputs, self.starts, self.ends)
        indexes, attempts, outputs, starts, ends = (list(compress(column, kept)) for column in columns)
        return Completions(indexes, attempts, outputs, starts, ends, self.epoch)


@dataclass(slots=True)
class Failure:
    index: int
    attempt: int
    kind: ErrorKind
    type: str
    message: str
    exception: BaseException | None = None
    """None if the error hooks have already been told of the cause."""
    traceback: str | None = None
    details: str | None = None
    retry_in: float | None = None
    """None when the item is to be discarded."""
    postponed: bool = False
    """It asked to be called again, which uses no attempt."""
    started_at: float | None = None


@dataclass(slots=True)
class Deferral:
    """Items that one key of a limit has turned away."""

    indexes: list[int] = field(default_factory=list)
    retry_in: float = 0.0
    concurrency: int | None = None
    """Set if it was for want of a permit."""


@dataclass(slots=True)
class Report:
    """It may repeat what an earlier one said. Items that it does not mention are given back."""

    sequence: int
    done: Completions = field(default_factory=Completions)
    failures: Sequence[Failure] = ()
    running: Ranges = NOTHING
    running_since: float | None = None
    running_attempt: int | None = None
    """These two are for a lane that runs one item at a time."""
    halt_index: int | None = None
    extension: Plan | None = None
    children: Mapping[int, Plan] = field(default_factory=dict)
    deferred: Mapping[int, Deferral] = field(default_factory=dict)
    """By scope: a number for a limit and one of its keys."""
    permits: Mapping[int, int] = field(default_factory=dict)
    """The scope of each item that took a permit and is no longer running."""

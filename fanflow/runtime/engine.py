"""One application's share of the runtime: it commits transitions and carries out their effects."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from time import monotonic
from typing import Any, ParamSpec, Protocol, TypeVar

from fanflow.errors import DatabaseUnavailable, RunNotFound
from fanflow.graph.plan import CHILD_VERSION
from fanflow.graph.registry import Registry
from fanflow.graph.step import Step
from fanflow.graph.workflow import Workflow
from fanflow.redaction import redact_record
from fanflow.runtime.alarms import alarms
from fanflow.runtime.board import Board
from fanflow.runtime.hooks import Hooks
from fanflow.runtime.parent_news import ParentNews
from fanflow.runtime.per_process import PerProcess
from fanflow.runtime.rates import Rates
from fanflow.runtime.worker_state import WorkerState
from fanflow.settings import Settings
from fanflow.store.database import Database, Work
from fanflow.store.effects import Effects, Wake
from fanflow.store.transitions import children, gates, recovery, waits

P = ParamSpec("P")
T = TypeVar("T")
Sequel = tuple[Callable[..., Any], tuple[Any, ...]]

logger = logging.getLogger("fanflow")
logger.addFilter(redact_record)


class Courier(Protocol):
    """How wake-ups reach workers."""

    def send(self, wakes: Sequence[Wake]) -> None: ...

    def send_probe(self, queue: str, now: float, mark: int) -> None:
        """Send a message whose arrival shows that all those before it have left the queue."""

    def served_queues(self) -> list[str] | None:
        """The queues that this worker takes from, as nodes name them. None means all."""

    def is_empty(self, queue: str) -> bool: ...

    def close(self) -> None: ...


@dataclass(eq=False)
class Engine:
    settings: Settings
    database: Database
    registry: Registry
    hooks: Hooks
    board: Board
    courier: Courier
    open_run: Callable[[str], Any]
    worker: WorkerState = field(default_factory=WorkerState)
    stand_ins: dict[Step[Any], Callable[..., Any]] = field(default_factory=dict)
    """Functions that run in place of steps' own."""
    time_for_sequels: float = 0.4

    @cached_property
    def rates(self) -> Rates:
        return Rates(self.board, lambda: self.database.clock_shift)

    @cached_property
    def _parent_news(self) -> PerProcess[ParentNews]:
        return PerProcess(lambda: ParentNews(partial(self.attempt, children.tell_parent)))

    def commit(self, work: Work[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        result, effects, _ = self.database.change(work, *args, **kwargs)
        self.carry_out(effects)
        return result

    def commit_unless_busy(self, work: Work[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """For background threads, which have other runs to see to while one is locked."""
        result, effects, _ = self.database.change_unless_busy(work, *args, **kwargs)
        self.carry_out(effects)
        return result

    def attempt(self, transition: Callable[..., Any], *arguments: object) -> bool:
        """Commit something that the sweep will come back to if this fails. Returns whether it did."""
        effects = self._attempt(transition, arguments)
        if effects is not None:
            self.carry_out(effects)
        return effects is not None

    def carry_out(self, effects: Effects) -> None:
        """Sequels that it has no time for are left to the sweep."""
        sequels = deque(self._carry_out(effects))
        until = monotonic() + self.time_for_sequels
        while sequels and monotonic() < until:
            if further := self._attempt(*sequels.popleft()):
                sequels += self._carry_out(further)

    def find_target(self, wake: Wake) -> Step[Any] | Workflow[Any] | None:
        if wake.version == CHILD_VERSION:
            return self.registry.find_workflow(wake.step)
        return self.registry.find(wake.step, wake.version)

    def targets(self) -> list[tuple[str, int]]:
        """The name and version of all that it can run."""
        return self.registry.step_keys() + [(each.name, CHILD_VERSION) for each in self.registry.workflows()]

    def _carry_out(self, effects: Effects) -> list[Sequel]:
        if effects.free_places or effects.ended_runs:
            self.board.post(effects.free_places, effects.ended_runs)
        if effects.wakes:
            self.courier.send(effects.wakes)
        if self.worker.is_running:
            for node_id, seconds in effects.alarms.items():
                alarms().set(seconds, partial(self._ring, node_id))
        self.hooks.tell(effects.notices)
        news = self._parent_news()
        if self.worker.is_running and effects.patient_parent:
            news.note_patience(effects.patient_parent)
        sequels: list[Sequel] = [
            (children.tell_parent, pair) for pair in news.urgent(effects.parents_to_tell)
        ]
        sequels += [(children.tell_children, (run_id,)) for run_id in effects.children_to_tell]
        sequels += [(waits.deliver_signals, (run_id,)) for run_id in effects.signalled_runs]
        return sequels + [(gates.open_gate, pair) for pair in effects.gates_to_open]

    def _ring(self, node_id: int) -> None:
        if not self.worker.stopping:
            self.attempt(recovery.attend_to_node, node_id)

    def _attempt(self, transition: Callable[..., Any], arguments: tuple[Any, ...]) -> Effects | None:
        try:
            return self.database.change_unless_busy(transition, *arguments).effects
        except (DatabaseUnavailable, RunNotFound) as error:
            logger.debug("%s%r is left for later: %s", transition.__name__, arguments, error)
        except Exception:
            logger.exception("%s%r failed, and is left for later", transition.__name__, arguments)
        return None

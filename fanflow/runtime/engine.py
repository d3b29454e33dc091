"""One application's share of the runtime: it commits transitions and carries out their effects."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ParamSpec, Protocol, TypeVar

from fanflow.graph.registry import Registry
from fanflow.graph.step import Step
from fanflow.runtime.board import Board
from fanflow.runtime.hooks import Hooks
from fanflow.runtime.worker_state import WorkerState
from fanflow.settings import Settings
from fanflow.store.database import Database, Work
from fanflow.store.effects import Effects, Wake

P = ParamSpec("P")
T = TypeVar("T")


class Courier(Protocol):
    """How wake-ups reach workers."""

    def send(self, wake: Wake) -> None: ...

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

    def commit(self, work: Work[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        result, effects, _ = self.database.change(work, *args, **kwargs)
        self.carry_out(effects)
        return result

    def commit_unless_busy(self, work: Work[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """For background threads, which have other runs to see to while one is locked."""
        result, effects, _ = self.database.change_unless_busy(work, *args, **kwargs)
        self.carry_out(effects)
        return result

    def carry_out(self, effects: Effects) -> None:
        if effects.free_places or effects.ended_runs:
            self.board.post(effects.free_places, effects.ended_runs)
        for wake in effects.wakes:
            self.courier.send(wake)
        self.hooks.tell(effects.notices)

    def can_run(self, wake: Wake) -> bool:
        queues = self.courier.served_queues()
        has_step = self.registry.find(wake.step, wake.version) is not None
        return has_step and (queues is None or wake.queue in queues)

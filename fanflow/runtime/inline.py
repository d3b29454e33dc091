"""A worker that runs only when asked, on the asking thread: real lanes and a real sweep, with no broker."""

from collections import deque
from collections.abc import Sequence

from fanflow.runtime.engine import Engine
from fanflow.runtime.lane import Lane, collect
from fanflow.runtime.sweep import Sweep
from fanflow.runtime.turn import Turn
from fanflow.store.effects import Wake
from fanflow.store.queries import survey
from fanflow.store.transitions.claiming import NoClaim

_JUST_PAST = 0.002


class InlineCourier:
    def __init__(self) -> None:
        self.waiting: deque[Wake] = deque()

    def send(self, wakes: Sequence[Wake]) -> None:
        self.waiting.extend(wake for wake in wakes for _ in range(wake.lanes))

    def send_probe(self, queue: str, now: float, mark: int) -> None:
        pass

    def served_queues(self) -> None:
        return None

    def is_empty(self, queue: str) -> bool:
        return not self.waiting

    def close(self) -> None:
        self.waiting.clear()


def work_until_idle(engine: Engine, courier: InlineCourier) -> None:
    sweep = Sweep(engine)
    while sweep.once(has_idle_slots=True) or courier.waiting:
        while courier.waiting:
            with Turn(engine) as turn:
                lanes = [Lane.answering(turn, courier.waiting.popleft())]
                while lanes:
                    if lane := lanes.pop():
                        ending = lane.run()
                        lanes.append(lane.follower)
                        if ending is NoClaim.REQUEUE:
                            courier.waiting.append(lane.wake)
                        elif ending in (NoClaim.COLLECTABLE, NoClaim.COLLECTABLE_BUT_LANES_QUEUED):
                            lanes.append(collect(turn, lane.wake.node_id))


def skip_to_next_due(engine: Engine) -> bool:
    """Move the clock to when a waiting node can go on, and return whether there was one."""
    seconds = engine.database.read(survey.seconds_until_due)
    if seconds is not None:
        engine.database.shift_clock(max(seconds, 0) + _JUST_PAST)
    return seconds is not None

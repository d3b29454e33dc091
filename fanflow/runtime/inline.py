"""A worker that runs only when asked, on the asking thread: real lanes and a real sweep, with no broker."""

from collections import deque

from fanflow.runtime.engine import Engine
from fanflow.runtime.lane import run_lane
from fanflow.runtime.sweep import Sweep
from fanflow.runtime.turn import Turn
from fanflow.store.effects import Wake
from fanflow.store.queries import survey
from fanflow.store.transitions import collecting
from fanflow.store.transitions.rounds import NoClaim

_JUST_PAST = 0.002


class InlineCourier:
    def __init__(self) -> None:
        self.waiting: deque[Wake] = deque()

    def send(self, wake: Wake) -> None:
        self.waiting.extend([wake] * wake.lanes)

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
            turn, wake = Turn(engine), courier.waiting.popleft()
            ending = run_lane(turn, wake)
            if ending is NoClaim.REQUEUE:
                courier.waiting.append(wake)
            elif ending in (NoClaim.COLLECTABLE, NoClaim.COLLECTABLE_BUT_LANES_QUEUED):
                engine.commit(collecting.settle, wake.node_id)
            if following := turn.take_next():
                courier.send(following)


def skip_to_next_due(engine: Engine) -> bool:
    """Move the clock to when a waiting node can go on, and return whether there was one."""
    seconds = engine.database.read(survey.seconds_until_due)
    if seconds is not None:
        engine.database.shift_clock(max(seconds, 0) + _JUST_PAST)
    return seconds is not None

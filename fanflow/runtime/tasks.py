"""fanflow's Celery tasks: the lane, the chord callback that collects, a bundle of lanes, and a probe."""

from collections.abc import Callable
from typing import Any

from celery import Celery, Task
from celery.exceptions import Ignore

from fanflow.runtime.celery_courier import CeleryCourier, task_name
from fanflow.runtime.chords import Member
from fanflow.runtime.engine import Engine
from fanflow.runtime.lane import Lane, collect
from fanflow.runtime.turn import Turn
from fanflow.store.effects import Wake
from fanflow.store.transitions.claiming import NoClaim

_NO_TIME_LIMIT = 7 * 24 * 3600
"""Zero would not switch off the app's limit, which would cut a lane short. Steps have `timeout`."""


def register(app: Celery, namespace: str, engine: Callable[[], Engine]) -> None:
    def lane(task: Task, *fields: Any) -> None:
        request = task.request
        member = Member(request.id, request.group, request.group_index) if request.chord else None
        with Turn(engine()) as turn:
            if answer := Lane.answering(turn, Wake(*fields)):
                if not _run(turn, answer, member):
                    raise Ignore  # Its seat in the chord has passed to the new message.
                _follow_on(turn, answer.follower)

    def callback(task: Task, node_id: int) -> None:
        with Turn(engine()) as turn:
            _follow_on(turn, collect(turn, node_id))

    def bundle(task: Task, wakes: list[list[Any]]) -> None:
        with Turn(engine()) as turn:
            _run_bundle(turn, [Wake(*fields) for fields in wakes])

    def probe(task: Task, queue: str, sent_at: float, mark: int) -> None:
        engine().board.note_probe(queue, sent_at, mark)

    for role, function in {"lane": lane, "collect": callback, "bundle": bundle, "probe": probe}.items():
        # Not the app's base class, whose retries and wrappers are meant for one call rather than a lane.
        app.task(
            function, name=task_name(namespace, role), base=Task, bind=True, shared=False, ignore_result=True
        )


def shield_from_host_settings(app: Celery, engine: Engine, worker_has_time_limit: bool) -> None:
    """Set after binding, which is the only way to outrank `task_annotations`."""
    prefix = task_name(engine.settings.namespace, "")
    for task in [task for name, task in app.tasks.items() if name.startswith(prefix)]:
        task.backend = _courier(engine).chords.backend
        task.ignore_result, task.store_errors_even_if_ignored, task.track_started = True, False, False
        # Leases cover a lost process, so the broker need not.
        task.acks_late, task.reject_on_worker_lost = False, False
        task.rate_limit, task.trail = None, False
        if worker_has_time_limit or task.time_limit or task.soft_time_limit:
            task.time_limit, task.soft_time_limit = _NO_TIME_LIMIT + 1, _NO_TIME_LIMIT
        task._exec_options = None


def _courier(engine: Engine) -> CeleryCourier:
    assert isinstance(engine.courier, CeleryCourier)
    return engine.courier


def _run(turn: Turn, lane: Lane, member: Member | None) -> bool:
    """Returns whether the lane has ended, rather than gone back into the queue."""
    ending = lane.run()
    if ending is NoClaim.REQUEUE:
        _courier(turn.engine).send_lane(lane.wake, member)
    elif ending is NoClaim.COLLECTABLE_BUT_LANES_QUEUED and lane.wake.lanes > 1:
        # A lane that is stuck in a busy worker's prefetch would hold the chord open.
        _courier(turn.engine).send_callback(lane.wake)
    return ending is not NoClaim.REQUEUE


def _run_bundle(turn: Turn, wakes: list[Wake]) -> None:
    """Quick lanes run here in turn. Before any other, the rest go back in two halves, to spread out."""

    def hand_on() -> None:
        if wakes:
            turn.engine.board.note_bundle(wakes[0].queue)
            for half in filter(None, [wakes[: len(wakes) // 2], wakes[len(wakes) // 2 :]]):
                _courier(turn.engine).send(half)
            wakes.clear()

    while wakes and not turn.is_over:
        _follow_on(turn, Lane.answering(turn, wakes.pop(0)), before_slow=hand_on)
    hand_on()


def _follow_on(turn: Turn, lane: Lane | None, before_slow: Callable[[], None] | None = None) -> None:
    """Run lanes that have no message. A fan-out's is still a chord, whose callback is run here too."""
    courier, waiting = _courier(turn.engine), [lane] if lane else []
    while waiting:
        lane = waiting.pop()
        if before_slow and not lane.is_quick:
            before_slow()
        member = courier.chords.open(1)[0] if lane.wake.fan_out else None
        ended = _run(turn, lane, member)
        fired = ended and member and courier.chords.count_in_place(member, courier.callback_task)
        waiting += filter(None, [lane.follower, collect(turn, lane.wake.node_id) if fired else None])

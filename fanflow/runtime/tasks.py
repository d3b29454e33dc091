"""fanflow's two Celery tasks: the lane, and the chord callback that collects."""

import logging
from collections.abc import Callable
from typing import Any

from celery import Celery, Task
from celery.exceptions import Ignore

from fanflow.errors import DatabaseUnavailable
from fanflow.runtime.celery_courier import CeleryCourier, callback_task_name, lane_task_name
from fanflow.runtime.chords import Member
from fanflow.runtime.engine import Engine
from fanflow.runtime.lane import run_lane
from fanflow.runtime.turn import Turn
from fanflow.store.effects import Wake
from fanflow.store.transitions import collecting
from fanflow.store.transitions.rounds import NoClaim

_NO_TIME_LIMIT = 7 * 24 * 3600
"""Zero would not switch off the app's limit, which would cut a lane short. Steps have `timeout`."""

logger = logging.getLogger("fanflow")


def register(app: Celery, namespace: str, engine: Callable[[], Engine]) -> None:
    def lane(task: Task, *fields: Any) -> None:
        visit, wake, request = _Visit(engine()), Wake(*fields), task.request
        member = Member(request.id, request.group, request.group_index) if request.chord else None
        requeued = visit.lane(wake, member) is NoClaim.REQUEUE
        visit.follow_on()
        if requeued:
            raise Ignore  # Its seat in the chord has passed to the new message.

    def collect(node_id: int) -> None:
        visit = _Visit(engine())
        visit.collect(node_id)
        visit.follow_on()

    # Not the app's base class, whose retries and wrappers are meant for one call rather than a lane.
    options = {"base": Task, "shared": False, "ignore_result": True}
    app.task(lane, name=lane_task_name(namespace), bind=True, **options)
    app.task(collect, name=callback_task_name(namespace), **options)


def shield_from_host_settings(app: Celery, engine: Engine, worker_has_time_limit: bool) -> None:
    """Set after binding, which is the only way to outrank `task_annotations`."""
    assert isinstance(engine.courier, CeleryCourier)
    namespace = engine.settings.namespace
    for task in (app.tasks[lane_task_name(namespace)], app.tasks[callback_task_name(namespace)]):
        task.backend = engine.courier.chords.backend
        task.ignore_result, task.store_errors_even_if_ignored, task.track_started = True, False, False
        # Leases cover a lost process, so the broker need not.
        task.acks_late, task.reject_on_worker_lost = False, False
        task.rate_limit, task.trail = None, False
        if worker_has_time_limit or task.time_limit or task.soft_time_limit:
            task.time_limit, task.soft_time_limit = _NO_TIME_LIMIT + 1, _NO_TIME_LIMIT
        task._exec_options = None


class _Visit:
    """One task's time in a worker slot."""

    def __init__(self, engine: Engine) -> None:
        assert isinstance(engine.courier, CeleryCourier)
        self._courier = engine.courier
        self._turn = Turn(engine)

    def lane(self, wake: Wake, member: Member | None) -> NoClaim:
        ending = run_lane(self._turn, wake)
        if ending is NoClaim.REQUEUE:
            self._courier.send_lane(wake, member)
        elif ending is NoClaim.COLLECTABLE_BUT_LANES_QUEUED and wake.lanes > 1:
            # A lane that is stuck in a busy worker's prefetch would hold the chord open.
            self._courier.send_callback(wake)
        return ending

    def collect(self, node_id: int) -> None:
        try:
            self._turn.carry_out(self._turn.engine.database.change(collecting.settle, node_id).effects)
        except DatabaseUnavailable as error:
            logger.warning("A fan-out is left for the sweep to collect. %s", error)

    def follow_on(self) -> None:
        chords = self._courier.chords
        while wake := self._turn.take_next():
            member = chords.open(1)[0] if wake.fan_out else None
            returned = self.lane(wake, member) is not NoClaim.REQUEUE
            if member and returned and chords.count_in_place(member, self._courier.callback_task):
                self.collect(wake.node_id)

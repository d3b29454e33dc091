"""Wake-ups as Celery messages: a task for a plain step, and a chord of lanes for a fan-out."""

from dataclasses import astuple
from typing import Any

from celery import Celery

from fanflow.runtime.board import Board
from fanflow.runtime.chords import Chords, Member
from fanflow.runtime.per_process import PerProcess
from fanflow.runtime.publisher import Publisher
from fanflow.store.effects import Wake

_HIGHEST_PRIORITY = 9


def lane_task_name(namespace: str) -> str:
    return f"{namespace}.fanflow_lane"


def callback_task_name(namespace: str) -> str:
    return f"{namespace}.fanflow_collect"


class CeleryCourier:
    def __init__(self, app: Celery, board: Board, namespace: str, *, one_queue: bool = False) -> None:
        """With `one_queue`, the queues that steps name are ignored."""
        self.chords = Chords(app, board)
        self.callback_task = callback_task_name(namespace)
        self._lane_task = lane_task_name(namespace)
        self._app = app
        self._one_queue = one_queue
        self._publisher = PerProcess(lambda: Publisher(app))
        with app.connection_for_write() as unopened:
            self._lowest_first = unopened.transport.driver_type == "redis"

    def send(self, wake: Wake) -> None:
        for member in self.chords.open(wake.lanes) if wake.fan_out else [None]:
            self.send_lane(wake, member)

    def send_lane(self, wake: Wake, member: Member | None) -> None:
        options = self._route(wake)
        if member is not None:
            options |= {
                "task_id": member.task_id,
                "group_id": member.group_id,
                "group_index": member.group_index,
                "chord": {
                    "task": self.callback_task,
                    "args": [wake.node_id],
                    "options": {**options, "ignore_result": True},
                    "immutable": True,
                },
            }
        self._publisher().send(self._lane_task, astuple(wake), **options)

    def send_callback(self, wake: Wake) -> None:
        self._publisher().send(self.callback_task, (wake.node_id,), **self._route(wake))

    def served_queues(self) -> list[str] | None:
        if self._one_queue:
            return None
        queues = list(self._app.amqp.queues.consume_from)
        return [*queues, ""] if self._queue("") in queues else queues

    def is_empty(self, queue: str) -> bool:
        return self._publisher().is_empty(self._queue(queue))

    def close(self) -> None:
        self._publisher().close()

    def _queue(self, name: str) -> str:
        return name if name and not self._one_queue else str(self._app.conf.task_default_queue)

    def _route(self, wake: Wake) -> dict[str, Any]:
        # The queue is always named, so that the app's wildcard routes do not capture the message.
        options: dict[str, Any] = {"queue": self._queue(wake.queue)}
        if wake.priority is not None:
            options["priority"] = _HIGHEST_PRIORITY - wake.priority if self._lowest_first else wake.priority
        return options

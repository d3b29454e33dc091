"""Wake-ups as Celery messages: a task for a plain step, and a chord of lanes for a fan-out."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from celery import Celery

from fanflow.runtime.board import Board
from fanflow.runtime.chords import Chords, Member
from fanflow.runtime.per_process import PerProcess
from fanflow.runtime.publisher import Publisher
from fanflow.store.effects import Wake

_HIGHEST_PRIORITY = 9
_MOST_SENT_SINGLY = 16
_BUNDLE = 100


def task_name(namespace: str, role: str) -> str:
    return f"{namespace}.fanflow_{role}"


class CeleryCourier:
    def __init__(self, app: Celery, board: Board, namespace: str, *, one_queue: bool = False) -> None:
        """With `one_queue`, the queues that steps name are ignored."""
        self.chords = Chords(app, board)
        self.callback_task = task_name(namespace, "collect")
        self._namespace = namespace
        self._app = app
        self._one_queue = one_queue
        self._publisher = PerProcess(lambda: Publisher(app))
        with app.connection_for_write() as unopened:
            self._lowest_first = unopened.transport.driver_type == "redis"

    def send(self, wakes: Sequence[Wake]) -> None:
        by_route = defaultdict(list)
        for wake in wakes:
            if len(wakes) > _MOST_SENT_SINGLY and wake.lanes == 1:
                by_route[wake.queue, wake.priority].append(wake)
            else:
                for member in self.chords.open(wake.lanes) if wake.fan_out else [None]:
                    self.send_lane(wake, member)
        for alike in by_route.values():
            for first in range(0, len(alike), _BUNDLE):
                self.send_bundle(alike[first : first + _BUNDLE])

    def send_bundle(self, wakes: Sequence[Wake]) -> None:
        """Many lanes in one message, since a message costs as much as a quick step does."""
        bundle = [tuple(wake) for wake in wakes]
        self._publisher().send(task_name(self._namespace, "bundle"), (bundle,), **self._route(wakes[0]))

    def send_probe(self, queue: str, now: float, mark: int) -> None:
        self._publisher().send(
            task_name(self._namespace, "probe"), (queue, now, mark), queue=self._queue(queue)
        )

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
        self._publisher().send(task_name(self._namespace, "lane"), tuple(wake), **options)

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

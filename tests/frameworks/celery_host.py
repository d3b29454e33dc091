"""An application with Celery tasks, a base class and a schedule of its own."""

import os
import time

from celery import Task, shared_task

from fanflow import Future, Step, step, workflow
from tests.support.probe import Probe


class NotingTask(Task):
    """Adds a note to what each of the app's tasks returns, and would retry anything."""

    autoretry_for = (Exception,)

    def __call__(self, *arguments, **keywords):
        return ["noted", super().__call__(*arguments, **keywords)]


@shared_task(bind=True, name="host.flaky", base=NotingTask, default_retry_delay=0, max_retries=2)
def flaky(task, number: int):
    if task.request.retries < number:
        raise task.retry(countdown=0)
    return task.request.retries


flaky_step = Step.from_task(flaky)


@workflow
def retrying(numbers: list[int]):
    return flaky_step.try_each(numbers)


@step
def square(number: int, nap: float, probe: Probe) -> int:
    probe.record(number)
    time.sleep(nap if number == 0 else 0)
    return number * number


@step
def add(numbers: list[int]) -> int:
    return sum(numbers)


@workflow
def squares(job: tuple[float, Probe]) -> Future[int]:
    return add.do(square.for_each(range(20), *job))


@workflow
def report(numbers: list[int]) -> Future[int]:
    return add.do(numbers)


def configure_cluster(app, flow):
    if "HOST_BASE" in os.environ:
        app.Task = app.subclass_with_self(NotingTask)
    app.conf.beat_schedule = {"report": flow.beat_entry(report, 0.5, input=[1, 2])}

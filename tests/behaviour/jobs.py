"""One fan-out, `discover` then `process` then `report`, whose items do what the test's `Job` says."""

import asyncio
import os
import time
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal
from uuid import uuid4

from fanflow import Cancelled, Future, Permanent, context, step, workflow
from tests.support.probe import Probe
from tests.support.waiting import wait_until

ELSEWHERE = os.environ.setdefault("BEHAVIOUR_QUEUE", f"fanflow_test_{uuid4().hex}")
"""A queue of this test process's own, whose name its workers inherit."""
BACKOFF = 60
STUMBLE_BACKOFF = 0.5
WAIT = 20
"""Seconds to allow for what should take a moment."""


@dataclass(frozen=True)
class Job:
    probe: Probe
    count: int = 3
    cap: int | None = None
    on_item_failure: Literal["cancel", "drain"] = "cancel"
    singly: bool = False
    """Claim items one at a time, so that an item that waits holds back no other."""
    seconds: float = 0
    blocked: tuple[int, ...] = ()
    """These wait at the probe's gate."""
    listening: tuple[int, ...] = ()
    """These wait until they are cancelled."""
    pausing: tuple[int, ...] = ()
    """These pause their run."""
    failing: tuple[int, ...] = ()
    """These raise an error that is retried, until the gate "mended" opens."""
    refusing: tuple[int, ...] = ()
    """These raise `Permanent`, until the gate "mended" opens."""

    @property
    def squares(self) -> list[int]:
        return [number * number for number in range(self.count)]


@step
def discover(job: Job) -> list[int]:
    return list(range(job.count))


@step(backoff=BACKOFF)
def process(number: int, job: Job) -> int:
    probe = job.probe
    probe.record(1, log="running")
    probe.record(number)
    try:
        time.sleep(job.seconds)
        if number in job.blocked:
            probe.wait_at(timeout=WAIT)
        if number in job.listening:
            _listen(number, probe)
        if number in job.pausing:
            context().run.pause()
        if number in job.failing + job.refusing and not probe.is_open("mended"):
            raise (Permanent if number in job.refusing else ValueError)(f"number {number} is unwelcome")
        return number * number
    finally:
        probe.record(-1, log="running")


process_singly = step(name="process_singly", backoff=BACKOFF, commit_each=True)(process.function)


@step
def report(squares: list[int], probe: Probe) -> list[int]:
    probe.record(squares, log="reports")
    return squares


def _process_and_report(numbers: Future[list[int]] | range, job: Job) -> Future[list[int]]:
    squares = (process_singly if job.singly else process).for_each(
        numbers, job, id="process", max_parallel=job.cap, on_item_failure=job.on_item_failure
    )
    return report.do(squares, job.probe)


@workflow
def batch(job: Job) -> Future[list[int]]:
    return _process_and_report(discover.do(job), job)


@workflow
def without_discovery(job: Job) -> Future[list[int]]:
    """The client, not a worker, sends the fan-out's messages."""
    return _process_and_report(range(job.count), job)


@step
def double(number: int) -> int:
    return 2 * number


@workflow
def chained(shape: tuple[int, int]) -> Future[list[int]]:
    count, fan_outs = shape
    numbers = range(count)
    for _ in range(fan_outs):
        numbers = double.for_each(numbers, max_parallel=8)
    return numbers


@step
async def double_later(number: int) -> tuple[int, str]:
    await asyncio.sleep(0.001)
    return 2 * number, context().node


@workflow
def doubled_later(count: int) -> Future[list[tuple[int, str]]]:
    return double_later.for_each(range(count))


@step(timeout=0.3, max_attempts=2, backoff=0)
def overrun(number: int, probe: Probe, heeds_cancel: bool) -> int:
    """Item 1 outstays its timeout on its first attempt."""
    if number == 1 and context().attempt == 1:
        (context().sleep if heeds_cancel else time.sleep)(3 * WAIT)
    return context().attempt


@workflow
def overrunning(terms: tuple[Probe, bool]) -> Future[list[int]]:
    return overrun.for_each(range(3), *terms)


@step(timeout=0.2, max_attempts=1)
async def overrun_later() -> None:
    await asyncio.sleep(3 * WAIT)


@step(max_attempts=3, backoff=0.05)
def hopeless(number: int) -> int:
    if number == 1:
        raise ValueError("never")
    return number


@workflow
def doomed(probe: Probe) -> Future[list[int]]:
    return report.do(hopeless.for_each(range(3), max_parallel=1), probe)


@step(backoff=STUMBLE_BACKOFF)
def stumble(probe: Probe) -> None:
    probe.record(context().attempt, log="stumbles")
    if context().attempt == 1:
        raise ValueError("not yet")


@step(priority=9)
def urgent(probe: Probe) -> None:
    probe.record("urgent")


@step(priority=0)
def unhurried(probe: Probe) -> None:
    probe.record("unhurried")


@step(queue=ELSEWHERE)
def pid_elsewhere(number: int) -> int:
    return os.getpid()


@workflow
def routed() -> Future[list[int]]:
    return pid_elsewhere.for_each(double.for_each(range(3)))


def _listen(number: int, probe: Probe) -> None:
    try:
        context().sleep(WAIT)
    except Cancelled:
        probe.record(number, log="told")


def most_at_once(probe):
    return max(accumulate(probe.values("running")))


def states(run, node="process"):
    """Of a fan-out's items."""
    return [status.state for status in run.steps(node=node) if status.item_index is not None]


def status_of(run, node):
    return next(run.steps(node=node))


def wait_for_items(run, state, count):
    wait_until(lambda: getattr(run.progress("process"), state) == count, f"{count} {state} items", WAIT)


def events_of(flow):
    """A list that grows by (type, node) with each event."""
    events = []
    flow.on_event(lambda event: events.append((event.type, event.node)))
    return events


def errors_of(flow):
    """A list that grows by (event, exception) with each call of `on_error`."""
    errors = []
    flow.on_error(lambda event, error: errors.append((event, error)))
    return errors

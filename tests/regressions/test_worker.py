"""The worker's own threads, and its closing."""

import subprocess
import sys
import threading
import time

from fanflow import Fanflow, Future, Limit, context, step, workflow

EXIT_IN_A_TASK = """
import asyncio, sys
from fanflow import step
from fanflow.testing import Environment

async def helper():
    sys.exit(2)

@step(max_attempts=1)
async def parse() -> None:
    await asyncio.gather(helper())

@step
async def answer() -> int:
    return 42

with Environment() as env:
    print(env.flow.enqueue(parse).wait().state, env.flow.enqueue(answer).result())
"""


def test_an_exit_in_an_async_handlers_own_task_leaves_the_event_loop_running():
    done = subprocess.run([sys.executable, "-c", EXIT_IN_A_TASK], capture_output=True, text=True, timeout=25)
    assert done.stdout.split() == ["failed", "42"], done.stderr


def test_leaving_embedded_mode_after_the_result_still_runs_the_endings():
    tidied = []

    @step
    def work() -> int:
        return 1

    @step
    def tidy(name: str) -> None:
        context().sleep(0.3)
        tidied.append(name)

    @workflow
    def job() -> Future[int]:
        for name in "abc":
            tidy.at_end(name)
        return work.do()

    with Fanflow.embedded(include=[job, work, tidy], concurrency=1) as flow:
        assert flow.submit(job).result(30) == 1
    assert sorted(tidied) == ["a", "b", "c"]


def test_a_slow_hook_does_not_cost_the_next_step_its_lease():
    @step
    def first() -> int:
        return 1

    @step(max_reclaims=0)
    def charge(n: int) -> int:
        return n

    @workflow
    def job() -> Future[int]:
        return charge.do(first.do())

    with Fanflow.embedded(include=[job, first, charge], lease=1, sweep_interval=0.1) as flow:

        @flow.on_event
        def post_to_a_slow_server(event):
            if (event.type, event.node) == ("completed", "first"):
                time.sleep(2)

        assert flow.submit(job).result(30) == 1


def test_a_step_claimed_before_a_slow_hook_does_not_start_after_a_cancel(fanflow_env):
    started = []

    @step
    def first() -> int:
        return 1

    @step
    def second(n: int) -> None:
        started.append(n)

    @workflow
    def job() -> None:
        second.do(first.do())

    @fanflow_env.flow.on_event
    def cancel_and_linger(event):
        if (event.type, event.node) == ("completed", "first"):
            fanflow_env.flow.run(event.run_id).cancel()
            time.sleep(0.2)

    fanflow_env.run(job)
    assert started == []


def test_a_cancelled_call_keeps_its_permit_until_it_returns():
    first_began, second_began = threading.Event(), threading.Event()
    overlaps = []

    @step(limit=Limit("device", concurrency=1))
    def use(first: bool) -> None:
        if first:
            first_began.set()
            overlaps.append(second_began.wait(1))
        else:
            second_began.set()

    with Fanflow.embedded(include=[use]) as flow:
        run = flow.enqueue(use, True)
        assert first_began.wait(30)
        run.cancel()
        flow.enqueue(use, False).result(30)
    assert overlaps == [False]

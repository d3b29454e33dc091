"""Cancel, deadline, timeout and lease."""

import time

import pytest

from fanflow import InvalidState, RunNotCompleted, StepLost, context, step, workflow
from tests.behaviour import jobs
from tests.behaviour.jobs import WAIT, Job, batch, errors_of, states, status_of
from tests.support.waiting import wait_until


def test_cancel_ends_every_unfinished_node_and_item(env, probe):
    run = env.run(batch, Job(probe, cap=1, failing=(1,)))
    run.cancel()
    run.cancel()
    env.advance_time(3_600)
    assert [status.state for status in run.steps(items=False)] == ["completed", "cancelled", "cancelled"]
    assert states(run) == ["completed", "cancelled", "cancelled"]
    assert probe.values() == [0, 1]
    with pytest.raises(RunNotCompleted, match="cancelled"):
        run.result()


def test_a_completed_run_cannot_be_cancelled_or_paused(env, probe):
    run = env.run(batch, Job(probe))
    for control in (run.cancel, run.pause):
        with pytest.raises(InvalidState):
            control()
    assert run.result() == [0, 1, 4]


def test_a_deadline_discards_items_in_play_and_cancels_the_others(env, probe):
    run = env.run(batch, Job(probe, 5, cap=2, failing=(1, 2)), deadline=30)
    env.advance_time(20)
    env.require_state(run, None, "running")
    env.advance_time(11)
    assert (run.status().state, run.status().error_kind) == ("failed", "deadline")
    assert states(run) == ["completed", "discarded", "discarded", "cancelled", "cancelled"]
    assert status_of(run, "process[1]").error_kind == "deadline"
    env.require_state(run, "process", "cancelled")


def test_nothing_starts_after_the_deadline(env, probe):
    job = Job(probe)
    run = env.flow.submit(workflow(lambda: jobs.process.for_each(range(3), job, max_parallel=2)), deadline=30)
    env.advance_time(31)
    assert states(run) == ["discarded", "discarded", "cancelled"]
    assert probe.values() == []


def test_a_deadline_tells_and_discards_a_running_item(embedded, probe):
    run = embedded.submit(batch, Job(probe, 1, listening=(0,)), deadline=1)
    probe.wait_for_calls(1, log="told", timeout=6)
    assert status_of(run, "process[0]").error_kind == "deadline"


def test_a_paused_run_still_meets_its_deadline(env, probe):
    run = env.run(batch, Job(probe, pausing=(0,), singly=True), deadline=30)
    env.advance_time(31)
    assert run.status().error_kind == "deadline"
    assert states(run) == ["completed", "cancelled", "cancelled"]


def test_retry_after_a_deadline_runs_what_is_left_with_the_deadline_counted_afresh(env, probe):
    run = env.run(batch, job := Job(probe, cap=1, failing=(1,)), deadline=30)
    env.advance_time(31)
    run.retry()
    env.advance_time(20)
    env.require_state(run, None, "running")
    env.advance_time(11)
    env.require_state(run, None, "failed")
    probe.open("mended")
    run.retry()
    assert run.result() == job.squares
    assert probe.values().count(0) == 1


def test_a_timeout_applies_to_each_item_and_not_to_their_sum(env):
    @step(timeout=0.4, max_attempts=1)
    def dawdle(number: int) -> None:
        time.sleep(0.05)

    assert env.run(workflow(lambda: dawdle.for_each(range(10)))).status().state == "completed"


def test_a_late_result_is_refused_and_the_next_attempt_waits_for_it(make_embedded, probe):
    @step(timeout=0.1, max_attempts=2, backoff=0)
    def deaf() -> str:
        probe.record("start")
        wait_until(lambda: context().cancelled)
        # Long enough for several sweeps, any of which might start the next attempt too soon.
        time.sleep(0.2)
        probe.record("end")
        return "late"

    status = make_embedded(deaf).enqueue(deaf).wait(WAIT)
    assert (status.state, status.error_kind) == ("failed", "timeout")
    assert probe.values() == ["start", "end", "start", "end"]


def test_a_lease_is_renewed_while_its_handler_runs(make_embedded, probe):
    run = make_embedded(lease=0.6).submit(batch, Job(probe, 1, seconds=1.3))
    assert run.result(WAIT) == [0]
    assert (probe.values(), status_of(run, "process[0]").attempts) == ([0], 1)


def test_an_expired_lease_is_taken_back_and_its_late_result_refused(make_env):
    env = make_env(lease=30)
    errors = errors_of(env.flow)

    @step(max_reclaims=0)
    def freeze() -> str:
        env.advance_time(31)
        return "late"

    run = env.flow.enqueue(freeze)
    assert (run.wait().state, run.status().error_kind) == ("failed", "lost")
    assert [type(error) for _, error in errors] == [StepLost]
    with pytest.raises(RunNotCompleted):
        run.output("freeze")


def test_a_lease_lasts_at_least_the_steps_timeout(make_env):
    env = make_env(lease=30)

    @step(max_reclaims=0, timeout=300)
    def freeze() -> str:
        env.advance_time(200)
        return "in time"

    assert env.flow.enqueue(freeze).result() == "in time"


def test_a_result_that_comes_after_a_cancel_is_ignored(env):
    @step
    def stubborn(number: int) -> int:
        context().run.cancel()
        return number

    run = env.run(workflow(lambda: stubborn.for_each(range(3))))
    assert states(run, "stubborn") == ["cancelled"] * 3


def test_work_under_an_expired_lease_is_run_again_and_only_the_new_result_counts(
    make_embedded, make_env, probe
):
    @step
    def stall() -> int:
        probe.record()
        if context().attempt == 1:
            context().sleep(WAIT)
        return context().attempt

    flow = make_embedded(stall)
    run = flow.enqueue(stall)
    probe.wait_for_calls(1)
    # A sweeper whose clock is ahead sees the lease as expired.
    sweeper = make_env()
    events = jobs.events_of(sweeper.flow)
    sweeper.advance_time(31)
    assert events == [("reclaimed", "stall")]
    make_env(include=[stall]).advance_time(60)
    assert (run.result(WAIT), status_of(run, "stall").attempts) == (2, 2)

import logging
import sys
from contextlib import contextmanager

import pytest

from fanflow import Permanent, RunNotCompleted, context, step, workflow
from tests.behaviour import jobs
from tests.behaviour.jobs import BACKOFF, WAIT, Job, batch, double, errors_of, events_of, states, status_of


@step
def refuse() -> list[int]:
    raise Permanent("no")


@step
def idle() -> None:
    pass


def node_states(run):
    return {status.node: status.state for status in run.steps()}


def test_a_failing_item_is_retried_after_its_backoff_and_then_discarded(env, probe):
    run = env.run(batch, Job(probe, 1, failing=(0,)))
    env.advance_time(BACKOFF - 10)
    assert probe.values() == [0]
    env.advance_time(10)
    assert probe.values() == [0, 0]
    env.drain(skip_time=True)
    item = status_of(run, "process[0]")
    assert (item.state, item.attempts, item.error_kind) == ("discarded", 3, "error")
    assert item.error_type == "ValueError"
    assert "number 0 is unwelcome" in item.error
    assert "jobs.py" in item.traceback


def test_a_backoff_function_is_given_the_attempt(env):
    @step(max_attempts=3, backoff=lambda attempt: 3_600 * attempt)
    def flaky() -> None:
        raise ValueError

    run, attempts = env.run(workflow(lambda: flaky.do())), []
    for _ in range(3):
        env.advance_time(3_601)
        attempts.append(status_of(run, "flaky").attempts)
    assert attempts == [2, 2, 3]


@pytest.mark.parametrize(("error", "attempts"), [(ConnectionError, 3), (KeyError, 1), (Permanent, 1)])
def test_only_errors_within_retry_on_are_retried(env, error, attempts):
    @step(retry_on=(OSError, Permanent), backoff=0)
    def fetch() -> None:
        raise error("no")

    status = status_of(env.run(workflow(lambda: fetch.do())), "fetch")
    assert (status.state, status.attempts, status.error_type) == ("discarded", attempts, error.__name__)


def test_a_handler_that_exits_only_fails_its_step(env):
    leave = step(name="leave", max_attempts=1)(lambda: sys.exit(3))
    assert env.flow.enqueue(leave).wait().state == "failed"


def test_a_discarded_item_discards_its_fan_out_and_cancels_the_rest(env, probe):
    run = env.run(batch, Job(probe, 4, refusing=(1,)))
    fan_out = status_of(run, "process")
    assert (fan_out.state, fan_out.error_kind) == ("discarded", "permanent")
    assert "process[1]" in fan_out.error and "number 1 is unwelcome" in fan_out.error
    assert states(run) == ["completed", "discarded", "cancelled", "cancelled"]
    env.require_state(run, "report", "cancelled")


def test_a_failure_tells_running_items_and_ignores_what_they_return(embedded, probe):
    run = embedded.submit(batch, Job(probe, 2, singly=True, listening=(0,), blocked=(1,), refusing=(1,)))
    probe.wait_for_calls(2)
    probe.open()
    probe.wait_for_calls(1, log="told", timeout=5)
    embedded.close()
    assert states(run) == ["cancelled", "discarded"]
    with pytest.raises(RunNotCompleted):
        run.output("process[0]")


def test_draining_finishes_lower_items_and_names_the_lowest_failure(env, probe):
    run = env.run(batch, Job(probe, 6, on_item_failure="drain", failing=(1,), refusing=(3,)))
    env.require_state(run, None, "running")
    env.drain(skip_time=True)
    assert states(run) == ["completed", "discarded", "completed", "discarded", "cancelled", "cancelled"]
    assert "process[1]" in run.status().error
    assert max(probe.values()) == 3


def test_draining_records_a_higher_item_that_was_already_running(embedded, probe):
    job = Job(probe, 2, on_item_failure="drain", singly=True, blocked=(1,), refusing=(0,))
    embedded.around_step(lambda now: _after_item_one_starts(now, probe))
    run = embedded.submit(batch, job)
    jobs.wait_for_items(run, "discarded", 1)
    assert run.status().state == "running"
    probe.open()
    assert run.wait(WAIT).state == "failed"
    assert run.output("process[1]") == 1


@contextmanager
def _after_item_one_starts(now, probe):
    if now.item_index == 0:
        probe.wait_for_calls(1)
    yield


def test_a_discarded_node_fails_the_run_and_cancels_everything_unfinished(env, probe):
    @workflow
    def both():
        jobs.stumble.do(probe)
        refuse.do()

    run = env.run(both)
    assert (run.status().state, run.status().failed_node) == ("failed", "refuse")
    assert node_states(run) == {"stumble": "cancelled", "refuse": "discarded"}


def test_cancel_branch_cancels_only_what_depends_on_the_failure(env):
    @workflow
    def optional():
        idle.do(id="far", after=idle.do(id="near", after=refuse.do(), on_dep_failure="cancel_branch"))
        return double.do(double.do(1))

    run = env.run(optional)
    assert run.result() == 4
    assert [node_states(run)[node] for node in ("refuse", "near", "far")] == [
        "discarded",
        "cancelled",
        "cancelled",
    ]


def test_one_successor_without_cancel_branch_fails_the_run(env):
    @workflow
    def mixed():
        failed = refuse.do()
        idle.do(after=failed, on_dep_failure="cancel_branch")
        idle.do(after=failed)

    assert env.run(mixed).status().state == "failed"


def test_a_run_whose_result_was_cancelled_fails_after_the_rest_has_run(env):
    @workflow
    def resultless():
        result = double.for_each(refuse.do(), on_dep_failure="cancel_branch")
        idle.do(id="last", after=idle.do())
        return result

    run = env.run(resultless)
    assert (run.status().state, node_states(run)["last"]) == ("failed", "completed")
    with pytest.raises(RunNotCompleted, match="refuse"):
        run.result()


def test_a_fan_out_whose_dependency_fails_never_expands(env):
    run = env.run(workflow(lambda: double.for_each([1, 2], after=refuse.do())))
    assert node_states(run) == {"refuse": "discarded", "double": "cancelled"}
    assert run.progress("double").total == 0


def test_a_failed_run_names_fan_out_and_item_and_keeps_finished_outputs(env, probe):
    run = env.run(batch, Job(probe, 5, refusing=(3,)))
    assert run.status().failed_node == "process"
    assert "process[3]" in run.status().error
    for read in (run.result, lambda: run.output("process"), lambda: run.output("report")):
        with pytest.raises(RunNotCompleted, match=r"process\[3\]"):
            read()
    assert run.output("process[2]") == 4


def test_a_run_in_which_every_item_fails_fails_once(embedded, probe):
    events, errors, everyone = events_of(embedded), errors_of(embedded), tuple(range(5))
    run = embedded.submit(batch, Job(probe, 5, singly=True, blocked=everyone, refusing=everyone))
    probe.wait_for_calls(4)
    probe.open()
    run.wait(WAIT)
    embedded.close()
    assert events.count(("failed", None)) == len(errors) == 1


def test_a_handlers_exception_is_logged_with_its_traceback_run_node_and_attempt(env, caplog):
    @step(backoff=0)
    def flaky(number: int) -> None:
        if context().attempt < 3:
            raise ValueError("not yet")

    run = env.run(workflow(lambda: flaky.for_each([7])))
    records = [record for record in caplog.records if record.levelno >= logging.ERROR]
    assert [(r.run_id, r.node, r.attempt) for r in records] == [(run.id, "flaky[0]", n) for n in (1, 2)]
    assert run.id in records[0].getMessage()
    assert 'raise ValueError("not yet")' in caplog.text


def test_an_item_that_fails_inside_a_claim_costs_the_others_no_attempt(env, probe):
    run = env.run(batch, job := Job(probe, 100, failing=(40, 41, 70)))
    probe.open("mended")
    env.drain(skip_time=True)
    assert run.result() == job.squares
    assert [item.item_index for item in run.steps() if item.attempts > 1] == [40, 41, 70]
    assert len(probe.values()) == 103


def test_a_drain_that_was_paused_ends_after_resume(env, probe):
    run = env.run(batch, Job(probe, 4, on_item_failure="drain", failing=(0,), pausing=(2,), refusing=(2,)))
    probe.open("mended")
    env.advance_time(3_600)
    run.resume()
    assert "process[2]" in run.wait().error
    assert states(run) == ["completed", "completed", "discarded", "cancelled"]

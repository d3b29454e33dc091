from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from fanflow import InvalidState, Permanent, UnknownNode, step, workflow
from tests.behaviour import jobs
from tests.behaviour.jobs import WAIT, Job, batch, events_of, states, status_of


@pytest.mark.parametrize("node", [None, "process", "process[3]"])
def test_retry_runs_what_failed_or_was_cancelled_and_nothing_that_completed(env, probe, node):
    run = env.run(batch, job := Job(probe, 6, refusing=(3,)))
    probe.open("mended")
    run.retry(node)
    assert (run.status().state, run.status().error, run.status().failed_node) == ("running", None, None)
    assert run.result() == job.squares
    assert probe.values() == [0, 1, 2, 3, 3, 4, 5]
    assert probe.values("reports") == [job.squares]


def test_retry_gives_fresh_attempts(env, probe):
    run = env.run(batch, Job(probe, 1, failing=(0,)))
    env.drain(skip_time=True)
    run.retry()
    env.drain(skip_time=True)
    assert (len(probe.values()), status_of(run, "process[0]").attempts) == (6, 3)


def test_retry_runs_todays_code(make_env, probe):
    @step(name="process")
    def mended(number: int, job: Job) -> int:
        return -number

    failed = make_env().run(batch, Job(probe, 4, refusing=(2,)))
    run = make_env(include=[mended, jobs.report]).flow.run(failed.id)
    run.retry()
    assert run.result() == [0, 1, -2, -3]


def test_retries_at_once_act_as_one(env, make_client, probe):
    run = env.run(batch, job := Job(probe, refusing=(1,)))
    probe.open("mended")
    clients, barrier = [make_client() for _ in range(3)], Barrier(3)
    heard = [events_of(client) for client in clients]

    def retry(client):
        found = client.run(run.id)
        barrier.wait(WAIT)
        found.retry()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(retry, clients))
    env.advance_time(10)
    assert run.result() == job.squares
    assert probe.values() == [0, 1, 1, 2]
    assert sum(events.count(("retried", None)) for events in heard) == 1


def test_retry_is_refused_when_it_could_do_nothing(env, probe):
    cancelled = env.flow.submit(batch, Job(probe))
    cancelled.cancel()
    for run in (cancelled, env.run(batch, Job(probe))):
        with pytest.raises(InvalidState):
            run.retry()
    failed = env.run(batch, Job(probe, refusing=(0,)))
    for node in ("proces", "process[3]"):
        with pytest.raises(UnknownNode):
            failed.retry(node)
    assert failed.status().state == "failed"


def test_retry_after_a_drain_reruns_every_failed_item(env, probe):
    run = env.run(batch, job := Job(probe, 6, on_item_failure="drain", failing=(1,), refusing=(3,)))
    env.drain(skip_time=True)
    probe.open("mended")
    run.retry("process[1]")
    assert run.result() == job.squares
    assert [probe.values().count(number) for number in (0, 2, 3, 4)] == [1, 1, 2, 1]


def test_retry_reopens_a_cancelled_branch_of_a_completed_run(env, probe):
    @step
    def optional() -> list[int]:
        if not probe.is_open("mended"):
            raise Permanent("no")
        return [1, 2]

    @workflow
    def branching():
        jobs.double.for_each(optional.do(), on_dep_failure="cancel_branch")
        return jobs.report.do([7], probe)

    run = env.run(branching)
    assert run.result() == [7]
    probe.open("mended")
    run.retry("optional")
    assert (run.result(), run.output("double"), probe.values("reports")) == ([7], [2, 4], [[7]])


def test_a_result_from_before_the_retry_is_refused(embedded, probe):
    job = Job(probe, 2, singly=True, blocked=(0, 1), refusing=(1,))
    calls = []

    @embedded.around_step
    def hold_the_first_call_of_item_zero(now):
        calls.append(now.node)
        is_stale = now.node == "process[0]" and calls.count(now.node) == 1
        yield
        if is_stale:
            probe.wait_at("late", WAIT)
            raise Permanent("from before the retry")

    run = embedded.submit(batch, job)
    probe.wait_for_calls(2)
    probe.open()
    assert run.wait(WAIT).state == "failed"
    probe.open("mended")
    run.retry()
    probe.open("late")
    assert run.result(WAIT) == [0, 1]
    assert states(run) == ["completed"] * 2

import asyncio
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from fanflow import Permanent, Progress, context, step, workflow
from tests.behaviour import jobs
from tests.behaviour.jobs import WAIT, Job, batch, double, errors_of, events_of, status_of
from tests.support.waiting import wait_until


def test_a_fan_out_is_pending_until_it_ends_and_has_no_call_of_its_own(env, probe):
    run = env.flow.submit(batch, Job(probe, failing=(2,)))
    env.require_state(run, "process", "pending")
    env.drain()
    env.require_state(run, "process", "pending")
    probe.open("mended")
    env.drain(skip_time=True)
    env.require_state(run, "process", "completed")
    assert probe.values() == [0, 1, 2, 2]
    assert status_of(run, "process").attempts == 0


def test_a_reader_sees_all_items_as_soon_as_their_dependency_is_complete(embedded, probe):
    events = events_of(embedded)
    run = embedded.submit(batch, Job(probe, 2_000, cap=1, blocked=(0,)))

    def look():
        nodes = {status.node: status for status in run.steps(items=False)}
        seen = nodes["discover"].state == "completed", nodes["process"].items.total
        assert seen in [(False, 0), (True, 2_000)]
        return seen[0]

    wait_until(look)
    probe.wait_for_calls(1)
    run.cancel()
    assert events.count(("expanded", "process")) == 1


def test_each_item_has_its_own_state_attempts_error_and_times(env, probe):
    run = env.run(batch, Job(probe, failing=(1,)))
    done, failing = status_of(run, "process[0]"), status_of(run, "process[1]")
    assert (done.state, done.attempts, done.error) == ("completed", 1, None)
    assert (done.step, done.version, done.fan_out, done.item_index) == ("process", 1, "process", 0)
    assert run.status().created_at <= done.started_at <= done.finished_at
    assert (failing.state, failing.attempts, failing.finished_at) == ("retrying", 1, None)
    assert "number 1 is unwelcome" in failing.error


def test_an_items_idempotency_key_is_its_own_and_outlasts_attempts_and_retries(env):
    seen = []

    @step(max_attempts=2, backoff=0)
    def charge(number: int) -> None:
        now = context()
        seen.append((now.run_id, now.node, now.item_index, now.attempt, now.idempotency_key))
        if number:
            raise ValueError

    charges = workflow(lambda: charge.for_each([0, 1]))
    run = env.run(charges)
    run.retry()
    run.wait()
    assert [call[:4] for call in seen] == [
        (run.id, "charge[0]", 0, 1),
        *[(run.id, "charge[1]", 1, attempt) for attempt in (1, 2, 1, 2)],
    ]
    assert len({call[4] for call in seen[1:]}) == 1
    env.run(charges)
    assert len({call[4] for call in seen}) == 4


def test_outputs_are_in_item_order_and_the_next_step_waits_for_the_last(embedded, probe):
    run = embedded.submit(batch, job := Job(probe, 12, singly=True, blocked=(0,)))
    jobs.wait_for_items(run, "completed", 11)
    assert status_of(run, "report").state == "pending"
    probe.open()
    assert run.result(WAIT) == job.squares
    assert probe.values("reports") == [job.squares]


def test_each_step_after_a_fan_out_of_actions_runs_once_and_in_order(env):
    calls = []

    @step
    def note(label: int | str) -> None:
        calls.append(label)

    @workflow
    def chain():
        note.do("b", after=note.do("a", after=note.for_each(range(5))))

    run = env.run(chain)
    env.advance_time(3_600)
    assert (run.result(), run.output("note")) == (None, None)
    assert calls == [0, 1, 2, 3, 4, "a", "b"]


@pytest.mark.parametrize(("items", "joined"), [([], []), (None, []), ([3], [12])], ids=str)
def test_empty_missing_and_one_item_lists_pass_through_two_fan_outs(env, probe, items, joined):
    @step
    def find() -> list[int] | None:
        return items

    run = env.run(workflow(lambda: jobs.report.do(double.for_each(double.for_each(find.do())), probe)))
    assert run.result() == joined
    assert probe.values("reports") == [joined]


def test_an_empty_list_known_at_submit_needs_no_worker(make_client):
    run = make_client(include=[double]).submit(workflow(lambda: double.for_each([])))
    assert run.result(timeout=0) == []


def test_a_step_that_promises_a_list_cannot_give_none(env):
    @step
    def find() -> list[int]:
        return None

    status = env.run(workflow(lambda: double.for_each(find.do()))).status()
    assert (status.failed_node, status.error_kind) == ("find", "permanent")


def test_a_key_gives_the_first_run_for_as_long_as_that_is_kept(env, probe):
    first = env.run(batch, Job(probe, 2), key="monday")
    again = env.run(batch, Job(probe, 5), key="monday")
    assert (again.id, again.result(), probe.values()) == (first.id, [0, 1], [0, 1])
    assert env.run(batch, Job(probe), key="Monday").id != first.id
    assert env.run(jobs.doubled_later, 1, key="monday").id != first.id
    env.flow.purge(older_than=0)
    assert env.run(batch, Job(probe, 4), key="monday").result() == [0, 1, 4, 9]


def test_racing_clients_with_one_key_make_one_run(make_client, probe):
    clients, barrier = [make_client(include=[jobs]) for _ in range(4)], Barrier(4)

    def submit_all(client):
        ids = []
        for key in "abcde":
            barrier.wait(WAIT)
            ids.append(client.submit(batch, Job(probe), key=key).id)
        return tuple(ids)

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(submit_all, clients))) == 1
    assert len(clients[0].runs()) == 5


@pytest.mark.parametrize("options", [{"commit_each": True}, {"max_reclaims": 0}], ids=str)
def test_items_claimed_singly_are_each_recorded_before_the_next_starts(env, options):
    runs = []

    @step(**options)
    def count_recorded(number: int) -> int:
        return runs[0].progress("count_recorded").completed

    runs.append(env.flow.submit(workflow(lambda: count_recorded.for_each(range(20)))))
    assert runs[0].result() == list(range(20))


def test_quick_items_are_recorded_while_a_later_one_of_their_claim_is_slow(embedded, probe):
    run = embedded.submit(batch, Job(probe, 40, cap=1, blocked=(30,)))
    jobs.wait_for_items(run, "completed", 30)
    probe.open()
    run.result(WAIT)
    assert probe.values() == list(range(40))
    assert {status.attempts for status in run.steps() if status.fan_out} == {1}


@pytest.mark.parametrize("lacking", [{"name": "other", "version": 2}, {"name": "fresh"}], ids=str)
def test_a_worker_leaves_a_step_it_lacks_for_one_that_has_it(make_env, make_client, lacking):
    fresh = step(name="fresh", version=2)(lambda: "new")
    run = make_client(include=[fresh]).enqueue(fresh)
    old = make_env(include=[step(**lacking)(lambda: "old")])
    old.advance_time(10)
    assert (status_of(run, "fresh").state, status_of(run, "fresh").attempts) == ("available", 0)
    (waiting,) = old.flow.run(run.id).status().waiting_for
    assert "fresh" in waiting and "version 2" in waiting
    make_env(include=[fresh]).advance_time(20)
    assert run.result(timeout=0) == "new"


def test_a_renamed_step_finishes_runs_that_know_its_former_name(make_env, make_client):
    before = step(name="before")(lambda: "old")
    run = make_client(include=[before]).enqueue(before)
    make_env(include=[step(name="after", aliases=["before"])(lambda: "new")]).advance_time(10)
    assert run.result(timeout=0) == "new"


def test_a_job_is_a_run_of_one_step(env):
    run = env.flow.enqueue(double, 21, key="answer", tags=["jobs"])
    assert (run.result(), run.input()) == (42, 21)
    assert env.flow.enqueue(double, 1, key="answer") == run
    assert env.flow.runs(tags=["jobs"]) == [run]


def test_many_jobs_succeed_and_fail_each_on_its_own(env):
    @step
    def invert(number: int) -> float:
        if not number:
            raise Permanent("zero")
        return 1 / number

    errors = errors_of(env.flow)
    half, broken, quarter = env.flow.enqueue_many(invert, iter([2, 0, 4]))
    assert (half.result(), broken.wait().state, quarter.result()) == (0.5, "failed", 0.25)
    assert [event.run_id for event, _ in errors] == [broken.id]
    assert env.flow.enqueue_many(invert, []) == []


def test_a_run_is_submitted_and_awaited_from_async_code(embedded, probe):
    async def main():
        run = await embedded.asubmit(batch, Job(probe, blocked=(0,)))
        with pytest.raises(TimeoutError):
            await run.aresult(timeout=0.02)
        probe.open()
        return await run.aresult(WAIT), run.progress("process")

    assert asyncio.run(main()) == ([0, 1, 4], Progress(total=3, completed=3))

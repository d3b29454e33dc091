import re
import subprocess
import sys
import threading
from contextvars import ContextVar
from datetime import timedelta

import pytest

from fanflow import Cancelled, InvalidState, context, step
from fanflow.testing import Environment, step_context
from tests.behaviour import jobs
from tests.behaviour.jobs import Job, batch, double, status_of
from tests.support.process import REPOSITORY


def test_the_fixture_needs_no_server_and_ignores_a_deployments_database(
    monkeypatch, request, tmp_path, probe
):
    monkeypatch.setenv("FANFLOW_DATABASE_URL", f"sqlite:///{tmp_path}/deployed.db")
    monkeypatch.setenv("FANFLOW_REDIS_URL", "unusable://")
    assert request.getfixturevalue("fanflow_env").run(batch, Job(probe)).result() == [0, 1, 4]
    assert list(tmp_path.iterdir()) == []


def test_environments_share_neither_runs_nor_fakes(fanflow_env):
    fanflow_env.override(double, lambda number: -1)
    assert fanflow_env.flow.enqueue(double, 1).result() == -1
    with Environment() as other:
        assert other.flow.runs() == []
        assert other.flow.enqueue(double, 1).result() == 2


def test_the_clock_moves_the_times_that_are_stored(env):
    run = env.flow.enqueue(double, 1)
    env.advance_time(timedelta(days=2))
    assert run.status().finished_at - run.status().created_at >= timedelta(days=2)


def test_skipping_time_works_through_long_backoffs_and_stops_at_the_end(env):
    @step(max_attempts=4, backoff=timedelta(days=1))
    def flaky() -> int:
        return 1 // (context().attempt == 4)

    run = env.flow.enqueue(flaky)
    env.drain(skip_time=True)
    assert run.result() == 1
    assert (run.status().finished_at - run.status().created_at).days == 3


def test_waiting_for_a_run_that_is_not_due_raises_at_once_and_shows_its_steps(env, probe):
    with pytest.raises(TimeoutError, match=r"(?s)advance_time.*process\[1\] +retrying"):
        env.run(batch, Job(probe, failing=(1,))).result()


@pytest.mark.parametrize("node", [None, "process[1]", "missing", "process[9]"])
def test_a_failed_requirement_shows_the_runs_steps(env, probe, node):
    run = env.run(batch, Job(probe, failing=(1,)))
    with pytest.raises(AssertionError, match=r"process\[1\] +retrying +attempts=1 .*unwelcome"):
        env.require_state(run, node, "completed")


def test_a_fake_replaces_the_handler_and_is_held_to_its_annotations(env, probe):
    env.override(jobs.process, lambda number, job: job.count)
    assert (env.run(batch, Job(probe)).result(), probe.values()) == ([3, 3, 3], [])
    env.override(jobs.process, lambda number, job: "many")
    assert status_of(env.run(batch, Job(probe)), "process[0]").error_kind == "permanent"


def test_a_fake_may_be_async_whether_or_not_its_step_is(env):
    async def fake(number):
        return -number

    env.override(double, fake)
    env.override(jobs.double_later, lambda number: (0, "plain"))
    assert env.flow.enqueue(double, 2).result() == -2
    assert env.flow.enqueue(jobs.double_later, 2).result() == (0, "plain")


def test_handlers_run_on_the_tests_thread_and_in_its_context(env):
    tenant = ContextVar("tenant")
    tenant.set("shop")
    where = step(name="where")(lambda: [threading.get_ident(), tenant.get()])
    assert env.flow.enqueue(where).result() == [threading.get_ident(), "shop"]


def test_a_step_called_directly_is_given_a_context():
    with step_context(node="process", item_index=3, attempt=2, idempotency_key="key"):
        assert (context().node, context().attempt, context().idempotency_key) == ("process[3]", 2, "key")
    with step_context(cancelled=True), pytest.raises(Cancelled):
        context().sleep(3_600)
    with pytest.raises(InvalidState, match="step_context"):
        context()


def test_the_manuals_examples_pass_in_a_project_of_their_own(tmp_path):
    page = (REPOSITORY / "docs" / "testing.md").read_text(encoding="utf-8")
    source = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    (tmp_path / "test_manual.py").write_text(source, encoding="utf-8")
    command = [sys.executable, "-m", "pytest", "-q"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert f"{source.count('def test_')} passed" in ended.stdout, ended.stdout

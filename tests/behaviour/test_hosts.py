"""fanflow beside an application's own Celery tasks and settings."""

import copy

import pytest
from celery import Celery

from fanflow import Fanflow
from tests.behaviour import jobs
from tests.behaviour.jobs import WAIT, Job, batch
from tests.support.servers import unique_name

NEVER = 24 * 3_600

HOSTS = {
    "none": {"task_acks_late": True, "task_routes": {"*.*": {"queue": "unserved"}}},
    "rpc": {"result_backend": "rpc://", "task_track_started": True},
    "database": {"result_backend": "db+{sqlite}", "result_expires": 0},
    "redis": {"result_backend": "{redis}", "result_expires": 60},
    "redis-ignored": {"result_backend": "{redis}", "result_expires": 1, "task_ignore_result": True},
}


@pytest.mark.parametrize("name", HOSTS)
def test_a_fan_out_runs_beside_the_apps_tasks_whatever_its_result_backend(
    name, new_cluster, sqlite_url, redis_url, probe, tmp_path
):
    settings = {"result_backend_transport_options": {"global_keyprefix": unique_name()}, **HOSTS[name]}
    if backend := settings.get("result_backend"):
        settings["result_backend"] = backend.format(
            sqlite=f"sqlite:///{tmp_path}/results.db", redis=redis_url
        )
    # With no sweep to fall back on, only a working chord ends the run.
    with new_cluster(sqlite_url, celery_settings=settings, sweep_interval=NEVER) as cluster:
        cluster.start_worker()
        run = cluster.flow.submit(batch, job := Job(probe, 20, cap=2, singly=True, blocked=(0, 1)))
        probe.wait_for_calls(2, timeout=WAIT)
        probe.open()
        assert run.result(WAIT) == job.squares
        greeting = cluster.app.tasks["greet"].delay(probe.directory)
        probe.wait_for_calls(1, log="greetings")
        if backend and not settings.get("task_ignore_result"):
            assert greeting.get(timeout=WAIT, interval=0.02) == "hello"
        del greeting  # Its finaliser talks to the backend.
        assert "Traceback" not in cluster.logs()


def test_attaching_and_submitting_leave_the_apps_settings_alone(place, redis_url, probe):
    with Celery(set_as_current=False, broker="memory://", backend="cache+memory://") as app:
        app.conf.task_default_queue = unique_name()
        before, backend = copy.deepcopy(dict(app.conf)), app.backend
        with Fanflow(app, redis_url=redis_url, include=[jobs], **place) as flow:
            flow.submit(jobs.without_discovery, Job(probe)).cancel()
        assert dict(app.conf) == before
        assert app.backend is backend

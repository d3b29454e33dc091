import re
import subprocess
import sys

import pytest

from tests.frameworks import celery_host
from tests.support.command import run_program
from tests.support.process import REPOSITORY, Process, clean_environment
from tests.support.waiting import wait_until

WAIT = 30
NEVER = 24 * 3600

HOSTS = {
    "routes": {"task_routes": {"*": {"queue": "unserved"}}},
    "annotations": {
        "task_annotations": {"*": {"rate_limit": "1/h", "time_limit": 0.5, "ignore_result": False}}
    },
    "time limit": {"task_time_limit": 0.6, "task_soft_time_limit": 0.5},
    "base class": {},
    "recycling": {"worker_max_tasks_per_child": 1},
    "msgpack": {"task_serializer": "msgpack", "result_serializer": "msgpack", "accept_content": ["msgpack"]},
    "pickle": {"task_serializer": "pickle", "accept_content": ["pickle"]},
}


@pytest.mark.parametrize("host", HOSTS)
def test_fan_outs_and_ticks_run_once_whatever_the_apps_settings(host, make_cluster, sqlite_url, probe):
    # With no sweep to fall back on, a message that is lost or held back stops the run.
    cluster = make_cluster([celery_host], sqlite_url, celery_settings=HOSTS[host], sweep_interval=NEVER)
    cluster.start_worker(env={"C_FORCE_ROOT": "1", **({"HOST_BASE": "1"} if host == "base class" else {})})
    nap = 2 if host in ("annotations", "time limit") else 0
    assert cluster.flow.submit(celery_host.squares, (nap, probe)).result(WAIT) == 2470
    assert sorted(probe.values()) == list(range(20))

    entry = cluster.app.conf.beat_schedule["report"]
    for sent_at in (1.0, 2.0):
        cluster.app.tasks[entry["task"]].apply_async(entry["args"], {"sent_at": sent_at}, **entry["options"])
    runs = wait_until(lambda: len(found := cluster.flow.runs(workflow="report")) == 2 and found)
    assert [run.result(WAIT) for run in runs] == [3, 3]
    assert "Traceback" not in cluster.logs()


def test_a_task_keeps_its_base_and_retries_as_a_step_and_still_works_alone(make_cluster, sqlite_url):
    backend = {"result_backend": f"db+{sqlite_url}.results"}
    cluster = make_cluster([celery_host], sqlite_url, celery_settings=backend, sweep_interval=0.1)
    cluster.start_worker(concurrency=1)
    run = cluster.flow.submit(celery_host.retrying, [0, 2, 3])
    assert [outcome.value for outcome in run.result(WAIT)] == [["noted", 0], ["noted", 2], None]
    assert [item.attempts for item in run.steps() if item.fan_out] == [1, 3, 3]
    assert cluster.app.tasks["host.flaky"].delay(1).get(WAIT, interval=0.05) == ["noted", 1]


def test_the_guides_chord_and_its_workflow_agree(private_redis, sqlite_url, tmp_path):
    page = (REPOSITORY / "docs/celery.md").read_text(encoding="utf-8")
    source = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    (tmp_path / "library.py").write_text(source)
    (tmp_path / "books").mkdir()
    for number in range(1, 5):
        (tmp_path / f"books/{number}.txt").write_text("word " * number)
    env = {**clean_environment(), "REDIS_URL": private_redis.url, "FANFLOW_DATABASE_URL": sqlite_url}
    options = {"cwd": tmp_path, "env": env}
    assert run_program("--app", "library:flow", "migrate", **options).returncode == 0
    command = [sys.executable, "-m", "celery", "-A", "library", "worker", "-c", "2", "--without-mingle"]
    worker = Process(command, tmp_path / "log", **options)
    script = "from library import *; print(count_with_chord('books'), count_with_workflow('books'))"
    try:
        assert subprocess.check_output([sys.executable, "-c", script], timeout=60, **options) == b"10 10\n"
    finally:
        worker.kill()
        print(worker.log())

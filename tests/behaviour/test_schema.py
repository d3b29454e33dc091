import subprocess
import sys

import pytest
from sqlalchemy import text

from fanflow import Fanflow, SchemaOutdated
from tests.behaviour import jobs
from tests.behaviour.jobs import WAIT, Job, batch, double
from tests.support.cluster import APP_MODULE
from tests.support.statements import connect


def test_a_client_without_the_schema_names_the_command_and_works_after_it(database_url):
    with Fanflow(None, database_url=database_url, include=[jobs]) as flow:
        for use in (flow.runs, lambda: flow.enqueue(double, 1)):
            with pytest.raises(SchemaOutdated, match="fanflow migrate"):
                use()
        flow.migrate()
        run = flow.enqueue(double, 1)
        flow.migrate()
        assert flow.runs() == [run]


def test_a_worker_without_the_schema_stops_and_names_the_command(database_url, new_cluster):
    with new_cluster(database_url, migrate=False) as cluster:
        command = [sys.executable, "-m", "celery", "-A", f"{APP_MODULE}:app", "worker", "--pool=solo"]
        ended = subprocess.run(
            command, env=cluster.environment(), capture_output=True, text=True, timeout=WAIT
        )
    assert ended.returncode != 0
    assert "SchemaOutdated" in ended.stderr and "fanflow migrate" in ended.stderr
    assert "Traceback" not in ended.stderr


def test_an_older_schema_is_refused_and_a_newer_one_accepted(database_url):
    def runs_at(revision):
        with connect(database_url) as connection:
            connection.execute(text("UPDATE fanflow_schema_version SET version_num = :n"), {"n": revision})
        with Fanflow(None, database_url=database_url) as flow:
            return flow.runs()

    with Fanflow(None, database_url=database_url) as flow:
        flow.migrate()
    with pytest.raises(SchemaOutdated, match="fanflow migrate"):
        runs_at("0000")
    assert runs_at("9999") == []


def test_a_worker_leaves_alone_a_run_of_a_newer_graph_format(env, migrated_url, probe):
    newer = env.flow.submit(batch, Job(probe), deadline=10)
    with connect(migrated_url) as connection:
        connection.execute(
            text("UPDATE fanflow_runs SET graph_format = 9999 WHERE id = :id"), {"id": newer.id}
        )
    ordinary = env.flow.enqueue(double, 1)
    env.advance_time(3_600)
    assert ordinary.result() == 2
    assert (newer.status().state, jobs.status_of(newer, "discover").attempts) == ("running", 0)

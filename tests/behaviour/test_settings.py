from datetime import timedelta

import pytest
from celery import Celery

from fanflow import ConfigurationError, Fanflow, PayloadTooLarge
from tests.behaviour import jobs
from tests.behaviour.jobs import WAIT, Job, batch, double


def test_every_keyword_can_come_from_the_environment(monkeypatch, sqlite_url):
    given = {
        "database_url": (sqlite_url, sqlite_url),
        "redis_url": ("redis://127.0.0.1/3", "redis://127.0.0.1/3"),
        "include": ("shop.jobs, shop.more", ["shop.jobs", "shop.more"]),
        "namespace": ("shop", "shop"),
        "lease": ("7.5", 7.5),
        "sweep_interval": ("2", 2),
        "engine_options": ('{"echo": false}', {"echo": False}),
        "max_items": ("10", 10),
        "input_bytes": ("1000", 1_000),
        "output_bytes": ("none", None),
        "retention": ("60", 60),
    }
    for name, (text, _) in given.items():
        monkeypatch.setenv(f"FANFLOW_{name.upper()}", text)
    settings = Fanflow(None).settings
    assert {name: getattr(settings, name) for name in given} == {
        name: value for name, (_, value) in given.items()
    }


def test_a_variable_takes_effect_and_a_keyword_outranks_it(make_env, monkeypatch, probe):
    monkeypatch.setenv("FANFLOW_INPUT_BYTES", "10")
    with pytest.raises(PayloadTooLarge):
        make_env().run(batch, Job(probe))
    assert make_env(input_bytes=None, lease=timedelta(minutes=1)).run(batch, Job(probe)).result() == [0, 1, 4]


@pytest.mark.parametrize(
    ("variable", "text"),
    [("FANFLOW_LEASE", "soon"), ("FANFLOW_MAX_ITEMS", "0"), ("FANFLOW_ENGINE_OPTIONS", "{")],
)
def test_a_wrong_variable_is_named(monkeypatch, sqlite_url, variable, text):
    monkeypatch.setenv(variable, text)
    with pytest.raises(ConfigurationError, match=variable):
        Fanflow(None, database_url=sqlite_url)


def test_a_missing_or_misspelt_setting_is_named(sqlite_url):
    with pytest.raises(ConfigurationError, match="FANFLOW_DATABASE_URL"):
        Fanflow(None)
    with pytest.raises(ConfigurationError, match="max_items"):
        Fanflow(None, database_url=sqlite_url, max_item=1)


def test_a_broker_that_is_not_redis_needs_a_redis_url(place):
    with (
        Celery(set_as_current=False, broker="memory://") as app,
        Fanflow(app, include=[jobs], **place) as flow,
    ):
        with pytest.raises(ConfigurationError, match="redis_url"):
            flow.enqueue(double, 1)
        with Fanflow(None, **place) as reader:
            assert reader.runs() == []


def test_embedded_mode_stays_away_from_the_servers_in_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("FANFLOW_DATABASE_URL", f"sqlite:///{tmp_path}/deployed.db")
    for variable in ("FANFLOW_REDIS_URL", "CELERY_BROKER_URL", "CELERY_RESULT_BACKEND"):
        monkeypatch.setenv(variable, "unusable://")
    with Fanflow.embedded(include=[jobs]) as flow:
        assert flow.submit(jobs.chained, (3, 1)).result(WAIT) == [0, 2, 4]
    assert list(tmp_path.iterdir()) == []


def test_an_embedded_file_carries_an_unfinished_run_to_the_next_start(tmp_path, probe):
    with Fanflow.embedded(tmp_path / "runs.db", include=[jobs]) as flow:
        run_id = flow.submit(batch, Job(probe, cap=1, singly=True, pausing=(0,))).id
        probe.wait_for_calls(1)
    with Fanflow.embedded(tmp_path / "runs.db", include=[jobs]) as flow:
        flow.run(run_id).resume()
        assert flow.run(run_id).result(WAIT) == [0, 1, 4]
    assert probe.values() == [0, 1, 2]

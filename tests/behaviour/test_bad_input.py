import logging
import socket
import traceback

import pytest
from celery import Celery

from fanflow import BuildError, DatabaseUnavailable, Fanflow, FanflowError, UnknownStep, step, workflow
from tests.behaviour import jobs
from tests.behaviour.jobs import Job, batch, double

PASSWORD = "hunter2"


@pytest.fixture
def flow(make_client):
    """No refusal may leave a run behind."""
    yield (flow := make_client(include=[jobs]))
    assert flow.runs() == []


@pytest.fixture
def dead_port():
    """Held for the test, so that nothing else listens there."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.mark.parametrize("call", ["submit", "validate"])
def test_an_input_of_the_wrong_type_names_the_workflow_and_the_field(flow, probe, call):
    with pytest.raises(BuildError, match=r"(?s)batch.*count"):
        getattr(flow, call)(batch, {"probe": probe, "count": "many"})


@pytest.mark.parametrize("call", ["submit", "validate"])
@pytest.mark.parametrize(("name", "version"), [("stranger", 1), ("double", 2)])
def test_an_unregistered_item_step_is_named_with_the_way_to_include_it(flow, call, name, version):
    unknown = step(name=name, version=version)(double.function)
    with pytest.raises(UnknownStep, match=rf"(?s){name}.*include"):
        getattr(flow, call)(workflow(lambda: unknown.for_each([1])))


def test_an_input_with_no_json_form_names_the_field(flow):
    with pytest.raises(FanflowError, match="handle"):
        flow.submit(workflow(lambda anything: double.do(1)), {"handle": object()})


@pytest.mark.parametrize("inputs", [[1, "two", 3], "123"], ids=str)
def test_one_bad_input_among_many_jobs_stores_none(flow, inputs):
    with pytest.raises(FanflowError):
        flow.enqueue_many(double, inputs)


@pytest.mark.parametrize("option", [{"deadline": -1}, {"key": 7.5}, {"tags": [None]}], ids=str)
def test_a_wrong_option_of_submit_is_named(flow, probe, option):
    with pytest.raises(FanflowError, match=next(iter(option)).removesuffix("s")):
        flow.submit(batch, Job(probe), **option)


def test_an_unreachable_database_is_named_at_first_use_and_not_before(dead_port):
    with Fanflow(None, database_url=f"postgresql://shop@127.0.0.1:{dead_port}/shop", include=[jobs]) as flow:
        for use in (flow.migrate, flow.runs, lambda: flow.enqueue(double, 1)):
            with pytest.raises(DatabaseUnavailable, match=rf"{dead_port}.*database_url"):
                use()


@pytest.mark.parametrize(
    "keywords",
    [
        {"database_url": "postgresql://shop:{password}@127.0.0.1:{port}/shop"},
        {"database_url": "postgresql://shop@127.0.0.1:{port}/shop?password={password}"},
        {"database_url": "postgresql://shop:x@{password}@127.0.0.1:{port}/shop"},
        {"database_url": "postgresql://shop:{password}@127.0.0.1:port/shop"},
        {"database_url": "postgresql:/shop:{password}@127.0.0.1:{port}/shop"},
        {"database_url": "unknown://shop:{password}@127.0.0.1:{port}/shop"},
        {"redis_url": "unknown://:{password}@127.0.0.1:{port}"},
        {"redis_url": "redis://:{password}/x@127.0.0.1:{port}"},
    ],
    ids=lambda keywords: next(iter(keywords.values())),
)
def test_a_bad_url_gives_a_fanflow_error_without_its_password(keywords, dead_port, sqlite_url, caplog):
    caplog.set_level(logging.DEBUG)
    keywords = {name: url.format(password=PASSWORD, port=dead_port) for name, url in keywords.items()}
    keywords.setdefault("database_url", sqlite_url)
    with pytest.raises(FanflowError) as caught, Fanflow(None, include=[jobs], **keywords) as flow:
        flow.migrate()
        flow.enqueue(double, 1)
    assert PASSWORD not in "".join(traceback.format_exception(caught.value)) + caplog.text


def test_with_the_broker_and_redis_down_submit_returns_and_the_run_goes_on_later(
    place, make_env, dead_port, probe, caplog
):
    caplog.set_level(logging.DEBUG)
    app = Celery(set_as_current=False, broker=f"redis://:{PASSWORD}@127.0.0.1:{dead_port}/0")
    with app, Fanflow(app, include=[jobs], **place) as flow:
        run = flow.submit(jobs.without_discovery, Job(probe, cap=2))
        assert run.status().state == "running"
        assert "broker" in caplog.text
        make_env(include=[jobs]).advance_time(10)
        assert run.result(timeout=0) == [0, 1, 4]
    assert PASSWORD not in caplog.text

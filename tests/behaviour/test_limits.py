import pytest

from fanflow import PayloadTooLarge, TooManyItems, step, workflow
from tests.behaviour import jobs
from tests.behaviour.jobs import Job, batch, double, errors_of, events_of, status_of


@step
def pad(size: int) -> str:
    return "x" * size


@step
def identity(value):
    return value


@workflow
def padded(count: int):
    return pad.for_each([100] * count, id="process")


@workflow
def listless(value):
    return double.for_each(identity.do(value), id="process")


def assert_discarded(run, events, errors, error_type):
    fan_out = status_of(run, "process")
    assert (run.status().failed_node, fan_out.state, fan_out.error_kind) == (
        "process",
        "discarded",
        "permanent",
    )
    assert events.count(("discarded", "process")) == 1
    ((event, error),) = errors
    assert event.node == "process" and isinstance(error, error_type)
    assert str(error) in fan_out.error


def test_too_many_items_discard_the_fan_out(make_env, probe):
    env = make_env(max_items=3)
    events, errors = events_of(env.flow), errors_of(env.flow)
    assert_discarded(env.run(batch, Job(probe, 4)), events, errors, TooManyItems)
    assert probe.values() == []
    assert env.run(batch, Job(probe, 3)).result() == [0, 1, 4]


def test_collected_output_is_refused_as_soon_as_its_total_is_too_large(make_env):
    env = make_env(output_bytes=1_000)
    events, errors = events_of(env.flow), errors_of(env.flow)
    run = env.run(padded, 5_000)
    assert_discarded(run, events, errors, PayloadTooLarge)
    assert run.progress("process").cancelled > 2_500


@pytest.mark.parametrize("value", ["text", {"a": 1}, 7], ids=str)
def test_an_upstream_output_that_is_no_list_discards_the_fan_out(env, value):
    events, errors = events_of(env.flow), errors_of(env.flow)
    run = env.run(listless, value)
    assert_discarded(run, events, errors, Exception)
    assert "list" in run.status().error


def test_the_limits_are_those_of_the_client_that_submitted(make_env, make_client, probe):
    strict = make_client(include=[jobs], max_items=2).submit(batch, Job(probe))
    generous = make_client(include=[jobs], max_items=9).submit(batch, Job(probe, 9))
    make_env(include=[jobs], max_items=5).advance_time(10)
    assert (strict.status().state, generous.status().state) == ("failed", "completed")


def test_an_oversized_input_is_refused_at_submit(make_env):
    flow = make_env(input_bytes=100).flow
    for call in (flow.validate, flow.submit):
        with pytest.raises(PayloadTooLarge, match="input_bytes"):
            call(listless, "é" * 60)
    assert flow.runs() == []


def test_an_oversized_output_discards_its_own_step(make_env):
    env = make_env(output_bytes=100)
    errors = errors_of(env.flow)
    run = env.run(workflow(lambda: pad.for_each([1, 200])))
    item = status_of(run, "pad[1]")
    assert (item.state, item.error_kind, item.attempts) == ("discarded", "permanent", 1)
    assert [type(error) for _, error in errors] == [PayloadTooLarge]


@pytest.mark.parametrize("limit", [{"max_items": 10}, {"output_bytes": 1_000}], ids=str)
def test_retrying_into_the_same_limit_returns_with_the_run_failed_again(make_env, limit):
    env = make_env(**limit)
    run = env.run(padded, 20)
    errors = errors_of(env.flow)
    run.retry()
    assert (run.status().state, len(errors)) == ("failed", 1)


@pytest.mark.parametrize("limit", [{"max_items": 10}, {"output_bytes": 1_000}], ids=str)
def test_retrying_with_new_limits_expands_or_collects_again(make_env, limit):
    failed = make_env(**limit).run(padded, 20)
    run = make_env(include=[pad]).flow.run(failed.id)
    run.retry(new_limits=True)
    assert run.result() == ["x" * 100] * 20

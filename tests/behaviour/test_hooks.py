from contextlib import suppress

from fanflow import Permanent, context
from tests.behaviour.jobs import Job, batch, double, errors_of, events_of, status_of


def test_on_error_fires_once_for_the_item_and_not_for_retries_or_its_fan_out(env, probe):
    errors = errors_of(env.flow)
    run = env.run(batch, Job(probe, failing=(1,)))
    assert errors == []
    env.drain(skip_time=True)
    ((event, error),) = errors
    assert (event.type, event.run_id, event.item_index, event.attempt) == ("discarded", run.id, 1, 3)
    assert event.node == "process[1]"
    assert repr(error) == "ValueError('number 1 is unwelcome')"


def test_a_hook_that_raises_is_logged_and_changes_nothing(env, probe, caplog):
    @env.flow.on_event
    @env.flow.on_error
    def broken(*_):
        raise RuntimeError("the hook is broken")

    errors = errors_of(env.flow)
    assert env.run(batch, Job(probe)).result() == [0, 1, 4]
    assert "number 0" in env.run(batch, Job(probe, refusing=(0,))).status().error
    assert [type(error) for _, error in errors] == [Permanent]
    assert "the hook is broken" in caplog.text


def test_on_event_hears_each_change_in_order(env, probe):
    events = events_of(env.flow)
    env.run(batch, Job(probe, 1, failing=(0,)))
    probe.open("mended")
    env.drain(skip_time=True)
    assert events == [
        ("submitted", None),
        ("started", "discover"),
        ("completed", "discover"),
        ("expanded", "process"),
        ("started", "process[0]"),
        ("retrying", "process[0]"),
        ("started", "process[0]"),
        ("completed", "process[0]"),
        ("completed", "process"),
        ("started", "report"),
        ("completed", "report"),
        ("completed", None),
    ]


def test_every_item_of_a_large_fan_out_is_heard_to_start_and_complete_once(env, probe):
    events = events_of(env.flow)
    env.run(batch, Job(probe, 200))
    for kind in ("started", "completed"):
        heard = [node for type_, node in events if type_ == kind and "[" in (node or "")]
        assert heard == [f"process[{index}]" for index in range(200)]


def test_on_event_hears_the_controls(env, probe):
    events = events_of(env.flow)
    run = env.run(batch, Job(probe, refusing=(0,)))
    for control in (run.retry, run.pause, run.resume, run.cancel):
        control()
    of_run = [kind for kind, node in events if node is None]
    assert of_run == ["submitted", "failed", "retried", "paused", "resumed", "cancelled"]


def test_around_step_wraps_every_call_with_the_first_hook_outermost(env, probe):
    trail = []
    for name in ("outer", "inner"):

        @env.flow.around_step
        def wrap(given, name=name):
            trail.append((name, given.node))
            yield
            trail.append((name, context().node))

    env.run(batch, Job(probe, 2))
    nodes = ["discover", "process[0]", "process[1]", "report"]
    assert trail == [(name, node) for node in nodes for name in ("outer", "inner", "inner", "outer")]


def test_around_step_cannot_turn_a_failure_into_a_success(env, probe):
    env.flow.around_step(lambda _: suppress(Exception))
    assert "number 0" in env.run(batch, Job(probe, refusing=(0,))).status().error


def test_an_around_step_that_raises_fails_the_attempt(env):
    @env.flow.around_step
    def commit(given):
        yield
        if given.attempt == 1:
            raise ConnectionError("the commit failed")

    run = env.flow.enqueue(double, 2)
    env.drain(skip_time=True)
    assert (run.result(), status_of(run, "double").attempts) == (4, 2)

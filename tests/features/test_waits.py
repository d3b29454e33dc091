from datetime import date

import pytest
from pydantic import BaseModel

from fanflow import InvalidState, InvalidValue, RunNotCompleted, gather, sleep, wait_for
from tests.behaviour.jobs import errors_of, states, status_of
from tests.features.jobs import BACKOFF, Script, double, note, square, submit


class Approval(BaseModel):
    by: str
    on: date


def test_a_signal_gives_its_wait_a_typed_value_and_the_first_wins(env):
    run = submit(env, lambda: wait_for("approval", Approval))
    env.advance_time(86_400)
    assert "approval" in run.status().waiting_for[0]
    assert run.signal("approval", first := Approval(by="Ada", on=date(2030, 1, 2)))
    assert not run.signal("approval", Approval(by="Bo", on=date(2030, 1, 3)))
    assert run.result() == first


def test_an_early_signal_is_kept(env):
    run = submit(env, lambda: double.do(wait_for("number", int, after=sleep(60))))
    assert (run.signal("number", 4), run.signal("number", 5)) == (True, False)
    env.advance_time(59)
    env.require_state(run, "double", "pending")
    env.advance_time(1)
    assert run.result() == 8


def test_a_signal_of_the_wrong_type_is_refused_and_does_not_win(env):
    run = submit(env, lambda: wait_for("number", int))
    with pytest.raises(InvalidValue, match="number"):
        run.signal("number", "four")
    assert (run.signal("number", 4), run.result()) == (True, 4)


@pytest.mark.parametrize("default", [7, None])
def test_max_wait_gives_the_default_and_a_later_signal_loses(env, default):
    run = submit(env, lambda: wait_for("number", int | None, max_wait=60, default=default, after=sleep(100)))
    env.advance_time(100)
    env.advance_time(50)
    env.require_state(run, None, "running")
    env.advance_time(10)
    assert (run.signal("number", 4), run.result()) == (False, default)


def test_max_wait_without_a_default_is_a_timeout_and_retry_waits_again(env):
    run = submit(env, lambda: wait_for("number", int, max_wait=60))
    env.advance_time(60)
    assert (run.status().state, run.status().error_kind) == ("failed", "timeout")
    run.retry()
    env.advance_time(50)
    assert (run.signal("number", 4), run.result()) == (True, 4)


def test_what_follows_a_wait_or_a_sleep_is_held_by_a_pause(env, probe):
    run = submit(env, lambda: note.do(wait_for("number", int), probe, after=sleep(60)))
    run.pause()
    assert run.signal("number", 4)
    env.advance_time(120)
    assert probe.values("notes") == []
    run.resume()
    assert (run.result(), probe.values("notes")) == (None, [4])


def test_cancel_ends_waits_and_a_signal_then_loses(env):
    run = submit(env, lambda: wait_for("number", int, after=sleep(0)))
    run.cancel()
    assert not run.signal("number", 4)
    env.require_state(run, "number", "cancelled")


def test_a_deadline_ends_waits_and_retry_opens_them_again(env):
    run = submit(env, lambda: gather(wait_for("a", int), wait_for("b", int, after=sleep(20))), deadline=30)
    run.signal("a", 1)
    env.advance_time(30)
    assert run.status().error_kind == "deadline"
    run.retry()
    run.signal("b", 2)
    env.advance_time(20)
    assert run.result() == [1, 2]


def test_skipping_time_passes_sleeps_and_stops_at_a_wait_with_no_end(env):
    run = submit(env, lambda: wait_for("number", int, after=sleep(86_400, after=sleep(86_400))))
    env.drain(skip_time=True)
    env.require_state(run, "sleep-2", "completed")
    with pytest.raises(TimeoutError, match="signal"):
        run.result()


@pytest.mark.parametrize("ending", ["completed", "failed", "cancelled", "deadline"])
def test_at_end_runs_for_the_endings_that_it_names(env, probe, ending):
    def build():
        note.at_end("always", probe)
        for way in ("completed", "failed", "cancelled"):
            note.at_end(way, probe, on=(way,))
        return square.do(wait_for("number", int), Script(probe, refusing=(1,)))

    run = submit(env, build, deadline=60)
    assert probe.values("notes") == []
    if ending == "cancelled":
        run.cancel()
    elif ending != "deadline":
        run.signal("number", int(ending == "failed"))
    env.drain()
    env.advance_time(60)
    state = ending.replace("deadline", "failed")
    assert (run.status().state, sorted(probe.values("notes"))) == (state, ["always", state])


def test_at_end_runs_at_each_ending_unless_an_input_is_missing(env, probe):
    def build():
        first = double.do(1)
        second = square.do(first, Script(probe, refusing=(2,)))
        note.at_end(first, probe)
        note.at_end(second, probe)
        return second

    run = submit(env, build)
    assert probe.values("notes") == [2]
    probe.open("mended")
    run.retry()
    assert (run.result(), sorted(probe.values("notes"))) == (4, [2, 2, 4])


def test_at_end_is_retried_and_its_failure_is_reported_without_changing_the_run(env, probe):
    def build():
        square.at_end(3, Script(probe, failing=(3,)))
        return double.do(1)

    errors = errors_of(env.flow)
    run = submit(env, build, deadline=BACKOFF / 2)
    assert (run.result(), run.status().ending) == (2, True)
    env.drain(skip_time=True)
    assert (run.wait(at_end=True).state, status_of(run, "square").attempts) == ("completed", 3)
    assert [event.node for event, _ in errors] == ["square"]
    probe.open("mended")
    run.retry("square")
    env.drain()
    assert run.output("square") == 9


def test_at_end_runs_when_a_paused_run_is_cancelled(env, probe):
    run = submit(env, lambda: note.at_end("over", probe) or sleep(60))
    run.pause()
    run.cancel()
    env.drain()
    assert probe.values("notes") == ["over"]
    with pytest.raises(RunNotCompleted):
        run.result()


def test_the_cap_of_a_live_run_is_raised_lowered_and_lifted(env, probe):
    script = Script(probe, failing=(0, 1, 2, 3, 4))
    run = submit(env, lambda: square.for_each(range(6), script, id="process", max_parallel=1))
    run.set_max_parallel("process", 3)
    env.drain()
    assert states(run) == ["retrying"] * 3 + ["pending"] * 3
    run.set_max_parallel("process", 1)
    env.advance_time(BACKOFF)
    assert states(run)[3:] == ["pending"] * 3
    run.set_max_parallel("process", None)
    env.drain()
    assert states(run)[3:] == ["retrying", "retrying", "completed"]
    probe.open("mended")
    env.advance_time(BACKOFF)
    assert run.result() == [0, 1, 4, 9, 16, 25]


def test_a_cap_is_set_before_the_fan_out_expands_and_only_on_a_fan_out(env, probe):
    run = submit(env, lambda: square.for_each(range(3), Script(probe, failing=(0,)), after=sleep(1)))
    run.set_max_parallel("square", 1)
    env.advance_time(1)
    assert states(run, "square") == ["retrying", "pending", "pending"]
    with pytest.raises(InvalidState, match="not a fan-out"):
        run.set_max_parallel("sleep", 1)
    with pytest.raises(InvalidValue, match="at least 1"):
        run.set_max_parallel("square", 0)

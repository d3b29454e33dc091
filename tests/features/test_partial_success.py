import pytest

from fanflow import InvalidState, ItemFailed, Outcome, RunNotCompleted, step
from tests.behaviour.jobs import errors_of, states, status_of
from tests.features.jobs import BACKOFF, Script, add, double, note, square, square_later, submit


@step
def values_of(outcomes: list[Outcome[int]]) -> list[int]:
    return [outcome.unwrap() if outcome.ok else -1 for outcome in outcomes]


@step
def nothing_or_failure(number: int) -> int | None:
    return None if 1 / number else 0


@pytest.fixture(params=[square, square_later], ids=["sync", "async"])
def tolerant(request, env):
    def run(script, count=4, deadline=None, **options):
        return submit(
            env,
            lambda: values_of.do(request.param.try_each(range(count), script, id="process", **options)),
            deadline=deadline,
        )

    return run


def test_the_join_sees_values_and_errors_in_position(env, tolerant, probe):
    errors = errors_of(env.flow)
    run = tolerant(Script(probe, refusing=(2, 7)), 10, max_failures=2)
    assert run.result() == [0, 1, -1, 9, 16, 25, 36, -1, 64, 81]
    outcomes = run.output("process")
    assert [outcome.index for outcome in outcomes] == list(range(10))
    error = outcomes[7].error
    assert (error.kind, error.type, error.message) == ("permanent", "Permanent", "number 7 is unwelcome")
    with pytest.raises(ItemFailed, match="number 7"):
        outcomes[7].unwrap()
    assert sorted(event.node for event, _ in errors) == ["process[2]", "process[7]"]


def test_a_failed_item_is_not_mistaken_for_none(env):
    run = submit(env, lambda: nothing_or_failure.try_each([0, 1]))
    env.drain(skip_time=True)
    assert [(outcome.ok, outcome.value) for outcome in run.result()] == [(False, None), (True, None)]


@pytest.mark.parametrize(
    ("threshold", "state"),
    [
        ({"max_failures": 0}, "failed"),
        ({"max_failures": 1}, "failed"),
        ({"max_failure_ratio": 0.19}, "failed"),
        ({"max_failure_ratio": 0.2}, "completed"),
        ({"max_failures": 5, "max_failure_ratio": 0.1}, "failed"),
    ],
    ids=str,
)
def test_the_fan_out_fails_only_past_its_threshold(env, probe, threshold, state):
    run = submit(env, lambda: square.try_each(range(10), Script(probe, refusing=(2, 7)), **threshold))
    env.require_state(run, None, state)
    assert run.output("square[1]") == 1


def test_a_ratio_is_not_rounded_down_by_float_arithmetic(env, probe):
    script = Script(probe, refusing=tuple(range(29)))
    run = submit(env, lambda: square.try_each(range(100), script, max_failure_ratio=0.29))
    env.require_state(run, None, "completed")


def test_an_empty_list_and_a_list_of_failures_both_complete(tolerant, probe):
    assert tolerant(Script(probe), 0).result() == []
    assert tolerant(Script(probe, refusing=(0, 1)), 2, max_parallel=1).result() == [-1, -1]


def test_failed_actions_have_outcomes(env, probe):
    @step(max_attempts=1)
    def act(number: int) -> None:
        Script(probe, failing=(1,)).play(number)

    assert [outcome.ok for outcome in submit(env, lambda: act.try_each(range(3))).result()] == [1, 0, 1]


def test_an_item_uses_its_attempts_before_it_is_tolerated(env, tolerant, probe):
    run = tolerant(Script(probe, failing=(1,)))
    assert states(run) == ["completed", "retrying", "completed", "completed"]
    env.advance_time(BACKOFF)
    env.advance_time(BACKOFF)
    assert (run.result(), status_of(run, "process[1]").attempts) == ([0, -1, 4, 9], 3)


def test_a_run_past_its_threshold_is_retried_without_its_completed_items(tolerant, probe):
    run = tolerant(Script(probe, refusing=(1, 2)), max_failures=1, max_parallel=1)
    with pytest.raises(RunNotCompleted, match=r"process\[2\]"):
        run.result()
    probe.open("mended")
    run.retry()
    assert (run.result(), probe.values()) == ([0, 1, 4, 9], [0, 1, 2, 1, 2, 3])


def test_a_failure_during_a_pause_is_tolerated(env, tolerant, probe):
    run = tolerant(Script(probe, refusing=(0,), pausing=(0,)), max_parallel=1)
    env.require_state(run, None, "paused")
    run.resume()
    assert run.result() == [-1, 1, 4, 9]


def test_a_deadline_is_not_a_tolerated_failure(env, tolerant, probe):
    run = tolerant(Script(probe, failing=(1,)), deadline=BACKOFF / 2)
    env.advance_time(BACKOFF / 2)
    assert (run.status().state, run.status().error_kind) == ("failed", "deadline")
    probe.open("mended")
    run.retry()
    assert run.result() == [0, 1, 4, 9]


def test_a_cancelled_run_is_not_rerun(env, tolerant, probe):
    run = tolerant(Script(probe, refusing=(0,), failing=(1,)))
    run.cancel()
    env.advance_time(BACKOFF)
    assert states(run) == ["discarded", "cancelled", "completed", "completed"]
    with pytest.raises(InvalidState):
        run.rerun_failed("process")


def test_rerun_failed_runs_the_chosen_failures_and_no_other_item(tolerant, probe):
    run = tolerant(Script(probe, refusing=(1, 3)))
    assert (run.rerun_failed("process"), run.result()) == (2, [0, -1, 4, -1])
    probe.open("mended")
    with pytest.raises(InvalidState, match=r"process\[2\] has not failed"):
        run.rerun_failed("process", [2, 3])
    assert (run.rerun_failed("process", [3]), run.result()) == (1, [0, -1, 4, 9])
    assert (run.rerun_failed("process"), run.result()) == (1, [0, 1, 4, 9])
    assert run.rerun_failed("process") == 0
    assert probe.values() == [0, 1, 2, 3, 1, 3, 3, 1]


def test_rerun_failed_redoes_all_that_follows_and_nothing_beside_it(env, probe):
    def build():
        note.do("beside", probe)
        values = values_of.do(square.try_each(range(3), Script(probe, refusing=(2,))))
        total = add.do(double.for_each(values))
        note.at_end(total, probe)
        return total

    run = submit(env, build)
    probe.open("mended")
    run.rerun_failed("square")
    assert (run.result(), probe.values("notes")) == (10, ["beside", 0, 10])


def test_only_a_try_each_can_be_rerun(env, probe):
    run = submit(env, lambda: square.for_each(range(2), Script(probe)))
    with pytest.raises(InvalidState, match="try_each"):
        run.rerun_failed("square")

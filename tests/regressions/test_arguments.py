"""Unusual arguments to the client."""

from datetime import timedelta

import pytest

from fanflow import BuildError, FanflowError, Future, RetryAfter, step, wait_for, workflow


@step
def same(n: int) -> int:
    return n


@workflow
def each() -> Future[list[int]]:
    return same.for_each([1])


def test_a_far_off_deadline_leaves_runs_listable(fanflow_env):
    try:
        submitted = [fanflow_env.run(each, deadline=timedelta.max)]
    except BuildError:
        submitted = []
    assert fanflow_env.flow.runs() == submitted


def test_a_far_off_retry_after_leaves_steps_listable(fanflow_env):
    @step
    def throttled() -> None:
        raise RetryAfter(1_800_000_000_000)  # A time in milliseconds, taken for a delay.

    run = fanflow_env.flow.enqueue(throttled)
    fanflow_env.drain()
    assert [each.state for each in run.steps()] == ["retrying"]


def test_runs_with_no_limit_lists_them(fanflow_env):
    run = fanflow_env.run(each)
    assert fanflow_env.flow.runs(limit=None) == [run]


def test_skipping_time_reaches_a_deadline(fanflow_env):
    @workflow
    def approval() -> Future[bool]:
        return wait_for("approved", bool)

    run = fanflow_env.run(approval, deadline=3600)
    fanflow_env.drain(skip_time=True)
    assert run.status().error_kind == "deadline"


@pytest.mark.parametrize(
    "call",
    [
        lambda flow, run: run.output(0),
        lambda flow, run: run.progress(same),
        lambda flow, run: run.retry(3),
        lambda flow, run: run.rerun_failed("same", 0),
        lambda flow, run: flow.submit(each, tags=5),
        lambda flow, run: flow.runs(since="2026-01-01"),
    ],
    ids=["output", "progress", "retry", "rerun_failed", "tags", "since"],
)
def test_an_argument_of_the_wrong_type_is_explained(fanflow_env, call):
    with pytest.raises(FanflowError):
        call(fanflow_env.flow, fanflow_env.run(each))

"""What `retry` and `rerun_failed` leave behind them."""

from fanflow import Future, Outcome, Permanent, context, step, workflow
from fanflow.testing import Environment


@step
def same(n: int) -> int:
    return n


def test_a_lane_that_outlives_a_rerun_does_not_keep_the_old_inputs(fanflow_env):
    tries, counts = [], []

    @step
    def fetch(n: int) -> int:
        tries.append(n)
        if len(tries) < 3:
            raise Permanent
        # So that the lane which is still in `count` is the first to find it open again.
        context().run.pause()
        return n

    @step
    def count(outcomes: list[Outcome[int]]) -> int:
        counts.append(sum(outcome.ok for outcome in outcomes))
        if len(counts) == 2:
            run.rerun_failed("fetch")
            fanflow_env.drain()
            run.resume()
        return sum(outcome.ok for outcome in outcomes)

    @workflow
    def tally() -> Future[int]:
        return count.do(fetch.try_each([0]))

    run = fanflow_env.run(tally)
    run.rerun_failed("fetch")
    assert run.result() == 1


def test_an_ending_in_backoff_is_not_called_without_its_input_during_a_rerun(fanflow_env):
    errors, tries = [], []

    @step(backoff=1000)
    def fetch(n: int) -> int:
        tries.append(n)
        raise Permanent if len(tries) == 1 else OSError

    @step(backoff=10, max_attempts=2)
    def notify(outcomes: list[Outcome[int]]) -> None:
        if context().attempt == 1:
            raise OSError

    @workflow
    def job() -> None:
        notify.at_end(fetch.try_each([0]))

    run = fanflow_env.run(job)
    fanflow_env.flow.on_error(lambda event, error: errors.append(error))
    run.rerun_failed("fetch")
    fanflow_env.advance_time(20)
    assert errors == []


def test_a_try_each_that_is_too_large_again_has_failed_when_retry_returns():
    @workflow
    def small() -> Future[list[Outcome[int]]]:
        return same.try_each([1, 2, 3])

    with Environment(output_bytes=50) as env:
        run = env.run(small)
        assert "PayloadTooLarge" in run.status().error
        run.retry()
        env.require_state(run, None, "failed")


def test_a_retry_collects_at_once_when_every_item_is_complete(sqlite_url):
    @workflow
    def one() -> Future[list[int]]:
        return same.for_each([123, 456])

    with Environment(database_url=sqlite_url, output_bytes=8) as env:
        run = env.run(one)
        env.require_state(run, None, "failed")
    with Environment(database_url=sqlite_url, include=[same]) as env:
        run = env.flow.run(run.id)
        run.retry(new_limits=True)
        assert run.result() == [123, 456]

"""`Continue` where its ids clash, or where it does not belong."""

from fanflow import Continue, Future, step, workflow


@step
def double(n: int) -> int:
    return 2 * n


@step
def go_on(n: int) -> int:
    return Continue(n, double.do)


def test_a_continuation_that_repeats_an_id_ends_its_run(fanflow_env):
    @workflow
    def twice(n: int) -> Future[int]:
        return go_on.do(double.do(n))

    status = (run := fanflow_env.run(twice, 1)).status()
    assert status.state.final
    assert run.result() == 4 if status.state == "completed" else "double" in status.error


def test_a_continuation_cannot_replace_another_steps_result(fanflow_env):
    @step
    def negate(n: int) -> int:
        return -n

    @workflow
    def midway(n: int) -> Future[int]:
        return negate.do(go_on.do(n))

    assert fanflow_env.run(midway, 1).status().error_kind == "permanent"


def test_an_items_continuation_is_refused_rather_than_dropped(fanflow_env):
    @workflow
    def each() -> Future[list[int]]:
        return go_on.for_each([1, 2])

    assert fanflow_env.run(each).status().error_kind == "permanent"

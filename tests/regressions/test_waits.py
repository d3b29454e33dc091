"""The type of a signal's value."""

from uuid import UUID

from fanflow import Future, wait_for, workflow


@workflow
def approval() -> Future[UUID]:
    return wait_for("approver", UUID)


def test_a_repeated_submit_gives_a_signalled_result_of_the_same_type(fanflow_env):
    fanflow_env.run(approval, key="once").signal("approver", UUID(int=1))
    assert fanflow_env.run(approval, key="once").result() == UUID(int=1)

"""What the client reads for the dashboard, on each database."""

from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from fanflow.client.failed_items import count_failed_items
from fanflow.errors import Withheld
from fanflow.reports import Progress
from fanflow.store.queries import sizes
from fanflow.testing import Environment
from tests.dashboard import jobs


@pytest.fixture
def env(database_url):
    with Environment(include=[jobs], database_url=database_url) as environment:
        yield environment


def test_the_map_agrees_with_the_items(env, probe):
    cancelled = env.run(jobs.stuck)
    cancelled.cancel()
    fan_outs = [
        (env.run(jobs.billing, jobs.Batch(50, (0, 7, 8, 49), probe)), "charge"),
        (env.run(jobs.strict_billing, jobs.Batch(50, (20,), probe)), "charge"),
        *((run, node) for run in (cancelled, env.run(jobs.stuck)) for node in ("flaky", "mail")),
        (env.run(jobs.waiting_family), "signalled"),
        (env.flow.submit(jobs.approval, probe), "held"),
    ]
    for run, node in fan_outs:
        states = [item.state.value for item in run.steps(node=node)][1:]
        width = -(-len(states) // 7)
        parts = [states[first : first + width] for first in range(0, len(states), width)]
        assert parts
        assert run.item_map(node, 7) == [Progress(total=len(part), **Counter(part)) for part in parts]
        for state in set(states):
            listed = [item.item_index for item in run.steps(node=node, state=state) if item.fan_out]
            assert listed == [index for index, each in enumerate(states) if each == state]


def test_runs_are_found_by_key_and_time_and_items_by_error(env, probe):
    flow, minute, now = env.flow, timedelta(minutes=1), datetime.now(UTC)
    first = env.run(jobs.billing, jobs.Batch(9, (1, 2, 3, 5), probe), key="same")
    second = flow.submit(jobs.echo, "hi", key="same", tags=["new"])
    assert flow.workflow_names() == ["billing", "echo"]
    assert flow.runs(key="same") == flow.runs(since=now - minute, until=now + 5 * minute) == [second, first]
    assert flow.runs(key="same", state="completed") == flow.runs(key="same", workflow="billing") == [first]
    assert flow.runs(key="same", tags=["new"]) == [second]
    assert flow.runs(key="Same") == flow.runs(since=now + 5 * minute) == flow.runs(until=now - minute) == []
    assert [item.item_index for item in first.failed_like("charge[1]", first=2)] == [3, 5]
    assert first.failed_like("charge[0]") == []


def test_a_value_made_of_many_outputs_is_measured_before_it_is_read(env, probe):
    tolerant, strict = (
        env.run(each, jobs.Batch(50, (), probe)) for each in (jobs.billing, jobs.strict_billing)
    )
    # Each item's output is a digit and a comma.
    assert env.flow.database.read(sizes.of_input, tolerant.id, "settle") == 100
    assert env.flow.database.read(sizes.of_result, strict.id) == 100
    assert tolerant.masked.output(longest=10) == "50"
    with pytest.raises(Withheld, match="Too long"):
        strict.masked.output(longest=10)


def test_the_backlog_counts_running_runs_by_step(env):
    env.run(jobs.stuck)
    env.flow.enqueue(jobs.render)
    env.flow.enqueue(jobs.repeat, "held back").pause()
    backlog = [(each.step, each.queue, each.unfinished, each.retrying) for each in env.flow.backlog()]
    assert backlog == [("flaky", None, 2, 2), ("mail", None, 2, 0), ("render", "gpu", 1, 0)]


def test_failed_items_are_counted_by_run(env, probe):
    runs = [env.run(jobs.billing, jobs.Batch(5, bad, probe)) for bad in ((), (1, 2), (3,))]
    assert count_failed_items(env.flow, runs[:2]) == {runs[1].id: 2}

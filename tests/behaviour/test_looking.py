import json
import uuid

import pytest

from fanflow import Progress, RunNotCompleted, RunNotFound, UnknownNode, step, workflow
from fanflow.testing import Environment
from tests.behaviour.jobs import Job, batch, double, doubled_later
from tests.support.command import invoke, run_program
from tests.support.statements import count_rows, count_statements

DAY = 24 * 3_600


@workflow
def doubled(count: int):
    return double.for_each(range(count))


def names(steps):
    return [status.node for status in steps]


def cli_options(place):
    return "--database", place["database_url"], "--namespace", place["namespace"]


def test_steps_lists_each_fan_out_and_then_its_items_in_index_order(env, probe):
    items = [f"process[{index}]" for index in range(12)]
    assert names(env.run(batch, Job(probe, 12)).steps()) == ["discover", "process", *items, "report"]


def test_steps_are_filtered_and_paged(env, probe):
    run = env.run(batch, Job(probe, 4, failing=(1,)))
    assert names(run.steps(state="retrying")) == ["process[1]"]
    assert names(run.steps(node="process", state="completed", limit=2)) == ["process[0]", "process[2]"]
    assert names(run.steps(after="process[2]")) == ["process[3]", "report"]


def test_steps_lists_a_fan_out_of_several_pages_in_full(env):
    assert [status.item_index for status in env.run(doubled, 2_100).steps()] == [None, *range(2_100)]


def test_the_steps_command_shows_completed_over_total(env, place, probe):
    run = env.run(batch, Job(probe, 12, failing=(1,)))
    shown = invoke(*cli_options(place), "steps", run.id).stdout
    assert "ITEMS" in shown and "11/12" in shown


def test_progress_costs_the_same_few_queries_at_any_size(env, make_client):
    costs = []
    for size in (10, 1_000):
        run_id = env.run(doubled, size).id
        with count_statements() as statements:
            run = make_client().run(run_id)
            statements.clear()
            assert run.progress("double") == Progress(total=size, completed=size)
        costs.append(len(statements))
    assert 0 < costs[0] == costs[1] <= 6


def test_a_process_with_only_the_id_inspects_and_controls_a_run(env, place, make_client, probe):
    run = env.run(batch, Job(probe, failing=(1,)))
    shown = run_program(*cli_options(place), "status", run.id, "--json")
    assert json.loads(shown.stdout)["state"] == "running"
    stranger = make_client().run(run.id)
    assert stranger.progress("process") == Progress(total=3, completed=2, retrying=1)
    assert (stranger.output("process[2]"), stranger.input("process[2]")) == (4, 2)
    stranger.cancel()
    env.require_state(run, None, "cancelled")


@pytest.mark.parametrize("run_id", [str(uuid.UUID(int=1)), "", "a\0b", "'; --"], ids=ascii)
def test_an_unknown_id_is_not_found(env, run_id):
    with pytest.raises(RunNotFound):
        env.flow.run(run_id)


def test_an_unknown_or_unfinished_node_has_no_output(env, probe):
    run = env.run(batch, Job(probe, failing=(1,)))
    for node in ("missing", "process[3]"):
        with pytest.raises(UnknownNode):
            run.output(node)
    for node in ("process", "process[1]", "report"):
        with pytest.raises(RunNotCompleted):
            run.output(node)


def test_runs_are_listed_newest_first_filtered_and_paged(env, probe):
    first = env.run(doubled, 1, tags=["a", "b"])
    second = env.run(batch, Job(probe, refusing=(0,)), tags=["a"])
    third = env.run(doubled_later, 1)
    assert env.flow.runs() == [third, second, first]
    assert env.flow.runs(workflow=doubled) == env.flow.runs(tags=["a", "b"]) == [first]
    assert env.flow.runs(state="failed") == env.flow.runs(before=third, limit=1) == [second]


def test_another_namespace_sees_and_purges_nothing(env, make_client):
    run, other = env.run(doubled, 1), make_client(namespace=f"other-{uuid.uuid4()}")
    assert (other.runs(), other.purge(older_than=0)) == ([], 0)
    with pytest.raises(RunNotFound):
        other.run(run.id)


@pytest.mark.parametrize(("of_step", "days_kept"), [(None, 2), (DAY, 2), (5 * DAY, 5)])
def test_a_finished_run_is_kept_for_the_longest_retention_of_it_and_its_steps(make_env, of_step, days_kept):
    env = make_env(retention=2 * DAY)
    run = env.run(workflow(lambda: step(name="keep", retention=of_step)(lambda _: 1).for_each([1])))
    env.advance_time(days_kept * DAY - 60)
    assert env.flow.runs() == [run]
    env.advance_time(120)
    with pytest.raises(RunNotFound):
        run.status()


def test_purge_deletes_old_finished_runs_and_never_an_unfinished_one(make_env, probe):
    env = make_env(retention=DAY)
    env.run(doubled, 1)
    env.run(batch, Job(probe, refusing=(0,)))
    paused = env.run(batch, Job(probe, pausing=(2,)))
    env.advance_time(100)
    recent = env.run(doubled, 1)
    assert env.flow.purge(older_than=50) == 2
    assert env.flow.runs() == [recent, paused]
    env.advance_time(100 * DAY)
    assert (env.flow.purge(older_than=0), env.flow.runs()) == (0, [paused])


def test_purge_leaves_no_row_of_a_large_run(database_url):
    with Environment(database_url=database_url) as env:
        empty = count_rows(database_url)
        run = env.flow.submit(doubled, 25_000, key="large", tags=["large"])
        run.cancel()
        assert count_rows(database_url) > 25_000
        assert env.flow.purge(older_than=0) == 1
        assert count_rows(database_url) == empty

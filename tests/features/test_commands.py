import json

import pytest

from fanflow import sleep, wait_for, workflow
from fanflow.cli import group_for
from tests.features.jobs import Script, square, submit
from tests.support.command import invoke


@pytest.fixture
def command(fanflow_env):
    def command(*arguments, expect=0, **options):
        done = invoke(*arguments, group=group_for(fanflow_env.flow), **options)
        assert done.exit_code == expect, done.output
        return done.output

    return command


def test_signal_sends_json_once(fanflow_env, command):
    run = submit(fanflow_env, lambda: wait_for("sizes", dict[str, int], after=sleep(1)))
    assert "is not JSON" in command("signal", run.id, "sizes", "yes", expect=2)
    assert "does not fit" in command("signal", run.id, "sizes", '{"a": "x"}', expect=2)
    assert "sizes" in command("signal", run.id, "size", "{}", expect=4)
    sent = command("signal", run.id, "sizes", "-", "--json", input='{"a": 1}')
    assert json.loads(sent) == {"signalled": "sizes"}
    assert "too late" in command("signal", run.id, "sizes", "{}", expect=5)
    fanflow_env.advance_time(1)
    assert run.result() == {"a": 1}


def test_a_signal_reaches_a_descendant_through_its_nodes(fanflow_env, command):
    @workflow
    def ask():
        return wait_for("size", int)

    @workflow
    def order(number: int):
        return ask.do()

    run = submit(fanflow_env, lambda: order.for_each([0, 1]))
    assert "--child NODE" in command("signal", run.id, "size", "7", expect=4)
    assert "not one child run" in command("signal", run.id, "size", "7", "--child", "order", expect=5)
    for index in (1, 0):
        command("signal", run.id, "size", str(index + 7), "--child", f"order[{index}]", "--child", "ask")
    assert run.result() == [7, 8]
    assert run.id in command("status", run.child("order[0]").id)


def test_a_signal_nested_too_deeply_is_refused(fanflow_env, command):
    run = submit(fanflow_env, lambda: wait_for("go", list))
    assert "recursion limit" in command("signal", run.id, "go", "[" * 600 + "]" * 600, expect=2)


def test_a_signal_needs_no_value(fanflow_env, command):
    run = submit(fanflow_env, lambda: wait_for("go", None))
    assert "Sent 'go'" in command("signal", run.id, "go")
    assert run.wait().state == "completed"


def test_rerun_failed_takes_some_items_or_all(fanflow_env, command, probe):
    run = submit(fanflow_env, lambda: square.try_each(range(4), Script(probe, refusing=(1, 2, 3))))
    probe.open("mended")
    assert "has not failed" in command("rerun-failed", run.id, "square", "0", expect=5)
    assert "Reopened 1 failed item " in command("rerun-failed", run.id, "square", "2")
    assert [outcome.ok for outcome in run.result()] == [True, False, True, False]
    assert json.loads(command("rerun-failed", run.id, "square", "--json")) == {"reopened": 2}
    assert [outcome.value for outcome in run.result()] == [0, 1, 4, 9]

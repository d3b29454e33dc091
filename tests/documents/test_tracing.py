"""The execution trace, and the observer's events."""

import pytest

from tests.documents.writing import assign, document, each, finish, task, var

ACT = {"writes": [{"path": "temp_data.result", "value": 1}], "outcome": var("temp_data.item")}
MAPPINGS = [
    {"path": "data.card", "logic": {"number": "4111", "kind": "visa"}},
    {"path": "data.b", "logic": 2},
]
DOCUMENTS = [
    document(assign("never", "data.x", 1), id="off", condition=False),
    document(
        task("fill", "map", {"mappings": MAPPINGS}),
        {
            "id": "group",
            "condition": False,
            "tasks": [{"id": "inner", "tasks": [assign("member", "data.x", 1)]}],
        },
        task("fan", "act", ACT, for_each=each()),
        loop={"max": 1},
    ),
]


def traced(env, trace, items=("ok", "skip", "ok")):
    return finish(env, DOCUMENTS, {"data": {"items": list(items)}, "trace": trace})


def test_the_trace_has_a_step_for_each_skip_task_and_merged_element(fanflow_env):
    steps = traced(fanflow_env, True, ["ok", "skip", "raise", "ok"]).model_dump(mode="json")["trace"]["steps"]

    keys = ("task_id", "result", "loop_counter", "element_index")
    assert [tuple(step.get(key) for key in keys) for step in steps] == [
        (None, "skipped", None, None),
        ("fill", "executed", 0, None),
        ("member", "skipped", 0, None),
        ("fan", "executed", 0, 0),
        ("fan", "executed", 0, 1),
    ]
    assert [list(context["data"]) for context in steps[1]["mapping_contexts"]] == [
        ["items"],
        ["items", "card"],
    ]
    assert steps[3]["message"]["context"]["data"]["results"] == [1, None, None, None]
    assert [len(step["message"]["audit_trail"]) for step in steps if "message" in step] == [1, 2, 2]
    assert steps[3]["duration_us"] > 0 and steps[3]["started_at"].endswith("Z")


def test_the_last_snapshot_is_the_final_message(fanflow_env):
    message = traced(fanflow_env, True).model_dump(mode="json")
    assert message.pop("trace")["steps"][-1]["message"] == message


@pytest.mark.parametrize(("scope", "entries"), [("own", [1, 1, 0, 1]), ("none", [0, 0, 0, 0])])
def test_snapshots_can_keep_less_of_the_audit_trail(scope, entries, fanflow_env):
    steps = traced(fanflow_env, {"snapshot_audit": scope}).trace["steps"]
    assert [len(step["message"]["audit_trail"]) for step in steps if "message" in step] == entries


def test_changes_can_stand_in_for_snapshots(fanflow_env):
    step = traced(fanflow_env, {"snapshots": False, "mapping_contexts": False, "changes": True}).trace[
        "steps"
    ][1]
    assert "message" not in step and "mapping_contexts" not in step
    assert [change["path"] for change in step["changes"]] == ["data.card", "data.b"]


def test_a_redacted_path_shows_nowhere_in_the_trace(fanflow_env):
    message = traced(
        fanflow_env, {"redact_paths": ["data.card.number"], "changes": True, "snapshot_audit": "all"}
    )
    assert "'4111'" not in str(message.trace)
    assert message.trace["steps"][1]["changes"][0]["new_value"] == {"kind": "visa", "number": None}
    assert message.data["card"]["number"] == "4111"


def test_snapshots_stop_at_their_cap_and_steps_go_on(fanflow_env):
    trace = traced(fanflow_env, {"max_snapshot_bytes": 1200}).trace
    assert trace["truncated"] is True
    assert "message" in trace["steps"][1] and "message" not in trace["steps"][-1]
    assert len(trace["steps"]) == 6


def test_the_observer_hears_of_each_task_workflow_and_run(fanflow_env):
    events = []
    finish(
        fanflow_env,
        DOCUMENTS,
        {"id": "m1", "data": {"items": ["skip", "raise", "ok"]}},
        observer=events.append,
    )

    assert all(getattr(event, "duration", 1) > 0 for event in events)
    assert [tuple(value for key, value in vars(event).items() if key != "duration") for event in events] == [
        ("message_started", "m1", 2),
        ("workflow_started", "flow"),
        ("task_finished", "flow", "fill", "map", 200),
        ("task_finished", "flow", "fan", "act", None),
        ("task_finished", "flow", "fan", "act", 500),
        ("workflow_finished", "flow", 1, False),
        ("message_finished", "m1", 2, True),
    ]


def test_an_observer_picks_its_events_and_cannot_fail_a_run(fanflow_env, caplog):
    class Observer:
        def task_finished(self, event):
            raise RuntimeError(event.task_id)

    assert finish(fanflow_env, DOCUMENTS, {"data": {"items": []}}, observer=Observer()).errors == []
    assert [str(record.exc_info[1]) for record in caplog.records] == ["fill", "fan"]

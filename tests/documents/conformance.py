"""The cases in cases/, the three handlers that they call, and a workflow for each, for workers to include.

A case's provenance says where its expected values come from: `oracle-run` ones were confirmed on dataflow-rs
2.0.15, and the others are model-derived, from the source of 3.15, the format or one of fanflow's own rules.
"""

import asyncio
import json
import time
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

from fanflow import RunNotCompleted
from fanflow.documents import HALT, SKIP, Documents, HandlerError, handler
from tests.support.probe import Probe

CASES = {
    path.stem: json.loads(path.read_bytes()) for path in sorted(Path(__file__).parent.glob("cases/*.json"))
}
RUNS = [name for name, case in CASES.items() if "refused" not in case["expect"]]
REFUSALS = [name for name in CASES if name not in RUNS]


@contextmanager
def logged(call):
    directory = call.get("metadata.probe")
    if directory:
        Probe(directory).record([call.task_id, call.element_index, 1])
    try:
        yield
    finally:
        if directory:
            Probe(directory).record([call.task_id, call.element_index, -1])


@handler("put")
def put(call, input):
    with logged(call):
        call.set(call.evaluate(input["path"]), call.evaluate(input["value"]))


@handler("look")
def look(call, input):
    seen = {
        "element_index": call.element_index,
        "loop_counter": call.loop_counter,
        "audit_len": len(call.audit_trail),
        "errors_len": len(call.errors),
        "payload": call.payload,
        "progress_task": call.get("metadata.progress.task_id"),
    }
    call.set(input["path"], seen)


@handler("act")
def act(call, input):
    with logged(call):
        time.sleep((call.evaluate(input.get("sleep_ms")) or 0) / 1000)
        return perform(call, input)


@handler("act")
async def act_async(call, input):
    with logged(call):
        await asyncio.sleep((call.evaluate(input.get("sleep_ms")) or 0) / 1000)
        return perform(call, input)


def perform(call, input):
    for write in input.get("writes", ()):
        if call.evaluate(write.get("when", True)) is True:
            call.set(call.evaluate(write["path"]), call.evaluate(write["value"]))
    if isinstance(note := call.evaluate(input.get("note")), str):
        call.add_error(note, "noted")
    outcome = call.evaluate(input.get("outcome"))
    if str(outcome).startswith("raise"):
        raise HandlerError(outcome.partition(":")[2] or "TASK_ERROR", "told to")
    return {"ok": None, "skip": SKIP, "halt": HALT}.get(outcome, outcome)


def with_concurrency(value, limit):
    if isinstance(value, list):
        return [with_concurrency(member, limit) for member in value]
    if not isinstance(value, dict):
        return value
    forced = {"for_each": value["for_each"] | {"max_concurrency": limit}} if "for_each" in value else {}
    return {key: with_concurrency(member, limit) for key, member in value.items()} | forced


def documents_for(name, forced=False):
    """As written with plain handlers, or with async ones and 64 calls at once."""
    workflows = CASES[name]["workflows"]
    if forced:
        return Documents(with_concurrency(workflows, 64), handlers=[put, look, act_async], name=f"{name}-64")
    return Documents(workflows, handlers=[put, look, act], name=name)


def configure_cluster(app, flow):
    flow.registry.add(*(documents_for(name, forced) for name in RUNS for forced in (False, True)))


def input_for(name, probe):
    given = {
        key: CASES[name][key]
        for key in ("data", "temp_data", "payload", "capture_changes")
        if key in CASES[name]
    }
    return given | {"metadata": {"probe": probe.directory}}


def ending_of(run):
    try:
        return "ok", run.result(timeout=60)
    except RunNotCompleted as error:
        assert error.partial, error
        return "failed", error.partial


def assert_conforms(name, run, probe, forced):
    expected = CASES[name]["expect"]
    outcome, message = ending_of(run)
    message = message.model_dump(mode="json")
    log = probe.values()

    def reduced(records, *keys):
        assert not any(record.get(key, 0) is None for record in records for key in keys)
        return [{key: record.get(key) for key in keys} for record in records]

    found = {
        "outcome": outcome,
        "data": message["context"]["data"],
        "temp_data": message["context"]["temp_data"],
        "errors": reduced(message["errors"], "code", "task_id", "element_index"),
        "audit": reduced(message["audit_trail"], "task_id", "status", "element_index", "loop_counter"),
        "changes": [entry["changes"] for entry in message["audit_trail"]],
        "progress": message["context"]["metadata"].get("progress"),
    }
    for key in found.keys() & expected.keys():
        # As text, since Python takes true for 1.
        assert json.dumps(found[key], sort_keys=True) == json.dumps(expected[key], sort_keys=True), key
    if not forced:
        for task_id, indexes in expected.get("calls", {}).items():
            assert sorted(index for task, index, change in log if (task, change) == (task_id, 1)) == indexes
        if "max_in_flight" in expected:
            assert 1 <= max(accumulate(change for *_, change in log)) <= expected["max_in_flight"]

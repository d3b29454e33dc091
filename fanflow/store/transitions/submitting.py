"""Creating runs."""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from typing import Any
from uuid import UUID

from sqlalchemy import bindparam, select

from fanflow.graph.plan import GRAPH_FORMAT, Plan
from fanflow.graph.references import nodes_in
from fanflow.states import EventType, RunState
from fanflow.store import tables
from fanflow.store.change import Change
from fanflow.store.dialects.base import Dialect, as_json, parameters_for
from fanflow.store.mapping import RUN
from fanflow.store.rows import Node, RunRow, node_id_of, storable
from fanflow.store.sql import NOW, Statement
from fanflow.store.tables import runs
from fanflow.store.transaction import Transaction
from fanflow.store.transitions import lifecycle

_LONGEST_SHOWN_KEY = 1_000
_CLOCK = Statement(select(NOW))
_HOLDER_OF_KEY = Statement(select(runs.c.id).where(runs.c.once == bindparam("once")))


@dataclass(frozen=True, slots=True)
class Submission:
    id: str
    plan: Plan
    max_items: int
    output_bytes: int | None
    retention: float
    key: str | None = None
    deadline: float | None = None
    tags: tuple[str, ...] = ()


def new_run_id() -> str:
    """A UUIDv7 with a fraction of a millisecond in it, so that ids sort in order of submission."""
    milliseconds, nanoseconds = divmod(time.time_ns(), 1_000_000)
    clock = milliseconds << 16 | 0x7000 | nanoseconds * 4096 // 1_000_000
    return str(UUID(int=clock << 64 | 1 << 63 | int.from_bytes(os.urandom(8)) >> 2))


def submit(tx: Transaction, submissions: Sequence[Submission]) -> list[str]:
    """Return each run's id: its own, or that of the run which already has its key."""
    ((now,),) = tx.read(_CLOCK)
    return [_submit(tx, now, submission) for submission in submissions]


def _submit(tx: Transaction, now: float, submission: Submission) -> str:
    plan = submission.plan
    run = RunRow(
        id=submission.id,
        state=RunState.RUNNING,
        unfinished_nodes=len(plan.nodes),
        max_items=submission.max_items,
        output_bytes=submission.output_bytes,
        retention=max([submission.retention, *(node.retention or 0 for node in plan.nodes)]),
        deadline=submission.deadline,
    )
    run.start_deadline(now)
    change = Change.of_new_run(tx, now, run)
    change.runs.fixed[run.id] = fixed = _fixed_columns(tx, now, submission)
    if submission.key is not None:
        holder = _take_key(tx, RUN.dump(run, RUN.names) | fixed)
        if holder != run.id:
            return holder
        change.runs.mark_stored(run)
    if submission.tags:
        tx.insert(tables.tags, [{"run_id": run.id, "tag": tag} for tag in submission.tags])
    change.announce(EventType.SUBMITTED)
    _add_nodes(change, plan)
    lifecycle.end_if_done(change)
    lifecycle.release(change, [node for node in change.nodes.values() if not node.blockers])
    change.save()
    return run.id


def _fixed_columns(tx: Transaction, now: float, submission: Submission) -> dict[str, Any]:
    plan, key = submission.plan, submission.key
    scoped_key = f"{tx.namespace}\n{plan.workflow}\n{key}".encode(errors="surrogatepass")
    return {
        "namespace": tx.namespace,
        "workflow": plan.workflow,
        "graph_format": GRAPH_FORMAT,
        "once": None if key is None else sha256(scoped_key).hexdigest(),
        "key": None if key is None else storable(key, _LONGEST_SHOWN_KEY),
        "tags": as_json(submission.tags),
        "input": plan.input,
        "result": as_json(plan.result),
        "created_at": now,
    }


@cache
def _insert_run(dialect: Dialect, names: tuple[str, ...]) -> Statement:
    return Statement(dialect.insert_unless_taken(runs).values(parameters_for(runs, names)))


def _take_key(tx: Transaction, row: dict[str, Any]) -> str:
    tx.begin()
    # It loops only if the key's holder is purged between the two statements.
    while not tx.count(_insert_run(tx.dialect, tuple(row)), **row):
        for (holder,) in tx.read(_HOLDER_OF_KEY, once=row["once"]):
            return str(holder)
    return str(row["id"])


def _add_nodes(change: Change, plan: Plan) -> None:
    successors = defaultdict(list)
    for planned in plan.nodes:
        for name in planned.dependencies:
            successors[name].append(planned.name)
    in_result = set() if plan.result is None else set(nodes_in(plan.result))
    for position, planned in enumerate(plan.nodes):
        node_id = node_id_of(change.run.id, planned.name)
        change.nodes[node_id] = Node(
            id=node_id,
            position=position,
            name=planned.name,
            step=planned.step,
            version=planned.version,
            queue=planned.queue or "",
            priority=planned.priority,
            timeout=planned.timeout,
            max_reclaims=planned.max_reclaims,
            is_action=planned.is_action,
            fan_out=planned.fan_out,
            max_parallel=planned.max_parallel,
            drains=planned.on_item_failure == "drain",
            cancels_branch=planned.on_dep_failure == "cancel_branch",
            in_result=planned.name in in_result,
            successors=as_json(successors[planned.name]),
            blockers=len(planned.dependencies),
        )
        change.nodes.fixed[node_id] = {
            "run_id": change.run.id,
            "namespace": change.tx.namespace,
            "source": as_json(planned.inputs[0]) if planned.fan_out else None,
            "inputs": as_json(planned.inputs[1:] if planned.fan_out else planned.inputs),
        }

"""The status of one run, and lists of runs."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from pydantic_core import from_json
from sqlalchemy import Integer, bindparam, exists, select

from fanflow.reports import RunStatus
from fanflow.states import ErrorKind, RunState
from fanflow.store.change import THE_RUN, no_such_run
from fanflow.store.sql import Statement
from fanflow.store.tables import nodes, runs, tags
from fanflow.store.transaction import Transaction

_MOST_WAITS_SHOWN = 20
_STATUS_COLUMNS = select(
    *runs.c[
        "id", "workflow", "state", "key", "tags", "failed_node", "error", "error_kind",
        "created_at", "finished_at", "deadline_at",
    ]
)  # fmt: skip
_STATUS = Statement(_STATUS_COLUMNS.where(THE_RUN))
_UNATTENDED = Statement(
    select(*nodes.c["name", "step", "version", "queue"])
    .where(nodes.c.run_id == bindparam("run"), nodes.c.woken_at.is_not(None), nodes.c.leases == 0)
    .order_by(nodes.c.position)
    .limit(_MOST_WAITS_SHOWN)
)


def as_datetime(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def as_error_kind(kind: str | None) -> ErrorKind | None:
    return None if kind is None else ErrorKind(kind)


def status(tx: Transaction, run_id: str, *, explain: bool = False) -> RunStatus:
    for row in tx.read(_STATUS, run=run_id):
        unattended = tx.read(_UNATTENDED, run=run_id) if explain and row[2] == RunState.RUNNING else []
        return _status(row, tuple(_describe_wait(*node) for node in unattended))
    raise no_such_run(tx, run_id)


def newest_first(
    tx: Transaction,
    workflow: str | None,
    state: RunState | None,
    with_tags: Sequence[str],
    before: str | None,
    limit: int,
) -> list[RunStatus]:
    statement = _listing(workflow is not None, len(with_tags))
    parameters = {"workflow": workflow, "before": before or "~", "most": limit}
    parameters |= {f"tag{number}": tag for number, tag in enumerate(with_tags)}
    # One ordered index scan per state, so that none of them sorts a whole table.
    states = list(RunState) if state is None else [state]
    rows = [row for each in states for row in tx.read(statement, state=each.value, **parameters)]
    by_id = {row[0]: row for row in rows}
    return [_status(by_id[run_id]) for run_id in sorted(by_id, reverse=True)[:limit]]


@lru_cache(maxsize=64)
def _listing(by_workflow: bool, tag_count: int) -> Statement:
    query = _STATUS_COLUMNS.where(
        runs.c.namespace == bindparam("namespace"),
        runs.c.state == bindparam("state"),
        runs.c.id < bindparam("before"),
    )
    if by_workflow:
        query = query.where(runs.c.workflow == bindparam("workflow"))
    for number in range(tag_count):
        query = query.where(
            exists().where(tags.c.run_id == runs.c.id, tags.c.tag == bindparam(f"tag{number}"))
        )
    return Statement(query.order_by(runs.c.id.desc()).limit(bindparam("most", type_=Integer())))


def _describe_wait(name: str, step: str, version: int, queue: str) -> str:
    where = f"queue {queue!r}" if queue else "the default queue"
    return f"{name} waits for a worker that has step {step!r} at version {version} and serves {where}"


def _status(row: Sequence[Any], waiting_for: tuple[str, ...] = ()) -> RunStatus:
    run_id, workflow, state, key, tag_list, failed_node, error, kind, created, finished, deadline = row
    return RunStatus(
        id=run_id,
        workflow=workflow,
        state=RunState(state),
        key=key,
        tags=tuple(from_json(tag_list)),
        failed_node=failed_node,
        error=error,
        error_kind=as_error_kind(kind),
        created_at=datetime.fromtimestamp(created, UTC),
        finished_at=as_datetime(finished),
        deadline_at=as_datetime(deadline),
        waiting_for=waiting_for,
    )

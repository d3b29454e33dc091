"""The status of nodes, and of items a page at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, Integer, bindparam, select

from fanflow.reports import Progress, StepStatus
from fanflow.states import StepState
from fanflow.store.queries import nodes as node_queries
from fanflow.store.queries.item_states import ItemStates
from fanflow.store.queries.runs import as_datetime, as_error_kind
from fanflow.store.rows import Phase
from fanflow.store.sql import Statement, among
from fanflow.store.tables import items
from fanflow.store.transaction import Transaction

_ITEMS = select(
    *items.c[
        "node_id", "position", "state", "attempts", "error", "error_kind", "error_type", "traceback",
        "started_at", "finished_at", "retry_at",
    ]
)  # fmt: skip


def _page(*conditions: ColumnElement[bool]) -> Statement:
    query = _ITEMS.where(
        items.c.node_id == bindparam("node"), items.c.position >= bindparam("first"), *conditions
    )
    return Statement(query.order_by(items.c.position).limit(bindparam("most", type_=Integer())))


_FIRST_ITEMS = Statement(_ITEMS.where(among(items.c.node_id, "ids"), items.c.position == 0))
_ANY = _page()
_BELOW = _page(items.c.position < bindparam("stop"))
_FAILED = _page(items.c.error_kind.is_not(None), items.c.state == bindparam("state"))
_STORED_AS = {
    StepState.COMPLETED: _page(items.c.state == bindparam("state")),
    StepState.DISCARDED: _FAILED,
    StepState.RETRYING: _FAILED,
    StepState.CANCELLED: _page(items.c.state != "completed", items.c.state != "discarded"),
}


def of_nodes(tx: Transaction, run_id: str, name: str | None = None) -> list[StepStatus]:
    """All of a run's nodes, or the one that `name` is or belongs to."""
    tx.begin()
    graph = node_queries.all_nodes(tx, run_id) if name is None else [node_queries.find(tx, run_id, name)[0]]
    plain = [states.node.id for states in graph if not states.node.fan_out]
    only_items = {row[0]: row for row in tx.read(_FIRST_ITEMS, ids=plain)}
    return [_of_node(states, only_items.get(states.node.id)) for states in graph]


def of_items(
    tx: Transaction, run_id: str, name: str, state: StepState | None, first: int, most: int
) -> list[StepStatus]:
    """Up to `most` items from index `first` on. Only an empty page means that there are no more."""
    tx.begin()
    states, _ = node_queries.find(tx, run_id, name)
    page = {"node": states.node.id, "first": first, "most": most}
    if state is None:
        rows = tx.read(_ANY, **page)
    elif state in states.derived:
        spans = states.derived[state].starting_at(first).lowest(most)
        rows = [
            row
            for span in spans
            for row in tx.read(_BELOW, **page | {"first": span.start, "stop": span.stop})
        ]
    elif state in _STORED_AS and getattr(states.progress(), state):
        rows = tx.read(_STORED_AS[state], state=state.value, **page)
    else:
        rows = []
    return [_of_item(states, row) for row in rows]


def progress(tx: Transaction, run_id: str, name: str) -> Progress:
    return node_queries.find(tx, run_id, name)[0].progress()


def _of_node(states: ItemStates, only_item: Sequence[Any] | None) -> StepStatus:
    node = states.node
    if only_item is not None:
        status = _of_item(states, only_item)
        return replace(status, finished_at=as_datetime(node.finished_at))
    discarded = node.phase == Phase.DISCARDED
    return StepStatus(
        node=node.name,
        step=node.step,
        version=node.version,
        state=StepState(node.phase) if node.finished else StepState.PENDING,
        error=node.error if discarded else None,
        error_kind=as_error_kind(node.error_kind) if discarded else None,
        items=states.progress() if node.fan_out else None,
        started_at=as_datetime(node.started_at),
        finished_at=as_datetime(node.finished_at),
    )


def _of_item(states: ItemStates, row: Sequence[Any]) -> StepStatus:
    _, index, stored, attempts, error, kind, error_type, traceback, started_at, finished_at, retry_at = row
    node, state = states.node, states.of(index, stored)
    return StepStatus(
        node=node.item_name(index),
        step=node.step,
        version=node.version,
        state=state,
        attempts=attempts + (state is StepState.RUNNING),
        error=error,
        error_kind=as_error_kind(kind),
        error_type=error_type,
        traceback=traceback,
        fan_out=node.name if node.fan_out else None,
        item_index=index if node.fan_out else None,
        started_at=as_datetime(states.running_since.get(index, started_at)),
        finished_at=as_datetime(node.finished_at if state is StepState.CANCELLED else finished_at),
        retry_at=as_datetime(retry_at if state is StepState.RETRYING else None),
    )

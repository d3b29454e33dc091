"""What the store asks of a database, with the portable way to do each thing."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import sqlalchemy
from pydantic_core import to_json
from sqlalchemy import (
    URL,
    Connection,
    Engine,
    Insert,
    PoolProxiedConnection,
    Table,
    bindparam,
    insert,
    null,
    update,
)

from fanflow.errors import PayloadTooLarge
from fanflow.states import StepState
from fanflow.store.report import Completions
from fanflow.store.session import Command, CursorSession, Session
from fanflow.store.sql import Statement
from fanflow.store.tables import items


def as_json(value: Any) -> str:
    return to_json(value).decode()


def parameters_for(table: Table, names: Sequence[str]) -> dict[str, Any]:
    return {name: bindparam(name, type_=table.c[name].type) for name in names}


COMPLETED_ITEM: dict[str, Any] = {
    "state": StepState.COMPLETED.value,
    "attempts": items.c.attempts + 1,
    **dict.fromkeys(("error", "error_kind", "error_type", "traceback"), null()),
}
THE_ITEM = (items.c.node_id == bindparam("node")) & (items.c.position == bindparam("index"))

_COMPLETE_ITEM = Statement(
    update(items)
    .where(THE_ITEM)
    .values(COMPLETED_ITEM | parameters_for(items, ("output", "started_at", "finished_at")))
)


@cache
def _insert(table: Table, names: tuple[str, ...]) -> Statement:
    return Statement(insert(table).values(parameters_for(table, names)))


@cache
def _update(table: Table, names: tuple[str, ...]) -> Statement:
    values = parameters_for(table, [name for name in names if name != "id"])
    return Statement(update(table).where(table.c.id == bindparam("id")).values(values))


class Dialect(ABC):
    compiler: sqlalchemy.Dialect
    """With positional parameters."""
    begin_reading: Sequence[str]
    """Starts a transaction in which all reads see the same moment."""

    locks_joins_in_order = True
    """Whether FOR UPDATE locks the tables of a join in the order in which they are named."""
    largest_value: int | None = None

    def __init__(self, url: URL) -> None:
        self.url = url

    @abstractmethod
    def create_engine(self, options: Mapping[str, Any]) -> Engine:
        """Its connections are in autocommit mode: the store sends BEGIN itself."""

    @abstractmethod
    def begin_writing(self, idle_limit: float, lock_limit: float | None) -> Sequence[str]:
        """Start a transaction that may sit idle, and wait for a lock, that many seconds."""

    @abstractmethod
    def lock_schema(self, connection: Connection) -> None:
        """Start a migration's transaction, and keep other migrations out until it ends."""

    @abstractmethod
    def insert_unless_taken(self, table: Table) -> Insert:
        """An INSERT that changes no row, without failing, when a unique key is taken."""

    @abstractmethod
    def is_conflict(self, error: Exception) -> bool:
        """Whether the transaction lost to another, and would do to be run again."""

    @abstractmethod
    def is_missing_table(self, error: Exception) -> bool: ...

    def turn(self) -> AbstractContextManager[Any]:
        """Held while a connection is in use."""
        return nullcontext()

    def session(self, connection: PoolProxiedConnection) -> Session:
        return CursorSession(connection.cursor())

    def borrow(self, cursor: Any) -> Session:
        """A session on a cursor of the application's own."""
        return CursorSession(cursor)

    def check_size(self, what: str, size: int) -> None:
        """Raise `PayloadTooLarge` if the server cannot take one value of that many bytes."""
        if self.largest_value is not None and size > self.largest_value:
            raise PayloadTooLarge(
                f"{what} is {size:,} bytes, more than the database takes at once ({self.largest_value:,}). "
                "Pass a key to data stored elsewhere."
            )

    def command(self, statement: Statement, rows: Sequence[Mapping[str, Any]]) -> Command:
        compiled = statement.compiled(self.compiler)
        constants, names = compiled.constants, compiled.parameters
        bound = [[constants[name] if name in constants else row[name] for name in names] for row in rows]
        return Command(compiled.sql, [self.adapt(values) for values in bound])

    def adapt(self, values: list[Any]) -> list[Any]:
        return [as_json(value) if type(value) is list else value for value in values]

    def insert(self, table: Table, rows: list[dict[str, Any]]) -> Command:
        return self.command(_insert(table, tuple(rows[0])), rows)

    def update(self, table: Table, rows: list[dict[str, Any]]) -> Command:
        return self.command(_update(table, tuple(rows[0])), rows)

    def add_items(self, node_id: int, first: int, inputs: Sequence[str | None]) -> Command:
        rows = [
            {"node_id": node_id, "position": index, "input": text} for index, text in enumerate(inputs, first)
        ]
        return self.insert(items, rows)

    def complete_items(self, node_id: int, done: Completions) -> Command:
        rows = [
            {
                "node": node_id,
                "index": index,
                "output": output,
                "started_at": done.epoch + start / 1e9,
                "finished_at": done.epoch + end / 1e9,
            }
            for index, output, start, end in zip(
                done.indexes, done.outputs, done.starts, done.ends, strict=True
            )
        ]
        return self.command(_COMPLETE_ITEM, rows)

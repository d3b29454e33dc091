"""PostgreSQL, the tuned path: rows travel as one JSON parameter, and writes as one statement.

Bulk updates look their values up in that JSON by key instead of joining it. A join leaves the
planner a choice, and on a table whose statistics predate the fan-out it chooses a quadratic plan.
"""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from sqlalchemy import Connection, Engine, Insert, Table, create_engine, event
from sqlalchemy.dialects import postgresql
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from fanflow.errors import ConfigurationError
from fanflow.store.dialects.base import Dialect, Write, as_json
from fanflow.store.sql import Among, DatabaseClock
from fanflow.store.tables import items

_COMPILER = PGDialect(paramstyle="format")  # type: ignore[no-untyped-call]
_MIGRATION_LOCK = int.from_bytes(b"fanflow")
_MOST_FUSED = 12
# Every statement of the store has one good plan, through an index, whatever the statistics say.
_PLANNING = (
    "SET LOCAL enable_seqscan = off; SET LOCAL jit = off; SET LOCAL plan_cache_mode = force_generic_plan"
)

_ADD_ITEMS = """INSERT INTO fanflow_items (node_id, position, input)
SELECT %s::bigint, %s::integer + number - 1, input
FROM json_array_elements_text(%s::json) WITH ORDINALITY AS added (input, number)"""

_COMPLETE_ITEMS = """UPDATE fanflow_items SET
state = 'completed', attempts = attempts + 1, error = NULL, error_kind = NULL, error_type = NULL,
traceback = NULL, (output, started_at, finished_at) = (
  SELECT outputs ->> n, (times -> n)::float8, (times -> n + 1)::float8
  FROM (SELECT %s::jsonb AS outputs, %s::jsonb AS times, position - %s::integer AS n) AS done)
WHERE node_id = %s AND position >= %s AND position < %s"""


@compiles(DatabaseClock, "postgresql")
def _clock(element: DatabaseClock, compiler: SQLCompiler, **options: Any) -> str:
    return "date_part('epoch', clock_timestamp())"


@compiles(Among, "postgresql")
def _among(element: Among, compiler: SQLCompiler, **options: Any) -> str:
    value, array = element.clauses
    return _is_any(compiler.process(value, **options), value.type, compiler.process(array, **options))


def _is_any(value: str, kind: Any, array: str) -> str:
    cast = "bigint" if kind.python_type is int else "text"
    return f"{value} = ANY(ARRAY(SELECT json_array_elements_text({array}::json)::{cast}))"


@cache
def _insert(table: Table, names: tuple[str, ...]) -> str:
    columns = ", ".join(names)
    return (
        f"INSERT INTO {table.name} ({columns}) "
        f"SELECT {columns} FROM json_populate_recordset(NULL::{table.name}, %s::json)"
    )


@cache
def _update(table: Table, names: tuple[str, ...]) -> str:
    columns = ", ".join(name for name in names if name != "id")
    return (
        f"UPDATE {table.name} SET ({columns}) = (SELECT {columns} FROM "
        f"jsonb_populate_record(NULL::{table.name}, %s::jsonb -> {table.name}.id::text)) "
        f"WHERE {_is_any('id', table.c.id.type, '%s')}"
    )


@lru_cache(maxsize=256)
def _fused(statements: tuple[str, ...]) -> str:
    *earlier, last = statements
    if not earlier:
        return last
    return "WITH " + ", ".join(f"write{n} AS ({sql})" for n, sql in enumerate(earlier)) + f" {last}"


def _configure(connection: Any, record: object) -> None:
    # A pooler makes up the process id that it announces, and may not keep prepared statements.
    (process_id,) = connection.execute("SELECT pg_backend_pid()", prepare=False).fetchone()
    connection.prepare_threshold = 1 if process_id == connection.info.backend_pid else None


class PostgreSQL(Dialect):
    compiler = _COMPILER
    begin_reading = (f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_PLANNING}",)

    def create_engine(self, options: Mapping[str, Any]) -> Engine:
        defaults = {} if "connect_timeout" in self.url.query else {"connect_args": {"connect_timeout": 5}}
        url = self.url.set(drivername="postgresql+psycopg")
        try:
            engine = create_engine(url, **{**defaults, **options, "isolation_level": "AUTOCOMMIT"})
        except ImportError as error:
            raise ConfigurationError(
                "PostgreSQL needs the psycopg driver. Install fanflow with its `postgres` extra."
            ) from error
        event.listen(engine, "connect", _configure)
        return engine

    def begin_writing(self, idle_limit: float, lock_limit: float | None) -> Sequence[str]:
        # The idle limit frees the locks of a process that was frozen in mid-transaction.
        return (
            f"BEGIN ISOLATION LEVEL READ COMMITTED; {_PLANNING}; "
            f"SET LOCAL idle_in_transaction_session_timeout = {int(idle_limit * 1000)}"
            + ("" if lock_limit is None else f"; SET LOCAL lock_timeout = {int(lock_limit * 1000)}"),
        )

    def lock_schema(self, connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN ISOLATION LEVEL READ COMMITTED")
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")

    def insert_unless_taken(self, table: Table) -> Insert:
        return postgresql.insert(table).on_conflict_do_nothing()

    def is_conflict(self, error: Exception) -> bool:
        return getattr(error, "sqlstate", None) in ("40001", "40P01")

    def is_missing_table(self, error: Exception) -> bool:
        return getattr(error, "sqlstate", None) == "42P01"

    def adapt(self, values: list[Any]) -> list[Any]:
        # All as untyped text: psycopg prepares a statement anew for each mix of parameter types.
        return [None if value is None else str(value) for value in super().adapt(values)]

    def insert(self, table: Table, rows: list[dict[str, Any]]) -> Write:
        return Write(_insert(table, tuple(rows[0])), [[as_json(rows)]], table, inserts=True)

    def update(self, table: Table, rows: list[dict[str, Any]]) -> Write:
        by_id = {row["id"]: row for row in rows}
        parameters = [as_json(by_id), as_json(list(by_id))]
        return Write(_update(table, tuple(rows[0])), [parameters], table, inserts=False)

    def add_items(self, node_id: int, first: int, inputs: Sequence[str | None]) -> Write:
        return Write(_ADD_ITEMS, [self.adapt([node_id, first, as_json(inputs)])], items, inserts=True)

    def complete_items(
        self, node_id: int, first: int, outputs: Sequence[str | None], times: Sequence[float]
    ) -> Write:
        parameters = [as_json(outputs), as_json(times), first, node_id, first, first + len(outputs)]
        return Write(_COMPLETE_ITEMS, [self.adapt(parameters)], items, inserts=False)

    def send(self, cursor: Any, writes: list[Write]) -> None:
        groups: list[list[Write]] = [[]]
        for write in writes:
            # The parts of one statement cannot see each other, so none may change another's rows.
            clashes = any(
                other.table is write.table and not (write.inserts and other.inserts) for other in groups[-1]
            )
            if clashes or len(groups[-1]) == _MOST_FUSED:
                groups.append([])
            groups[-1].append(write)
        for group in groups:
            parameters = [value for write in group for value in write.parameter_rows[0]]
            cursor.execute(_fused(tuple(write.sql for write in group)), parameters)

"""One transaction on a driver's connection. Writes wait, so that a dialect can send them together."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

from sqlalchemy import Table

from fanflow.store.dialects.base import Dialect, Write
from fanflow.store.effects import Effects
from fanflow.store.sql import Statement


class Transaction:
    def __init__(self, cursor: Any, dialect: Dialect, ambient: dict[str, Any], begin: Sequence[str]) -> None:
        """`ambient` holds the parameters that every statement may use: namespace and clock shift."""
        self.dialect = dialect
        self.namespace: str = ambient["namespace"]
        self.effects = Effects()
        self.open = False
        self.committing_since: float | None = None
        """A monotonic time at which its locks were still held and the commit not yet sent."""
        self._cursor = cursor
        self._ambient = ambient
        self._begin = begin
        self._writes: list[Write] = []

    def begin(self) -> None:
        """Until this is called, each read stands alone."""
        if not self.open:
            self.open = True
            for sql in self._begin:
                self._cursor.execute(sql)

    def peek(self, statement: Statement, **parameters: Any) -> list[Any]:
        """Read something that none of the waiting writes changes."""
        self._cursor.execute(*self.dialect.bind(statement, self._ambient | parameters))
        rows: list[Any] = self._cursor.fetchall()
        return rows

    def read(self, statement: Statement, **parameters: Any) -> list[Any]:
        self._flush()
        return self.peek(statement, **parameters)

    def count(self, statement: Statement, **parameters: Any) -> int:
        """Write at once, and return the number of rows changed."""
        self._flush()
        self._cursor.execute(*self.dialect.bind(statement, self._ambient | parameters))
        count: int = self._cursor.rowcount
        return count

    def write(self, statement: Statement, **parameters: Any) -> None:
        self.queue(self.dialect.write(statement, [self._ambient | parameters]))

    def insert(self, table: Table, rows: list[dict[str, Any]]) -> None:
        self.queue(self.dialect.insert(table, rows))

    def update(self, table: Table, rows: list[dict[str, Any]]) -> None:
        """Set the other keys of each dict in the row with its `id`."""
        self.queue(self.dialect.update(table, rows))

    def queue(self, write: Write) -> None:
        self._writes.append(write)

    def commit(self) -> None:
        self._flush()
        self.committing_since = monotonic()
        if self.open:
            self._cursor.execute("COMMIT")
            self.open = False

    def _flush(self) -> None:
        if self._writes:
            self.begin()
            writes, self._writes = self._writes, []
            self.dialect.send(self._cursor, writes)

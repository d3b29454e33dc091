"""Sending a batch of statements down one connection."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(slots=True)
class Command:
    """A statement to run once for each list of parameters. Once sent, it has its answer."""

    sql: str
    parameter_rows: Sequence[Sequence[Any]] = ((),)
    rows: Sequence[Any] = ()
    changed: int = 0


class Session(Protocol):
    def send(self, commands: Sequence[Command]) -> None: ...


class CursorSession:
    """On any driver's cursor."""

    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor

    def send(self, commands: Sequence[Command]) -> None:
        cursor = self._cursor
        for command in commands:
            if len(command.parameter_rows) == 1:
                cursor.execute(command.sql, command.parameter_rows[0])
                command.rows = cursor.fetchall() if cursor.description else ()
            else:
                cursor.executemany(command.sql, command.parameter_rows)
            command.changed = cursor.rowcount

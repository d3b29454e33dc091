"""SQLAlchemy Core statements, compiled once and then run straight on the driver.

Short runs are bound by the cost per statement, and most of that cost is SQLAlchemy's execution
layer, which plain text, integer and float columns do not need.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Boolean, ClauseElement, ColumnElement, Double, bindparam, select
from sqlalchemy.engine import Dialect
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement


class DatabaseClock(FunctionElement[float]):
    """Seconds since 1970. Each dialect says how to ask."""

    type = Double()
    inherit_cache = True


class Among(FunctionElement[bool]):
    """Whether a value is in a JSON array. Unlike `IN`, its SQL is the same for any length."""

    type = Boolean()
    inherit_cache = True
    _is_implicitly_boolean = True


NOW = DatabaseClock() + bindparam("clock_shift", type_=Double())
NOW_ONCE = select(NOW).scalar_subquery()
"""Read once for the whole statement, so that it can bound an index scan."""


def among(value: ColumnElement[Any], parameter: str) -> Among:
    return Among(value, bindparam(parameter))


@dataclass(frozen=True, slots=True)
class Compiled:
    sql: str
    parameters: tuple[str, ...]
    constants: Mapping[str, Any]


class Statement:
    def __init__(self, clause: ClauseElement) -> None:
        self.clause = clause
        self._compiled: dict[str, Compiled] = {}

    def compiled(self, dialect: Dialect) -> Compiled:
        if dialect.name not in self._compiled:
            # No column keys: an UPDATE sets only what its `values` name.
            compiled = self.clause.compile(dialect=dialect, column_keys=[])
            assert isinstance(compiled, SQLCompiler)
            constants = {name: bind.value for bind, name in compiled.bind_names.items() if not bind.required}
            self._compiled[dialect.name] = Compiled(
                compiled.string, tuple(compiled.positiontup or ()), constants
            )
        return self._compiled[dialect.name]

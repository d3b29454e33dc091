"""Between a table's rows and the dataclasses of `rows`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields
from itertools import compress
from operator import attrgetter, ne
from typing import Any, Generic, TypeVar

from sqlalchemy import Table, case, delete, null

from fanflow.store import tables
from fanflow.store.ranges import Ranges
from fanflow.store.rows import Lease, Node, RunRow, Spec
from fanflow.store.sql import Statement, among
from fanflow.store.transaction import Transaction

Row = TypeVar("Row", RunRow, Node, Lease)


class Mapping(Generic[Row]):
    def __init__(
        self, kind: type[Row], table: Table, first_mutable: str, unless_heavy: Sequence[str] = ()
    ) -> None:
        self.kind: type[Row] = kind
        self.table = table
        self.names = tuple(field.name for field in fields(kind))
        self.columns = [
            case((table.c.heavy, null()), else_=table.c[name]).label(name)
            if name in unless_heavy
            else table.c[name]
            for name in self.names
        ]
        self.mutable = self.names[self.names.index(first_mutable) :]
        self.snapshot = attrgetter(*self.mutable)
        self._as_text: dict[str, Any] = {
            each.name: each.type for each in fields(kind) if each.type in (Ranges, Spec)
        }
        self.delete = Statement(delete(table).where(among(table.c.id, "ids")))

    def load(self, values: Sequence[Any]) -> Row:
        row = self.kind(*values)
        for name, kind in self._as_text.items():
            setattr(row, name, kind.parse(getattr(row, name)))
        return row

    def differences(self, row: Row, stored: tuple[Any, ...]) -> tuple[str, ...]:
        return tuple(compress(self.mutable, map(ne, self.snapshot(row), stored)))

    def dump(self, row: Row, names: Sequence[str]) -> dict[str, Any]:
        values = {name: getattr(row, name) for name in names}
        for name in self._as_text.keys() & values.keys():
            values[name] = str(values[name])
        return values


RUN = Mapping(RunRow, tables.runs, first_mutable="state")
NODE = Mapping(Node, tables.nodes, first_mutable="blockers", unless_heavy=("source", "inputs"))
LEASE = Mapping(Lease, tables.leases, first_mutable="sequence")


class Tracked(dict[Any, Row]):
    """The rows of one table that a transaction has in hand, by id. `save` writes what differs."""

    def __init__(self, mapping: Mapping[Row]) -> None:
        self._mapping: Mapping[Row] = mapping
        self._stored: dict[Any, tuple[Any, ...]] = {}
        self.fixed: dict[Any, dict[str, Any]] = {}
        """For each new row, its columns that the dataclass lacks."""

    def adopt(self, values: Sequence[Any]) -> None:
        """Take in a row as read, unless the transaction already has its own view of it."""
        if values[0] not in self._stored:
            self[values[0]] = row = self._mapping.load(values)
            self.mark_stored(row)

    def mark_stored(self, row: Row) -> None:
        self._stored[row.id] = self._mapping.snapshot(row)

    def save(self, tx: Transaction) -> None:
        mapping: Mapping[Row] = self._mapping
        new, changed = [], defaultdict(list)
        for key, row in self.items():
            if key not in self._stored:
                new.append(mapping.dump(row, mapping.names) | self.fixed.get(key, {}))
                continue
            names: tuple[str, ...] = mapping.differences(row, self._stored[key])
            if names:
                changed[names].append(mapping.dump(row, ("id", *names)))
        if gone := [key for key in self._stored if key not in self]:
            tx.write(mapping.delete, ids=gone)
        for rows in changed.values():
            tx.update(mapping.table, rows)
        if new:
            tx.insert(mapping.table, new)

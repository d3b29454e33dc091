"""Writing a run in the transaction of a SQLAlchemy `Connection` or `Session`."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from sqlalchemy import URL, Connection, Dialect

from fanflow.errors import ConfigurationError

if TYPE_CHECKING:
    from fanflow.store.database import Database

_LEDGER = "fanflow.ledger"
_DEFAULT_PORTS = {"postgresql": 5432, "mysql": 3306}
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")

_watched: WeakSet[Dialect] = WeakSet()
_watching = threading.Lock()


def same_database(one: URL, other: URL) -> bool:
    return _identity(one) == _identity(other)


def _identity(url: URL) -> tuple[object, ...]:
    backend = url.get_backend_name().replace("mariadb", "mysql")
    if backend == "sqlite":
        return backend, os.path.realpath((url.database or "").removeprefix("file:"))
    host = str(url.host or url.query.get("host") or "localhost").lower()
    port = url.port or url.query.get("port") or _DEFAULT_PORTS.get(backend)
    is_local = host in _THIS_MACHINE or host.startswith("/")
    return backend, None if is_local else host, str(port), url.database, url.query.get("service")


class SqlAlchemyTransaction:
    """With no `database`, it only tells of the commit, and the run is written then."""

    def __init__(self, source: object, database: "Database | None") -> None:
        self._connection = connection = _connection_of(source)
        self.shares_database = database is not None
        if database is not None and not same_database(connection.engine.url, database.url):
            theirs = connection.engine.url.set(query={}).render_as_string(hide_password=True)
            raise ConfigurationError(
                f"connection= is to {theirs}, but runs are kept in {database}, so they cannot commit "
                "together. Give database_url the same address, or submit after the commit."
            )
        self._root = connection.get_transaction() or connection.begin()
        self._rolled_back_or_committed = False
        self._actions: list[Callable[[], object]] = []
        _watch(connection.dialect)
        connection.info.setdefault(_LEDGER, _Ledger()).members.append(self)

    @contextmanager
    def cursor(self) -> Iterator[Any]:
        driver: Any = self._connection.connection.dbapi_connection
        _begin_in_driver(self._connection.dialect, driver)
        with closing(driver.cursor()) as cursor:
            yield cursor

    def on_commit(self, action: Callable[[], object]) -> None:
        self._actions.append(action)

    def is_open(self) -> bool:
        return self._root.is_active and not self._rolled_back_or_committed


def _connection_of(source: object) -> Connection:
    if isinstance(source, Connection):
        return source
    # Imported here because it is slow to import, and already loaded wherever there is a session.
    from sqlalchemy.orm import Session, scoped_session

    if isinstance(source, Session | scoped_session):
        return source.connection()
    raise ConfigurationError(
        f"connection= takes a SQLAlchemy Connection or Session, not a {type(source).__name__}. "
        "With an AsyncSession, call submit inside its run_sync()."
    )


def _begin_in_driver(dialect: Dialect, driver: Any) -> None:
    if dialect.paramstyle not in ("format", "pyformat", "qmark"):
        raise ConfigurationError(
            f"fanflow cannot write through {dialect.driver}. Use psycopg, or submit after the commit."
        )
    if dialect.name == "sqlite":
        if driver.in_transaction:
            return
        if not (autocommit := driver.isolation_level is None):
            # The driver would begin only at the first write, after the reads that it depends on.
            driver.execute("BEGIN IMMEDIATE")
    else:
        autocommit = driver.get_autocommit() if hasattr(driver, "get_autocommit") else driver.autocommit
    if autocommit:
        raise ConfigurationError(
            "connection= is in autocommit mode, so it has no transaction to join. Leave it out."
        )


@dataclass
class _Ledger:
    """What has joined a connection's present transaction, in order."""

    members: list[SqlAlchemyTransaction] = field(default_factory=list)
    members_before: dict[str, int] = field(default_factory=dict)
    """By savepoint. One that is not here is older than every member."""

    def end(self, first: int = 0) -> list[SqlAlchemyTransaction]:
        ended, self.members[first:] = self.members[first:], []
        for member in ended:
            member._rolled_back_or_committed = True
        return ended


def _end_all(pooled: Any) -> list[SqlAlchemyTransaction]:
    # While a first connection is being set up, `info` is the driver's own, or missing.
    info = getattr(pooled, "info", None)
    ledger: _Ledger | None = info.pop(_LEDGER, None) if isinstance(info, dict) else None
    return ledger.end() if ledger else []


def _watch(dialect: Any) -> None:
    """Wrap one engine's dialect. SQLAlchemy's `commit` event will not do, as it fires before the commit."""
    with _watching:
        if dialect in _watched:
            return
        commit, rollback = dialect.do_commit, dialect.do_rollback
        savepoint, rollback_to = dialect.do_savepoint, dialect.do_rollback_to_savepoint

        def do_commit(pooled: Any) -> None:
            try:
                commit(pooled)
            finally:
                members = _end_all(pooled)
            for member in members:
                for action in member._actions:
                    action()

        def do_rollback(pooled: Any) -> None:
            _end_all(pooled)
            rollback(pooled)

        def do_savepoint(connection: Connection, name: str) -> None:
            savepoint(connection, name)
            if ledger := connection.info.get(_LEDGER):
                ledger.members_before[name] = len(ledger.members)

        def do_rollback_to_savepoint(connection: Connection, name: str) -> None:
            if ledger := connection.info.get(_LEDGER):
                ledger.end(ledger.members_before.get(name, 0))
            rollback_to(connection, name)

        for wrapper in (do_commit, do_rollback, do_savepoint, do_rollback_to_savepoint):
            setattr(dialect, wrapper.__name__, wrapper)
        _watched.add(dialect)

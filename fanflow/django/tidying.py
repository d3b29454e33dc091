"""Keeping Django's connections fit for the next item, as a request's end does for the next request."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from asgiref.sync import SyncToAsync
from django.db import connections

from fanflow.step_context import StepContext

logger = logging.getLogger("fanflow")


class _ThisThread(threading.local):
    def __init__(self) -> None:
        # Looked up once, since asking Django for them would cost more than a quick item does.
        self.connections: list[Any] = list(connections.all())


_this_thread: _ThisThread | None = None


@contextmanager
def around_slice() -> Iterator[None]:
    _tidy_all()
    try:
        yield
    finally:
        _tidy_all()


class AroundStep:
    __slots__ = ("_context",)

    def __init__(self, context: StepContext) -> None:
        self._context = context

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is not None:
            _tidy_all()
            return
        for connection in _connections():
            if connection.connection is not None and _is_in_transaction(connection):
                logger.warning(
                    "%s of run %s left a transaction open on the %r database, and it is rolled back. "
                    "Use `with transaction.atomic():`.",
                    *(self._context.node, self._context.run_id, connection.alias),
                )
                _abandon(connection)


@contextmanager
def around_hook() -> Iterator[None]:
    """A hook may run inside a request, whose connection is not ours to close unless it has broken."""
    try:
        yield
    finally:
        for connection in connections.all(initialized_only=True):
            if connection.errors_occurred and not connection.in_atomic_block:
                connection.close_if_unusable_or_obsolete()


def _connections() -> list[Any]:
    global _this_thread
    if _this_thread is None:
        _this_thread = _ThisThread()
    return _this_thread.connections


def _tidy_all() -> None:
    _tidy_this_thread()
    # The queries of async steps run on this executor's one thread, which exists only once it has been used.
    if SyncToAsync.single_thread_executor._threads:
        with suppress(RuntimeError):  # The process is exiting.
            SyncToAsync.single_thread_executor.submit(_tidy_this_thread)


def _tidy_this_thread() -> None:
    for connection in _connections():
        if connection.connection is not None and _is_in_transaction(connection):
            _abandon(connection)
        else:
            connection.close_if_unusable_or_obsolete()


def _is_in_transaction(connection: Any) -> bool:
    if connection.in_atomic_block or connection.autocommit != connection.settings_dict["AUTOCOMMIT"]:
        return True
    # Django does not know of a BEGIN that was sent as SQL.
    driver = connection.connection
    try:
        if connection.vendor == "postgresql":
            return bool(driver.info.transaction_status)
        return bool(getattr(driver, "in_transaction", False) or getattr(driver, "server_status", 0) & 1)
    except connection.Database.Error:
        return True  # It is too broken to ask, and is abandoned just the same.


def _abandon(connection: Any) -> None:
    # Inside a block, Django would keep the closed connection and refuse to open another.
    connection.in_atomic_block = connection.needs_rollback = connection.closed_in_transaction = False
    connection.atomic_blocks, connection.savepoint_ids = [], []
    with suppress(Exception):
        connection.close()

"""A test environment in the place of the project's flow."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from django.db import connections
from django.db.transaction import Atomic

from fanflow.client.hosting import copy_hooks, keywords_for_tests
from fanflow.django import tidying
from fanflow.django.client import DjangoFlow
from fanflow.django.project import project
from fanflow.django.transactions import DjangoTransaction, connection_in_transaction
from fanflow.testing import Environment

# They would close the connection that holds the test's transaction.
_TIDYING = (tidying.AroundStep, tidying.around_slice, tidying.around_hook)


@contextmanager
def environment() -> Iterator[Environment]:
    """For its length `fanflow.django.flow` is the environment's, with the project's steps, limits and hooks.

    The transaction that wraps a test never commits, so the outermost block inside it counts as the commit.
    """
    real = project.own_flow().settings
    leave_block = Atomic.__exit__

    def leave_block_and_commit(block: Any, *exception: Any) -> None:
        leave_block(block, *exception)
        _run_our_commit_actions(connections[block.using or "default"])

    with Environment(include=real.include, **keywords_for_tests(real)) as made:
        flow: Any = made.flow
        flow.registry.add(*project.modules)
        copy_hooks(project.hooks, flow.hooks, but=_TIDYING)
        flow.outer_transaction, flow.asubmit = _write_on_commit, partial(DjangoFlow.asubmit, flow)
        with (
            patch.object(project, "stand_in", flow),
            patch.object(Atomic, "__exit__", leave_block_and_commit),
        ):
            yield made


def _is_in_own_block(connection: Any) -> bool:
    return any(not block._from_testcase for block in connection.atomic_blocks)


def _write_on_commit(connection: object = None, using: str | None = None) -> DjangoTransaction | None:
    found = connection_in_transaction(using, project.alias, _is_in_own_block)
    return None if found is None else DjangoTransaction(found, shares_database=False)


def _run_our_commit_actions(connection: Any) -> None:
    if not connection.in_atomic_block or _is_in_own_block(connection) or connection.needs_rollback:
        return
    for registration in list(connection.run_on_commit):
        if isinstance(getattr(action := registration[1], "__self__", None), DjangoTransaction):
            connection.run_on_commit.remove(registration)
            action()

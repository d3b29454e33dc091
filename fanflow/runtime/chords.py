"""Celery's chord counting, on fanflow's Redis rather than the app's result backend.

All use of Celery's internals for chords is in this file, and `tests/runtime/test_chords.py` tests
each thing that it assumes.
"""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from celery import Celery, states
from celery.app.defaults import DEFAULTS
from celery.app.utils import Settings
from celery.backends.redis import RedisBackend
from celery.canvas import Signature
from kombu.utils.uuid import uuid

from fanflow.runtime.board import Board

_KEY_EXPIRY = 3600
"""A chord that outlives its keys never calls back, and the sweep collects its fan-out."""


@dataclass(frozen=True, slots=True)
class Member:
    """A lane's seat in its chord. A lane that is re-queued must keep it, or it would count twice."""

    task_id: str
    group_id: str
    group_index: int


class _StandIn:
    """The host app, but with fanflow's backend and none of the host's result settings."""

    backend: Any

    def __init__(self, host: Celery, prefix: str) -> None:
        self._host = host
        options = {"global_keyprefix": prefix, "retry_policy": {"max_retries": 0}}
        self.conf = Settings(
            {"result_expires": _KEY_EXPIRY, "result_backend_transport_options": options}, [DEFAULTS]
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._host, name)


class _CallbackInPlace(Signature):  # type: ignore[misc]
    fired = False

    def apply_async(self, *args: Any, **options: Any) -> None:
        self.fired = True


class Chords:
    def __init__(self, app: Celery, board: Board) -> None:
        self._board = board
        stand_in = _StandIn(app, board.chord_prefix)
        self.backend = stand_in.backend = RedisBackend(app=stand_in)
        self.backend.client = board.client

    def open(self, size: int) -> list[Member]:
        group_id = uuid()
        self._board.attempt(lambda _: self.backend.set_chord_size(group_id, size))
        return [Member(uuid(), group_id, index) for index in range(size)]

    def count_in_place(self, member: Member, callback_task: str) -> bool:
        """Count a lane that had no message, and return whether the chord has fired its callback."""
        callback = _CallbackInPlace(callback_task)
        request = SimpleNamespace(
            id=member.task_id, group=member.group_id, group_index=member.group_index, chord=callback
        )
        self._board.attempt(lambda _: self.backend.on_chord_part_return(request, states.SUCCESS, None))
        return callback.fired

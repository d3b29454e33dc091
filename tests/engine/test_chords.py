"""Each thing that `fanflow.runtime.chords` assumes of Celery."""

import pytest
from celery import Celery
from celery.app.task import Context

from fanflow.runtime.board import Board, connector
from fanflow.runtime.chords import Chords
from fanflow.runtime.wiring import fake_redis
from tests.support.servers import unique_name


@pytest.fixture(params=["redis", "fakeredis"])
def board(request):
    connect = (
        fake_redis() if request.param == "fakeredis" else connector(request.getfixturevalue("redis_url"))
    )
    board = Board(connect, unique_name())
    yield board
    for key in board.client.keys(f"{board.chord_prefix}*"):
        board.client.delete(key)
    board.close()


@pytest.fixture(params=[None, "rpc://"])
def chords(request, board):
    host = Celery(backend=request.param, broker="memory://", set_as_current=False)
    host.conf.update(result_serializer="pickle", result_expires=0)
    return Chords(host, board)


def test_the_last_member_fires_the_callback_whatever_the_hosts_backend(chords):
    assert [chords.count_in_place(member, "callback") for member in chords.open(3)] == [False, False, True]


def test_a_member_that_returns_twice_counts_once(chords):
    first, second = chords.open(2)
    fired = [chords.count_in_place(member, "callback") for member in (first, first, second, second)]
    assert fired == [False, False, True, False]


def test_every_key_is_under_the_namespace_and_expires(chords, board):
    for member in chords.open(2):
        chords.count_in_place(member, "callback")
        keys = board.client.keys(f"*{member.group_id}*")
        assert keys and all(key.decode().startswith(board.chord_prefix) for key in keys)
        assert all(board.client.ttl(key) > 0 for key in keys)


def test_a_member_that_raised_ends_the_chord_with_no_callback(chords, caplog):
    (member,) = chords.open(1)
    callback = {"task": "callback", "args": [], "options": {}}
    request = Context(id=member.task_id, group=member.group_id, group_index=0, chord=callback)
    chords.backend.mark_as_failure(member.task_id, ValueError("boom"), request=request, store_result=False)
    assert "boom" in caplog.text


def test_a_chord_that_has_lost_its_keys_stays_silent(chords, board):
    (member,) = chords.open(1)
    board.client.delete(*board.client.keys(f"*{member.group_id}*"))
    assert not chords.count_in_place(member, "callback")

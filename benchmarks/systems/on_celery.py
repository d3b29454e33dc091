"""Celery alone: a chord with one task per item, or one per chunk of items."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from celery import Celery, Task, chord, signals
from celery.result import AsyncResult

from benchmarks.job import Job, square
from benchmarks.systems import Submit
from benchmarks.systems.peer_worker import REDIS_VARIABLE, peer_worker

CHUNK_SIZE = 100
READY = "Ready for the benchmark"


def make_app(redis_url: str | None) -> Celery:
    app = Celery("peer", broker=redis_url, backend=redis_url, set_as_current=False)
    app.conf.task_acks_late = True

    @app.task(name="discover", bind=True, shared=False, trail=False)
    def discover(self: Task, fields: dict[str, Any], chunked: bool) -> None:
        job = Job(**fields)
        numbers = job.numbers()
        if chunked:
            header = [chunk.s(numbers[at : at + CHUNK_SIZE]) for at in range(0, len(numbers), CHUNK_SIZE)]
        else:
            header = [item.s(number, job.nap, job.slow_one_in) for number in numbers]
        self.replace(chord(header, total.s(), app=app))

    # On Redis a chord does not read its members' stored results, so they are spared the write.
    @app.task(name="item", ignore_result=True, shared=False)
    def item(number: int, nap: float, slow_one_in: int) -> int:
        return square(number, nap, slow_one_in)

    @app.task(name="chunk", ignore_result=True, shared=False)
    def chunk(numbers: list[int]) -> int:
        return sum(map(square, numbers))

    @app.task(name="total", shared=False)
    def total(squares: list[int]) -> int:
        return sum(squares)

    return app


if REDIS_VARIABLE in os.environ:
    app = make_app(os.environ[REDIS_VARIABLE])
    signals.worker_ready.connect(lambda **_: print(READY), weak=False)


@dataclass
class Chord:
    pending: AsyncResult

    def result(self, timeout: float) -> int:
        return self.pending.get(timeout)


@contextmanager
def _start(redis_url: str, processes: int, chunked: bool) -> Iterator[Submit]:
    arguments = ["celery", "-A", f"{__name__}:app", "worker", f"--concurrency={processes}"]
    arguments += ["--without-mingle", "--without-gossip", "--without-heartbeat"]
    with peer_worker(arguments, redis_url, READY), make_app(redis_url) as client:
        yield lambda job: Chord(client.tasks["discover"].delay(asdict(job), chunked))


def start_chord(redis_url: str, processes: int) -> AbstractContextManager[Submit]:
    return _start(redis_url, processes, chunked=False)


def start_chunked(redis_url: str, processes: int) -> AbstractContextManager[Submit]:
    return _start(redis_url, processes, chunked=True)

"""fanflow with its default settings, on a new PostgreSQL database."""

from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.job import Job, square
from benchmarks.systems import Submit
from fanflow import Future, step, workflow
from tests.support.cluster import Cluster
from tests.support.servers import connect_postgres, fresh_postgres_database


@step
def discover(job: Job) -> list[int]:
    return job.numbers()


@step
def item(number: int) -> int:
    return square(number)


@step(commit_each=True)
def committed_item(number: int) -> int:
    return square(number)


@step
def slow_item(number: int, nap: float, slow_one_in: int) -> int:
    return square(number, nap, slow_one_in)


@step
def total(squares: list[int]) -> int:
    return sum(squares)


@workflow
def sum_of_squares(job: Job) -> Future[int]:
    numbers = discover.do(job)
    if job.nap:
        squares = slow_item.for_each(numbers, job.nap, job.slow_one_in, id="items", max_parallel=job.cap)
    else:
        chosen = committed_item if job.commit_each else item
        squares = chosen.for_each(numbers, id="items", max_parallel=job.cap)
    return total.do(squares)


@contextmanager
def start(redis_url: str, processes: int) -> Iterator[Submit]:
    # The Redis is private, so the broker needs no key prefix, and runs as it does for the peers.
    settings = {"broker_transport_options": {}}
    with fresh_postgres_database() as database_url:
        _require_durable_commits(database_url)
        with Cluster([__name__], database_url, redis_url, celery_settings=settings) as cluster:
            cluster.start_worker(concurrency=processes)
            yield lambda job: cluster.flow.submit(sum_of_squares, job)


def _require_durable_commits(database_url: str) -> None:
    with connect_postgres(database_url) as connection:
        for setting in ("fsync", "synchronous_commit"):
            if connection.execute(f"SHOW {setting}").fetchone() == ("off",):
                raise SystemExit(f"PostgreSQL has {setting} off, which would flatter fanflow. Turn it on.")

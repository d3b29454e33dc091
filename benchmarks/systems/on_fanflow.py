"""fanflow with its default settings, on a new database."""

from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.job import Job, square
from benchmarks.systems import Submit
from fanflow import Future, step, workflow
from tests.support.cluster import Cluster
from tests.support.servers import BROKER_SETTINGS, BROKERS, DATABASES
from tests.support.statements import connect

_DURABILITY = {
    "postgresql": ("SHOW fsync", "SHOW synchronous_commit"),
    "mysql": ("SELECT @@innodb_flush_log_at_trx_commit",),
}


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
def start(
    redis_url: str, processes: int, database: str = "postgresql", broker: str = "redis"
) -> Iterator[Submit]:
    # The Redis is private, so the broker needs no key prefix, and runs as it does for the peers.
    settings = {"broker_transport_options": {}, **BROKER_SETTINGS.get(broker, {})}
    broker_url = redis_url if broker == "redis" else BROKERS[broker]()
    with DATABASES[database]() as url:
        _require_durable_commits(url)
        with Cluster([__name__], url, broker_url, celery_settings=settings, redis_url=redis_url) as cluster:
            cluster.start_worker(concurrency=processes)
            yield lambda job: cluster.flow.submit(sum_of_squares, job)


def _require_durable_commits(database_url: str) -> None:
    with connect(database_url) as connection:
        for query in _DURABILITY.get(connection.dialect.name, ()):
            if connection.exec_driver_sql(query).scalar() in ("off", 0, 2):
                raise SystemExit(f"`{query}` says that commits are not durable, which would flatter fanflow.")

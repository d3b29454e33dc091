"""A Dramatiq group with its default threads. It has no graph, so the caller makes the list and the sum."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

from benchmarks.job import Job, square
from benchmarks.systems import Submit
from benchmarks.systems.peer_worker import REDIS_VARIABLE, peer_worker


def make_actor(redis_url: str) -> dramatiq.Actor:
    broker = RedisBroker(url=redis_url)
    broker.add_middleware(Results(backend=RedisBackend(url=redis_url)))
    dramatiq.set_broker(broker)
    return dramatiq.actor(square, broker=broker, store_results=True)


if REDIS_VARIABLE in os.environ:
    make_actor(os.environ[REDIS_VARIABLE])


@dataclass
class Group:
    pending: dramatiq.group

    def result(self, timeout: float) -> int:
        return sum(self.pending.get_results(block=True, timeout=int(timeout * 1000)))


@contextmanager
def start(redis_url: str, processes: int) -> Iterator[Submit]:
    item = make_actor(redis_url)

    def submit(job: Job) -> Group:
        messages = [item.message(number, job.nap, job.slow_one_in) for number in job.numbers()]
        return Group(dramatiq.group(messages).run())

    arguments = ["dramatiq", __name__, f"--processes={processes}"]
    with peer_worker(arguments, redis_url, "ready for action", processes), closing(item.broker):
        yield submit

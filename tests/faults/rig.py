"""A cluster on servers of its own, whose dead workers are replaced as a process manager would."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from tests.faults import feature_jobs, jobs, sabotage
from tests.faults.sabotage import ORDERS_VARIABLE, Orders, Saboteur
from tests.support.cluster import Cluster, Worker
from tests.support.probe import Probe
from tests.support.servers import PrivatePostgres, PrivateRedis
from tests.support.waiting import wait_until

T = TypeVar("T")

PATIENCE = 45


@dataclass(frozen=True, order=True)
class Crew:
    pool: str
    lease: float
    workers: int = 2


class Rig:
    def __init__(self, sweep_interval: float) -> None:
        self._sweep_interval = sweep_interval
        self.workers: list[Worker] = []
        self.crew: Crew | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="fanflow-faults-"))
            self._orders_path = Path(self._directory, "orders.json")
            self.post(Orders(self.new_probe().directory))
            self.redis = stack.enter_context(PrivateRedis())
            self.postgres = stack.enter_context(PrivatePostgres())
            stack.enter_context(Saboteur(self._orders_path, spared_pid=os.getpid()).installed())
            self.cluster = stack.enter_context(
                Cluster(
                    [jobs, feature_jobs, sabotage],
                    self.postgres.url,
                    self.redis.url,
                    sweep_interval=self._sweep_interval,
                )
            )
            self.flow = self.cluster.flow
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def new_probe(self) -> Probe:
        return Probe(tempfile.mkdtemp(dir=self._directory))

    def post(self, orders: Orders) -> None:
        orders.post(self._orders_path)

    def staff(self, crew: Crew) -> None:
        """Have these workers, and no others, ready."""
        if crew != self.crew:
            self.kill_workers()
            self.crew = crew
        self.replace_dead_workers()
        for worker in self.workers:
            worker.ready()

    def kill_workers(self) -> None:
        for worker in self.workers:
            worker.kill()

    def replace_dead_workers(self) -> None:
        for worker in [worker for worker in self.workers if not worker.alive]:
            worker.kill()  # Its children may have outlived it.
            self.workers.remove(worker)
        crew, env = self.crew, {ORDERS_VARIABLE: str(self._orders_path)}
        concurrency = {"prefork": 3, "solo": 1}.get(crew.pool, 4)
        while len(self.workers) < crew.workers:
            self.workers.append(
                self.cluster.start_worker(crew.pool, concurrency, env=env, wait=False, lease=crew.lease)
            )

    def worker_of(self, pid: int) -> Worker:
        (worker,) = (worker for worker in self.workers if os.getpgid(worker.pid) == os.getpgid(pid))
        return worker

    def wait_until(self, condition: Callable[[], T], what: str) -> T:
        return wait_until(lambda: self.replace_dead_workers() or condition(), what, PATIENCE)

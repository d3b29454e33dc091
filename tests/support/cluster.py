"""A client and real `celery worker` processes that share a database, a broker and a namespace."""

import os
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import kombu
import redis

from tests.support.blueprint import Blueprint
from tests.support.process import REPOSITORY, Process, clean_environment
from tests.support.servers import connect_redis, rabbitmq_answers, unique_name

APP_MODULE = "tests.support.cluster_app"

Modules = Iterable[ModuleType | str]


class Worker(Process):
    """A `celery worker`. `stop()` is a warm shutdown; `kill()` is kill -9 of it and its children."""

    def __init__(self, arguments: Sequence[str], directory: Path, env: Mapping[str, str]) -> None:
        directory.mkdir()
        self._directory = directory
        super().__init__(
            [sys.executable, "-m", "celery", "-A", f"{APP_MODULE}:app", "worker", *arguments],
            directory / "worker.log",
            {**env, "CLUSTER_WORKER_DIRECTORY": str(directory)},
            cwd=REPOSITORY,
        )

    def ready(self) -> Self:
        self.wait_until_ready((self._directory / "ready").exists)
        return self

    def child_pids(self) -> list[int]:
        """The prefork pool's present processes."""
        pids = []
        for pid in sorted(int(path.stem) for path in self._directory.glob("*.pid")):
            with suppress(ProcessLookupError):
                if pid != self.pid and os.getpgid(pid) == os.getpgid(self.pid):
                    pids.append(pid)
        return pids


class Cluster:
    """Use in a `with` block, which migrates the database first and kills the workers last.

    `modules` hold the steps and workflows, and workers import them by name. One that defines
    `configure_cluster(app, flow)` has it called in the client and in each worker, to add hooks or Celery
    tasks. `keywords` go to `Fanflow` and `celery_settings` to the Celery app; both travel as JSON.
    """

    def __init__(
        self,
        modules: Modules,
        database_url: str,
        broker_url: str,
        *,
        celery_settings: Mapping[str, Any] | None = None,
        migrate: bool = True,
        **keywords: Any,
    ) -> None:
        self._own_name = unique_name()
        self.namespace: str = keywords.setdefault("namespace", self._own_name)
        self.database_url = database_url
        self.broker_url = broker_url
        self.default_queue = self._own_name
        self.workers: list[Worker] = []
        self._migrate = migrate
        self._queues = {self.default_queue}
        settings: dict[str, Any] = {
            "broker_url": broker_url,
            "task_default_queue": self.default_queue,
            "control_exchange": self._own_name,
        }
        if broker_url.startswith("redis"):
            # Keeps named queues apart from those of other tests on the same server.
            settings["broker_transport_options"] = {"global_keyprefix": f"{self._own_name}-broker:"}
        self._blueprint = Blueprint(
            _names(modules),
            {**settings, **(celery_settings or {})},
            {"database_url": database_url, **keywords},
        )

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fanflow-")))
            stack.callback(self._delete_redis_keys)
            stack.callback(self._delete_amqp_queues)
            self.app, self.flow = self._blueprint.build()
            stack.callback(self.app.close)
            stack.callback(self.flow.close)
            if self._migrate:
                self.flow.migrate()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._cleanup:
            for worker in self.workers:
                worker.kill()
            # pytest shows this only for a test that failed. A benchmark has no such filter.
            if "PYTEST_CURRENT_TEST" in os.environ or exception[0]:
                print(self.logs(), end="", file=sys.stderr)

    def environment(self, modules: Modules | None = None, **keywords: Any) -> dict[str, str]:
        """The variables under which a process can load this application from `APP_MODULE`."""
        blueprint = replace(
            self._blueprint,
            modules=self._blueprint.modules if modules is None else _names(modules),
            keywords={**self._blueprint.keywords, **keywords},
        )
        import_path = os.pathsep.join(filter(None, [str(REPOSITORY), *sys.path]))
        return {**clean_environment(), **blueprint.as_environment(), "PYTHONPATH": import_path}

    def start_worker(
        self,
        pool: str = "prefork",
        concurrency: int = 2,
        queues: Sequence[str] = (),
        *,
        modules: Modules | None = None,
        arguments: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        wait: bool = True,
        **keywords: Any,
    ) -> Worker:
        """Start a worker on the default queue, or on `queues` alone.

        `modules` and `keywords` make it differ from the client, as during a deploy. With `wait=False`,
        several can start side by side: call `ready()` on each.
        """
        name = f"worker{len(self.workers) + 1}"
        options = [f"--pool={pool}", f"--concurrency={concurrency}", f"--hostname={name}@{self.namespace}"]
        options += ["--without-mingle", "--without-gossip", "--without-heartbeat", "--loglevel=WARNING"]
        self._queues.update(queues)
        if queues:
            options.append(f"--queues={','.join(queues)}")
        environment = {**self.environment(modules, **keywords), **(env or {})}
        worker = Worker([*options, *arguments], self._directory / name, environment)
        self.workers.append(worker)
        return worker.ready() if wait else worker

    def logs(self) -> str:
        return "".join(f"--- log of worker {worker.pid} ---\n{worker.log()}" for worker in self.workers)

    def _delete_amqp_queues(self) -> None:
        url = self._blueprint.celery_settings["broker_url"]
        if url.startswith("amqp") and rabbitmq_answers(url):
            with kombu.Connection(url) as connection, connection.channel() as channel:
                for queue in self._queues:
                    channel.queue_delete(queue)
                for name in (*self._queues, f"{self._own_name}.pidbox", f"reply.{self._own_name}.pidbox"):
                    channel.exchange_delete(name)

    def _delete_redis_keys(self) -> None:
        url = self._blueprint.keywords.get("redis_url") or self.broker_url
        if url.startswith("redis"):
            # The test may have stopped its server.
            with suppress(redis.ConnectionError), connect_redis(url) as client:
                if keys := list(client.scan_iter(f"*{self._own_name}*", count=10_000)):
                    client.unlink(*keys)


def _names(modules: Modules) -> list[str]:
    return [module if isinstance(module, str) else module.__name__ for module in modules]

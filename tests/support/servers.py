"""The shared PostgreSQL and Redis, fresh databases, and private servers that a test may break."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, Self

import psycopg
import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from sqlalchemy import make_url

from tests.support.process import Process

DEFAULT_POSTGRES = "postgresql://postgres@127.0.0.1:5432/postgres"
DEFAULT_REDIS = "redis://127.0.0.1:6379/0"


def missing(reason: str) -> NoReturn:
    """Skip on a laptop; fail in CI, where a skip would hide the gap."""
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def unique_name() -> str:
    return f"fanflow_test_{uuid.uuid4().hex[:12]}"


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def connect_postgres(url: str) -> psycopg.Connection:
    plain = make_url(url).set(drivername="postgresql").render_as_string(hide_password=False)
    return psycopg.connect(plain, autocommit=True, connect_timeout=5)


def connect_redis(url: str) -> redis.Redis:
    return redis.Redis.from_url(url, socket_connect_timeout=5, retry=Retry(NoBackoff(), 0))


def postgres_answers(url: str) -> bool:
    try:
        connect_postgres(url).close()
    except psycopg.OperationalError:
        return False
    return True


def redis_answers(url: str) -> bool:
    try:
        with connect_redis(url) as client:
            return bool(client.ping())
    except redis.RedisError:
        return False


@cache
def shared_postgres() -> str:
    """The URL of a login that may create databases."""
    url = os.environ.get("FANFLOW_TEST_POSTGRES", DEFAULT_POSTGRES)
    if not postgres_answers(url):
        missing("Cannot log in to PostgreSQL. Start it, or set FANFLOW_TEST_POSTGRES to its URL.")
    return url


@cache
def shared_redis() -> str:
    """The URL of a Redis that others use too: never flush it."""
    url = os.environ.get("FANFLOW_TEST_REDIS", DEFAULT_REDIS)
    if not redis_answers(url):
        missing("Cannot reach Redis. Start it, or set FANFLOW_TEST_REDIS to its URL.")
    return url


@contextmanager
def fresh_postgres_database() -> Iterator[str]:
    server, name = shared_postgres(), unique_name()
    with connect_postgres(server) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    try:
        yield make_url(server).set(database=name).render_as_string(hide_password=False)
    finally:
        with connect_postgres(server) as connection:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def fresh_sqlite_database() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="fanflow-sqlite-") as directory:
        yield f"sqlite:///{Path(directory, 'runs.db')}"


# Every test that takes `database_url` runs once for each entry.
DATABASES: dict[str, Callable[[], AbstractContextManager[str]]] = {
    "sqlite": fresh_sqlite_database,
    "postgresql": fresh_postgres_database,
}

# Every test that takes `broker_url` runs once for each entry.
BROKERS: dict[str, Callable[[], str]] = {"redis": shared_redis}


class PrivateServer:
    """A server on a free loopback port, running inside a `with` block. Its URL survives restarts."""

    _process: Process | None = None

    def __init__(self) -> None:
        self.port = free_port()

    def __enter__(self) -> Self:
        self.directory = Path(tempfile.mkdtemp(prefix="fanflow-server-"))
        try:
            self._prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.crash()
        finally:
            shutil.rmtree(self.directory)

    def start(self) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        """Shut down in good order, dropping the clients."""
        self._end(signal.SIGINT)

    def crash(self) -> None:
        self._end(signal.SIGKILL)

    def restart(self) -> None:
        self.stop()
        self.start()

    def _prepare(self) -> None:
        """Make what the first start needs."""

    def _launch(self, command: list[str], is_ready: Callable[[], bool], **options: Any) -> None:
        self._process = Process(command, self.directory / "server.log", cwd=self.directory, **options)
        self._process.wait_until_ready(is_ready)

    def _end(self, signal_number: int) -> None:
        process, self._process = self._process, None
        if process:
            process.stop(signal_number)


class PrivateRedis(PrivateServer):
    """Keeps nothing on disk, so a restart empties it."""

    @property
    def url(self) -> str:
        return f"redis://127.0.0.1:{self.port}/0"

    def start(self) -> None:
        program = shutil.which("redis-server") or missing("redis-server is not installed.")
        command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._launch(command, lambda: redis_answers(self.url))

    def client(self) -> redis.Redis:
        return connect_redis(self.url)

    def flush(self) -> None:
        with self.client() as client:
            client.flushall()


class PrivatePostgres(PrivateServer):
    """Keeps its data across restarts and crashes."""

    @property
    def url(self) -> str:
        return f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def start(self) -> None:
        command = [_postgres_program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self.port)]
        # Only the server's processes ever die here, never the machine, so fsync would buy nothing.
        command += ["-c", "unix_socket_directories=", "-c", "fsync=off", "-c", "max_connections=200"]
        self._launch(command, lambda: postgres_answers(self.url), **_unprivileged())

    def crash(self) -> None:
        # Ends every backend with no checkpoint. After a KILL they would linger and block the next start.
        self._end(signal.SIGQUIT)

    def _prepare(self) -> None:
        if account := _unprivileged():
            shutil.chown(self.directory, **account)
        command = [_postgres_program("initdb"), "-D", "data", "-U", "postgres", "--auth=trust"]
        command += ["--no-sync", "--encoding=UTF8", "--locale=C"]
        subprocess.run(command, cwd=self.directory, check=True, stdout=subprocess.DEVNULL, **account)


def _unprivileged() -> dict[str, Any]:
    """PostgreSQL refuses to run as root."""
    return {"user": "nobody"} if os.geteuid() == 0 else {}


def _postgres_program(name: str) -> str:
    # Debian keeps the server's programs off the PATH.
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), reverse=True)
    found = shutil.which(name) or next(map(str, debian), None)
    return found or missing(f"PostgreSQL's {name} is not installed.")

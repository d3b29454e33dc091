"""The systems under test. To add one, write a module with a `start` like the others' and list it here."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Protocol

from benchmarks.job import Job

TIMEOUT = 600


class Submitted(Protocol):
    def result(self, timeout: float) -> int: ...


Submit = Callable[[Job], Submitted]

SYSTEMS = {
    "fanflow": "on_fanflow:start",
    "chord": "on_celery:start_chord",
    "chunked": "on_celery:start_chunked",
    "dramatiq": "on_dramatiq:start",
    "dbos": "on_dbos:start_queued",
    "dbos-serial": "on_dbos:start_in_sequence",
}


def start_system(name: str, redis_url: str, processes: int, **servers: str) -> AbstractContextManager[Submit]:
    """Workers for the length of a `with` block, and the function that gives them a job."""
    module, _, function = SYSTEMS[name].partition(":")
    return getattr(import_module(f"{__name__}.{module}"), function)(redis_url, processes, **servers)

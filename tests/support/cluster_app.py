"""The application that a Cluster's workers and commands load, described by its environment."""

import os
from pathlib import Path

from celery import signals

from tests.support.blueprint import Blueprint

app, flow = Blueprint.from_environment().build()


@signals.worker_ready.connect
def announce_ready(**_: object) -> None:
    if directory := os.environ.get("CLUSTER_WORKER_DIRECTORY"):
        Path(directory, "ready").touch()


@signals.worker_process_init.connect
def announce_child(**_: object) -> None:
    if directory := os.environ.get("CLUSTER_WORKER_DIRECTORY"):
        Path(directory, f"{os.getpid()}.pid").touch()

"""The application that fanflow is attached to: a Celery task of its own, and a journal of what happens."""

import os

from celery import signals
from celery.backends.redis import RedisBackend

from tests.support.probe import Probe

JOURNAL = "BEHAVIOUR_JOURNAL"
BREAK_CHORDS = "BEHAVIOUR_BREAK_CHORDS"


def greet(directory):
    Probe(directory).record(log="greetings")
    return "hello"


def configure_cluster(app, flow):
    """The journal's logs are named for a run's id, or for the namespace and a Celery signal."""
    journal, namespace = Probe(os.environ[JOURNAL]), flow.settings.namespace
    app.task(greet, name="greet", shared=False)
    flow.on_event(lambda event: journal.record([event.type, event.node], log=event.run_id))
    flow.on_error(lambda event, _: journal.record(["on_error", event.node], log=event.run_id))
    if "CLUSTER_WORKER_DIRECTORY" not in os.environ:
        return

    @signals.task_received.connect(weak=False)
    def received(request, **_):
        journal.record(request.id, log=f"{namespace}-received")

    @signals.task_postrun.connect(weak=False)
    def returned(task, **_):
        entry = {"id": task.request.id, "name": task.name, "chord": task.request.chord}
        journal.record(entry, log=f"{namespace}-returned")

    @signals.worker_ready.connect(weak=False)
    def ready(**_):
        # Connected this late so that it hears of a shutdown after fanflow has.
        signals.worker_shutting_down.connect(lambda **_: journal.open(f"{os.getpid()}-stopping"), weak=False)

    if BREAK_CHORDS in os.environ:
        RedisBackend.on_chord_part_return = lambda *_, **__: None

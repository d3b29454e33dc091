"""Wake-ups that are lost while the application's own tasks keep the queue from ever emptying."""

import time

from fanflow import Fanflow
from tests.faults import footprint

# Far more than the worker prefetches.
MESSAGES_IN_CIRCULATION = 40


def configure_cluster(app, flow):
    @app.task(name="circulate", bind=True, shared=False)
    def circulate(task):
        task.delay()
        time.sleep(0.005)


def test_wake_ups_lost_behind_a_queue_that_never_empties_are_sent_again(make_cluster):
    cluster = make_cluster([__name__, footprint], sweep_interval=0.2)
    for _ in range(MESSAGES_IN_CIRCULATION):
        cluster.app.send_task("circulate")
    cluster.start_worker(concurrency=1)

    # A client with no broker sends no message.
    place = {"database_url": cluster.database_url, "namespace": cluster.namespace}
    with Fanflow(None, include=[footprint], **place) as mute:
        runs = mute.enqueue_many(footprint.negate, range(50))
        # The wait ends before the sweep would resend any for their age alone.
        assert [run.result(timeout=30) for run in runs] == [-n for n in range(50)]

    with cluster.app.connection() as connection:
        assert connection.default_channel.queue_declare(cluster.default_queue).message_count

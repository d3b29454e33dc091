"""What only RabbitMQ does: it closes a channel that holds a message too long, and it can go silent."""

import socket
import threading
from contextlib import suppress

import pytest
from sqlalchemy import make_url

from fanflow import context, step
from fanflow.testing import Environment
from tests.behaviour.jobs import WAIT, double
from tests.support.probe import Probe
from tests.support.waiting import wait_until

pytestmark = pytest.mark.brokers("rabbitmq", "quorum")


@step(backoff=3_600)
def rest_an_hour(probe: Probe) -> int:
    probe.record(context().attempt)
    if context().attempt == 1:
        raise ConnectionError
    return context().attempt


def waiting_messages(cluster):
    with cluster.app.connection_for_write() as connection:
        return connection.default_channel.queue_declare(cluster.default_queue, passive=True)


def test_a_long_backoff_leaves_no_message_with_the_broker(new_cluster, postgres_url, probe, stack):
    cluster = stack.enter_context(new_cluster(postgres_url))
    cluster.flow.registry.add(rest_an_hour)
    worker = cluster.start_worker("threads", modules=[__name__])
    run = cluster.flow.enqueue(rest_an_hour, probe)
    wait_until(lambda: next(run.steps()).state == "retrying", "the backoff")
    # The broker puts back whatever a worker has not acknowledged when it goes.
    worker.stop()
    wait_until(lambda: waiting_messages(cluster).consumer_count == 0, "the broker to notice")
    assert waiting_messages(cluster).message_count == 0
    with Environment(database_url=postgres_url, namespace=cluster.namespace, include=[__name__]) as env:
        env.advance_time(3_000)
        assert probe.values() == [1]
        env.advance_time(601)
    assert (run.result(timeout=0), probe.values()) == (2, [1, 2])


def test_a_purged_queue_only_delays_a_run(new_cluster, postgres_url, stack):
    cluster = stack.enter_context(new_cluster(postgres_url))
    run = cluster.flow.enqueue(double, 2)
    wait_until(lambda: waiting_messages(cluster).message_count == 1, "the message")
    assert cluster.app.control.purge() == 1
    cluster.start_worker("threads")
    assert run.result(WAIT) == 4


class Relay:
    """Stands between a client and the broker, and swallows all traffic once it is told to."""

    def __init__(self, url):
        self.silent = False
        self._broker = make_url(url)
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        port = self._sockets[0].getsockname()[1]
        self.url = self._broker.set(host="127.0.0.1", port=port).render_as_string(hide_password=False)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for each in self._sockets:
            with suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._sockets[0].accept()[0]
                server = socket.create_connection((self._broker.host, self._broker.port or 5672))
                self._sockets += [client, server]
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65_536):
                if not self.silent:
                    sink.sendall(data)


@pytest.mark.timeout(30)
@pytest.mark.parametrize("connected", [True, False])
def test_submit_gives_up_on_a_silent_broker(new_cluster, postgres_url, broker_url, stack, connected):
    stack.callback((relay := Relay(broker_url)).close)
    cluster = stack.enter_context(new_cluster(postgres_url, celery_settings={"broker_url": relay.url}))
    if connected:
        cluster.flow.enqueue(double, 1)
    relay.silent = True
    run = cluster.flow.enqueue(double, 2)
    cluster.flow.close()
    relay.silent = False
    cluster.start_worker("threads")
    assert run.result(WAIT) == 4

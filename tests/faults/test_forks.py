import os
from collections import defaultdict

from celery import signals
from sqlalchemy import Pool, event

from fanflow import Future, context, step, workflow
from tests.support.probe import Probe


@step
def look_up(number: int) -> tuple[int, str]:
    return number, context().run.status().state.value


@workflow
def look_ups(size: int) -> Future[list[tuple[int, str]]]:
    return look_up.for_each(range(size), max_parallel=4)


def configure_cluster(app, flow):
    if directory := os.environ.get("PROBE"):
        probe = Probe(directory)

        def use_the_client(**_):
            probe.record(len(flow.runs()), "parent")

        event.listen(Pool, "checkout", lambda connection, *_: probe.record(connection.info.backend_pid))
        signals.worker_init.connect(use_the_client, weak=False)
        signals.worker_shutdown.connect(use_the_client, weak=False)


def test_recycled_children_share_no_connection_with_their_parent_or_each_other(make_cluster, probe):
    cluster = make_cluster([__name__])
    worker = cluster.start_worker(
        concurrency=4, arguments=["--max-tasks-per-child=2"], env={"PROBE": probe.directory}
    )
    assert probe.values("parent") == [0]

    for _ in range(10):
        assert cluster.flow.submit(look_ups, 10).result(timeout=60) == [(n, "running") for n in range(10)]
    assert worker.stop() == 0

    users = defaultdict(set)
    for checkout in probe.calls():
        users[checkout.value].add(checkout.pid)
    assert {backend: pids for backend, pids in users.items() if len(pids) > 1} == {}
    assert len(set().union(*users.values()) - {worker.pid}) > 4, "no child was replaced"
    assert probe.values("parent") == [0, 10]
    assert not any(sign in worker.log() for sign in ("Traceback", "Cannot use"))

"""Each test here starts workers of its own."""

from collections import Counter

import pytest

from tests.behaviour import host, jobs
from tests.behaviour.jobs import WAIT, Job, batch, double, states, status_of
from tests.support.servers import PrivateRedis
from tests.support.waiting import wait_until

NEVER = 24 * 3_600


def submit_two_lanes_that_end_together(cluster, probe):
    run = cluster.flow.submit(jobs.without_discovery, Job(probe, 2, cap=2, singly=True, blocked=(0, 1)))
    probe.wait_for_calls(2, timeout=WAIT)
    probe.open()
    return run


def test_it_is_the_chord_that_fires_the_callback(idle_cluster, journal, probe):
    idle_cluster.start_worker("threads", sweep_interval=NEVER)
    assert submit_two_lanes_that_end_together(idle_cluster, probe).result(WAIT) == [0, 1]
    log = f"{idle_cluster.namespace}-returned"
    lane = wait_until(lambda: next((task for task in journal.values(log) if task["chord"]), None), "a lane")
    wait_until(
        lambda: lane["chord"]["task"] in [task["name"] for task in journal.values(log)], "its callback"
    )


def test_with_chord_counting_broken_only_the_sweep_ends_the_run(idle_cluster, journal, make_env, probe):
    idle_cluster.start_worker("threads", sweep_interval=NEVER, env={host.BREAK_CHORDS: "1"})
    run = submit_two_lanes_that_end_together(idle_cluster, probe)
    journal.wait_for_calls(2, log=f"{idle_cluster.namespace}-returned")
    with pytest.raises(TimeoutError):
        run.result(timeout=0.5)
    assert (states(run), status_of(run, "process").state) == (["completed"] * 2, "pending")
    make_env(include=[jobs], namespace=idle_cluster.namespace).advance_time(60)
    assert run.result(timeout=0) == [0, 1]


def test_cancelled_work_never_starts_whether_queued_or_prefetched(idle_cluster, journal, probe):
    flow, job = idle_cluster.flow, Job(probe, cap=3)
    queued = flow.submit(jobs.without_discovery, job)
    queued.cancel()
    idle_cluster.start_worker("threads", concurrency=1)
    blocker = flow.submit(jobs.without_discovery, Job(probe, 1, blocked=(0,)))
    probe.wait_for_calls(1)
    received = len(journal.calls(log := f"{idle_cluster.namespace}-received"))
    prefetched = flow.submit(jobs.without_discovery, job)
    journal.wait_for_calls(received + 1, log=log)
    prefetched.cancel()
    probe.open()
    assert (blocker.result(WAIT), flow.enqueue(double, 1).result(WAIT)) == ([0], 2)
    assert probe.values() == [0]
    assert states(queued) == states(prefetched) == ["cancelled"] * 3


@pytest.mark.brokers("redis")
def test_a_message_redelivered_after_the_visibility_timeout_repeats_no_attempt(
    new_cluster, migrated_url, journal, probe, stack
):
    server = stack.enter_context(PrivateRedis())
    settings = {"broker_url": server.url, "broker_transport_options": {"visibility_timeout": 0.1}}
    cluster = stack.enter_context(new_cluster(migrated_url, celery_settings=settings))
    cluster.start_worker("threads", concurrency=1)
    long = cluster.flow.submit(jobs.without_discovery, Job(probe, 1, blocked=(0,)))
    probe.wait_for_calls(1)
    delayed = cluster.flow.enqueue(jobs.stumble, probe)

    def redelivered():
        # A worker does this itself, but only every hundred seconds.
        with cluster.app.connection_for_write() as connection:
            connection.default_channel.qos.restore_visible(interval=1)
        return max(Counter(journal.values(f"{cluster.namespace}-received")).values()) > 1

    wait_until(redelivered, "a redelivery")
    probe.open()
    assert (long.result(WAIT), delayed.result(WAIT), probe.values()) == ([0], None, [0])
    first, second = probe.calls("stumbles")
    assert second.time - first.time >= jobs.STUMBLE_BACKOFF


def test_items_run_on_their_steps_queue_and_recycled_children_lose_nothing(idle_cluster, probe):
    ordinary = idle_cluster.start_worker(concurrency=4, arguments=["--max-tasks-per-child=1"], wait=False)
    special = idle_cluster.start_worker("solo", queues=[jobs.ELSEWHERE])
    assert idle_cluster.flow.submit(jobs.routed).result(WAIT) == [special.pid] * 3
    assert idle_cluster.flow.submit(batch, job := Job(probe, 100, cap=4)).result(WAIT) == job.squares
    assert sorted(probe.values()) == list(range(100))
    assert "Traceback" not in ordinary.log()


@pytest.mark.brokers("redis", "rabbitmq")
def test_a_higher_priority_goes_first(new_cluster, postgres_url, probe, stack):
    cluster = stack.enter_context(new_cluster(postgres_url, celery_settings={"task_queue_max_priority": 9}))
    runs = [cluster.flow.enqueue(step, probe) for step in (jobs.unhurried, jobs.urgent)]
    cluster.start_worker("solo")
    assert [run.wait(WAIT).state for run in runs] == ["completed"] * 2
    assert probe.values() == ["urgent", "unhurried"]

from fanflow import step
from tests.support.probe import Probe
from tests.support.waiting import wait_until


@step
def linger(probe: Probe) -> None:
    probe.record()
    probe.wait_at()


def test_a_gevent_worker_goes_on_working_while_it_waits_for_the_broker(make_cluster, private_redis, probe):
    cluster = make_cluster([__name__], broker_url=private_redis.url)
    worker = cluster.start_worker("gevent", 2)
    run = cluster.flow.enqueue(linger, probe)
    probe.wait_for_calls(1)
    private_redis.stop()
    wait_until(lambda: "Trying again in 4.00 seconds" in worker.log(), "the second wait for the broker")
    probe.open()
    run.result(timeout=30)
    assert "Trying again in 6.00 seconds" not in worker.log()

import pytest

from tests.faults import footprint


@pytest.fixture
def site():
    with footprint.private_site() as site:
        site.cluster.start_worker()
        yield site


def test_a_worker_that_has_gone_idle_makes_few_queries_and_leaves_only_keys_that_expire(site):
    footprint.work_through(site, runs=20)

    with site.redis.client() as client:
        assert footprint.own_keys(client)
        assert footprint.lasting_keys(client) == []
    assert 0 < footprint.idle_queries_per_second(site, seconds=3) <= footprint.MOST_IDLE_QUERIES


def test_runs_queued_with_no_free_worker_do_not_multiply_messages(site, probe):
    runs, messages = footprint.queue_behind_busy_worker(site, probe, runs=200, seconds=5)

    assert messages == 1, "only the probe should follow"
    probe.open()
    assert [run.result(timeout=60) for run in runs] == [-n for n in range(200)]

"""Three ways to run a workflow, from quickest to most real: `env`, `embedded` and `cluster`.

Each runs once for every supported database. Tests share that database, and a namespace keeps each apart.
"""

from contextlib import ExitStack

import pytest

from fanflow import Fanflow
from fanflow.testing import Environment
from tests.behaviour import host, jobs
from tests.support import servers
from tests.support.cluster import Cluster
from tests.support.probe import Probe


@pytest.fixture(scope="session", params=servers.DATABASES)
def migrated_url(request):
    with servers.DATABASES[request.param]() as url:
        with Fanflow(None, database_url=url) as flow:
            flow.migrate()
        yield url


@pytest.fixture
def place(migrated_url):
    """The keywords under which clients see the same runs."""
    return {"database_url": migrated_url, "namespace": servers.unique_name()}


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def make_env(place, stack):
    return lambda **keywords: stack.enter_context(Environment(**{**place, **keywords}))


@pytest.fixture
def env(make_env):
    return make_env()


@pytest.fixture
def make_client(place, stack):
    """A client with no broker and no worker."""
    return lambda **keywords: stack.enter_context(Fanflow(None, **{**place, **keywords}))


@pytest.fixture
def make_embedded(place, stack, probe):
    def make(*include, **keywords):
        keywords = {"sweep_interval": 0.05, **place, **keywords}
        flow = stack.enter_context(Fanflow.embedded(include=include or [jobs], **keywords))
        # Closing waits for handlers, which a failed test may have left at the gate.
        stack.callback(probe.open)
        return flow

    return make


@pytest.fixture
def embedded(make_embedded):
    return make_embedded()


@pytest.fixture(scope="session")
def journal(tmp_path_factory):
    """Where workers note their events and Celery tasks. See `host`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(host.JOURNAL, directory := str(tmp_path_factory.mktemp("journal")))
        yield Probe(directory)


@pytest.fixture(scope="session")
def new_cluster(broker_url, broker_settings, redis_url, journal):
    def new(database_url, celery_settings=None, **keywords):
        keywords["celery_settings"] = {**broker_settings, **(celery_settings or {})}
        if not broker_url.startswith("redis"):
            keywords["redis_url"] = redis_url
        return Cluster([jobs, host], database_url, broker_url, **{"sweep_interval": 0.1, **keywords})

    return new


@pytest.fixture(scope="module")
def cluster(new_cluster, migrated_url):
    """Two prefork workers of two processes each."""
    with new_cluster(migrated_url) as cluster:
        for worker in [cluster.start_worker(wait=False) for _ in range(2)]:
            worker.ready()
        yield cluster


@pytest.fixture
def idle_cluster(new_cluster, migrated_url, stack):
    """A cluster with no workers yet."""
    return stack.enter_context(new_cluster(migrated_url))

import pytest

from fanflow.documents import DocumentError, Documents, validate
from tests.documents import conformance
from tests.documents.conformance import CASES, REFUSALS, RUNS, assert_conforms, documents_for, input_for
from tests.support import servers
from tests.support.cluster import Cluster

each_way = pytest.mark.parametrize("forced", [False, True], ids=["as-written", "async-64"])


@pytest.fixture(scope="module")
def cluster():
    with (
        servers.fresh_postgres_database() as url,
        Cluster([conformance], url, servers.shared_redis()) as cluster,
    ):
        cluster.start_worker(concurrency=4)
        yield cluster


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_lists_its_issues_in_order(name):
    (document,) = CASES[name]["workflows"]
    issues = validate(document)
    assert [{"code": issue.code, "path": issue.path} for issue in issues] == CASES[name]["expect"]["refused"]
    with pytest.raises(DocumentError) as caught:
        Documents([document])
    assert caught.value.issues == issues


@each_way
@pytest.mark.parametrize("name", RUNS)
def test_a_case_passes_in_the_test_kit(name, forced, fanflow_env, probe):
    run = fanflow_env.run(documents_for(name, forced), input_for(name, probe))
    assert_conforms(name, run, probe, forced)


@each_way
@pytest.mark.parametrize("name", RUNS)
def test_a_case_passes_on_workers(name, forced, cluster, probe):
    workflow = cluster.flow.registry.find_workflow(f"{name}-64" if forced else name)
    assert_conforms(name, cluster.flow.submit(workflow, input_for(name, probe)), probe, forced)

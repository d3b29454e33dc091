import json
import threading
from datetime import timedelta

import pytest

from examples import billing, documents_through_a_model
from examples.billing import Billing, bill
from examples.documents_through_a_model import Folders, digest
from examples.stand_ins import Server, Services
from fanflow import Fanflow
from tests.behaviour.jobs import WAIT
from tests.support.command import invoke, run_program
from tests.support.waiting import wait_until


@pytest.fixture
def services():
    return Services(customer_count=210, tenant_count=2, declined_one_in=200, pages_per_second=4)


@pytest.fixture
def api(services):
    with Server(services, port=0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.url
        server.shutdown()


@pytest.fixture
def folders(tmp_path, api):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.txt").write_text("One. More.\fTwo. More.\fThree.")
    (tmp_path / "in/b.txt").write_text("Four.\fFive.\fSix.")
    (tmp_path / "in/c.txt").write_bytes(b"\xff")
    return Folders(inbox=tmp_path / "in", outbox=tmp_path / "out", api=api)


def summaries(services):
    return [(message["state"], message["charged"], message["failed"]) for message in services.messages]


def test_billing_tolerates_declined_cards_and_charges_them_in_a_rerun(services, api, tmp_path):
    database = str(tmp_path / "runs.db")
    month = json.dumps({"month": "2030-01", "api": api})
    command = ("--database", database, "run", "examples/billing.py:bill", month, "--key", "january")
    owed = [500 + number % 7 for number in range(210)]

    assert json.loads(run_program(*command).stdout) == sum(owed) - owed[0] - owed[200]
    assert summaries(services) == [("completed", 208, 2)]

    services.accept_all_cards({})
    assert (
        invoke("--database", database, "rerun-failed", services.messages[0]["run"], "charge").exit_code == 0
    )
    assert json.loads(run_program(*command).stdout) == sum(owed)
    assert (summaries(services)[1:], len(services.charges)) == ([("completed", 210, 0)], 210)


def test_billing_stops_at_too_many_failures_and_still_sends_its_summary(services, api):
    services.declined_one_in = 10
    with Fanflow.embedded(include=[billing], concurrency=1) as flow:
        run = flow.submit(bill, Billing(month="2030-01", api=api))
        assert run.wait(WAIT, at_end=True).state == "failed"
    assert summaries(services) == [("failed", 18, 3)]


def test_documents_are_published_or_rejected_by_the_answer_and_always_cleaned_up(services, folders):
    with Fanflow.embedded(include=[documents_through_a_model], sweep_interval=0.05) as flow:
        run = flow.submit(digest, folders)
        wait_until(lambda: len(services.messages) == 2, "both requests for approval")
        for request in list(services.messages):
            flow.run(request["run"]).signal("approval", request["approve"] == "a.txt")
        assert [outcome.value for outcome in run.result(WAIT)] == ["published", "rejected", None]
        for index in range(3):
            run.child(f"review[{index}]").wait(WAIT, at_end=True)
    assert {file.name: file.read_text() for file in folders.outbox.iterdir()} == {"a.txt": "One. Two. Three."}
    assert services.messages[-1] == {"rejected": "b.txt"}
    assert services.too_fast


def test_a_document_that_nobody_answers_for_is_rejected(fanflow_env, services, folders):
    services.pages_per_second = 100
    run = fanflow_env.run(digest, folders)
    fanflow_env.advance_time(timedelta(days=2))
    assert [outcome.value for outcome in run.result()] == ["rejected", "rejected", None]
    assert list(folders.outbox.iterdir()) == []

import json

import pytest

from tests.frameworks.sites import COMMANDS, Site

pytestmark = pytest.mark.parametrize("framework", COMMANDS)

HOLD_UP = """
import os
from pathlib import Path
from time import sleep


def hold_up(line):
    with Path("calls").open("a") as calls:
        print(line, os.getpid(), file=calls)
    while line == "2 EUR" and "{edition}" == "first":
        sleep(0.05)
"""


def fail_then_retry(site):
    claim = site.send_form("/", lines="12.50 EUR\r\n40 USD\r\n7.20 EUR").headers["location"]
    assert "There is no rate for USD." in site.page(claim, ": failed")
    assert site.send_form(claim, currency="USD", euros="lots").status_code == 400
    assert site.send_form(claim, currency="USD", euros="0.5").status_code == 302
    page = site.page(claim, ": completed")
    assert '<progress value="3" max="3">' in page
    assert "Total: 39.70 EUR" in page


def test_a_claim_fails_and_is_retried_under_a_forking_gunicorn(
    framework, tmp_path, postgres_url, private_redis
):
    with Site(framework, tmp_path, DATABASE_URL=postgres_url, REDIS_URL=private_redis.url) as site:
        site.run("prepare")
        site.start("worker")
        server = site.start("gunicorn")
        fail_then_retry(site)
        refused = site.send_form("/", lines="<b>twelve</b>")
        assert (refused.status_code, "<b>" in refused.text) == (400, False)
        claims = [site.send_form("/", lines=f"{n} EUR\n2 USD").headers["location"] for n in range(6)]
        for n, claim in enumerate(claims):
            assert f"Total: {n + 1}.00 EUR" in site.page(claim, ": completed")
        assert [run["state"] for run in json.loads(site.run("fanflow", "runs", "--json"))] == [
            "completed"
        ] * 7
        assert "Traceback" not in server.log()


def test_the_development_server_runs_workflows_and_a_reload_resumes_them(framework, tmp_path):
    with Site(framework, tmp_path, FANFLOW_LEASE="2") as site:
        workflows, calls = site.root / "expenses/workflows.py", site.root / "calls"
        source = workflows.read_text().replace(
            "    amount, currency =", "    hold_up(line)\n    amount, currency ="
        )
        source = source.replace("@step\ndef convert", "@step(commit_each=True)\ndef convert")
        workflows.write_text(source + HOLD_UP.format(edition="first"))
        site.run("prepare")
        reloader = site.start("develop")
        fail_then_retry(site)

        calls.unlink()
        claim = site.send_form("/", lines="1 EUR\n2 EUR\n3 EUR").headers["location"]
        site.page(claim, '<progress value="2" max="3">')
        workflows.write_text(source + HOLD_UP.format(edition="second"))

        assert "Total: 6.00 EUR" in site.page(claim, ": completed")
        made = [line.split(" EUR ") for line in calls.read_text().splitlines()]
        assert sorted(amount for amount, _ in made) == ["1", "2", "2", "3"]
        assert len(pids := {int(pid) for _, pid in made}) == 2
        assert reloader.pid not in pids

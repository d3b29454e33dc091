"""Times every page of the dashboard over HTTP, on a large database: `python -m benchmarks.dashboard`."""

import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from urllib.parse import urlencode

import httpx

from fanflow import Fanflow
from tests.dashboard import jobs
from tests.dashboard.serving import served
from tests.support import servers
from tests.support.cluster import Cluster
from tests.support.probe import Probe
from tests.support.statements import connect

ITEMS = 1_000_000
RUNS = 100_000
REQUESTS = 10
ALLOWED_MS = 200


def store_fan_outs(cluster: Cluster, probe: Probe) -> None:
    """One that completed with 1,000 tolerated failures, one that failed half way, and a run of documents."""
    flow, worker = cluster.flow, cluster.start_worker()
    tolerated = jobs.Batch(ITEMS, tuple(range(7, ITEMS, ITEMS // 1_000)), probe)
    flow.submit(jobs.billing, tolerated, key="completed", tags=["rare"]).wait(600)
    flow.submit(jobs.strict_billing, jobs.Batch(ITEMS, (ITEMS // 2,), probe), key="failed").wait(600)
    flow.submit(jobs.depot, {"data": {"label": "fragile"}}, key="documents").wait(60)
    worker.stop()


def store_runs(cluster: Cluster) -> None:
    """They are left unfinished, which is the worst case for the backlog."""
    for _ in range(RUNS // 5_000):
        cluster.flow.enqueue_many(jobs.repeat, ["text"] * 5_000, tags=["common"])
    with connect(cluster.database_url) as connection:
        connection.exec_driver_sql("ANALYZE")  # As autovacuum would within a minute.


def pages(flow: Fanflow) -> dict[str, str]:
    done, failed, documents = (
        f"runs/{flow.runs(key=key)[0].id}" for key in ("completed", "failed", "documents")
    )
    hour_ago = (datetime.now(UTC) - timedelta(hours=1)).isoformat()
    return {
        "Runs": "",
        "Runs of a workflow": "?workflow=billing",
        "Runs in a state": "?state=failed",
        "Runs with a rare tag": "?tag=rare",
        "Runs with a common tag": "?tag=common",
        "Runs since a time": f"?{urlencode({'since': hour_ago})}",
        "Runs with a key": "?find=completed",
        "A completed run": done,
        "A failed run": failed,
        "Input and result": f"{done}/values",
        "The last items": f"{done}/items?node=charge&first={ITEMS - 25}",
        "Discarded items": f"{done}/items?node=charge&state=discarded",
        "Items with one error": f"{done}/items?node=charge&like=charge[7]",
        "Cancelled items": f"{failed}/items?node=charge&state=cancelled",
        "The last completed items": f"{failed}/items?node=charge&state=completed&first={ITEMS // 2 - 5}",
        "One item": f"{done}/node?name=charge[7]",
        "A step with a huge output": f"{done}/node?name=list_orders",
        "A step with a huge input": f"{done}/node?name=settle",
        "An audit trail": f"{documents}/audit",
        "Metrics": "metrics",
    }


def time_pages(cluster: Cluster, directory: Path) -> bool:
    """Prints a table, and returns whether every request was quick enough."""
    slowest = 0.0
    with served(cluster, directory / "dashboard.log") as link:
        client = httpx.Client(base_url=link.partition("?")[0], trust_env=False, timeout=60)
        client.get(link, follow_redirects=True).raise_for_status()
        print("| Page | Median ms | Slowest ms |\n|---|--:|--:|")
        for name, path in pages(cluster.flow).items():
            times = []
            for _ in range(REQUESTS):
                start = time.perf_counter()
                client.get(path).raise_for_status()
                times.append(1000 * (time.perf_counter() - start))
            print(f"| {name} | {median(times):.0f} | {max(times):.0f} |", flush=True)
            slowest = max(slowest, *times)
    return slowest <= ALLOWED_MS


def main() -> int:
    with (
        TemporaryDirectory() as directory,
        servers.fresh_postgres_database() as database,
        Cluster([jobs], database, servers.shared_redis()) as cluster,
    ):
        store_fan_outs(cluster, Probe(directory))
        store_runs(cluster)
        return 0 if time_pages(cluster, Path(directory)) else 1


if __name__ == "__main__":
    sys.exit(main())

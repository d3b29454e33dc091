"""Time `submit` in a view beside Celery's `delay`, and wide under Django and Flask beside bare fanflow."""

import os
import subprocess
import sys
from importlib import import_module
from statistics import median

from benchmarks.measure import WIDE, median_time, warm_up
from benchmarks.systems import start_system
from benchmarks.systems.on_fanflow import sum_of_squares
from benchmarks.systems.peer_worker import DATABASE_VARIABLE, REDIS_VARIABLE, peer_worker
from tests.support.servers import PrivateRedis, fresh_postgres_database

REQUESTS = 500
REPEAT = 7


def time_site(name: str, bare_wide: float) -> None:
    site = import_module(module := f"benchmarks.sites.with_{name}")
    site.flow.migrate()
    with peer_worker(
        ["celery", "-A", f"{module}:app", "worker", "-c2", "-lINFO", "--without-mingle"],
        os.environ[REDIS_VARIABLE],
        "ready.",
    ):
        warm_up(submit := lambda job: site.flow.submit(sum_of_squares, job), 2)
        wide = median_time(submit, WIDE, REPEAT)
    print(f"{name}: wide {wide * 1000:.0f} ms, {wide / bare_wide:.2f} times bare fanflow (must <= 2)")
    # In turn, and with no worker to compete for the processor.
    samples = [
        {call: float(site.client.get(f"/{call}").text) for call in site.CALLS} for _ in range(REQUESTS)
    ]
    times = {call: median(sample[call] for sample in samples) * 1000 for call in site.CALLS}
    for ours, theirs in (("submit", "delay"), ("submit in a transaction", "delay on commit")):
        ratio = times[ours] / times[theirs]
        print(
            f"{name}: {ours} {times[ours]:.2f} ms, {theirs} {times[theirs]:.2f} ms: {ratio:.2f} (must <= 3)"
        )


def main() -> None:
    with PrivateRedis() as redis, start_system("fanflow", redis.url, 2) as submit:
        warm_up(submit, 2)
        bare_wide = median_time(submit, WIDE, REPEAT)
    print(f"bare: wide {bare_wide * 1000:.0f} ms", flush=True)
    # Each in a process of its own, since Django is set up once and for all.
    for name in ("django", "flask"):
        with PrivateRedis() as redis, fresh_postgres_database() as url:
            environment = {**os.environ, REDIS_VARIABLE: redis.url, DATABASE_VARIABLE: url}
            subprocess.run(
                [sys.executable, "-m", __spec__.name, name, str(bare_wide)], env=environment, check=True
            )


if __name__ == "__main__":
    time_site(sys.argv[1], float(sys.argv[2])) if sys.argv[1:] else main()

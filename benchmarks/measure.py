"""Ways to time a system. Each returns median seconds by name, and checks every sum that it times."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

from benchmarks.job import Job
from benchmarks.systems import TIMEOUT, Submit
from tests.support.waiting import wait_until

Seconds = dict[str, float]
Measure = Callable[[Submit, int], Seconds]

SHORT = Job(10)
WIDE = Job(10_000)
SHORT_RUNS_PER_REPEAT = 30


def time_runs(submit: Submit, job: Job, runs: int = 1) -> float:
    """Seconds from the first submit to the last result."""
    start = time.perf_counter()
    submitted = [submit(job) for _ in range(runs)]
    sums = {run.result(timeout=TIMEOUT) for run in submitted}
    elapsed = time.perf_counter() - start
    if sums != {job.expected_sum()}:
        raise AssertionError(f"{job} should sum to {job.expected_sum()}, but gave {sums}.")
    return elapsed


def warm_up(submit: Submit, processes: int) -> None:
    """Have the processes open their connections before anything is timed."""
    time_runs(submit, Job(4, nap=0.02), runs=processes)
    time_runs(submit, SHORT, runs=5 * processes)


def median_time(submit: Submit, job: Job, samples: int, runs: int = 1) -> float:
    return median(time_runs(submit, job, runs) for _ in range(samples))


def at_once(job: Job, runs: int = 1) -> Measure:
    return lambda submit, repeat: {"time": median_time(submit, job, repeat, runs)}


def one_at_a_time(submit: Submit, repeat: int) -> Seconds:
    return {"time": median_time(submit, SHORT, repeat * SHORT_RUNS_PER_REPEAT)}


def beside_a_huge_run(submit: Submit, repeat: int) -> Seconds:
    huge: Any = submit(Job(100 * WIDE.count))
    wait_until(lambda: huge.progress("items").completed, "the huge run's first items", TIMEOUT)
    seconds = median_time(submit, SHORT, repeat)
    if huge.status().state.final:
        raise AssertionError("The huge run ended before the short ones, so they did not compete with it.")
    huge.cancel()
    return {"time": seconds}


def before_and_after_ageing(submit: Submit, repeat: int) -> Seconds:
    def measure(age: str) -> Seconds:
        return {
            f"latency, {age}": one_at_a_time(submit, repeat)["time"],
            f"wide, {age}": median_time(submit, WIDE, repeat),
        }

    empty = measure("empty")
    # Real runs, so that the tables, their indexes and their statistics age as they would in use.
    for _ in range(100):
        time_runs(submit, Job(100), runs=100)
    return empty | measure("aged")

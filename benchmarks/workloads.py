"""The workloads and what fanflow has to reach in each."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import measure
from benchmarks.job import Job
from benchmarks.measure import Measure, Seconds

Results = dict[str, Seconds]


@dataclass(frozen=True)
class Goal:
    label: str
    figure: Callable[[Results], float]
    must: float | None = None
    aim: float | None = None
    higher_is_better: bool = False

    def meets(self, figure: float, bound: float) -> bool:
        return figure >= bound if self.higher_is_better else figure <= bound


@dataclass(frozen=True)
class Workload:
    shape: str
    measure: Measure
    goals: tuple[Goal, ...]
    peers: tuple[str, ...] = ()
    processes: int = 2
    rate: tuple[int, str] | None = None
    """How many of what one timing covers, to show it per second."""


def speed_over(peer: str, must: float | None = None, aim: float | None = None) -> Goal:
    return Goal(f"speed / {peer}", lambda r: r[peer]["time"] / r["fanflow"]["time"], must, aim, True)


def time_over(peer: str, must: float | None = None, aim: float | None = None) -> Goal:
    return Goal(f"time / {peer}", lambda r: r["fanflow"]["time"] / r[peer]["time"], must, aim)


def time_over_ideal(ideal: float, must: float, aim: float) -> Goal:
    return Goal(f"time / ideal {ideal} s", lambda r: r["fanflow"]["time"] / ideal, must, aim)


def aged_over_empty(name: str) -> Goal:
    def figure(results: Results) -> float:
        return results["fanflow"][f"{name}, aged"] / results["fanflow"][f"{name}, empty"]

    return Goal(f"{name}, aged / empty", figure, must=1.2, aim=1.05)


WORKLOADS = {
    "wide": Workload(
        "10,000 quick items",
        measure.at_once(measure.WIDE),
        (speed_over("chord", 30, 100), speed_over("dramatiq", 10), speed_over("chunked", aim=1)),
        peers=("chord", "chunked", "dramatiq"),
        rate=(measure.WIDE.count, "items"),
    ),
    "narrow": Workload(
        "1,000 quick items, few enough for DBOS",
        measure.at_once(Job(1_000)),
        (speed_over("dbos", aim=2), speed_over("dbos-serial", aim=2)),
        peers=("dbos", "dbos-serial"),
        rate=(1_000, "items"),
    ),
    "commit_each": Workload(
        "5,000 quick items, each committed alone",
        measure.at_once(Job(5_000, commit_each=True)),
        (speed_over("chord", 1.5, 3),),
        peers=("chord",),
        rate=(5_000, "items"),
    ),
    "latency": Workload(
        "one 10-item run at a time",
        measure.one_at_a_time,
        (time_over("chord", 0.8, 0.4), time_over("dramatiq", aim=1), time_over("dbos-serial", aim=0.5)),
        peers=("chord", "dramatiq", "dbos", "dbos-serial"),
    ),
    "many": Workload(
        "500 10-item runs at once",
        measure.at_once(measure.SHORT, runs=500),
        (speed_over("chord", 2), speed_over("dramatiq", aim=2), speed_over("dbos-serial", aim=2)),
        peers=("chord", "dramatiq", "dbos-serial"),
        rate=(500, "runs"),
    ),
    "capped": Workload(
        "400 items of 50 ms, at most 8 at a time",
        measure.at_once(Job(400, nap=0.05, cap=8)),
        (time_over_ideal(2.5, 1.07, 1.02),),
        # A chord has no cap of its own: the size of the pool stands in for one.
        peers=("chord",),
        processes=8,
    ),
    "skewed": Workload(
        "5,000 items, 1% of them 500 ms and the rest instant",
        measure.at_once(Job(5_000, nap=0.5, slow_one_in=100)),
        (time_over_ideal(3.5, 1.3, 1.1),),
        processes=8,
    ),
    "fair": Workload(
        "a 10-item run while 1,000,000 items are worked through",
        measure.beside_a_huge_run,
        (Goal("seconds", lambda r: r["fanflow"]["time"], must=1, aim=0.3),),
    ),
    "aged": Workload(
        "wide and latency, before and after 10,000 runs of 100 items",
        measure.before_and_after_ageing,
        (aged_over_empty("wide"), aged_over_empty("latency")),
    ),
}

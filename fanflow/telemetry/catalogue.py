"""The metrics, described once for OpenTelemetry and for Prometheus."""

from dataclasses import dataclass

SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 1.0, 5.0, 15.0, 60.0, 300.0, 1800.0, 7200.0, 86400.0)
"""The upper bounds of the histograms' buckets."""
MOST_NAMES = 500
"""Names come from code, but code can make them up as it goes. Further ones share the label `OTHER`."""
OTHER = "other"


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    description: str
    labels: tuple[str, ...] = ()
    unit: str = ""

    @property
    def prometheus_name(self) -> str:
        return self.name.replace(".", "_") + ("_seconds" if self.unit == "s" else "")


RUNS = Metric("fanflow.runs", "Changes of a run's state.", ("event",))
ITEMS = Metric(
    "fanflow.items", "Items and plain steps that completed, backed off or were discarded.", ("event",)
)
RECLAIMS = Metric("fanflow.reclaims", "Items taken back from a worker that was lost.")
COUNTERS = (RUNS, ITEMS, RECLAIMS)

RUN_DURATION = Metric("fanflow.run.duration", "From a run's submit to its end.", ("workflow", "state"), "s")
STEP_DURATION = Metric("fanflow.step.duration", "Calls of handlers.", ("step", "outcome"), "s")
HISTOGRAMS = (RUN_DURATION, STEP_DURATION)

_OF_STEP = ("step", "queue")
GAUGES = {
    "unfinished": Metric("fanflow.backlog.items", "Items of open nodes that have not ended.", _OF_STEP),
    "retrying": Metric("fanflow.backlog.retrying", "Those of them that are in backoff.", _OF_STEP),
    "longest_wait": Metric("fanflow.backlog.wait", "The longest wait for a worker now.", _OF_STEP, "s"),
}
"""By the field of `Backlog` that each reports."""

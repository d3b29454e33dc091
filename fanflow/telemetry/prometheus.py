"""The cluster's metrics in Prometheus's text format."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from fanflow.client.flow import Fanflow
from fanflow.telemetry import catalogue, totals
from fanflow.telemetry.backlog import bounded_backlog

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BOUNDS = (*map(str, catalogue.SECONDS), "+Inf")


class ClusterCollector(Collector):
    """Can also be registered with an application's own `prometheus_client` registry."""

    def __init__(self, flow: Fanflow) -> None:
        self._flow = flow

    def describe(self) -> list[Metric]:
        return []  # Or registering it would connect.

    def collect(self) -> Iterator[Metric]:
        counts, backlog = totals.read(self._flow), bounded_backlog(self._flow)

        def sums(metric: catalogue.Metric) -> list[tuple[tuple[str, ...], float]]:
            wanted = (metric.name, totals.SUM)
            return sorted(
                (labels, value) for (name, labels, part), value in counts.items() if (name, part) == wanted
            )

        for metric in catalogue.COUNTERS:
            counter = CounterMetricFamily(metric.prometheus_name, metric.description, labels=metric.labels)
            # Starting at zero lets `increase` see the first reclaim.
            for labels, value in sums(metric) or ([] if metric.labels else [((), 0.0)]):
                counter.add_metric(labels, value)
            yield counter
        for metric in catalogue.HISTOGRAMS:
            histogram = HistogramMetricFamily(
                metric.prometheus_name, metric.description, labels=metric.labels
            )
            for labels, value in sums(metric):
                running = accumulate(counts.get((metric.name, labels, n), 0) for n in range(len(_BOUNDS)))
                histogram.add_metric(labels, list(zip(_BOUNDS, running, strict=True)), value)
            yield histogram
        for field, metric in catalogue.GAUGES.items():
            gauge = GaugeMetricFamily(metric.prometheus_name, metric.description, labels=metric.labels)
            for each in backlog:
                gauge.add_metric((each.step, each.queue or ""), getattr(each, field))
            yield gauge


def exposition(flow: Fanflow) -> bytes:
    return generate_latest(ClusterCollector(flow))

"""The backlog as the gauges report it."""

from fanflow.client.flow import Fanflow
from fanflow.reports import Backlog
from fanflow.telemetry import catalogue


def bounded_backlog(flow: Fanflow) -> list[Backlog]:
    whole = flow.backlog()
    shown, rest = whole[: catalogue.MOST_NAMES], whole[catalogue.MOST_NAMES :]
    if not rest:
        return shown
    unfinished, retrying = sum(each.unfinished for each in rest), sum(each.retrying for each in rest)
    longest_wait = max(each.longest_wait for each in rest)
    return [*shown, Backlog(catalogue.OTHER, catalogue.OTHER, unfinished, retrying, longest_wait)]

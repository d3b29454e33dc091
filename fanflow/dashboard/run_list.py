"""The front page: runs, filtered or found."""

from contextlib import suppress

from fanflow.client.failed_items import count_failed_items
from fanflow.client.flow import Fanflow
from fanflow.dashboard.exchange import Answer, Visit, redirect
from fanflow.dashboard.fields import moment
from fanflow.dashboard.rendering import page
from fanflow.errors import RunNotFound
from fanflow.states import RunState

_PAGE = 50
_FILTERS = ("find", "workflow", "state", "tag", "since", "until")


def show(visit: Visit, flow: Fanflow) -> Answer:
    filters = {name: visit.query.get(name, "") for name in _FILTERS}
    if filters["find"]:
        with suppress(RunNotFound):
            return redirect(visit.url("runs", flow.run(filters["find"]).id))
    found = flow.runs(
        key=filters["find"] or None,
        workflow=filters["workflow"] or None,
        state=filters["state"] or None,
        tags=[filters["tag"]] if filters["tag"] else None,
        since=moment(filters, "since"),
        until=moment(filters, "until"),
        before=visit.query.get("before") or None,
        limit=_PAGE + 1,
    )
    return page(
        visit,
        "runs.html",
        runs=[run.listed for run in found[:_PAGE]],
        failed_items=count_failed_items(flow, found[:_PAGE]),
        has_more=len(found) > _PAGE,
        filters=filters,
        workflows=sorted({*flow.workflow_names(), filters["workflow"]} - {""}),
        states=[state.value for state in RunState],
    )

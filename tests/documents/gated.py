"""Documents whose calls wait at a probe's gates, for workers to include."""

from fanflow.documents import Documents, handler
from tests.documents.writing import assign, document, each, task, var
from tests.support.probe import Probe


@handler("weigh")
def weigh(call, input):
    probe, item = Probe(call.get("metadata.probe")), call.get("temp_data.item")
    probe.record(item)
    if item in call.get("data.held"):
        probe.wait_at()
    call.set("temp_data.result", item * 10)


depot = Documents(
    document(
        task("weigh", "weigh", for_each=each(limit=2)),
        assign("keep", "data.all", var("data.results"), {"mode": "extend"}),
    ),
    handlers=[weigh],
    name="depot",
)

"""The waits that a signal would reach."""

from sqlalchemy import select

from fanflow.errors import UnknownNode
from fanflow.states import RunState
from fanflow.store.change import THE_RUN, no_such_run
from fanflow.store.rows import Phase, Spec
from fanflow.store.sql import Statement
from fanflow.store.tables import nodes, runs
from fanflow.store.transaction import Transaction

# Only nodes without a step's code have version 0.
_CANDIDATES = Statement(
    select(runs.c.state, *nodes.c["step", "phase", "spec"])
    .select_from(runs.outerjoin(nodes, (nodes.c.run_id == runs.c.id) & (nodes.c.version == 0)))
    .where(THE_RUN)
)


def schemas_awaited(tx: Transaction, run_id: str, name: str) -> list[str | None]:
    """The schema of each wait that can still take this signal, now or after a retry."""
    rows = tx.read(_CANDIDATES, run=run_id)
    if not rows:
        raise no_such_run(tx, run_id)
    waits = [(step, phase, Spec.parse(spec)) for _, step, phase, spec in rows if spec]
    names = sorted({step for step, _, spec in waits if spec.kind == "wait"})
    if name not in names:
        raise UnknownNode(
            f"Run {run_id} has no wait for a signal {name!r}; it waits for {', '.join(names) or 'none'}. "
            "For a wait in a child workflow, signal run.child(node)."
        )
    if rows[0][0] in (RunState.COMPLETED, RunState.CANCELLED):
        return []
    ended = (Phase.COMPLETED, Phase.DISCARDED)
    return [
        spec.signal_schema
        for step, phase, spec in waits
        if spec.kind == "wait" and step == name and phase not in ended
    ]

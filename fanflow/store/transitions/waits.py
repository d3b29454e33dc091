"""Signals, and the end of a wait or a sleep."""

from functools import cache

from sqlalchemy import bindparam, null, select, update

from fanflow.graph.references import resolve
from fanflow.states import ErrorKind
from fanflow.store import payloads
from fanflow.store.change import Change
from fanflow.store.dialects.base import Dialect, parameters_for
from fanflow.store.rows import Node, Phase
from fanflow.store.sql import Statement
from fanflow.store.tables import signals
from fanflow.store.transaction import Transaction
from fanflow.store.transitions import deadlines, lifecycle

_OF_RUN = signals.c.run_id == bindparam("run")
_SIGNALS = Statement(
    select(signals.c.name, signals.c.value).where(_OF_RUN, signals.c.undelivered.is_not(None))
)
_DELIVERED = Statement(
    update(signals).where(_OF_RUN, signals.c.name == bindparam("signal")).values(undelivered=null())
)


@cache
def _keep(dialect: Dialect) -> Statement:
    return Statement(dialect.insert_unless_taken(signals).values(parameters_for(signals, signals.c.keys())))


def keep_signal(tx: Transaction, run_id: str, name: str, value: str) -> bool:
    """Return whether it is the first of its name. It takes no lock, so it can join a caller's transaction."""
    tx.begin()
    tx.effects.signalled_runs.append(run_id)
    return bool(tx.count(_keep(tx.dialect), run_id=run_id, name=name, value=value, undelivered=tx.namespace))


def deliver_signals(tx: Transaction, run_id: str) -> None:
    change = Change.of_run(tx, run_id)
    deadlines.enforce(change)
    _deliver(change)
    change.schedule()


def time_is_up(change: Change, node: Node) -> None:
    if node.spec.kind == "wait":
        _deliver(change)
    if node.phase != Phase.OPEN:
        return
    default = payloads.inputs_of(change.tx, node)
    if default or node.spec.kind == "sleep":
        lifecycle.complete(change, node, resolve(default[0], {}) if default else "null")
    else:
        message = f"no signal {node.step!r} came within {node.spec.timeout:g} s; retry() waits again"
        lifecycle.refuse(change, node, TimeoutError(message), ErrorKind.TIMEOUT)


def _deliver(change: Change) -> None:
    for name, value in change.tx.read(_SIGNALS, run=change.run.id):
        change.tx.write(_DELIVERED, run=change.run.id, signal=name)
        for node in change.all_nodes():
            if node.spec.kind == "wait" and node.step == name and node.phase == Phase.OPEN:
                lifecycle.complete(change, node, value)

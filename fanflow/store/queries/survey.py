"""What the sweep should see to, in one indexed and bounded query."""

from collections import defaultdict
from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Double,
    Select,
    String,
    bindparam,
    case,
    cast,
    func,
    literal_column,
    null,
    select,
    union_all,
)

from fanflow.store.change import KNOWN_FORMAT
from fanflow.store.rows import Spec
from fanflow.store.sql import NOW, Statement, among
from fanflow.store.tables import leases, nodes, runs, signals
from fanflow.store.transaction import Transaction

MOST_PER_CHORE = 200


class Chore(StrEnum):
    EXPIRED_LEASE = "lease"
    DUE_NODE = "node"
    DUE_RUN = "run"
    EXPIRED_RUN = "expired"
    SIGNAL = "signal"
    UNANSWERED_WAKE = "wake"


class Finding(NamedTuple):
    run_id: str
    node_id: int
    queue: str
    leases: int
    spec: str
    lease_id: int
    woken_at: float
    age: float
    """Seconds since `woken_at`."""

    @property
    def has_priority(self) -> bool:
        return Spec.parse(self.spec).priority is not None


# Through a subquery the clock is read once, and so can bound an index scan.
_NOW = select(NOW).scalar_subquery()
_NO_ID = cast(null(), BigInteger())
_NO_TIME: Any = cast(null(), Double())
_OUR_NODES = nodes.c.namespace == bindparam("namespace")
_NODES = nodes.join(runs, runs.c.id == nodes.c.run_id)
_NODE = nodes.c["id", "queue", "leases", "spec"]
_NO_NODE: tuple[Any, ...] = (_NO_ID, literal_column("''"), _NO_ID, literal_column("''"))
_HAS_WORK = runs.c.finished_at.is_(None) | runs.c.owes_parent | runs.c.owes_children


def _word(chore: Chore) -> Any:
    return literal_column(f"'{chore}'")


def _findings(chore: Any, *columns: Any) -> Select[Any]:
    values = [runs.c.id, *columns]
    named = [value.label(name) for value, name in zip(values, Finding._fields, strict=False)]
    return select(chore.label("chore"), *named).where(KNOWN_FORMAT)


_PARTS = [
    _findings(_word(Chore.EXPIRED_LEASE), *_NODE, leases.c.id, _NO_TIME)
    .select_from(leases.join(_NODES, nodes.c.id == leases.c.node_id))
    .where(_OUR_NODES, leases.c.expires_at <= _NOW),
    _findings(_word(Chore.DUE_NODE), *_NODE, _NO_ID, _NO_TIME)
    .select_from(_NODES)
    .where(_OUR_NODES, nodes.c.due_at <= _NOW)
    .order_by(nodes.c.due_at),
    _findings(
        case((_HAS_WORK, _word(Chore.DUE_RUN)), else_=_word(Chore.EXPIRED_RUN)), *_NO_NODE, _NO_ID, _NO_TIME
    )
    .where(runs.c.namespace == bindparam("namespace"), runs.c.due_at <= _NOW)
    # Newest first, so that a backlog of expired runs does not hide a deadline.
    .order_by(runs.c.due_at.desc()),
    _findings(_word(Chore.SIGNAL), *_NO_NODE, _NO_ID, _NO_TIME)
    .select_from(signals.join(runs, runs.c.id == signals.c.run_id))
    .where(signals.c.undelivered == bindparam("namespace")),
    _findings(_word(Chore.UNANSWERED_WAKE), *_NODE, _NO_ID, nodes.c.woken_at)
    .select_from(_NODES)
    .where(_OUR_NODES, nodes.c.woken_at <= _NOW - bindparam("patience"))
    .where(among(nodes.c.step + "@" + cast(nodes.c.version, String()), "steps"))
    .where(among(nodes.c.queue, "queues") | (bindparam("any_queue", type_=BigInteger()) == 1))
    .order_by(nodes.c.woken_at),
]
_SURVEY = Statement(union_all(*(select(part.limit(MOST_PER_CHORE).subquery(), _NOW) for part in _PARTS)))
_NEXT_DUE = Statement(select(func.min(nodes.c.due_at) - _NOW).where(_OUR_NODES, nodes.c.due_at.is_not(None)))
_ENDING = Statement(
    select(runs.c.id)
    .where(runs.c.namespace == bindparam("namespace"), runs.c.unfinished_endings > 0)
    .limit(1)
)


def survey(
    tx: Transaction, steps: list[tuple[str, int]], queues: list[str] | None, patience: float
) -> dict[Chore, list[Finding]]:
    """Unanswered wake-ups are those older than `patience`, for these steps and queues (None is all)."""
    keys = [f"{name}@{version}" for name, version in steps]
    rows = tx.read(_SURVEY, steps=keys, queues=queues or [], any_queue=int(queues is None), patience=patience)
    findings = defaultdict(list)
    for chore, *columns, woken_at, now in rows:
        findings[Chore(chore)].append(Finding._make([*columns, woken_at, now - (woken_at or now)]))
    return findings


def has_unfinished_endings(tx: Transaction) -> bool:
    return bool(tx.read(_ENDING))


def seconds_until_due(tx: Transaction) -> float | None:
    """How long until a waiting node can go on, if any is waiting for a time."""
    seconds: float | None = tx.read(_NEXT_DUE)[0][0]
    return seconds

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
from fanflow.store.sql import NOW_ONCE, Statement, among
from fanflow.store.tables import LISTED_RUN, leases, nodes, runs, signals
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


_NO_ID = cast(null(), BigInteger())
_NO_TIME: Any = cast(null(), Double())
_NO_TEXT: Any = literal_column("''")
_OUR_NODES = nodes.c.namespace == bindparam("namespace")
_NODE = nodes.c["run_id", "id", "queue", "leases", "spec"]
_NO_NODE: tuple[Any, ...] = (_NO_ID, _NO_TEXT, _NO_ID, _NO_TEXT)
_OUR_RUNS = runs.c.namespace == bindparam("namespace")
_HAS_WORK = runs.c.finished_at.is_(None) | runs.c.owes_parent | runs.c.owes_children
_RUN_OF_LEASE = (
    select(nodes.c.run_id).where(nodes.c.id == leases.c.node_id).correlate(leases).scalar_subquery()
)


def _word(chore: Chore) -> Any:
    return literal_column(f"'{chore}'")


def _findings(chore: Any, *columns: Any) -> Select[Any]:
    named = [value.label(name) for value, name in zip(columns, Finding._fields, strict=False)]
    return select(chore.label("chore"), *named)


def _is_ours(run_id: Any) -> Any:
    # A look-up for each row, where a join would let the planner scan the runs.
    known = case((_OUR_RUNS & KNOWN_FORMAT, literal_column("1")))
    return select(known).where(runs.c.id == run_id).correlate_except(runs).scalar_subquery().is_not(None)


_PARTS = [
    _findings(
        _word(Chore.EXPIRED_LEASE), _NO_TEXT, leases.c.node_id, *_NO_NODE[1:], leases.c.id, _NO_TIME
    ).where(leases.c.expires_at <= NOW_ONCE, _is_ours(_RUN_OF_LEASE)),
    _findings(_word(Chore.DUE_NODE), *_NODE, _NO_ID, _NO_TIME)
    .where(_OUR_NODES, nodes.c.due_at <= NOW_ONCE, _is_ours(nodes.c.run_id))
    .order_by(nodes.c.due_at),
    _findings(
        case((_HAS_WORK, _word(Chore.DUE_RUN)), else_=_word(Chore.EXPIRED_RUN)),
        runs.c.id,
        *_NO_NODE,
        _NO_ID,
        _NO_TIME,
    )
    .where(_OUR_RUNS, runs.c.due_at <= NOW_ONCE, KNOWN_FORMAT)
    # Newest first, so that a backlog of expired runs does not hide a deadline.
    .order_by(runs.c.due_at.desc()),
    _findings(_word(Chore.SIGNAL), signals.c.run_id, *_NO_NODE, _NO_ID, _NO_TIME).where(
        signals.c.undelivered == bindparam("namespace"), _is_ours(signals.c.run_id)
    ),
    _findings(_word(Chore.UNANSWERED_WAKE), *_NODE, _NO_ID, nodes.c.woken_at)
    .where(_OUR_NODES, nodes.c.woken_at <= NOW_ONCE - bindparam("patience"), _is_ours(nodes.c.run_id))
    .where(among(nodes.c.step + "@" + cast(nodes.c.version, String()), "steps"))
    .where(among(nodes.c.queue, "queues") | (bindparam("any_queue", type_=BigInteger()) == 1))
    .order_by(nodes.c.woken_at),
]
_SURVEY = Statement(union_all(*(select(part.limit(MOST_PER_CHORE).subquery(), NOW_ONCE) for part in _PARTS)))
_NEXT_DUE = Statement(
    union_all(
        select(func.min(nodes.c.due_at) - NOW_ONCE).where(_OUR_NODES, nodes.c.due_at.is_not(None)),
        select(func.min(runs.c.due_at) - NOW_ONCE).where(_OUR_RUNS, runs.c.due_at.is_not(None), _HAS_WORK),
    )
)
_ENDING = Statement(select(runs.c.id).where(LISTED_RUN, runs.c.unfinished_endings > 0).limit(1))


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
    """How long until a timer or a deadline that something waits for, if there is one."""
    return min((seconds for (seconds,) in tx.read(_NEXT_DUE) if seconds is not None), default=None)

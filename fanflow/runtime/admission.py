"""Asking a `Limit` whether items may start: the database for concurrency, and Redis for rate."""

from collections.abc import Callable, Sequence
from typing import Any

from fanflow.errors import InvalidValue
from fanflow.graph.limit import Limit
from fanflow.runtime.engine import Engine
from fanflow.runtime.rates import Grant
from fanflow.store.report import Deferral, Report
from fanflow.store.rows import number_for
from fanflow.store.transitions.claiming import Round
from fanflow.store.transitions.permits import return_permits, take_permits

_SMALLEST_GATE_BATCH = 4


class Admission:
    """Serves one lane. A scope is a number for the limit and one of its keys."""

    def __init__(self, engine: Engine, limit: Limit, round: Round) -> None:
        self.limit = limit
        self._engine, self._round = engine, round
        self._deferred: dict[int, Deferral] = {}
        self._permits: dict[int, int] = {}
        self._grants: list[Grant] = []
        self._admitted = 0
        self._has_taken_permits = False
        round.gate_batch = min(limit.concurrency or limit.rate or 1, 64 if round.concurrent else 16)

    def scope_for(self, first_input: Callable[[], Any]) -> int:
        key: object = self.limit.key(first_input()) if self.limit.key else ""
        if not isinstance(key, str):
            raise InvalidValue(
                f"the key of limit {self.limit.name!r} gave {type(key).__name__}, not text; wrap it in str()"
            )
        return number_for(f"{self._engine.settings.namespace}\n{self.limit.name}\n{key}")

    def admit(self, scope: int, indexes: Sequence[int]) -> Sequence[int]:
        """Return those that may start now. Once a scope has refused, it is not asked again in this round."""
        limit, round = self.limit, self._round
        admitted: Sequence[int] = ()
        if scope not in self._deferred:
            admitted, refusal = indexes, Deferral(concurrency=limit.concurrency)
            if limit.concurrency:
                won = self._engine.commit(take_permits, scope, limit.concurrency, round.lease_id, indexes)
                admitted = [index for index in indexes if index in won]
                self._has_taken_permits |= bool(won)
                self._permits |= dict.fromkeys(admitted, scope)
            if admitted:
                grant = self._engine.rates.take(limit, scope, len(admitted), round.node_id)
                self._grants.append(grant)
                if grant.count < len(admitted):
                    admitted, refusal = admitted[: grant.count], Deferral(retry_in=grant.retry_in)
            self._admitted += len(admitted)
            if len(admitted) == len(indexes):
                return admitted
            self._deferred[scope] = refusal
        self._deferred[scope].indexes += sorted(set(indexes).difference(admitted))
        return admitted

    def date_starts_from_now(self) -> None:
        """For calls that started some while after they were admitted."""
        for grant in self._grants:
            self._engine.rates.redate(grant)

    def hold_back(self, scope: int, seconds: float) -> None:
        self._engine.rates.hold_back(scope, seconds)

    def close(self) -> None:
        if self._has_taken_permits:
            self._engine.attempt(return_permits, self._round.lease_id)

    def add_to(self, report: Report) -> None:
        """End the round."""
        report.deferred = self._deferred
        report.permits = {
            index: scope for index, scope in self._permits.items() if index not in report.running
        }
        for index in report.permits:
            del self._permits[index]
        # Items taken from a gate only to be turned away are rewritten twice, so it takes few.
        if self._admitted or self._deferred:
            self._round.gate_batch = max(2 * self._admitted, _SMALLEST_GATE_BATCH)
        if self.limit.concurrency and not self._round.concurrent:
            self._round.gate_batch = 1
        self._deferred, self._grants, self._admitted = {}, [], 0

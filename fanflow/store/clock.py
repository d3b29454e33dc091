"""The database's time for a submit, which has no other need to read before it writes."""

import time

from sqlalchemy import select

from fanflow.store.sql import NOW, Statement
from fanflow.store.transaction import Transaction

_TRUSTED_FOR = 1.0
_PROMPT_ANSWER = 0.005
_READ = Statement(select(NOW))


class RecentClock:
    """A reading stands for a second, moved on by this machine's clock. That saves a round trip under load."""

    def __init__(self) -> None:
        self._reading: tuple[float, float] | None = None

    def forget(self) -> None:
        self._reading = None

    def now(self, tx: Transaction) -> float:
        asked_at = time.time()
        if (reading := self._reading) and 0 <= asked_at - reading[1] < _TRUSTED_FOR:
            return reading[0] + asked_at - reading[1]
        now: float = tx.read(_READ)[0][0]
        self._reading = (now, time.time()) if time.time() - asked_at < _PROMPT_ANSWER else None
        return now

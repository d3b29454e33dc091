"""The thread that looks after a process's claims while their handlers run.

A handler that holds the GIL freezes it, so nothing is safe only because the keeper is on time.
"""

import logging
import threading
import time
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from fanflow.errors import DatabaseUnavailable
from fanflow.runtime.engine import Engine
from fanflow.runtime.hand import COMMIT_WINDOW, Hand
from fanflow.runtime.per_process import PerProcess
from fanflow.store.transitions import recovery, rounds
from fanflow.store.transitions.claiming import Round

_LOOK_INTERVAL = 0.4
"""How often it asks whether a slow call's result is still wanted."""
_RENEWALS_PER_LEASE = 4
_LINGER = 2.0

logger = logging.getLogger("fanflow")


def look_interval(engine: Engine) -> float:
    return min(_LOOK_INTERVAL, engine.settings.lease / _RENEWALS_PER_LEASE)


@dataclass(slots=True, eq=False)
class _Held:
    engine: Engine
    round: Round
    taken_at: float
    renewed_at: float
    hand: Hand | None = None
    unwanted: threading.Event | None = None
    checkpointed: bool = False


class Keeper:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: dict[int, _Held] = {}
        self._running = False
        self._looked_at: WeakKeyDictionary[Engine, float] = WeakKeyDictionary()

    def hold(self, engine: Engine, round: Round, taken_at: float) -> None:
        """Keep the lease alive, from the moment that it is claimed."""
        with self._lock:
            self._held[round.lease_id] = _Held(engine, round, taken_at, taken_at)
            if not self._running:
                self._running = True
                threading.Thread(target=self._keep, name="fanflow-keeper", daemon=True).start()

    def watch(self, round: Round, hand: Hand, unwanted: threading.Event) -> None:
        held = self._held[round.lease_id]
        held.hand, held.unwanted = hand, unwanted

    def let_go(self, round: Round) -> None:
        with self._lock:
            self._held.pop(round.lease_id, None)

    def _keep(self) -> None:
        needed_at = time.monotonic()
        while True:
            time.sleep(COMMIT_WINDOW)
            now = time.monotonic()
            with self._lock:
                claims = list(self._held.values())
                if claims:
                    needed_at = now
                elif now - needed_at > _LINGER:
                    self._running = False
                    return
            for engine in {held.engine for held in claims}:
                try:
                    self._tend(engine, [held for held in claims if held.engine is engine], now)
                except DatabaseUnavailable as error:
                    logger.debug("The keeper will try again: %s", error)
                except Exception:
                    logger.exception("The keeper failed, and will try again")

    def _tend(self, engine: Engine, claims: list[_Held], now: float) -> None:
        lease = engine.settings.lease
        interval = look_interval(engine)
        slow = [held for held in claims if now - held.taken_at >= interval]
        if slow and now - self._looked_at.get(engine, 0) >= interval:
            self._looked_at[engine] = now
            ids = [held.round.lease_id for held in slow]
            if any(now - held.renewed_at >= lease / _RENEWALS_PER_LEASE for held in slow):
                engine.commit(recovery.renew_leases, ids, lease)
                for held in slow:
                    held.renewed_at = now
            live = engine.database.read(recovery.live_leases, ids)
            for held in slow:
                if held.unwanted and held.round.lease_id not in live:
                    held.unwanted.set()
        for held in claims:
            if held.hand and not held.checkpointed and (report := held.hand.report_if_stuck()):
                engine.commit_unless_busy(rounds.checkpoint, held.round, report)
                held.checkpointed = True


keeper = PerProcess(Keeper)

"""The sweep: it does whatever a timer calls for, and whatever a lost message or process left undone."""

import logging
from collections.abc import Callable
from functools import cache
from time import monotonic
from typing import Any

from fanflow.errors import DatabaseUnavailable, RunNotFound
from fanflow.runtime.engine import Engine
from fanflow.states import RunState
from fanflow.store.queries.survey import MOST_PER_CHORE, Chore, Finding, survey
from fanflow.store.transitions import deadlines, purging, recovery

_PATIENCE_WHEN_BUSY = 3.0
_PATIENCE_BEHIND_A_BACKLOG = 60.0
_FEW = 10

logger = logging.getLogger("fanflow")


class Sweep:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._doubted_backlog_at = monotonic()

    def once(self, has_idle_slots: bool) -> bool:
        """Make one bounded pass, and return whether there is likely more to do at once."""
        engine = self._engine
        found = engine.database.read(
            survey,
            engine.registry.step_keys(),
            engine.courier.served_queues(),
            engine.settings.sweep_interval,
        )
        expired = [
            run for run in found[Chore.DUE_RUN] if run.run_state not in (RunState.RUNNING, RunState.PAUSED)
        ]
        for run in found[Chore.DUE_RUN]:
            if run not in expired:
                self._try(deadlines.enforce_deadline, run.run_id)
        for lease in found[Chore.EXPIRED_LEASE]:
            self._try(recovery.reclaim, lease.node_id, lease.lease_id)
        for node in found[Chore.DUE_NODE]:
            self._try(recovery.attend, node.node_id)
        lost = self._probably_lost(found[Chore.UNANSWERED_WAKE], has_idle_slots)
        for wake in lost:
            self._try(recovery.resend, wake.node_id, wake.woken_at)
        if expired:
            self._try(purging.hide_finished)
            self._try(purging.delete_hidden)
        counts = [
            len(lost),
            len(found[Chore.DUE_RUN]),
            len(found[Chore.EXPIRED_LEASE]),
            len(found[Chore.DUE_NODE]),
        ]
        return bool(expired) or MOST_PER_CHORE in counts

    def _probably_lost(self, unanswered: list[Finding], has_idle_slots: bool) -> list[Finding]:
        """A wake-up behind a backlog looks just like a lost one, and a backlog must not breed messages."""
        is_empty = cache(self._engine.courier.is_empty)
        if has_idle_slots:
            lost = [wake for wake in unanswered if is_empty(wake.queue)]
        else:
            stalled = [wake for wake in unanswered if not wake.leases and wake.age >= _PATIENCE_WHEN_BUSY]
            lost = [wake for wake in stalled if is_empty(wake.queue)][:_FEW]
        if not lost and monotonic() - self._doubted_backlog_at >= _PATIENCE_BEHIND_A_BACKLOG:
            self._doubted_backlog_at = monotonic()
            return [wake for wake in unanswered if wake.age >= _PATIENCE_BEHIND_A_BACKLOG][:_FEW]
        return lost

    def _try(self, transition: Callable[..., Any], *arguments: object) -> None:
        """One run that is locked or broken must not keep the sweep from the others."""
        try:
            self._engine.commit_unless_busy(transition, *arguments)
        except (DatabaseUnavailable, RunNotFound) as error:
            logger.debug("The sweep leaves %s%r for later: %s", transition.__name__, arguments, error)
        except Exception:
            logger.exception("The sweep failed at %s%r", transition.__name__, arguments)

"""The sweep: it does whatever a timer calls for, and whatever a lost message or process left undone."""

from functools import cache
from time import monotonic

from fanflow.runtime.engine import Engine
from fanflow.store.queries.survey import MOST_PER_CHORE, Chore, Finding, survey
from fanflow.store.transitions import purging, recovery, waits

_PATIENCE_WHEN_BUSY = 3.0
_PATIENCE_BEHIND_A_BACKLOG = 60.0
_FEW = 10


class Sweep:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._doubted_backlog_at = monotonic()

    def once(self, has_idle_slots: bool) -> bool:
        """Make one bounded pass, and return whether there is likely more to do at once."""
        engine = self._engine
        queues, patience = engine.courier.served_queues(), engine.settings.sweep_interval
        found = engine.database.read(survey, engine.targets(), queues, patience)
        lost = self._probably_lost(found[Chore.UNANSWERED_WAKE], has_idle_slots)
        # One run that is locked or broken does not keep it from the others.
        done = [
            *(engine.attempt(recovery.attend_to_run, run.run_id) for run in found[Chore.DUE_RUN]),
            *(engine.attempt(waits.deliver_signals, run.run_id) for run in found[Chore.SIGNAL]),
            *(
                engine.attempt(recovery.reclaim, each.node_id, each.lease_id)
                for each in found[Chore.EXPIRED_LEASE]
            ),
            *(engine.attempt(recovery.attend_to_node, node.node_id) for node in found[Chore.DUE_NODE]),
        ]
        resent = [engine.attempt(recovery.resend, wake.node_id, wake.woken_at) for wake in lost]
        if found[Chore.EXPIRED_RUN]:
            done += [engine.attempt(purging.hide_finished) and engine.attempt(purging.delete_hidden)]
        return any(done) or sum(resent) == MOST_PER_CHORE

    def _probably_lost(self, unanswered: list[Finding], has_idle_slots: bool) -> list[Finding]:
        """A wake-up behind a backlog looks just like a lost one, and a backlog must not breed messages."""
        is_empty = cache(self._engine.courier.is_empty)
        lost = [wake for wake in unanswered if has_idle_slots and is_empty(wake.queue)]
        stalled = [wake for wake in unanswered if not wake.leases and wake.age >= _PATIENCE_WHEN_BUSY]
        if lost or not stalled:
            return lost
        now = stalled[0].woken_at + stalled[0].age
        passed_at = {queue: self._probe(queue, now) for queue in {wake.queue for wake in stalled}}
        # A message with a priority can be overtaken and still be there.
        overtaken = [
            wake for wake in stalled if wake.woken_at < passed_at[wake.queue] and not wake.has_priority
        ]
        if not overtaken and monotonic() - self._doubted_backlog_at >= _PATIENCE_BEHIND_A_BACKLOG:
            self._doubted_backlog_at = monotonic()
            return [wake for wake in stalled if wake.age >= _PATIENCE_BEHIND_A_BACKLOG][:_FEW]
        return overtaken

    def _probe(self, queue: str, now: float) -> float:
        """Keep one probe in the queue, and return when the last to come out of it went in."""
        passed_at, mark = self._engine.board.look_at_probes(queue)
        if mark is not None:
            self._engine.courier.send_probe(queue, now, mark)
        return passed_at

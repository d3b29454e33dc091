"""A lane that makes the real transitions one at a time, when and how the state machine tells it."""

import itertools
import json

from fanflow import ErrorKind
from fanflow.graph.builder import build
from fanflow.graph.references import resolve
from fanflow.store.ranges import Ranges
from fanflow.store.report import Completions, Deferral, Failure, Report
from fanflow.store.transitions import generating, rounds
from fanflow.store.transitions.claiming import Claim, NoClaim, Round
from tests.engine import shapes

LEASE = 30
_lease_ids = itertools.count(1)


class Puppet:
    def __init__(self, wake, shape, registry, commit):
        self.wake, self._registry, self._commit = wake, registry, commit
        is_item = wake.step == "double"
        self.round = Round(
            wake.node_id,
            next(_lease_ids),
            "puppet",
            LEASE,
            slots=2,
            concurrent=wake.version == 0 or (is_item and shape.concurrent),
            limited=is_item and shape.limited,
            has_place=True,
            alone=True,
        )
        self.held = {}
        """The input and attempt of each item that it believes it holds."""
        self.claim = None
        self._shared, self._finished = [], 0

    def advance(self, batch, report=None, answer_lost=False):
        round = self.round
        round.batch = round.gate_batch = batch
        round.report, round.repeated = report, False
        if answer_lost:
            self._commit(rounds.advance, round)
            round.repeated = True
        outcome = self._commit(rounds.advance, round)
        round.sequence += 1
        round.queued = not isinstance(outcome, Claim)
        self.held = {index: self.held[index] for index in (report.running.indexes() if report else ())}
        if isinstance(outcome, Claim):
            self.claim = outcome
            rows = zip(outcome.items.indexes(), outcome.answer.rows, strict=True)
            self.held |= {index: (row[0], row[1]) for index, row in rows}
            if outcome.inputs:
                self._shared = [resolve(each, outcome.inputs.outputs) for each in outcome.inputs.references]
        return outcome

    def report(self, fates):
        """`fates` says how each of its items ends, in order. Run in turn, they stop at a failure."""
        done, failures, deferred, children = [], [], [], {}
        # What the keeper has recorded is reported again.
        fates, self._finished = ["ok"] * self._finished + fates, 0
        for (index, (item, attempt)), fate in zip(sorted(self.held.items()), fates, strict=False):
            if fate == "deferred" and self.round.limited:
                deferred.append(index)
            elif fate == "running" and self.round.concurrent:
                continue
            elif fate in ("retried", "discarded"):
                retry_in = 5 if fate == "retried" else None
                failures.append(Failure(index, attempt, ErrorKind.ERROR, "Oops", fate, retry_in=retry_in))
                if not self.round.concurrent:
                    break
            elif self.wake.version == 0:
                children[index] = build(shapes.doubling, int(item), self._registry)
            else:
                done.append(index)
        report = Report(self.claim.sequence, self._completions(done), failures, children=children)
        if deferred:
            report.deferred = {7: Deferral(deferred, retry_in=3)}
        if self.round.concurrent and self.wake.version:
            ended = {*done, *deferred, *(failure.index for failure in failures)}
            report.running = Ranges.of(self.held.keys() - ended)
        return report

    def checkpoint(self, finished):
        """The keeper's view: some have finished, and the next is slow. Later ones will never start."""
        indexes = sorted(self.held)
        if self.round.concurrent or finished >= len(indexes) or len(indexes) == 1:
            return
        report = Report(self.claim.sequence, self._completions(indexes[:finished]))
        report.running = Ranges.of([indexes[finished]])
        self._commit(rounds.checkpoint, self.round, report)
        self.held = {index: self.held[index] for index in indexes[: finished + 1]}
        self._finished = finished

    def _completions(self, indexes):
        outputs = [self._output(self.held[index][0]) for index in indexes]
        attempts, times = [self.held[index][1] for index in indexes], [0] * len(indexes)
        return Completions(
            Ranges.of(indexes).indexes(), attempts, outputs, times, times, self.claim.claimed_at
        )

    def _output(self, item):
        arguments = [json.loads(text) for text in ([item] if item else []) + self._shared]
        value = getattr(shapes, self.wake.step)(*arguments)
        if self.wake.step != "generating":
            return json.dumps(value)
        elements = list(map(str, value))
        for page, first in enumerate(range(0, len(elements) or 1, 2)):
            where = (self.round.node_id, self.round.lease_id, page)
            self._commit(generating.add_page, *where, elements[first : first + 2])
        return "null"


ASKS_AGAIN = (NoClaim.REQUEUE, NoClaim.NEEDS_PLACE, NoClaim.NEEDS_TO_BE_ALONE)

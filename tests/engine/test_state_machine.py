"""Random interleavings of the real transitions, with messages lost and doubled and leases run out."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import astuple

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from fanflow import InvalidState
from fanflow.runtime.sweep import Sweep
from fanflow.store.transitions import collecting
from fanflow.store.transitions.claiming import Claim, NoClaim
from fanflow.testing import Environment
from tests.engine import shapes
from tests.engine.puppets import ASKS_AGAIN, LEASE, Puppet
from tests.support.servers import unique_name

EXAMPLES = int(os.environ.get("STATE_MACHINE_EXAMPLES", "60"))
SEED = int(os.environ.get("STATE_MACHINE_SEED", "1"))

caps = st.sampled_from([None, 1, 2, 3])
any_shape = st.builds(
    shapes.Shape,
    count=st.sampled_from([6, 9, 3, 1, 0]),
    cap=caps,
    max_failures=st.sampled_from([None, 0, 1]),
    deadline=st.sampled_from([None, None, None, 100]),
)
fates = st.lists(
    st.sampled_from(["ok"] * 6 + ["retried", "discarded", "deferred", "running"]), min_size=1, max_size=5
)
choice = st.integers(0, 20)
batch = st.sampled_from([3, 1, 4, 0])
rarely = st.sampled_from([False] * 7 + [True])


class Runs(RuleBasedStateMachine):
    database_url: str

    def __init__(self):
        super().__init__()
        self.env = Environment(
            database_url=self.database_url, namespace=unique_name(), include=[shapes], lease=LEASE
        )
        self.engine = self.env.flow.engine
        self.messages = self.engine.courier.waiting
        self.lanes, self.callbacks, self.run = [], [], None
        self.completed, self.events = set(), Counter()
        self.reruns, self.loses_effects = 0, False
        self.env.flow.on_event(self.note)

    def note(self, event):
        if self.run and event.run_id == self.run.id:
            self.events[event.type, event.node] += 1
            self.events["started again"] += event.type == "started" and event.node in self.completed

    def commit(self, transition, *arguments):
        result, effects, _ = self.engine.database.change(transition, *arguments)
        if not self.loses_effects:
            self.engine.carry_out(effects)
        return result

    @initialize(shape=any_shape, head_start=st.sampled_from([True, True, False]))
    def submit(self, shape, head_start):
        self.shape, self.highest_cap = shape, shape.cap
        self.run = self.env.flow.submit(shapes.shaped, shape, deadline=shape.deadline)
        if head_start:
            self.deliver(0, 1, False, False)
            self.finish(0, ["ok"], 1, False, False)

    def went_on(self, lane, outcome):
        if isinstance(outcome, Claim):
            if outcome.run.id == self.run.id:
                claimed = {outcome.node.item_name(index) for index in outcome.items.indexes()}
                assert not claimed & self.completed, "a completed item was claimed again"
                assert outcome.run.state == "running" or outcome.node.spec.at_end or not claimed
                if outcome.node.name == "join":
                    assert next(self.run.steps(node="items")).state == "completed"
            self.lanes.append(lane)
        elif outcome in ASKS_AGAIN:
            self.messages.append(lane.wake)
        elif lane.wake.fan_out and outcome is not NoClaim.NOTHING_DUE:
            self.callbacks.append(lane.wake.node_id)

    @precondition(lambda self: self.messages)
    @rule(which=choice, batch=batch, doubled=rarely, answer_lost=rarely)
    def deliver(self, which, batch, doubled, answer_lost):
        wake = self.messages[which % len(self.messages)]
        if not doubled:
            self.messages.remove(wake)
        lane = Puppet(wake, self.shape, self.engine.registry, self.commit)
        self.went_on(lane, lane.advance(batch, answer_lost=answer_lost))

    @precondition(lambda self: self.lanes)
    @rule(which=choice, fates=fates, batch=batch, answer_lost=rarely, crashes_after=rarely)
    def finish(self, which, fates, batch, answer_lost, crashes_after):
        """After a lease has run out, this is a late write."""
        lane = self.lanes.pop(which % len(self.lanes))
        self.loses_effects = crashes_after
        outcome = lane.advance(batch, lane.report(fates), answer_lost)
        self.loses_effects = False
        if not crashes_after:
            self.went_on(lane, outcome)

    @precondition(lambda self: self.lanes or self.messages)
    @rule(which=choice, fates=fates, batch=batch, rounds=st.integers(2, 5))
    def work_on(self, which, fates, batch, rounds):
        for _ in range(rounds):
            if self.messages:
                self.deliver(which, batch, False, False)
            if self.lanes:
                self.finish(which, fates, batch, False, False)

    @precondition(lambda self: self.lanes)
    @rule(which=choice, finished=st.integers(0, 2))
    def checkpoint(self, which, finished):
        self.lanes[which % len(self.lanes)].checkpoint(finished)

    @precondition(lambda self: self.lanes or self.messages or self.callbacks)
    @rule(what=st.sampled_from(["lanes", "messages", "callbacks"]))
    def lose(self, what):
        if things := getattr(self, what):
            things.pop()

    @precondition(lambda self: self.callbacks)
    @rule(doubled=rarely)
    def call_back(self, doubled):
        self.commit(collecting.settle, self.callbacks[-1] if doubled else self.callbacks.pop())

    @rule(seconds=st.sampled_from([2, 6, LEASE + 1]))
    def pass_time(self, seconds):
        self.engine.database.shift_clock(seconds)
        Sweep(self.engine).once(has_idle_slots=True)

    @rule(
        control=st.sampled_from(
            ["retry", "resume", "pause", "resume", "retry", "signal", "rerun"] * 2 + ["cancel"]
        )
    )
    def control(self, control):
        with suppress(InvalidState):
            if control == "rerun":
                self.rerun()
            elif control == "signal":
                if self.shape.waits:
                    self.run.signal("go", 1)
            else:
                cut_short = self.shape.tolerates and self.shape.stops_on_failure
                self.reruns += control == "retry" and cut_short
                getattr(self.run, control)()

    @rule(cap=caps)
    def set_cap(self, cap):
        self.run.set_max_parallel("items", cap)
        self.highest_cap = cap and self.highest_cap and max(cap, self.highest_cap)

    def rerun(self):
        if self.run.rerun_failed("items"):
            self.reruns += 1
            self.completed -= {"items", "join"}

    @invariant()
    def the_books_balance(self):
        steps = list(self.run.steps())
        shown = Counter(step.state for step in steps if step.fan_out)
        progress = self.run.progress("items")
        assert {state: getattr(progress, state) for state in shown} == shown
        assert sum(astuple(progress)[1:]) == progress.total == shown.total()
        for state, count in shown.items():
            assert len([step for step in self.run.steps(node="items", state=state) if step.fan_out]) == count
        if self.highest_cap:
            in_play = progress.available + progress.running + progress.retrying + progress.paused
            assert in_play <= self.highest_cap
        completed = {step.node for step in steps if step.state == "completed"} - {"tidy"}
        assert self.completed - {"items"} <= completed, "a completed step was undone"
        self.completed = completed
        assert not self.events["started again"]
        assert self.events["completed", "join"] <= 1 + self.reruns
        assert self.events["completed", "items"] <= 1 + self.reruns

    def teardown(self):
        with self.env:
            if self.run:
                self.the_run_ends_well()

    def the_run_ends_well(self):
        """With every puppet dead and every message gone, the sweep and real lanes must finish it."""
        self.messages.clear()
        for _ in range(4):
            with suppress(InvalidState):
                self.run.resume()
            if self.shape.waits:
                self.run.signal("go", 1)
            for seconds in (LEASE + 1, 6, 2, 2, 2):
                self.env.advance_time(seconds)
            status = self.run.status()
            assert status.state.final and not status.ending, status
            if status.state == "failed":
                self.run.retry()
            elif status.state == "cancelled" or not self.run.progress("items").discarded:
                break
            else:
                self.rerun()
        assert all(run.listed.state.final for run in self.env.flow.runs(limit=1000)), (
            "a child was left running"
        )
        assert next(self.run.steps(node="tidy")).state in ("completed", "discarded")
        if status.state != "cancelled":
            values = [each["value"] if self.shape.tolerates else each for each in self.run.result()]
            assert values == [2 * number for number in range(self.shape.count)]
        self.env.flow.purge(older_than=0)
        assert self.env.flow.runs() == []


@pytest.mark.timeout(120 + EXAMPLES)
def test_every_interleaving_keeps_the_rules_and_can_end(database_url):
    machine = seed(SEED)(type("Runs", (Runs,), {"database_url": database_url}))
    options = settings(
        max_examples=EXAMPLES,
        stateful_step_count=40,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=options)

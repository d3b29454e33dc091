"""Random interleavings of the real transitions, with messages lost and doubled and leases run out."""

import os
import random
from collections import Counter
from contextlib import suppress
from dataclasses import astuple

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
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

CAPS = [None, 1, 2, 3]
FATES = ["ok"] * 10 + ["retried", "retried", "discarded", "deferred", "deferred", "running", "running"]
CONTROLS = ["retry", "resume", "signal", "rerun"] * 6 + ["pause"] * 4 + ["cancel"]

# Hypothesis picks the order of events. Details are drawn evenly, as its taste for small values would
# seldom get a run far enough to be interesting.
dice = st.integers(0, 2**32).map(random.Random)


def any_shape(dice):
    return shapes.Shape(
        count=dice.choice([0, 1, 4, 8, 12, 12, 20, 20]),
        cap=dice.choice(CAPS),
        max_failures=dice.choice([None, 0, 2]),
        deadline=dice.choice([None, None, None, 100]),
        children=dice.random() < 0.3,
        **{
            name: dice.random() < 0.4
            for name in (
                "drains",
                "tolerates",
                "stops_on_failure",
                "generated",
                "concurrent",
                "limited",
                "waits",
            )
        },
    )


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

    @initialize(dice=dice)
    def submit(self, dice):
        self.shape = shape = any_shape(dice)
        self.cap = self.allowed_in_play = shape.cap
        self.run = self.env.flow.submit(shapes.shaped, shape, deadline=shape.deadline)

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

    def deliver(self, dice):
        wake = dice.choice(self.messages)
        if dice.random() > 0.2:
            self.messages.remove(wake)
        lane = Puppet(wake, self.shape, self.engine.registry, self.commit)
        self.went_on(lane, lane.advance(dice.randint(0, 5), answer_lost=dice.random() < 0.15))

    def finish(self, dice):
        """After a lease has run out, this is a late write."""
        lane = self.lanes.pop(dice.randrange(len(self.lanes)))
        if dice.random() < 0.3:
            lane.checkpoint(dice.randint(0, 2))
        report = lane.report(dice.choices(FATES, k=dice.randint(1, 5)))
        self.loses_effects = crashes = dice.random() < 0.08
        outcome = lane.advance(dice.randint(0, 5), report, answer_lost=dice.random() < 0.15)
        self.loses_effects = False
        if not crashes:
            self.went_on(lane, outcome)

    def work(self, dice):
        for _ in range(dice.randint(0, 3)):
            if self.messages and (not self.lanes or dice.random() < 0.5):
                self.deliver(dice)
            elif self.lanes:
                self.finish(dice)
            else:
                self.pass_time(2)
            self.the_books_balance()

    def pass_time(self, seconds):
        self.engine.database.shift_clock(seconds)
        while Sweep(self.engine).once(has_idle_slots=True):
            pass
        if self.shape.children:
            wanted = self.run.status().state
            wanted = "none" if next(self.run.steps(node="items")).state.final else wanted
            for child in self.env.flow.runs(workflow="doubling"):
                assert child.listed.state.final or child.listed.state == wanted, (
                    "a child did not follow its parent"
                )

    @rule(dice=dice)
    def go_on(self, dice):
        self.work(dice)
        if self.callbacks:
            self.commit(
                collecting.settle, self.callbacks[-1] if dice.random() < 0.3 else self.callbacks.pop()
            )

    @rule(dice=dice)
    def lose_something(self, dice):
        self.work(dice)
        if things := dice.choice([self.lanes, self.messages, self.callbacks]):
            things.pop()

    @rule(dice=dice)
    def wait(self, dice):
        self.work(dice)
        self.pass_time(dice.choice([2, 6, 6, LEASE + 1]))

    @rule(dice=dice)
    def control(self, dice):
        self.work(dice)
        control = dice.choice(CONTROLS)
        with suppress(InvalidState):
            if control == "rerun":
                self.rerun()
            elif control == "signal":
                if self.shape.waits:
                    self.run.signal("go", 1)
            else:
                self.reruns += control == "retry" and self.shape.tolerates and self.shape.stops_on_failure
                getattr(self.run, control)()

    @rule(dice=dice)
    def set_cap(self, dice):
        self.work(dice)
        if dice.random() < 0.2:
            self.cap = dice.choice(CAPS)
            self.run.set_max_parallel("items", self.cap)
            self.allowed_in_play = None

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
        if self.cap:
            # After the cap is lowered, what is in play can only go down to it.
            in_play = progress.available + progress.running + progress.retrying + progress.paused
            assert in_play <= (self.allowed_in_play or in_play)
            self.allowed_in_play = max(self.cap, in_play)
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
    # The others run the same transitions, more slowly.
    share = 1 if database_url.startswith("sqlite") else 3
    options = settings(
        max_examples=EXAMPLES // share,
        stateful_step_count=25,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=options)

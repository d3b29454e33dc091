from fanflow import ErrorKind
from fanflow.runtime.hand import COMMIT_WINDOW, Hand
from fanflow.store.report import Failure


class Clock:
    now = 0

    def __call__(self):
        return self.now

    def wait(self, windows):
        self.now += int(windows * COMMIT_WINDOW * 1e9)


def hand_of(count, clock):
    return Hand(0, range(10, 10 + count), [1] * count, claimed_at=1000, locked_at=0, clock=clock)


def test_no_item_starts_once_the_window_has_closed():
    hand = hand_of(3, clock := Clock())
    hand.start(0)
    assert hand.finish("a")
    hand.start(1)
    clock.wait(1)
    assert not hand.finish("b")
    report = hand.report()
    assert (report.done.indexes, report.done.outputs, bool(report.running)) == (
        range(10, 12),
        ["a", "b"],
        False,
    )


def test_the_keeper_hears_of_a_slow_item_only_when_nothing_more_can_start():
    hand = hand_of(3, clock := Clock())
    hand.start(0)
    hand.finish("a")
    hand.start(1)
    clock.wait(1.5)
    assert hand.report_if_stuck() is None
    clock.wait(1)
    report = hand.report_if_stuck()
    assert (report.done.outputs, list(report.running.indexes())) == (["a"], [11])
    assert not hand.finish("b")
    assert hand.report_if_stuck() is None
    assert report.done.outputs == ["a"]


def test_a_lone_slow_item_needs_no_checkpoint():
    hand = hand_of(1, clock := Clock())
    hand.start(0)
    clock.wait(100)
    assert hand.report_if_stuck() is None


def test_items_that_were_passed_over_are_left_out():
    hand = hand_of(4, Clock())
    hand.start(1)
    hand.finish("b")
    hand.start(3)
    hand.fail(failure := Failure(13, 1, ErrorKind.ERROR, "Oops", ""))
    report = hand.report()
    assert (report.done.indexes, report.failures, bool(report.running)) == ([11], [failure], False)

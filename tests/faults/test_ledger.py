"""The audit notices what it is there to notice."""

from math import inf

from tests.faults.ledger import Call, breaches_of_caps, reruns, without_sleepers

CAP_OF_ONE = {("run", "work"): 1}


def call(index, start, end, pid=1):
    return Call(f"{index}@{start}", ("run", f"work[{index}]"), pid, 1, start, end)


def test_overlap_beyond_the_cap_is_a_breach():
    assert list(breaches_of_caps([call(0, 1, 3), call(1, 2, 4)], CAP_OF_ONE, leases_hold_until=0))
    assert not list(breaches_of_caps([call(0, 1, 2), call(1, 2, 4)], CAP_OF_ONE, leases_hold_until=0))


def test_a_repeated_call_holds_its_place_only_while_its_lease_is_certain():
    calls = [call(0, 1, 9), call(0, 5, 6)]

    assert not list(breaches_of_caps(calls, CAP_OF_ONE, leases_hold_until=2))
    assert list(breaches_of_caps(calls, CAP_OF_ONE, leases_hold_until=inf))


def test_a_start_after_completion_is_a_rerun():
    completed_by = {("run", "work[0]"): 3}

    assert list(reruns([call(0, 1, 2), call(0, 4, 5)], completed_by))
    assert not list(reruns([call(0, 1, None), call(0, 2, 3)], completed_by))


def test_a_stopped_thread_is_excused_one_call():
    before, late, next_one, elsewhere = call(0, 1, 2), call(1, 5, 6), call(2, 7, 8), call(3, 5, 6, pid=2)

    assert without_sleepers([before, late, elsewhere, next_one], [1], 3) == [before, elsewhere, next_one]

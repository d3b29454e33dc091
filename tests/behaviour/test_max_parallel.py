from fanflow import Progress
from tests.behaviour.jobs import WAIT, Job, batch, double, most_at_once, states, wait_for_items
from tests.support.probe import Probe


def test_the_cap_is_reached_and_never_passed(embedded, probe):
    run = embedded.submit(batch, job := Job(probe, 30, cap=3, singly=True, blocked=(0, 1, 2), seconds=0.002))
    probe.wait_for_calls(3)
    assert run.progress("process") == Progress(total=30, running=3, pending=27)
    probe.open()
    assert run.result(WAIT) == job.squares
    assert most_at_once(probe) == 3


def test_with_no_cap_every_item_is_available_and_the_workers_are_the_limit(make_embedded, probe):
    run = make_embedded(concurrency=4).submit(batch, Job(probe, 10, singly=True, blocked=tuple(range(10))))
    probe.wait_for_calls(4)
    assert run.progress("process") == Progress(total=10, running=4, available=6)


def test_items_start_in_index_order(env, probe):
    env.run(batch, Job(probe, 50, cap=4))
    assert probe.values() == list(range(50))


def test_an_item_in_backoff_keeps_its_place_and_goes_first_when_it_returns(env, probe):
    run = env.run(batch, Job(probe, 5, cap=2, failing=(0, 2)))
    assert states(run) == ["retrying", "completed", "retrying", "pending", "pending"]
    probe.open("mended")
    env.advance_time(61)
    assert probe.values() == [0, 1, 2, 0, 2, 3, 4]


def test_a_full_cap_costs_other_runs_and_steps_nothing(embedded, probe, tmp_path):
    full = embedded.submit(batch, Job(probe, cap=1, blocked=(0,)))
    wait_for_items(full, "running", 1)
    assert embedded.submit(batch, Job(Probe(str(tmp_path)), cap=1)).result(WAIT) == [0, 1, 4]
    assert embedded.enqueue(double, 2).result(WAIT) == 4
    assert states(full) == ["running", "pending", "pending"]

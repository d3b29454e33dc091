import tracemalloc
from collections.abc import AsyncIterator, Iterable, Iterator
from decimal import Decimal

import pytest

from fanflow import Outcome, RunNotCompleted, context, step, workflow
from tests.features.jobs import BACKOFF, Script, add, double, square, submit


@step
def count(size: int) -> Iterator[int]:
    yield from range(size)


@step
async def count_later(size: int) -> AsyncIterator[int]:
    for number in range(size):
        yield number


@step
def add_up(numbers: Iterable[int]) -> int:
    return sum(numbers)


@step
async def add_up_later(numbers: Iterable[int]) -> int:
    return sum(numbers)


@pytest.mark.parametrize("size", [0, 1, 2_500])
@pytest.mark.parametrize(("source", "sink"), [(count, add_up), (count_later, add_up_later)])
def test_long_lists_pass_through_free_of_output_bytes(make_env, size, source, sink):
    run = submit(make_env(output_bytes=100), lambda: sink.do(double.for_each(source.do(size))))
    assert run.result() == size * (size - 1)


def test_a_generator_serves_wherever_a_list_does(env):
    assert submit(env, lambda: count.do(3)).result() == [0, 1, 2]
    assert submit(env, lambda: add.do(count.do(4))).result() == 6
    assert submit(env, lambda: add_up.do(count.do(4))).result() == 6
    assert submit(env, lambda: add_up.do([1, 2])).result() == 3


def test_one_fan_out_is_read_both_whole_and_lazily(env):
    def build():
        doubled = double.for_each(count.do(4))
        return add.do(double.for_each(doubled), after=add_up.do(doubled))

    run = submit(env, build)
    assert (run.result(), run.output("add_up"), run.output("double")) == (24, 12, [0, 2, 4, 6])


def test_outcomes_are_read_lazily_and_again_after_a_rerun(env, probe):
    @step
    def failed(outcomes: Iterable[Outcome[int]]) -> list[int]:
        return [outcome.index for outcome in outcomes if not outcome.ok]

    run = submit(env, lambda: failed.do(square.try_each(count.do(4), Script(probe, refusing=(1, 3)))))
    assert run.result() == [1, 3]
    probe.open("mended")
    run.rerun_failed("square", [1])
    assert run.result() == [3]


def test_nothing_of_a_generators_failed_attempt_is_seen(env):
    @step(backoff=BACKOFF)
    def falter() -> Iterator[int]:
        yield from [100] * 2_500 if context().attempt == 1 else [1, 2]
        if context().attempt == 1:
            assert context().run.progress("double").total == 0
            raise ConnectionError("half way")

    run = submit(env, lambda: double.for_each(falter.do()))
    assert "half way" in next(run.steps()).error
    with pytest.raises(RunNotCompleted):
        run.output("falter")
    env.advance_time(BACKOFF)
    assert run.result() == [2, 4]


def test_an_endless_generator_is_stopped_by_max_items_or_a_cancel(make_env, probe):
    @step
    def endless(cancels: bool) -> Iterator[int]:
        try:
            if cancels:
                context().run.cancel()
            while True:
                yield 1
        finally:
            probe.record("closed")

    with pytest.raises(RunNotCompleted, match="max_items"):
        submit(make_env(max_items=3_000), lambda: add_up.do(endless.do(False))).result()
    assert submit(make_env(), lambda: add_up.do(endless.do(True))).status().state == "cancelled"
    assert probe.values() == ["closed"] * 2


def test_an_element_that_breaks_the_annotation_is_permanent(env):
    @step
    def careless() -> Iterator[int]:
        yield from [1, "two"]

    assert submit(env, lambda: add_up.do(careless.do())).status().error_kind == "permanent"


def test_a_streamed_fan_out_is_paused_meets_its_deadline_and_is_retried(env, probe):
    script = Script(probe, pausing=(1,))
    run = submit(env, lambda: add_up.do(square.for_each(count.do(4), script, max_parallel=1)), deadline=60)
    env.advance_time(60)
    assert run.status().error_kind == "deadline"
    run.retry()
    assert (run.result(), probe.values()) == (14, [0, 1, 2, 3])


def test_memory_does_not_grow_with_the_length_of_a_stream(env):
    @step
    def lines(size: int) -> Iterator[str]:
        return (yield from ("x" * 20_000 for _ in range(size)))

    @step
    def shout(line: str) -> str:
        return line.upper()

    @step
    def length(lines: Iterable[str]) -> int:
        return sum(map(len, lines))

    tracemalloc.start()
    try:
        assert submit(env, lambda: length.do(shout.for_each(lines.do(2_000)))).result() == 40_000_000
        assert tracemalloc.get_traced_memory()[1] < 30_000_000
    finally:
        tracemalloc.stop()


def test_stream_gives_each_typed_output_once_as_it_completes(env, probe):
    @step(backoff=BACKOFF)
    def price(number: int) -> Decimal:
        return Decimal(Script(probe, failing=(0,)).play(number))

    stream = env.flow.submit(workflow(lambda: price.for_each(count.do(3)))).stream("price")
    assert [next(stream), next(stream)] == [(1, Decimal(1)), (2, Decimal(4))]
    probe.open("mended")
    env.advance_time(BACKOFF)
    assert [(index, type(value)) for index, value in stream] == [(0, Decimal)]


def test_stream_covers_several_pages(env):
    run = submit(env, lambda: add_up.do(double.for_each(range(2_500))))
    assert sorted(run.stream("double")) == [(n, 2 * n) for n in range(2_500)]


def test_stream_skips_tolerated_failures_and_raises_for_others(env, probe):
    script = Script(probe, refusing=(1,))
    assert list(submit(env, lambda: square.try_each(range(3), script)).stream("square")) == [(0, 0), (2, 4)]
    stream = submit(env, lambda: square.for_each(range(3), script, max_parallel=1)).stream("square")
    assert next(stream) == (0, 0)
    with pytest.raises(RunNotCompleted, match="number 1"):
        next(stream)

"""Steps that the tests of several features share."""

from dataclasses import dataclass

from fanflow import Future, Permanent, context, step, workflow
from tests.support.probe import Probe

BACKOFF = 60


@dataclass(frozen=True)
class Script:
    """What `square` does for each number. Failures stop once the probe's gate "mended" is open."""

    probe: Probe
    refusing: tuple[int, ...] = ()
    failing: tuple[int, ...] = ()
    pausing: tuple[int, ...] = ()

    def play(self, number: int) -> int:
        self.probe.record(number)
        if number in self.pausing:
            context().run.pause()
        if number in self.refusing + self.failing and not self.probe.is_open("mended"):
            raise (Permanent if number in self.refusing else ValueError)(f"number {number} is unwelcome")
        return number * number


@step(backoff=BACKOFF)
def square(number: int, script: Script) -> int:
    return script.play(number)


@step(backoff=BACKOFF)
async def square_later(number: int, script: Script) -> int:
    return script.play(number)


@step
def note(value: object, probe: Probe) -> None:
    probe.record(value, log="notes")


@step
def add(numbers: list[int]) -> int:
    return sum(numbers)


@step
def increment(number: int) -> int:
    return number + 1


@step
def double(number: int) -> int:
    return 2 * number


@dataclass(frozen=True)
class Part:
    number: int
    script: Script


@workflow
def three_steps(part: Part) -> Future[int]:
    return double.do(increment.do(square.do(part.number, part.script)))


def parts(count: int, script: Script) -> list[Part]:
    return [Part(number, script) for number in range(count)]


def after_three_steps(count: int) -> list[int]:
    return [2 * (number * number + 1) for number in range(count)]


def submit(env, build, **options):
    """Run the graph that `build` makes until nothing is due."""
    return env.run(workflow(name="graph")(build), **options)

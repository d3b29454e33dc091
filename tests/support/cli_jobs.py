"""Workflows for the tests of the command line."""

import subprocess
import sys

import fanflow
from fanflow import Future, Permanent, step, workflow
from tests.support.probe import Probe


@step
def count_to(limit: int) -> list[int]:
    return list(range(limit))


@step
def square(number: int) -> int:
    return number * number


@step
def add(numbers: list[int]) -> int:
    return sum(numbers)


@workflow
def squares(limit: int) -> Future[int]:
    if limit < 0:
        raise ValueError("the limit is negative")
    return add.do(square.for_each(count_to.do(limit)))


@step
def repeat(text: str) -> str:
    return text


@workflow
def echo(text: str) -> Future[str]:
    return repeat.do(text)


@step
def chatter() -> str:
    print("from print")
    subprocess.run([sys.executable, "-c", "print('from a subprocess')"], check=True)
    return "done"


@workflow
def noisy() -> Future[str]:
    print("from the workflow")
    return chatter.do()


@step
def refuse(message: str) -> None:
    raise Permanent(message)


@workflow
def doomed(message: str) -> Future[None]:
    return refuse.do(message, id="[bold]refuse")


@step
def fussy(number: int, probe: Probe) -> int:
    if number == 2 and not probe.is_open():
        raise Permanent("two is not welcome")
    return number


@workflow
def mendable(probe: Probe) -> Future[list[int]]:
    return fussy.for_each(range(3), probe, max_parallel=1)


@step
def linger(probe: Probe, heeds_cancel: bool) -> None:
    probe.record()
    if heeds_cancel:
        fanflow.context().sleep(60)
    probe.wait_at()


@workflow
def patient(probe: Probe) -> Future[None]:
    return linger.do(probe, True)


@workflow
def deaf(probe: Probe) -> Future[None]:
    return linger.do(probe, False)

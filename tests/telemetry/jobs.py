"""An instrumented application whose processes write their spans to one directory."""

import os
import signal

from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from fanflow import Future, Permanent, step, workflow
from fanflow.telemetry import instrument
from tests.support.probe import Probe


@step
def double(number: int) -> int:
    if number == 4:
        raise Permanent("four is unlucky")
    return 2 * number


@step
async def greet(name: str) -> str:
    return f"hello {name}"


@workflow
def greeting(name: str) -> Future[str]:
    return greet.do(name)


@workflow
def doubles(count: int) -> Future[str]:
    return greeting.do("ada", after=double.try_each(range(count)))


@step
def die_once(probe: Probe) -> None:
    if probe.first_time("die"):
        os.kill(os.getpid(), signal.SIGKILL)


@step(queue="unserved")
def neglected() -> None: ...


class _ToProbe(SpanProcessor):
    def on_end(self, span):
        if directory := os.environ.get("SPAN_DIRECTORY"):
            Probe(directory).record([span.name, span.context.trace_id])


provider = TracerProvider()
provider.add_span_processor(_ToProbe())


def configure_cluster(app, flow):
    instrument(flow, tracer_provider=provider)

"""Calling a step's handler for each item of a claim, and judging how each call ended."""

import asyncio
import inspect
import logging
import traceback
from math import inf
from time import monotonic
from typing import Any

from billiard.common import terminate_handler_fired

from fanflow.errors import InvalidValue, PayloadTooLarge, Permanent
from fanflow.graph.step import Step
from fanflow.runtime.engine import Engine
from fanflow.runtime.event_loop import loop_thread
from fanflow.runtime.hand import Hand
from fanflow.runtime.interruption import Interrupted, interrupt_after
from fanflow.runtime.shared_inputs import SharedInputs
from fanflow.states import ErrorKind
from fanflow.step_context import Scope, StepContext, current
from fanflow.store.transitions.recording import Failure
from fanflow.store.transitions.rounds import Claim

_NEVER_RETRIED = (Permanent, InvalidValue, PayloadTooLarge)
_MOST_BYTES_PER_CHARACTER = 4

logger = logging.getLogger("fanflow")


class Caller:
    """Serves one lane, from its first claim on."""

    def __init__(self, engine: Engine, step: Step[Any], first_claim: Claim) -> None:
        assert first_claim.inputs is not None
        self._engine = engine
        self._step = step
        self._function = engine.stand_ins.get(step, step.function)
        self._fan_out = first_claim.node.fan_out
        self._timeout = first_claim.node.timeout
        self._output_bytes = first_claim.output_bytes or inf
        self._inputs = first_claim.inputs
        self._shared: SharedInputs | None = None

    def work_through(self, claim: Claim, hand: Hand) -> None:
        """Returns when the hand has ended. It raises only what is ending the process."""
        scope = Scope(claim.run_id, claim.node.name, self._engine.open_run, hand.unwanted)
        hooks, timeout = self._engine.hooks, self._timeout
        for offset, item in enumerate(claim.items):
            context = StepContext(
                scope,
                claim.first + offset if self._fan_out else None,
                claim.attempts[offset],
                inf if timeout is None else monotonic() + timeout,
            )
            token = current.set(context)
            try:
                if hooks.around_step:
                    output = hooks.around(context, lambda: self._call(item, context))  # noqa: B023
                else:
                    output = self._call(item, context)
            except (Exception, SystemExit, asyncio.CancelledError, Interrupted) as error:
                if _ends_process(error):
                    raise
                hand.fail(self._judge(error, context, claim.failures[offset] + 1, hand))
                break
            finally:
                current.reset(token)
            if not hand.finish(output):
                break
        if self._fan_out and self._shared and self._shared.were_changed():
            hand.forget_after(1)

    def _call(self, item: str | None, context: StepContext) -> str:
        step = self._step
        shared = self._shared or self._prepare()
        arguments = shared.values() if shared.count else []
        if item is not None:
            arguments.insert(0, step.input_codecs[0].decode(item))
        if self._timeout is None or step.is_async:
            value = self._function(*arguments)
        else:
            with interrupt_after(self._timeout):
                value = self._function(*arguments)
        if step.is_async and inspect.iscoroutine(value):
            value = loop_thread().run(value, context)
        if self._timeout is not None and monotonic() >= context.times_out_at:
            raise Interrupted
        output = step.output_codec.encode(value)
        if len(output) * _MOST_BYTES_PER_CHARACTER > self._output_bytes < (size := len(output.encode())):
            raise PayloadTooLarge(
                f"the output is {size:,} bytes, more than output_bytes ({self._output_bytes:,}). "
                "Return a key to data stored elsewhere, or raise the limit."
            )
        return output

    def _prepare(self) -> SharedInputs:
        codecs = self._step.input_codecs
        given = self._fan_out + len(self._inputs.references)
        if given > len(codecs):
            raise InvalidValue(
                f"the run gives step {self._step.name!r} {given} inputs, and it now takes {len(codecs)}. "
                "Keep the old function at its version until its runs have ended."
            )
        self._shared = SharedInputs(self._inputs, codecs[self._fan_out :])
        return self._shared

    def _judge(self, error: BaseException, context: StepContext, failures: int, hand: Hand) -> Failure:
        step = self._step
        if monotonic() >= context.times_out_at:
            kind = ErrorKind.TIMEOUT
            where = error.__traceback__
            error = TimeoutError(f"it ran past its timeout of {self._timeout:g} s").with_traceback(where)
        elif isinstance(error, _NEVER_RETRIED) or not isinstance(error, _retried_types(step)):
            kind = ErrorKind.PERMANENT
        else:
            kind = ErrorKind.ERROR
        retried = kind is not ErrorKind.PERMANENT and failures < step.max_attempts
        if not hand.unwanted.is_set():
            logger.error(
                "%s of run %s failed on attempt %d, and %s",
                context.node,
                context.run_id,
                context.attempt,
                "will be retried" if retried else "is discarded",
                exc_info=error,
                extra={"run_id": context.run_id, "node": context.node, "attempt": context.attempt},
            )
        trace = "".join(traceback.format_exception(error))
        return Failure(error, kind, _message(error), trace, _backoff(step, failures) if retried else None)


def _ends_process(error: BaseException) -> bool:
    """A handler's own `sys.exit()` is one more way to fail, but Celery's is not."""
    return isinstance(error, SystemExit) and (type(error) is not SystemExit or terminate_handler_fired())


def _retried_types(step: Step[Any]) -> tuple[type[BaseException], ...]:
    return (BaseException,) if step.retry_on is None else step.retry_on


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message cannot be shown)"


def _backoff(step: Step[Any], failures: int) -> float:
    try:
        return step.backoff_after(failures)
    except Exception:
        logger.exception("The backoff of step %r raised, so it is retried after a second", step.name)
        return 1.0

"""One call of a handler: its arguments, its output, and the verdict if it raises."""

import logging
import traceback
from contextlib import AbstractContextManager, nullcontext
from math import inf
from time import monotonic
from typing import Any

from billiard.common import terminate_handler_fired
from pydantic_core import to_json

from fanflow.errors import (
    BuildError,
    Failed,
    InvalidValue,
    PayloadTooLarge,
    Permanent,
    RetryAfter,
    TooManyItems,
)
from fanflow.graph.builder import extend
from fanflow.graph.codec import codec_for
from fanflow.graph.directives import Continue
from fanflow.graph.durations import to_seconds
from fanflow.graph.plan import Plan
from fanflow.graph.step import Step
from fanflow.redaction import without_url_passwords
from fanflow.runtime.engine import Engine
from fanflow.runtime.interruption import Interrupted, interrupt_after
from fanflow.runtime.shared_inputs import SharedInputs
from fanflow.states import ErrorKind
from fanflow.step_context import Scope, StepContext
from fanflow.store.queries.nodes import names_taken
from fanflow.store.report import Failure
from fanflow.store.transitions.claiming import Claim

_NEVER_RETRIED = (Permanent, InvalidValue, PayloadTooLarge, TooManyItems, BuildError)
_MOST_BYTES_PER_CHARACTER = 4
_FREE_POSTPONEMENTS = 100
_LONGEST_TIMER = 1e8

logger = logging.getLogger("fanflow")


class Caller:
    """Serves one lane, from its first claim on."""

    def __init__(self, engine: Engine, step: Step[Any], claim: Claim, *, in_turn: bool) -> None:
        assert claim.inputs is not None
        self.step = step
        self.function = engine.stand_ins.get(step, step.function)
        self.fan_out = claim.node.spec.fan_out
        self.timeout = claim.node.spec.timeout
        self.max_items = claim.run.max_items
        self.shared: SharedInputs | None = None
        self._engine, self._claim, self._inputs, self._in_turn = engine, claim, claim.inputs, in_turn
        self._dialect = engine.database.dialect
        self._output_bytes = claim.run.output_bytes or inf
        self._surely_fits = (
            min(self._output_bytes, self._dialect.largest_value or inf) / _MOST_BYTES_PER_CHARACTER
        )

    def context(self, scope: Scope, index: int, attempt: int) -> StepContext:
        times_out_at = inf if self.timeout is None else monotonic() + self.timeout
        return StepContext(scope, index if self.fan_out else None, attempt, times_out_at)

    def arguments(self, item: str | None) -> list[Any]:
        suppliers = (self.shared or self._prepare()).suppliers
        arguments = [] if item is None else [self.step.input_codecs[0].decode(item)]
        for supplier in suppliers:
            arguments.append(supplier())
        return arguments

    def first_input(self, item: str | None) -> Any:
        return self.arguments(item)[0] if item is None else self.step.input_codecs[0].decode(item)

    def interruption(self, context: StepContext) -> AbstractContextManager[Any]:
        if self.timeout is None:
            return nullcontext()
        return interrupt_after(min(max(context.times_out_at - monotonic(), 1e-6), _LONGEST_TIMER))

    def encode(self, value: Any, context: StepContext) -> str:
        if self.timeout is not None and monotonic() >= context.times_out_at:
            raise Interrupted
        output = self.step.output_codec.encode(value)
        if len(output) > self._surely_fits:
            self._check_size(output)
        return output

    def extension(self, directive: Continue) -> Plan:
        engine, node = self._engine, self._claim.node
        if self.fan_out or not node.spec.in_result:
            raise BuildError("only the plain step that gives its run's result can return Continue")
        plan = extend(node.name, self.step.output_type, directive.then, engine.registry)
        for name in engine.database.read(names_taken, self._claim.run.id, [each.name for each in plan.nodes]):
            raise BuildError(f"the run already has a node {name!r}; give the new one another with id=")
        return check_plan(engine, plan)

    def judge(self, error: BaseException, context: StepContext, row: tuple[Any, ...]) -> Failure:
        """`row` is the item's in its claim."""
        step, (_, _, failures, postponements) = self.step, row
        asked_delay = _asked_delay(error)
        if monotonic() >= context.times_out_at:
            kind, message = ErrorKind.TIMEOUT, f"it ran past its timeout of {self.timeout:g} s"
            error = TimeoutError(message).with_traceback(error.__traceback__)
        elif asked_delay is not None:
            if postponements < _FREE_POSTPONEMENTS:
                index, message = context.item_index or 0, f"it asked to be called again in {asked_delay:g} s"
                return Failure(
                    index,
                    context.attempt,
                    ErrorKind.ERROR,
                    "RetryAfter",
                    message,
                    retry_in=asked_delay,
                    postponed=True,
                )
            kind = ErrorKind.ERROR
        elif isinstance(error, _NEVER_RETRIED) or not _is_retried(step, error):
            kind = ErrorKind.PERMANENT
        else:
            kind = ErrorKind.ERROR
        retry_in = None
        if kind is not ErrorKind.PERMANENT and failures + 1 < step.max_attempts:
            retry_in = _backoff(step, failures + 1) if asked_delay is None else asked_delay
        failure = describe_failure(error, context, kind, retry_in)
        try:
            self._check_size(failure.details or "")
        except PayloadTooLarge:
            logger.exception("The details of a failure are left out")
            failure.details = None
        return failure

    def _check_size(self, output: str) -> None:
        if (size := len(output.encode())) > self._output_bytes:
            raise PayloadTooLarge(
                f"the output is {size:,} bytes, more than output_bytes ({self._output_bytes:,}). "
                "Return a key to data stored elsewhere, or raise the limit."
            )
        self._dialect.check_size("the output", size)

    def _prepare(self) -> SharedInputs:
        given, taken = self.fan_out + len(self._inputs.references), len(self.step.input_codecs)
        if given > taken:
            raise InvalidValue(
                f"the run gives step {self.step.name!r} {given} inputs, and it now takes {taken}. "
                "Keep the old function at its version until its runs have ended."
            )
        database, run_id = self._engine.database, self._claim.run.id
        self.shared = SharedInputs(
            database, run_id, self.step, self._inputs, fan_out=self.fan_out, in_turn=self._in_turn
        )
        return self.shared


def check_plan(engine: Engine, plan: Plan) -> Plan:
    """A plan that the database refused would be sent to it again and again."""
    dialect = engine.database.dialect
    for value in [plan.input, *(node.inputs for node in plan.nodes)]:
        dialect.check_size("an input", len(to_json(value)))
    return plan


def scope_of(engine: Engine, claim: Claim) -> Scope:
    return Scope(claim.run.id, claim.node.name, engine.open_run, claim.node.step, claim.run.trace)


def ends_process(error: BaseException) -> bool:
    """A handler's own `sys.exit()` is one more way to fail, but Celery's is not."""
    return isinstance(error, SystemExit) and (type(error) is not SystemExit or terminate_handler_fired())


def describe_failure(
    error: BaseException, context: StepContext, kind: ErrorKind, retry_in: float | None
) -> Failure:
    """It is logged too, so that error trackers see it."""
    if not context.unwanted:
        logger.error(
            "%s of run %s failed on attempt %d, and %s",
            context.node,
            context.run_id,
            context.attempt,
            "is discarded" if retry_in is None else "will be retried",
            exc_info=error,
            extra={"run_id": context.run_id, "node": context.node, "attempt": context.attempt},
        )
    return Failure(
        index=context.item_index or 0,
        attempt=context.attempt,
        kind=kind,
        type=type(error).__name__,
        message=without_url_passwords(_message(error)),
        exception=error,
        traceback=without_url_passwords("".join(traceback.format_exception(error))),
        details=_details(error),
        retry_in=retry_in,
    )


def _asked_delay(error: BaseException) -> float | None:
    """None also for a delay that makes no sense, which leaves it an ordinary failure."""
    try:
        return to_seconds(error.duration, "RetryAfter") if isinstance(error, RetryAfter) else None
    except BuildError:
        return None


def _is_retried(step: Step[Any], error: BaseException) -> bool:
    return step.retry_on is None or isinstance(error, step.retry_on)


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message cannot be shown)"


def _details(error: BaseException) -> str | None:
    try:
        return codec_for(Any).encode(error.details) if isinstance(error, Failed) else None
    except InvalidValue:
        logger.exception("The details of a failure are not JSON, so they are left out")
        return None


def _backoff(step: Step[Any], failures: int) -> float:
    try:
        return step.backoff_after(failures)
    except Exception:
        logger.exception("The backoff of step %r raised, so it is retried after a second", step.name)
        return 1.0

"""The application's callbacks."""

import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TypeVar

from fanflow.reports import Event
from fanflow.step_context import StepContext
from fanflow.store.effects import Notice

T = TypeVar("T")

logger = logging.getLogger("fanflow")


@dataclass(slots=True)
class Hooks:
    around_step: list[Callable[[StepContext], AbstractContextManager[Any]]] = field(default_factory=list)
    on_error: list[Callable[[Event, BaseException], Any]] = field(default_factory=list)
    on_event: list[Callable[[Event], Any]] = field(default_factory=list)

    def around(self, context: StepContext, call: Callable[[], T]) -> T:
        with ExitStack() as stack:
            for hook in self.around_step:
                stack.enter_context(hook(context))
            try:
                return call()
            except BaseException as error:
                swallowed = error
                raise
        # A hook cannot turn a failure into a success, since there is no output to record.
        raise swallowed

    def tell(self, notices: Iterable[Iterable[Notice]]) -> None:
        if not (self.on_event or self.on_error):
            return
        for event, error in chain.from_iterable(notices):
            for listener in self.on_event:
                self._call(listener, event)
            if error is not None:
                for handler in self.on_error:
                    self._call(handler, event, error)

    def _call(self, hook: Callable[..., Any], event: Event, *more: object) -> None:
        try:
            hook(event, *more)
        except Exception:
            logger.exception("The hook %r raised on %s", hook, event)

"""A step's `for_each` and `try_each`, with the overloads that match their inputs to its function."""

# The overloads go from narrow to wide on purpose.
# mypy: disable-error-code="overload-overlap"

from collections.abc import Callable
from typing import Any, Generic, Never, Unpack, overload

from fanflow.graph.call_types import A, B, C, D, E, F_co, Input, Items, R
from fanflow.graph.callee import Callee
from fanflow.graph.future import Future
from fanflow.graph.node_options import Method
from fanflow.graph.options import FanOutOptions, TryEachOptions
from fanflow.graph.outcome import Outcome


class StepFanOuts(Callee, Generic[F_co]):
    # For each count: a step that returns Any (which alone matches Never), an action, and any other step.
    @overload
    def for_each(
        self: "StepFanOuts[Callable[[A], Never]]", items: Items[A], /, **options: Unpack[FanOutOptions]
    ) -> Future[Any]: ...
    @overload
    def for_each(
        self: "StepFanOuts[Callable[[A], None]]", items: Items[A], /, **options: Unpack[FanOutOptions]
    ) -> Future[None]: ...
    @overload
    def for_each(
        self: "StepFanOuts[Callable[[A], R]]", items: Items[A], /, **options: Unpack[FanOutOptions]
    ) -> Future[list[R]]: ...
    @overload
    def for_each(
        self: "StepFanOuts[Callable[[A, B], Never]]",
        items: Items[A],
        b: Input[B],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[Any]: ...
    @overload
    def for_each(
        self: "StepFanOuts[Callable[[A, B], None]]",
        items: Items[A],
        b: Input[B],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[None]: ...
    @overload
    def for_each(
        self: "StepFanOuts[Callable[[A, B], R]]",
        items: Items[A],
        b: Input[B],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[list[R]]: ...
    @overload
    def for_each(
        self: "StepFanOuts[Callable[[A, B, C], Never]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[Any]: ...
    @overload
    def for_each(
        self: "StepFanOuts[Callable[[A, B, C], None]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[None]: ...
    @overload
    def for_each(
        self: "StepFanOuts[Callable[[A, B, C], R]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[list[R]]: ...
    @overload
    def for_each(
        self: "StepFanOuts[Callable[[A, B, C, D], Never]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        d: Input[D],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[Any]: ...
    @overload
    def for_each(
        self: "StepFanOuts[Callable[[A, B, C, D], None]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        d: Input[D],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[None]: ...
    @overload
    def for_each(
        self: "StepFanOuts[Callable[[A, B, C, D], R]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        d: Input[D],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[list[R]]: ...
    @overload
    def for_each(
        self: "StepFanOuts[Callable[[A, B, C, D, E], Never]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        d: Input[D],
        e: Input[E],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[Any]: ...
    @overload
    def for_each(
        self: "StepFanOuts[Callable[[A, B, C, D, E], None]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        d: Input[D],
        e: Input[E],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[None]: ...
    @overload
    def for_each(
        self: "StepFanOuts[Callable[[A, B, C, D, E], R]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        d: Input[D],
        e: Input[E],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[list[R]]: ...
    def for_each(self: Callee, /, *inputs: Any, **options: Any) -> Future[Any]:
        """Adds a fan-out that calls this step once per item. Further inputs are the same for every item."""
        return self._add(Method.FOR_EACH, inputs, options)

    @overload
    def try_each(
        self: "StepFanOuts[Callable[[A], R]]", items: Items[A], /, **options: Unpack[TryEachOptions]
    ) -> Future[list[Outcome[R]]]: ...
    @overload
    def try_each(
        self: "StepFanOuts[Callable[[A, B], R]]",
        items: Items[A],
        b: Input[B],
        /,
        **options: Unpack[TryEachOptions],
    ) -> Future[list[Outcome[R]]]: ...
    @overload
    def try_each(
        self: "StepFanOuts[Callable[[A, B, C], R]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        /,
        **options: Unpack[TryEachOptions],
    ) -> Future[list[Outcome[R]]]: ...
    @overload
    def try_each(
        self: "StepFanOuts[Callable[[A, B, C, D], R]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        d: Input[D],
        /,
        **options: Unpack[TryEachOptions],
    ) -> Future[list[Outcome[R]]]: ...
    @overload
    def try_each(
        self: "StepFanOuts[Callable[[A, B, C, D, E], R]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        d: Input[D],
        e: Input[E],
        /,
        **options: Unpack[TryEachOptions],
    ) -> Future[list[Outcome[R]]]: ...
    def try_each(self: Callee, /, *inputs: Any, **options: Any) -> Future[Any]:
        """As `for_each`, but tolerates failed items, and gives an `Outcome` for each item."""
        return self._add(Method.TRY_EACH, inputs, options)

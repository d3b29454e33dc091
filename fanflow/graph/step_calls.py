"""A step's `do` and `at_end`, with the overloads that match their inputs to its function."""

# The overloads go from narrow to wide on purpose.
# mypy: disable-error-code="overload-overlap"

from collections.abc import Callable
from typing import Any, Unpack, overload

from fanflow.graph.call_types import A, B, C, D, E, F_co, G, Input, R
from fanflow.graph.callee import Callee
from fanflow.graph.future import Future
from fanflow.graph.node_options import Method
from fanflow.graph.options import AtEndOptions, NodeOptions
from fanflow.graph.step_fan_outs import StepFanOuts


class StepCalls(StepFanOuts[F_co]):
    @overload
    def do(self: "StepCalls[Callable[[], R]]", /, **options: Unpack[NodeOptions]) -> Future[R]: ...
    @overload
    def do(
        self: "StepCalls[Callable[[A], R]]", a: Input[A], /, **options: Unpack[NodeOptions]
    ) -> Future[R]: ...
    @overload
    def do(
        self: "StepCalls[Callable[[A, B], R]]", a: Input[A], b: Input[B], /, **options: Unpack[NodeOptions]
    ) -> Future[R]: ...
    @overload
    def do(
        self: "StepCalls[Callable[[A, B, C], R]]",
        a: Input[A],
        b: Input[B],
        c: Input[C],
        /,
        **options: Unpack[NodeOptions],
    ) -> Future[R]: ...
    @overload
    def do(
        self: "StepCalls[Callable[[A, B, C, D], R]]",
        a: Input[A],
        b: Input[B],
        c: Input[C],
        d: Input[D],
        /,
        **options: Unpack[NodeOptions],
    ) -> Future[R]: ...
    @overload
    def do(
        self: "StepCalls[Callable[[A, B, C, D, E], R]]",
        a: Input[A],
        b: Input[B],
        c: Input[C],
        d: Input[D],
        e: Input[E],
        /,
        **options: Unpack[NodeOptions],
    ) -> Future[R]: ...
    @overload
    def do(
        self: "StepCalls[Callable[[A, B, C, D, E, G], R]]",
        a: Input[A],
        b: Input[B],
        c: Input[C],
        d: Input[D],
        e: Input[E],
        g: Input[G],
        /,
        **options: Unpack[NodeOptions],
    ) -> Future[R]: ...
    def do(self: Callee, /, *inputs: Any, **options: Any) -> Future[Any]:
        """Adds a node that calls this step once. Each input is a value or a future."""
        return self._add(Method.DO, inputs, options)

    @overload
    def at_end(self: "StepCalls[Callable[[], object]]", /, **options: Unpack[AtEndOptions]) -> None: ...
    @overload
    def at_end(
        self: "StepCalls[Callable[[A], object]]", a: Input[A], /, **options: Unpack[AtEndOptions]
    ) -> None: ...
    @overload
    def at_end(
        self: "StepCalls[Callable[[A, B], object]]",
        a: Input[A],
        b: Input[B],
        /,
        **options: Unpack[AtEndOptions],
    ) -> None: ...
    @overload
    def at_end(
        self: "StepCalls[Callable[[A, B, C], object]]",
        a: Input[A],
        b: Input[B],
        c: Input[C],
        /,
        **options: Unpack[AtEndOptions],
    ) -> None: ...
    @overload
    def at_end(
        self: "StepCalls[Callable[[A, B, C, D], object]]",
        a: Input[A],
        b: Input[B],
        c: Input[C],
        d: Input[D],
        /,
        **options: Unpack[AtEndOptions],
    ) -> None: ...
    @overload
    def at_end(
        self: "StepCalls[Callable[[A, B, C, D, E], object]]",
        a: Input[A],
        b: Input[B],
        c: Input[C],
        d: Input[D],
        e: Input[E],
        /,
        **options: Unpack[AtEndOptions],
    ) -> None: ...
    @overload
    def at_end(
        self: "StepCalls[Callable[[A, B, C, D, E, G], object]]",
        a: Input[A],
        b: Input[B],
        c: Input[C],
        d: Input[D],
        e: Input[E],
        g: Input[G],
        /,
        **options: Unpack[AtEndOptions],
    ) -> None: ...
    def at_end(self: Callee, /, *inputs: Any, **options: Any) -> None:
        """Adds a node that calls this step when the run ends in one of the ways in `on`: any, by default."""
        self._add(Method.AT_END, inputs, options)

"""`do` and `for_each`, with the overloads that let type checkers match inputs to a step's function.

Python's typing cannot map "a value or its future" over a parameter list, so each count is spelt out.
"""

# The overloads go from narrow to wide on purpose.
# mypy: disable-error-code="overload-overlap"

from collections.abc import Callable, Iterator
from typing import Any, Generic, Never, Protocol, TypeAlias, TypeVar, Unpack, overload

from fanflow.errors import BuildError
from fanflow.graph.future import Future, current_draft
from fanflow.graph.options import FanOutOptions, NodeOptions

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
G = TypeVar("G")
R = TypeVar("R")
A_co = TypeVar("A_co", covariant=True)
F_co = TypeVar("F_co", covariant=True)


class ItemList(Protocol[A_co]):
    """A list, tuple or range. `__contains__` rules out str and bytes, and `count` sets and mappings."""

    def __iter__(self) -> Iterator[A_co]: ...
    def __contains__(self, value: object, /) -> bool: ...
    @property
    def count(self) -> object: ...


Input: TypeAlias = A | Future[A]
Items: TypeAlias = ItemList[A] | Future[ItemList[A] | None]


class StepCalls(Generic[F_co]):
    name: str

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
    def do(self: Any, /, *inputs: Any, **options: Any) -> Future[Any]:
        """Adds a node that calls this step once. Each input is a value or a future."""
        return current_draft(f"{self.name}.do()").add(self, inputs, options, fan_out=False)

    # For each count: a step that returns Any (which alone matches Never), an action, and any other step.
    @overload
    def for_each(
        self: "StepCalls[Callable[[A], Never]]", items: Items[A], /, **options: Unpack[FanOutOptions]
    ) -> Future[Any]: ...
    @overload
    def for_each(
        self: "StepCalls[Callable[[A], None]]", items: Items[A], /, **options: Unpack[FanOutOptions]
    ) -> Future[None]: ...
    @overload
    def for_each(
        self: "StepCalls[Callable[[A], R]]", items: Items[A], /, **options: Unpack[FanOutOptions]
    ) -> Future[list[R]]: ...
    @overload
    def for_each(
        self: "StepCalls[Callable[[A, B], Never]]",
        items: Items[A],
        b: Input[B],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[Any]: ...
    @overload
    def for_each(
        self: "StepCalls[Callable[[A, B], None]]",
        items: Items[A],
        b: Input[B],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[None]: ...
    @overload
    def for_each(
        self: "StepCalls[Callable[[A, B], R]]",
        items: Items[A],
        b: Input[B],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[list[R]]: ...
    @overload
    def for_each(
        self: "StepCalls[Callable[[A, B, C], Never]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[Any]: ...
    @overload
    def for_each(
        self: "StepCalls[Callable[[A, B, C], None]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[None]: ...
    @overload
    def for_each(
        self: "StepCalls[Callable[[A, B, C], R]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[list[R]]: ...
    @overload
    def for_each(
        self: "StepCalls[Callable[[A, B, C, D], Never]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        d: Input[D],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[Any]: ...
    @overload
    def for_each(
        self: "StepCalls[Callable[[A, B, C, D], None]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        d: Input[D],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[None]: ...
    @overload
    def for_each(
        self: "StepCalls[Callable[[A, B, C, D], R]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        d: Input[D],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[list[R]]: ...
    @overload
    def for_each(
        self: "StepCalls[Callable[[A, B, C, D, E], Never]]",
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
        self: "StepCalls[Callable[[A, B, C, D, E], None]]",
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
        self: "StepCalls[Callable[[A, B, C, D, E], R]]",
        items: Items[A],
        b: Input[B],
        c: Input[C],
        d: Input[D],
        e: Input[E],
        /,
        **options: Unpack[FanOutOptions],
    ) -> Future[list[R]]: ...
    def for_each(self: Any, /, *inputs: Any, **options: Any) -> Future[Any]:
        """Adds a fan-out that calls this step once per item. Further inputs are the same for every item."""
        draft = current_draft(f"{self.name}.for_each()")
        if not inputs:
            raise BuildError(f"{self.name}.for_each() needs a list of items; pass it first, by position")
        return draft.add(self, inputs, options, fan_out=True)

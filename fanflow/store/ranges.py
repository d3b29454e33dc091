"""A set of item indexes, kept as runs so that a million unclaimed items take a few bytes."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Self

from pydantic_core import from_json, to_json


class Ranges:
    """Immutable. `bounds` holds sorted, disjoint and non-adjacent (start, stop) pairs."""

    __slots__ = ("bounds",)

    def __init__(self, bounds: Iterable[tuple[int, int]] = ()) -> None:
        self.bounds = tuple(bounds)

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(map(tuple, from_json(text)))

    def __str__(self) -> str:
        return to_json(self.bounds).decode()

    def __iter__(self) -> Iterator[range]:
        return (range(start, stop) for start, stop in self.bounds)

    def __len__(self) -> int:
        return sum(stop - start for start, stop in self.bounds)

    def __contains__(self, index: int) -> bool:
        after = bisect_right(self.bounds, index, key=lambda bound: bound[0])
        return after > 0 and index < self.bounds[after - 1][1]

    def plus(self, *added: range) -> "Ranges":
        merged: list[tuple[int, int]] = []
        for start, stop in sorted([*self.bounds, *((span.start, span.stop) for span in added if span)]):
            if merged and start <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
            else:
                merged.append((start, stop))
        return Ranges(merged)

    def minus(self, other: "Ranges") -> "Ranges":
        edges = sorted({edge for bound in self.bounds + other.bounds for edge in bound})
        kept = (range(start, stop) for start, stop in pairwise(edges) if start in self and start not in other)
        return Ranges().plus(*kept)

    def below(self, limit: int | None) -> "Ranges":
        if limit is None:
            return self
        return Ranges((start, min(stop, limit)) for start, stop in self.bounds if start < limit)

    def starting_at(self, limit: int) -> "Ranges":
        return Ranges((max(start, limit), stop) for start, stop in self.bounds if stop > limit)

    def lowest(self, count: int) -> "Ranges":
        taken = []
        for start, stop in self.bounds:
            if count <= 0:
                break
            taken.append((start, min(stop, start + count)))
            count -= stop - start
        return Ranges(taken)


def only(index: int) -> range:
    return range(index, index + 1)

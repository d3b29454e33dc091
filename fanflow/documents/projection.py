"""Cuts a context down to what an expression reads, so that its cost does not depend on the rest."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from fanflow.documents.paths import index_in

Wanted: TypeAlias = "dict[str, Wanted] | None"
"""The members that are read, or None for the whole value."""


def wanted_by(paths: Iterable[Sequence[str]]) -> Wanted:
    tails: dict[str, list[Sequence[str]]] = {}
    for path in paths:
        if not path:
            return None
        tails.setdefault(path[0], []).append(path[1:])
    return {key: wanted_by(rest) for key, rest in tails.items()}


def project(value: Any, wanted: Wanted, whole_arrays: bool) -> Any:
    if wanted is None:
        return value
    if isinstance(value, dict):
        return {
            key: project(value[key], below, whole_arrays) for key, below in wanted.items() if key in value
        }
    if whole_arrays or not isinstance(value, list):
        return value
    # The evaluator also takes "01" and "+1" for indexes, and those get the whole array.
    if any(str(index_in(key)) != key for key in wanted):
        return value
    # It reads a numeric key of an object as it does an index, and an object needs no padding.
    return {
        key: project(value[int(key)], below, False) for key, below in wanted.items() if int(key) < len(value)
    }

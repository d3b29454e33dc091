"""Dotted paths, and the context that they read and write."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Final

from fanflow.documents.errors import WriteError
from fanflow.documents.values import find_flaw, kind_of

ROOTS = ("data", "metadata", "temp_data")
MAX_PADDING = 100_000
"""The most nulls that one write may add, to reach indexes past the ends of arrays."""

ABSENT: Final[Any] = object()
_LONGEST_INDEX = 18


def index_in(segment: str) -> int | None:
    if not (segment.isascii() and segment.isdigit()):
        return None
    return int(segment) if len(segment) <= _LONGEST_INDEX else 10**_LONGEST_INDEX


def keys_of(path: str) -> list[str]:
    return [segment.removeprefix("#") for segment in path.split(".")]


def overlap(one: str, other: str) -> bool:
    return all(a == b for a, b in zip(keys_of(one), keys_of(other), strict=False))


def is_slot_name(name: object) -> bool:
    return isinstance(name, str) and "" not in name.split(".")


def read(value: Any, path: str, default: Any = None) -> Any:
    for segment in path.split("."):
        if (key := _existing_key(value, segment)) is None:
            return default
        value = value[key]
    return value


def _existing_key(container: Any, segment: str) -> Any:
    if isinstance(container, dict):
        return key if (key := segment.removeprefix("#")) in container else None
    if isinstance(container, list) and (index := index_in(segment)) is not None and index < len(container):
        return index
    return None


class Context:
    """Copies on write: it changes only containers that it made itself, so any number can share one base."""

    def __init__(self, base: dict[str, Any]) -> None:
        self.root = base
        """Valid until the next write. What is to be kept comes from `snapshot`."""
        self._own: dict[int, Any] = {}
        self._undo: list[Callable[[], object]] | None = None

    def snapshot(self) -> dict[str, Any]:
        self._own.clear()
        return self.root

    def write(self, path: str, value: Any) -> Any:
        """Returns what was there. A write that cannot land changes nothing."""
        segments = path.split(".")
        if flaw := find_flaw(value, len(segments)) if path else "has no path":
            raise WriteError(path, f"the value {flaw}")
        container, depth = self._descend(segments)
        segment, padding = segments[depth], 0
        if isinstance(container, list):
            if (index := index_in(segment)) is None:
                raise WriteError(path, f"{'.'.join(segments[:depth])} is an array, so it needs an index")
            padding = max(index - len(container), 0)
        key = _existing_key(container, segment)
        old = None if key is None else container[key]
        rest = segments[depth + 1 :]
        if rest and old is not None:
            raise WriteError(path, f"{'.'.join(segments[: depth + 1])} is {kind_of(old)}")
        if padding + sum(index_in(each) or 0 for each in rest) > MAX_PADDING:
            raise WriteError(path, f"it would add over {MAX_PADDING:,} nulls; write #123 for a numeric key")
        for each in reversed(rest):
            index = index_in(each)
            value = {each.removeprefix("#"): value} if index is None else [*[None] * index, value]
        undo: Callable[[], object]
        if key is not None:
            container[key] = value
            undo = partial(container.__setitem__, key, old)
        elif isinstance(container, list):
            undo = partial(container.__delitem__, slice(len(container), None))
            container += [*[None] * padding, value]
        else:
            container[segment.removeprefix("#")] = value
            undo = partial(container.pop, segment.removeprefix("#"))
        if self._undo is not None:
            self._undo.append(undo)
        return old

    def remove(self, path: str) -> Any:
        """Returns what was there, or ABSENT."""
        if read(self.root, path, ABSENT) is ABSENT:
            return ABSENT
        segments = path.split(".")
        container, _ = self._descend(segments)
        return container.pop(_existing_key(container, segments[-1]))

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Takes back the block's writes if one of them cannot land."""
        undos: list[Callable[[], object]] = []
        self._undo = undos
        try:
            yield
        except WriteError:
            for undo in reversed(undos):
                undo()
            raise
        finally:
            self._undo = None

    def _descend(self, segments: list[str]) -> tuple[Any, int]:
        """The last container on the way, made writable, and how many segments lead to it."""
        container = self.root = self._writable(self.root)
        for depth, segment in enumerate(segments[:-1]):
            key = _existing_key(container, segment)
            if key is None or not isinstance(container[key], dict | list):
                return container, depth
            container[key] = self._writable(container[key])
            container = container[key]
        return container, len(segments) - 1

    def _writable(self, container: Any) -> Any:
        if id(container) not in self._own:
            container = container.copy()
            self._own[id(container)] = container
        return container

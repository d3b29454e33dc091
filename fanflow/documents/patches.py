"""The difference between two JSON values that share what has not changed, as copy-on-write leaves them.

A patch is `[REPLACE, value]`, `[OBJECT, {key: patch}, removed keys]`, `[ARRAY, [[index, patch], ...]]` or
`[SPLICE, start, stop, members]`.
"""

from collections.abc import Iterable
from itertools import compress, count
from operator import is_not
from typing import Any

REPLACE, OBJECT, ARRAY, SPLICE = range(4)

_DEEPEST = 24
"""A patch nests up to three levels for each one of its value, and JSON parsers stop at 200."""


def difference(old: Any, new: Any, depth: int = 0) -> list[Any]:
    if depth == _DEEPEST:
        return [REPLACE, new]
    if isinstance(old, dict) and isinstance(new, dict):
        kept = list(filter(new.__contains__, old))
        if kept == list(new)[: len(kept)]:  # The order of keys shows in expressions, so it must survive.
            changed = {
                key: difference(old.get(key), value, depth + 1)
                for key, value in new.items()
                if old.get(key, old) is not value
            }
            return [OBJECT, changed, list(old.keys() - new.keys())]
    elif isinstance(old, list) and isinstance(new, list):
        if len(old) == len(new):
            return [ARRAY, [[at, difference(old[at], new[at], depth + 1)] for at in _differing(old, new)]]
        shorter = min(len(old), len(new))
        start = next(iter(_differing(old, new)), shorter)
        tail = min(next(iter(_differing(reversed(old), reversed(new))), shorter), shorter - start)
        return [SPLICE, start, len(old) - tail, new[start : len(new) - tail]]
    return [REPLACE, new]


def patched(old: Any, patch: list[Any]) -> Any:
    """Leaves `old` as it was."""
    kind, *parts = patch
    if kind == REPLACE:
        return parts[0]
    if kind == SPLICE:
        start, stop, members = parts
        return [*old[:start], *members, *old[stop:]]
    new = old.copy()
    if kind == ARRAY:
        for index, inner in parts[0]:
            new[index] = patched(old[index], inner)
    else:
        new.update({key: patched(old.get(key), inner) for key, inner in parts[0].items()})
        for key in parts[1]:
            del new[key]
    return new


def _differing(old: Iterable[Any], new: Iterable[Any]) -> Iterable[int]:
    return compress(count(), map(is_not, old, new))

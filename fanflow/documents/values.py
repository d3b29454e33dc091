"""JSON values: their text, and the limits that keep them storable."""

from math import isfinite
from typing import Any

from pydantic_core import from_json, to_json

MAX_DEPTH = 100
"""Of a document or a context. Records nest them a little deeper, and JSON parsers stop at 200."""


def dump(value: Any) -> str:
    return to_json(value).decode()


def parse(text: str | bytes) -> Any:
    return from_json(text, allow_inf_nan=False)


def copied(value: Any) -> Any:
    return from_json(to_json(value)) if isinstance(value, dict | list) else value


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else dump(value)


def one_line(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def kind_of(value: Any) -> str:
    kinds = {dict: "an object", list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
    return kinds.get(type(value), "a number")


def find_flaw(value: Any, depth: int = 0) -> str | None:
    """Why a value that sits `depth` levels down cannot be kept. It does not recurse, so any depth is safe."""
    level = [value]
    while level:
        if depth > MAX_DEPTH:
            return f"is nested more than {MAX_DEPTH} levels deep"
        below: list[Any] = []
        # By identity, or a value that holds itself twice would double at each level.
        for member in {id(member): member for member in level if type(member) not in (str, int)}.values():
            if isinstance(member, dict):
                below.extend(member.values())
            elif isinstance(member, list):
                below.extend(member)
            elif isinstance(member, float) and not isfinite(member):
                return f"holds {member}, which JSON has no number for"
        level, depth = below, depth + 1
    return None

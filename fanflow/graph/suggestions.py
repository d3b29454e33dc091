"""Advice on a misspelt name."""

import difflib
from collections.abc import Collection


def suggest(word: str, known: Collection[str]) -> str:
    """The end of an error about a word that is not among those known."""
    if closest := difflib.get_close_matches(word, known, n=1):
        return f"did you mean {closest[0]!r}?"
    return f"choose from {', '.join(sorted(known))}" if known else "there are none"

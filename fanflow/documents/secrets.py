"""Values that expressions may read, and that no record may show."""

import json
import threading
import traceback
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from fanflow.documents.values import as_text

_HIDDEN = "[secret]"


class Secrets:
    def __init__(self, store: Mapping[str, Any]) -> None:
        self._store = store
        self._spellings: frozenset[str] = frozenset()
        self._lock = threading.Lock()

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._store

    def reveal(self, name: str) -> Any:
        value = self._store[name]
        with self._lock:
            for text in {as_text(value), *_strings_in(value)} - {""}:
                self._spellings |= {text, repr(text)[1:-1], json.dumps(text)[1:-1], quote(text, safe="")}
        return value

    def scrub(self, text: str) -> str:
        """The text without any secret that this process has read, and fit to be stored."""
        for spelling in sorted(self._spellings, key=len, reverse=True):
            text = text.replace(spelling, _HIDDEN)
        return text.encode(errors="backslashreplace").decode()

    def show_in(self, error: BaseException) -> bool:
        text = "".join(traceback.format_exception(error)) if self._spellings else ""
        return any(spelling in text for spelling in self._spellings)


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(member)

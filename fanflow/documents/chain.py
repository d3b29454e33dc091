"""How a run of documents is stored: a chain of links, each the output of one interpreting step.

A link has its own stretch's records, and the change in the state since the link before. It has the whole
state only once the changes add up to its size, so stored bytes grow with the work done and no faster.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from uuid import uuid4

from fanflow.documents.patches import REPLACE, difference, patched
from fanflow.documents.state import Records, State
from fanflow.documents.values import dump, parse

_CACHED_CHARACTERS = 32 * 2**20
_CACHED_STATES = 256
_COST_OF_A_READ = 1024
"""In characters. It keeps the way back to a whole state short."""

ReadOutput = Callable[[str], str]


class Pointer(NamedTuple):
    node: str
    token: str
    """Tells a link from one that another attempt of the same node made and never stored."""


@dataclass(frozen=True)
class Loaded:
    pointer: Pointer
    state: State
    whole_size: int
    """Of the latest link that has the whole state."""
    patch_size: int
    """Of all the links since."""


class Chain:
    """Remembers the latest states, so that a process reads each link once. They are shared: change none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: OrderedDict[Pointer, Loaded] = OrderedDict()
        self._size = 0

    def add(self, node: str, before: Loaded | None, state: State, records: Records) -> tuple[Pointer, str]:
        """A pointer to a new link, and the text for `node` to give as its output."""
        pointer = Pointer(node, uuid4().hex)
        if before and before.patch_size < before.whole_size:
            patch = dump(difference(vars(before.state), vars(state)))
            sizes = before.whole_size, before.patch_size + max(len(patch), _COST_OF_A_READ)
        else:
            patch = dump([REPLACE, vars(state)])
            sizes = len(patch), 0
        self._remember(Loaded(pointer, state, *sizes), before)
        rest = dump({"before": before and before.pointer, "sizes": sizes, "records": vars(records)})
        return pointer, f'{{"patch":{patch},{rest[1:]}'

    def load(self, pointer: Pointer, read: ReadOutput) -> Loaded:
        if known := self._recent.get(pointer):
            return known
        links = []
        for link in _backwards(pointer, read):
            links.append((link["patch"], link["sizes"]))
            if link["patch"][0] == REPLACE or (known := self._recent.get(Pointer(*link["before"]))):
                break
        fields = vars(known.state) if known else {}
        for patch, _ in reversed(links):
            fields = patched(fields, patch)
        loaded = Loaded(pointer, State(**fields), *links[0][1])
        self._remember(loaded, known)
        return loaded

    def _remember(self, loaded: Loaded, replaces: Loaded | None) -> None:
        with self._lock:
            self._forget(loaded.pointer)
            if replaces:
                self._forget(replaces.pointer)
            self._recent[loaded.pointer] = loaded
            self._size += loaded.whole_size + loaded.patch_size
            while len(self._recent) > (1 if self._size > _CACHED_CHARACTERS else _CACHED_STATES):
                self._forget(next(iter(self._recent)))

    def forget(self, pointer: Pointer) -> None:
        with self._lock:
            self._forget(pointer)

    def _forget(self, pointer: Pointer) -> None:
        if gone := self._recent.pop(pointer, None):
            self._size -= gone.whole_size + gone.patch_size


def all_records(last: Pointer | None, read: ReadOutput, *later: Records) -> Records:
    stored = [Records(**link["records"]) for link in _backwards(last, read)]
    joined = Records()
    for records in (*reversed(stored), *later):
        joined.audit_trail += records.audit_trail
        joined.errors += records.errors
        joined.trace += records.trace
    return joined


def _backwards(pointer: Pointer | None, read: ReadOutput) -> Iterator[Any]:
    while pointer:
        link = parse(read(pointer.node))
        yield link
        pointer = link["before"] and Pointer(*link["before"])

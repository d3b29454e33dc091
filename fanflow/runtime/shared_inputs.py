"""The inputs that all of a node's items get, decoded no more often than it takes to keep them the same."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from fanflow.graph.codec import Codec
from fanflow.graph.fidelity import find_change
from fanflow.graph.references import resolve
from fanflow.graph.step import Step
from fanflow.store.database import Database
from fanflow.store.queries import streams
from fanflow.store.transitions.claiming import Inputs

_SMALL = 8_192
"""A mutable value of up to this many characters is decoded afresh for each call."""


class SharedInputs:
    """A larger one is reused, by calls that run in turn, for as long as handlers leave it as it was."""

    def __init__(
        self,
        database: Database,
        run_id: str,
        step: Step[Any],
        inputs: Inputs,
        *,
        fan_out: bool,
        in_turn: bool,
    ) -> None:
        self.reused: list[_Reused] = []
        self.suppliers: list[Callable[[], Any]] = []
        for position, reference in enumerate(inputs.references, int(fan_out)):
            codec = step.input_codecs[position]
            supplier: Callable[[], Any]
            if reference.get("stream"):
                supplier = partial(_Pages, database, run_id, reference["node"], codec)
            else:
                supplier = self._decoder(codec, resolve(reference, inputs.outputs), fan_out and in_turn)
            self.suppliers.append(partial(_iterator, supplier) if step.takes_iterator(position) else supplier)

    def were_changed(self) -> bool:
        """Whether a handler has changed a reused value, which is then not reused again."""
        changed = [each for each in self.reused if each.was_changed()]
        self.reused = [each for each in self.reused if each not in changed]
        return bool(changed)

    def _decoder(self, codec: Codec, text: str, may_reuse: bool) -> Callable[[], Any]:
        if codec.immutable:
            value = codec.decode(text)
            return lambda: value
        if may_reuse and len(text) > _SMALL:
            self.reused.append(_Reused(codec, text))
            return self.reused[-1].get
        return partial(codec.decode, text)


class _Reused:
    def __init__(self, codec: Codec, text: str) -> None:
        self._decode = partial(codec.decode, text)
        self._value, self._pristine = self._decode(), self._decode()
        self._changed = False

    def get(self) -> Any:
        return self._decode() if self._changed else self._value

    def was_changed(self) -> bool:
        # Equality is quick, but is false of NaN.
        self._changed = bool(self._value != self._pristine and find_change(self._pristine, self._value))
        return self._changed


class _Pages:
    """A list that is read a page at a time, each time that it is iterated."""

    def __init__(self, database: Database, run_id: str, node: str, codec: Codec) -> None:
        self._database, self._run_id, self._node = database, run_id, node
        self._codec = codec

    def __iter__(self) -> Iterator[Any]:
        cursor = 0
        while page := self._database.read(streams.page_of_list, self._run_id, self._node, cursor):
            text, cursor = page
            yield from self._codec.decode(text)


def _iterator(supplier: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    return iter(supplier())

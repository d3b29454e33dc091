"""The inputs that all of a node's items get, decoded no more often than it takes to keep them the same."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from fanflow.graph.codec import Codec
from fanflow.graph.fidelity import find_change
from fanflow.graph.references import resolve
from fanflow.store.transitions.rounds import Inputs

_SMALL = 8_192
"""A mutable value of up to this many characters is decoded afresh for each call."""


class SharedInputs:
    """A larger one is reused for as long as handlers leave it as it was."""

    def __init__(self, inputs: Inputs, codecs: Sequence[Codec]) -> None:
        self._inputs = inputs
        self._codecs = codecs
        self._reused: dict[int, Any] = {}
        self._pristine: dict[int, Any] = {}
        self._handlers_change_them = False
        self.count = len(inputs.references)

    def values(self) -> list[Any]:
        return [self._reused[n] if n in self._reused else self._decode(n) for n in range(self.count)]

    def were_changed(self) -> bool:
        """Whether a handler has changed a reused value. If so, none is reused from now on."""
        for n in [n for n in self._reused if not self._codecs[n].immutable]:
            if n not in self._pristine:
                self._pristine[n] = self._codecs[n].decode(self._texts[n])
            reused, pristine = self._reused[n], self._pristine[n]
            # Equality is quick, but is false of NaN.
            if reused != pristine and find_change(pristine, reused):
                self._handlers_change_them = True
                self._reused.clear()
                return True
        return False

    def _decode(self, n: int) -> Any:
        codec, text = self._codecs[n], self._texts[n]
        value = codec.decode(text)
        if codec.immutable or (len(text) > _SMALL and not self._handlers_change_them):
            self._reused[n] = value
        return value

    @cached_property
    def _texts(self) -> list[str]:
        return [resolve(reference, self._inputs.outputs) for reference in self._inputs.references]

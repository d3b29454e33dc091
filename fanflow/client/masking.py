"""A run's values as JSON that is fit to show to a person: pydantic's secrets are masked."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_json

from fanflow.client.stored_types import StoredTypes
from fanflow.errors import InvalidValue, RunNotCompleted, Withheld
from fanflow.graph.annotations import list_of
from fanflow.graph.codec import codec_for
from fanflow.graph.outcome import Outcome
from fanflow.graph.references import nodes_in
from fanflow.graph.registry import Registry
from fanflow.redaction import MASK
from fanflow.store import naming
from fanflow.store.queries import secrecy, sizes, values

if TYPE_CHECKING:
    from fanflow.client.run import Run


class MaskedValues:
    """Secrets are stored as their plain values, so only a step's annotations say where they are."""

    def __init__(self, run: "Run[Any]", read: Callable[..., Any], registry: Registry) -> None:
        self._run = run
        self._read = read
        self._registry = registry
        self._types = StoredTypes(registry)

    def input(self, node: str | None = None, *, longest: int | None = None) -> str:
        """What `run.input` gives. A text of more than `longest` characters is withheld."""
        if node is None:
            name, text = self._read(values.run_input, self._run.id)
            if workflow := self._registry.find_workflow(name):
                annotation, is_child = workflow.input_codec.annotation, self._run.status().parent_run
                return self._show(text, Any if is_child and _is_loose(annotation) else annotation, longest)
            if [status.step for status in self._run.steps(items=False)] != [name]:
                return self._show(text, Any, longest)
            node = name  # A job, whose one node has its input.
        if longest is not None and naming.split(node)[1] is None:
            _require_short(self._read(sizes.of_input, self._run.id, node), longest)
        text, found, index = self._read(values.node_input, self._run.id, node)
        one = self._types.of_input(found.spec.kind, found.step, found.version)
        if _is_loose(one):
            return self._show(text, Any, longest)
        is_list = found.spec.fan_out and index is None
        return self._show(text, list_of(one) if is_list else one, longest)

    def output(self, node: str | None = None, *, longest: int | None = None) -> str:
        """What `run.output_json` gives."""
        if node is None:
            return self._result(longest)
        text, found, index = self._read(values.output, self._run.id, node)
        target = (found.spec.kind, found.step, found.version)
        if self._types.of_node(*target, False, False) is Any:
            return self._show(text, Any, longest)
        whole = found.spec.fan_out and index is None
        return self._show(text, self._types.of_node(*target, whole, found.spec.tolerates), longest)

    def _result(self, longest: int | None) -> str:
        if longest is not None:
            _require_short(self._read(sizes.of_result, self._run.id), longest)
        if (result := self._read(values.result, self._run.id)) is None:
            raise RunNotCompleted(
                f"Run {self._run.id} has not ended, so it has no result yet. Wait for it first."
            )
        names = set(nodes_in(result.reference or {}))
        sources = [node for node in self._run.steps(items=False) if node.node in names]
        if any(
            self._types.of_node(node.kind, node.step, node.version, False, False) is Any for node in sources
        ):
            return self._show(result.text, Any, longest)
        return self._show(result.text, self._types.of_result(result.reference, sources), longest)

    def _show(self, text: str, annotation: Any, longest: int | None) -> str:
        if longest is not None:
            _require_short(len(text), longest)
        if text == "null" or not self._may_hold_secrets:
            return text
        if annotation is Any or annotation is object:
            raise Withheld(
                "Withheld: this run may hold secrets, and without the value's type they cannot be masked. "
                "Use --app module:flow, with steps that are annotated."
            )
        try:
            value = codec_for(annotation).decode(text)
        except InvalidValue:
            raise Withheld(
                "Withheld: the value no longer fits its annotation, so its secrets cannot be masked."
            ) from None
        return masked_json(value) or text

    @cached_property
    def _may_hold_secrets(self) -> bool:
        return bool(self._read(secrecy.may_hold_secrets, self._run.id))


def _is_loose(annotation: Any) -> bool:
    """Such as `list` or `dict[str, Any]`: an input like that takes another step's secrets as plain JSON."""
    parts = get_args(annotation)
    if get_origin(annotation) is Annotated:
        return _is_loose(parts[0])
    if parts:
        return any(map(_is_loose, parts))
    cls = get_origin(annotation) or annotation
    return cls in (Any, object, list, tuple, set, frozenset, dict, Iterable, Mapping, Sequence, Outcome)


def _require_short(size: int, longest: int) -> None:
    if size > longest:
        raise Withheld(f"Too long to show here, at {size / 1e6:,.1f} MB or more.")


def masked_json(value: Any) -> str | None:
    """None if it holds no secret. It goes by values, since a model's own serializer may reveal one."""
    found = False

    def plain(part: Any) -> Any:
        nonlocal found
        if isinstance(part, Secret | SecretStr | SecretBytes):
            found = True
            return MASK
        if isinstance(part, RootModel):
            return plain(part.root)
        if isinstance(part, BaseModel):
            return {name: plain(each) for name, each in part}
        if is_dataclass(part):
            return {field.name: plain(getattr(part, field.name)) for field in fields(part)}
        if isinstance(part, Mapping):
            return {str(plain(key)): plain(each) for key, each in part.items()}
        if isinstance(part, Iterable) and not isinstance(part, str | bytes) and hasattr(part, "__len__"):
            return [plain(each) for each in part]
        return part

    data = plain(value)
    return to_json(data, bytes_mode="base64", serialize_unknown=True).decode() if found else None

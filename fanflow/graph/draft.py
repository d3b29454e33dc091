"""A graph while its workflow function is adding to it."""

from collections.abc import Iterable
from types import NoneType
from typing import TYPE_CHECKING, Any, get_args

from fanflow.errors import BuildError, InvalidValue
from fanflow.graph.annotations import conflicts, describe, item_type, list_of
from fanflow.graph.codec import Codec, codec_for
from fanflow.graph.fidelity import find_unwritable
from fanflow.graph.future import Future
from fanflow.graph.options import (
    MAX_NAME_LENGTH,
    FanOutOptions,
    NodeOptions,
    check_choice,
    check_option_names,
    checked_integer,
    checked_name,
)
from fanflow.graph.plan import OnDepFailure, OnItemFailure, PlannedNode
from fanflow.graph.references import Reference, literal, nodes_in, output_of

if TYPE_CHECKING:
    from fanflow.graph.registry import Registry
    from fanflow.graph.step import Step

_ON_DEP_FAILURE = get_args(OnDepFailure)
_ON_ITEM_FAILURE = get_args(OnItemFailure)


class Draft:
    def __init__(self, registry: "Registry") -> None:
        self.nodes: dict[str, PlannedNode] = {}
        self.finished = False
        self._registry = registry
        self._last_number: dict[str, int] = {}

    def add(self, step: "Step[Any]", inputs: tuple[Any, ...], options: Any, *, fan_out: bool) -> Future[Any]:
        if options:
            _check_options(step, options, fan_out)
        step.signature.check_input_count(len(inputs))
        self._registry.require(step)
        output_type = step.output_codec.annotation
        references = tuple(
            self._items(step, value) if fan_out and position == 0 else self._input(step, position, value)
            for position, value in enumerate(inputs)
        )
        awaited = (*references, *self._after(options.get("after")))
        name = self._name(step, options.get("id"))
        self.nodes[name] = PlannedNode(
            name=name,
            step=step.name,
            version=step.version,
            queue=step.queue,
            priority=step.priority,
            timeout=step.timeout,
            retention=step.retention,
            max_reclaims=step.max_reclaims,
            is_action=step.is_action,
            inputs=references,
            dependencies=tuple({node: None for reference in awaited for node in nodes_in(reference)}),
            fan_out=fan_out,
            max_parallel=options.get("max_parallel"),
            on_dep_failure=options.get("on_dep_failure", "fail_run"),
            on_item_failure=options.get("on_item_failure", "cancel"),
        )
        if fan_out:
            output_type = NoneType if step.is_action else list_of(output_type)
        return Future(self, output_of(name), output_type, f"step {step.name!r}")

    def check_future(self, future: object, what: str) -> None:
        if not isinstance(future, Future):
            raise BuildError(
                f"{what} must be a future, not {type(future).__name__}; "
                "get one from do(), for_each() or gather(*futures)"
            )
        if future.draft is not self:
            raise BuildError(
                f"the future from {future.source} belongs to another build; "
                "make it in this workflow, and keep no future between calls"
            )

    def _input(self, step: "Step[Any]", position: int, value: Any) -> Reference:
        codec = step.input_codecs[position]
        if not isinstance(value, Future):
            return _encode_literal(step, position, codec, value)
        self.check_future(value, "an input")
        if any(conflicts(given, codec.annotation) for given in value.must_fit):
            raise _mismatch(step, position, f"{value.source} gives {describe(value.annotation)}")
        return value.reference

    def _items(self, step: "Step[Any]", items: Any) -> Reference:
        wanted = step.input_codecs[0].annotation
        if isinstance(items, list | tuple | range):
            return _encode_literal(step, 0, codec_for(list_of(wanted)), list(items))
        if not isinstance(items, Future):
            raise BuildError(
                f"{step.name}.for_each() needs a list, a tuple, a range or the future of a list, "
                f"not {type(items).__name__}; make a list of the items"
            )
        self.check_future(items, "the items")
        if item_type(items.annotation) is None:
            raise BuildError(
                f"{step.name}.for_each() needs a list of {describe(wanted)}, but {items.source} gives "
                f"{describe(items.annotation)}; return a list there, or pick one out with field()"
            )
        if any(conflicts(item_type(given), wanted) for given in items.must_fit):
            raise _mismatch(step, 0, f"{items.source} gives {describe(items.annotation)} as the items")
        return items.reference

    def _after(self, after: Any) -> list[Reference]:
        if after is None:
            return []
        futures = list(after) if isinstance(after, Iterable) and not isinstance(after, Future) else [after]
        for future in futures:
            self.check_future(future, "after")
        return [future.reference for future in futures]

    def _name(self, step: "Step[Any]", explicit: object) -> str:
        if explicit is not None:
            name = checked_name(explicit, "a node's id")
            if name in self.nodes:
                raise BuildError(f"the id {name!r} is taken by an earlier node; choose another")
            return name
        name = step.name
        while name in self.nodes:
            number = self._last_number[step.name] = self._last_number.get(step.name, 1) + 1
            suffix = f"-{number}"
            name = step.name[: MAX_NAME_LENGTH - len(suffix)] + suffix
        return name


def _check_options(step: "Step[Any]", options: dict[str, Any], fan_out: bool) -> None:
    call = f"{step.name}.{'for_each' if fan_out else 'do'}()"
    if "max_wait" in options:
        raise BuildError(f"max_wait is only for wait nodes, not for {call}; use @step(timeout=...)")
    known = (FanOutOptions if fan_out else NodeOptions).__optional_keys__
    for option in options.keys() - known:
        if option in step.signature.input_names:
            raise BuildError(f"{call} takes inputs by position; pass {option!r} without its name")
    check_option_names(options, known, call)
    if options.get("max_parallel") is not None:
        checked_integer(options["max_parallel"], f"max_parallel of {call}", 1)
    for option, choices in (("on_dep_failure", _ON_DEP_FAILURE), ("on_item_failure", _ON_ITEM_FAILURE)):
        if option in options:
            check_choice(options[option], f"{option} of {call}", choices)


def _name_input(step: "Step[Any]", position: int) -> str:
    return f"input {step.signature.input_names[position]!r} of step {step.name!r}"


def _mismatch(step: "Step[Any]", position: int, given: str) -> BuildError:
    wanted = describe(step.input_codecs[position].annotation)
    return BuildError(f"{_name_input(step, position)} is {wanted}, but {given}; make the annotations agree")


def _encode_literal(step: "Step[Any]", position: int, codec: Codec, value: Any) -> Reference:
    try:
        return literal(codec.encode(value))
    except InvalidValue as error:
        flaw = find_unwritable(value)
        if flaw and isinstance(flaw.culprit, Future):
            raise BuildError(
                f"{_name_input(step, position)} has the future from {flaw.culprit.source} inside a value; "
                "use gather(*futures) for a list, or pass each future as an input of its own"
            ) from None
        raise BuildError(f"{_name_input(step, position)} is {error}") from None

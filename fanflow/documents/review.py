"""The second check of a document, against what the application declares."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fanflow.documents import shape
from fanflow.documents.errors import EvaluationError, Issue
from fanflow.documents.expressions import Logic
from fanflow.documents.handlers import Handler
from fanflow.documents.shape import Document, Group, Task
from fanflow.documents.sites import Site, sites_in
from fanflow.graph.suggestions import suggest


@dataclass(frozen=True)
class Review:
    """What is None is not known, and so is not checked."""

    logic: Logic
    handlers: Mapping[str, Handler] | None
    connectors: Mapping[str, object] | None
    knows_secrets: bool

    def issues_of(self, document: Document) -> Iterator[Issue]:
        steps = document.steps()
        for position, step in enumerate(steps):
            if isinstance(step, Task):
                yield from self._function(step)
                yield from self._null_mappings(step)
                if step.function.name in ("validation", "validate"):
                    yield from _unguarded(step, steps[position + 1 :])
            elif step.continue_on_error:
                advice = "continue_on_error does nothing on a group; put it on the tasks"
                yield Issue("GROUP_CONTINUE_ON_ERROR", "continue_on_error", step.id, advice)
        for site in sites_in(document):
            yield from self._expression(site)

    def _function(self, task: Task) -> Iterator[Issue]:
        name, given = task.function.name, task.function.input
        if name in shape.BUILT_IN_INPUTS:
            return
        handler = None if self.handlers is None else self.handlers.get(name)
        if self.handlers is not None and handler is None:
            advice = suggest(name, [*self.handlers, *shape.BUILT_IN_INPUTS])
            message = f"no handler is named {name!r}, in handlers= or --handlers; {advice}"
            yield Issue("UNKNOWN_FUNCTION", "function.name", task.id, message)
        if isinstance(given, shape.ConnectorInput):
            connector = given.connector
            if (
                self.connectors is not None
                and isinstance(connector, str)
                and connector not in self.connectors
            ):
                message = f"connectors= has no {connector!r}; {suggest(connector, self.connectors)}"
                yield Issue("UNKNOWN_CONNECTOR", "function.input.connector", task.id, message)
        else:
            declared = handler.expressions if handler else ()
            for key, source in given.items() if isinstance(given, dict) else ():
                site = Site(task.id, f"function.input.{key}", source, False)
                yield from self._expression(site) if key in declared else self._secrets(site)
        try:
            if handler:
                handler.read_input(shape.input_as_written(task))
        except ValueError as error:
            yield Issue("INPUT_PARSE", "function.input", task.id, f"{name} refuses its input: {error}")

    def _null_mappings(self, task: Task) -> Iterator[Issue]:
        for index, mapping in enumerate(task.function.input.mappings if task.function.name == "map" else ()):
            if not mapping.unset and mapping.on_null == "skip" and self._is_always_null(mapping.logic):
                advice = 'this is always null, so it writes nothing; to remove the path, use "unset": true'
                yield Issue("NULL_MAPPING", f"function.input.mappings[{index}].logic", task.id, advice)

    def _is_always_null(self, source: Any) -> bool:
        try:
            expression = self.logic.compile(source)
            return expression.is_constant and expression.evaluate({}) is None
        except EvaluationError:
            return False

    def _expression(self, site: Site) -> Iterator[Issue]:
        try:
            self.logic.compile(site.source)
        except EvaluationError as error:
            path = "function.input" if site.path.startswith("function.") else site.path
            yield Issue("TEMPLATE_COMPILE", path, site.step_id, f"{site.path}: {error}")
        yield from self._secrets(site)
        for path, template in _objects(site.source, site.path):
            for key in template:
                if not key.startswith("$"):
                    continue
                if key[1:] in template and not key.startswith("$$"):
                    message = f"{key!r} and {key[1:]!r} both give the key {key[1:]!r}; remove one"
                    yield Issue("DUPLICATE_TEMPLATE_KEY", path, site.step_id, message)
                else:
                    advice = f"{key!r} gives the key {key[1:]!r}; write {'$' + key!r} to keep the $"
                    yield Issue("ESCAPED_TEMPLATE_KEY", f"{path}.{key}", site.step_id, advice)

    def _secrets(self, site: Site) -> Iterator[Issue]:
        for path, call in _objects(site.source, site.path):
            if self.logic.operator_of(call) != "secret":
                continue
            name = call["secret"]
            name = name[0] if isinstance(name, list) and len(name) == 1 else name
            if not isinstance(name, str):
                yield Issue("UNKNOWN_SECRET", path, site.step_id, "a secret's name must be a literal string")
            elif self.knows_secrets and name not in self.logic.secrets:
                message = f'secrets= has no {name!r}; declare it, or write "$secret" for a plain key'
                yield Issue("UNKNOWN_SECRET", path, site.step_id, message)
            if site.is_recorded:
                message = "this result is recorded, so it cannot use a secret; use it in a handler's input"
                yield Issue("SECRET_IN_MESSAGE_WRITE", path, site.step_id, message)


def _unguarded(task: Task, later: list[Task | Group]) -> Iterator[Issue]:
    if task.halt_on == "never" and not task.terminal and later and later[0].condition is True:
        advice = f'{later[0].id!r} runs even if a rule fails; add "halt_on": "failure", or a condition'
        yield Issue("UNGUARDED_VALIDATION", "halt_on", task.id, advice)


def _objects(value: Any, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict):
        yield path, value
        for key, member in value.items():
            yield from _objects(member, f"{path}.{key}")
    elif isinstance(value, list):
        for index, member in enumerate(value):
            yield from _objects(member, f"{path}[{index}]")

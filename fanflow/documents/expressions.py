"""JSONLogic in templating mode, evaluated by datalogic."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from datalogic_py import DataLogicError, Engine

from fanflow.documents.errors import EvaluationError
from fanflow.documents.projection import project, wanted_by
from fanflow.documents.secrets import Secrets
from fanflow.documents.values import MAX_DEPTH, as_text, dump, parse

FAMILIES = ("ExtString", "ExtArray", "ExtObject", "ExtMath", "ExtControl", "ErrorHandling", "DateTime")
MAX_RESULT_LENGTH = 64 * 2**20
MAX_OPERATIONS = 20_000_000
"""The evaluator frees nothing until it ends, so this also holds back a `reduce` that keeps copying."""

_canonical = json.JSONEncoder(sort_keys=True, allow_nan=False, ensure_ascii=False).encode


class Logic:
    """Compiles each expression once."""

    def __init__(self, families: Sequence[str], secrets: Secrets) -> None:
        self.secrets = secrets
        self.engine = Engine(
            templating=True,
            template_key_escape="$",
            families=list(families),
            config={"ops_budget": MAX_OPERATIONS},
            custom_operators={"secret": lambda arguments: dump(secrets.reveal(parse(arguments)[0]))},
        )
        operators = [
            (name, each) for each in self.engine.operators() for name in (each["name"], *each["aliases"])
        ]
        self.operators = {"secret", *(name for name, _ in operators)}
        self.scoping = {name for name, each in operators if each["scoped_arg"] is not None}
        self._from_text = lru_cache(maxsize=1024)(lambda text: Expression(self, text))
        self._kept: dict[int, tuple[Any, Expression]] = {}

    def compile(self, source: Any) -> "Expression":
        if kept := self._kept.get(id(source)):
            return kept[1]
        try:
            return self._from_text(_canonical(source))
        except (DataLogicError, TypeError, ValueError) as error:
            raise EvaluationError(f"the expression cannot be compiled: {error}") from None

    def keep(self, source: Any) -> None:
        """For a part of a document, which never changes and so can be known by its identity."""
        self._kept[id(source)] = source, self.compile(source)

    def evaluate(self, source: Any, context: dict[str, Any]) -> Any:
        if source is None or isinstance(source, str | bool):
            return source
        return self.compile(source).evaluate(context)

    def text(self, source: Any, context: dict[str, Any]) -> str:
        return as_text(self.evaluate(source, context))

    def operator_of(self, source: Any) -> str | None:
        is_call = isinstance(source, dict) and len(source) == 1 and source.keys() <= self.operators
        return next(iter(source)) if is_call else None


class Expression:
    def __init__(self, logic: Logic, text: str) -> None:
        self._rule = logic.engine.compile(text)
        facts = self._rule.facts()
        self._reads_secret = bool(facts["custom_operators"])
        self._whole_arrays = "exists" in facts["operators"]  # It alone tells an index from a numeric key.
        self.is_constant = facts["deterministic"] and not facts["reads_data"]
        self._lookups: list[tuple[str, Expression]] = []
        if facts["computed_reads"]:
            facts = logic.engine.compile(_canonical(self._set_aside_lookups(logic, parse(text)))).facts()
        self._reads = [[]] if facts["computed_reads"] else [path[:MAX_DEPTH] for path in facts["reads"]]
        self._wanted = wanted_by(self._reads)

    def evaluate(self, context: dict[str, Any]) -> Any:
        wanted = self._wanted
        if self._lookups and wanted is not None:
            wanted = wanted_by([*self._reads, *(path[:MAX_DEPTH] for path in self._looked_up(context))])
        try:
            result = self._rule.evaluate_str(dump(project(context, wanted, self._whole_arrays)))
            if len(result) > MAX_RESULT_LENGTH:
                raise EvaluationError(f"the result is over {MAX_RESULT_LENGTH:,} characters of JSON")
            return parse(result)
        except (DataLogicError, ValueError) as error:
            # The evaluator quotes values, and a changed secret cannot be found in its words.
            reason = (
                "it reads a secret, so the reason is withheld" if self._reads_secret else f"{error!s:.500}"
            )
            raise EvaluationError(f"the expression cannot be evaluated: {reason}") from None

    def _set_aside_lookups(self, logic: Logic, source: Any) -> Any:
        """The rule without those reads whose paths can be worked out before it is evaluated."""
        if isinstance(source, list):
            return [self._set_aside_lookups(logic, member) for member in source]
        operator = logic.operator_of(source)
        if not isinstance(source, dict) or operator in logic.scoping:
            return source
        rest = {key: self._set_aside_lookups(logic, member) for key, member in source.items()}
        if operator not in ("var", "val"):
            return rest
        arguments = source[operator] if isinstance(source[operator], list) else [source[operator]]
        path = arguments[:1] if operator == "var" else arguments
        if not any(isinstance(part, dict) for part in path):
            return rest
        self._lookups.append((operator, logic.compile(path)))
        # Still a read, so that the compiler folds nothing around it away.
        return {"var": ["unread", [rest[operator]]]}

    def _looked_up(self, context: dict[str, Any]) -> Iterator[list[str]]:
        for operator, path in self._lookups:
            try:
                parts = path.evaluate(context)
            except EvaluationError:
                continue  # The rule fails there too, or never gets there.
            if not all(type(part) in (str, int) and part != "" for part in parts):
                yield []
                continue
            segments = [str(part) for part in parts]
            yield ".".join(segments).split(".")
            if operator == "val":
                yield segments

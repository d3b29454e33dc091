"""Rewrites a pydantic schema so that its JSON loses nothing, whatever the models' own settings.

A model's JSON is made for an API: secrets are masked, NaN is null, bytes must be UTF-8, fields are renamed or
left out. Between steps it has to carry the value whole.
"""

from typing import Any

from pydantic_core import CoreConfig

WIRE_CONFIG = CoreConfig(
    ser_json_bytes="base64",
    val_json_bytes="base64",
    ser_json_inf_nan="constants",
    ser_json_timedelta="iso8601",
    ser_json_temporal="iso8601",
    validate_by_alias=True,
    loc_by_alias=False,
)

_NOT_SCHEMAS = frozenset({"config", "custom_error_context", "default", "expected", "members", "metadata"})
_HIDING_KEYS = ("serialization_alias", "serialization_exclude", "serialization_exclude_if")
_CLASSES = frozenset({"model", "dataclass"})
_IMMUTABLE = frozenset(
    {"none", "bool", "int", "float", "complex", "decimal", "str", "bytes", "uuid", "literal", "enum"}
    | {"date", "time", "datetime", "timedelta", "tuple", "frozenset"}
    | {"nullable", "union", "tagged-union", "default", "definitions", "definition-ref"}
    | {"model-fields", "model-field", "dataclass-args", "dataclass-field", "computed-field"}
)


class WireSchema:
    def __init__(self, schema: Any) -> None:
        self.immutable = True
        self.has_classes = False
        """Whether there is a model or a dataclass anywhere in it."""
        self.has_functions = False
        self.has_secrets = False
        self.schema = self._rewrite(schema)

    def _rewrite(self, node: Any) -> Any:
        if type(node) in (list, tuple):
            return type(node)(map(self._rewrite, node))
        if not isinstance(node, dict):
            return node
        if not isinstance(node.get("type"), str):  # Fields or choices, by name.
            return {key: self._rewrite(value) for key, value in node.items()}
        node = {key: value if key in _NOT_SCHEMAS else self._rewrite(value) for key, value in node.items()}
        self._take_note(node)
        if node["type"] in _CLASSES or "config" in node:
            node["config"] = {**node.get("config", {}), **WIRE_CONFIG}
        if node["type"] == "generator":  # Iterable[X] would be validated lazily, and could be read only once.
            node = {key: node[key] for key in ("items_schema", "ref") if key in node} | {"type": "list"}
        if node["type"] in ("model-fields", "typed-dict"):
            for name, field in node["fields"].items():
                _store_by_name(name, field)
        elif node["type"] == "dataclass-field":
            _store_by_name(node["name"], node)
        if _masks_secret(node.get("serialization", {}).get("function")):
            self.has_secrets = True
            node["serialization"] = {"type": "function-plain", "function": _reveal}
        return node

    def _take_note(self, node: dict[str, Any]) -> None:
        kind = node["type"]
        self.has_classes |= kind in _CLASSES
        self.has_functions |= kind.startswith("function")
        self.immutable &= _is_frozen(node) if kind in _CLASSES else kind in _IMMUTABLE


def _store_by_name(name: str, field: dict[str, Any]) -> None:
    for key in _HIDING_KEYS:
        field.pop(key, None)
    if alias := field.get("validation_alias"):  # Still read, second, for JSON that a person wrote.
        paths = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
        field["validation_alias"] = [[name], *paths]


def _is_frozen(node: dict[str, Any]) -> bool:
    is_open = node.get("config", {}).get("extra_fields_behavior") == "allow"
    cls = node["cls"]
    frozen = (
        getattr(cls, "model_config", {}).get("frozen")
        if node["type"] == "model"
        else cls.__dataclass_params__.frozen
    )
    # Both hooks can attach attributes that the schema does not show.
    return bool(frozen) and not (is_open or node.get("post_init") or node.get("custom_init"))


def _masks_secret(function: Any) -> bool:
    return getattr(function, "__module__", "") == "pydantic.types" and "secret" in function.__name__


def _reveal(secret: Any) -> Any:
    return secret.get_secret_value() if hasattr(secret, "get_secret_value") else secret

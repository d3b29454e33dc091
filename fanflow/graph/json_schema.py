"""The JSON Schema of what a codec reads, for checking a value where the application's code is absent."""

from collections.abc import Iterable
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue


class WireJsonSchema(GenerateJsonSchema):
    """Fields go by their own names, and by their aliases too."""

    def __init__(self) -> None:
        super().__init__(by_alias=False)

    def emit_warning(self, kind: Any, detail: str) -> None:
        """They concern defaults and choices that are left out, which a check can do without."""

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        return {}

    def model_fields_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_aliases(super().model_fields_schema(schema), schema["fields"].items())

    def typed_dict_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_aliases(super().typed_dict_schema(schema), schema["fields"].items())

    def dataclass_args_schema(self, schema: Any) -> JsonSchemaValue:
        fields = [(field["name"], field) for field in schema["fields"]]
        return _with_aliases(super().dataclass_args_schema(schema), fields)


def _with_aliases(schema: JsonSchemaValue, fields: Iterable[tuple[str, Any]]) -> JsonSchemaValue:
    properties = schema.get("properties", {})
    for name, field in fields:
        paths = field.get("validation_alias")
        if not paths or name not in properties:
            continue
        for path in paths:
            properties.setdefault(path[0], properties[name] if len(path) == 1 else {})
        if name in schema.get("required", ()):
            schema["required"].remove(name)
            schema.setdefault("allOf", []).append({"anyOf": [{"required": [path[0]]} for path in paths]})
    return schema

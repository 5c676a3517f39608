"""The subsets of JSON schema to which providers will hold a model."""

from typing import Any

from bareloop.clients.wires.data import Json

_SHARED = {"type", "description", "title", "enum", "const", "format", "pattern", "required"}
_BOUNDS = {"minItems", "maxItems", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class _Unfit(Exception):
    pass


def openai_format(schema: Json) -> Json:
    """Strict if the schema can be made so. An optional field becomes one that may be null."""
    try:
        return {"name": "answer", "schema": _closed(schema, openai=True), "strict": True}
    except _Unfit:
        return {"name": "answer", "schema": schema, "strict": False}


def anthropic_schema(schema: Json) -> Json | None:
    """None if it has free-form or recursive parts: Anthropic has no lenient mode."""
    try:
        return _closed(schema, openai=False)
    except _Unfit:
        return None


def _closed(schema: Any, *, openai: bool) -> Json:
    if not isinstance(schema, dict) or ("$ref" in schema and not openai):
        raise _Unfit
    if "$ref" in schema:
        return {"$ref": schema["$ref"]}  # Nothing may stand beside it.
    closed: Json = {}
    for key, value in schema.items():
        if key in ("properties", "$defs"):
            closed[key] = {name: _closed(each, openai=openai) for name, each in value.items()}
        elif key == "anyOf":
            closed[key] = [_closed(each, openai=openai) for each in value]
        elif key == "items":
            closed[key] = _closed(value, openai=openai)
        elif key in _SHARED or (key in _BOUNDS and openai):
            closed[key] = value
        elif key in _BOUNDS:  # Still told to the model, and checked when the answer is parsed.
            closed["description"] = f"{closed.get('description', '')} ({key}: {value})".strip()
        elif key != "default" and (key, value) != ("additionalProperties", False):
            raise _Unfit
    if "type" not in closed and "anyOf" not in closed:
        kinds = [_TYPES.get(type(each)) for each in closed.get("enum", ())]
        if not kinds or None in kinds:
            raise _Unfit
        if openai:  # Anthropic refuses an enum beside a list of types.
            closed["type"] = list(dict.fromkeys(kinds))
    if closed.get("type") == "object":
        if "properties" not in closed:
            raise _Unfit
        closed["additionalProperties"] = False
        if openai:
            _require_all(closed)
    return closed


def _require_all(schema: Json) -> None:
    null = {"type": "null"}
    properties = schema["properties"]
    for name, each in properties.items():
        if name not in schema.get("required", ()) and null not in each.get("anyOf", ()):
            properties[name] = {"anyOf": [each, null]}
    schema["required"] = list(properties)

"""The subsets of JSON schema that providers take, and those to which they will hold a model."""

import graphlib
from collections.abc import Iterator
from typing import Any

from attrs import evolve

from bareloop.clients.wires.data import Json, dumps
from bareloop.protocols import ToolSpec

_SHARED = {"type", "description", "title", "enum", "const", "pattern", "required"}
_BOUNDS = {"minItems", "maxItems", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
# Where one of these cannot be enforced, the model is told of it in words.
_TOLD = {*_BOUNDS, "format", "minLength", "maxLength", "multipleOf", "uniqueItems", "examples"}
_IGNORED = {"default", "$schema", "$comment", "deprecated"}
_FORMATS = ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"]
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_UNIONS = {"anyOf": "at least one", "oneOf": "exactly one", "allOf": "all"}

# OpenAI's limits on one strict schema.
_MAX_DEPTH, _MAX_PROPERTIES, _MAX_ENUM_VALUES = 10, 5000, 1000


class _Unfit(Exception):
    pass


def parameters_of(spec: ToolSpec) -> Json:
    # OpenAI refuses an object schema without `properties`.
    return {"type": "object", "properties": {}, **spec.parameters}


def openai_format(schema: Json) -> Json:
    strict = _openai_schema(schema)
    return {"name": "answer", "schema": strict or schema, "strict": bool(strict)}


def openai_parameters(spec: ToolSpec) -> Json | None:
    return _openai_schema(parameters_of(spec))


def _openai_schema(schema: Json) -> Json | None:
    """Strict, if the schema can be made so. An optional field becomes one that may be null."""
    try:
        closed = _closed(schema, openai=True)
    except _Unfit:
        return None
    nodes = list(_nodes(closed))
    fits = (
        "anyOf" not in closed
        and max(depth for _, depth in nodes) <= _MAX_DEPTH
        and sum(len(node.get("properties", ())) for node, _ in nodes) <= _MAX_PROPERTIES
        and sum(len(node.get("enum", ())) for node, _ in nodes) <= _MAX_ENUM_VALUES
    )
    return closed if fits else None


def anthropic_schema(schema: Json) -> Json | None:
    """None if it has free-form or recursive parts: Anthropic has no lenient mode."""
    try:
        closed = _closed(schema, openai=False)
    except _Unfit:
        return None
    named = {"#": closed} | {f"#/$defs/{n}": each for n, each in closed.get("$defs", {}).items()}
    refs = {n: {x["$ref"] for x, _ in _nodes(each) if "$ref" in x} for n, each in named.items()}
    try:
        graphlib.TopologicalSorter(refs).prepare()
    except graphlib.CycleError:
        return None
    return closed if refs["#"] <= named.keys() else None


def complexity(closed: Json) -> tuple[int, int]:
    """Its optional parameters and those of union type, which Anthropic limits."""
    optional = unions = 0
    for node, _ in _nodes(closed):
        for name, each in node.get("properties", {}).items():
            optional += name not in node.get("required", ())
            unions += "anyOf" in each or isinstance(each.get("type"), list)
    return optional, unions


def _nodes(closed: Json, depth: int = 0) -> Iterator[tuple[Json, int]]:
    """Each schema in it, and how many objects deep that is."""
    depth += "properties" in closed
    yield closed, depth
    items = [closed["items"]] if "items" in closed else []
    for each in *closed.get("properties", {}).values(), *closed.get("anyOf", ()), *items:
        yield from _nodes(each, depth)
    for each in closed.get("$defs", {}).values():
        yield from _nodes(each)


def _closed(schema: Any, *, openai: bool) -> Json:
    if not isinstance(schema, dict):
        raise _Unfit
    if "$ref" in schema:
        if "$defs" in schema or not isinstance(schema["$ref"], str):
            raise _Unfit
        return {"$ref": schema["$ref"]}  # Nothing may stand beside it.
    closed: Json = {}
    told: list[str] = []
    for key, value in schema.items():
        if key in ("properties", "$defs") and isinstance(value, dict):
            closed[key] = {name: _closed(each, openai=openai) for name, each in value.items()}
        elif key == "anyOf" and isinstance(value, list):
            closed[key] = [_closed(each, openai=openai) for each in value]
        elif key == "items":
            closed[key] = _closed(value, openai=openai)
        elif key in ("required", "enum") and not isinstance(value, list):
            raise _Unfit
        elif (
            key in _SHARED or (key in _BOUNDS and openai) or (key == "format" and value in _FORMATS)
        ):
            closed[key] = value
        elif key in _TOLD:
            told.append(f"({key}: {value})")
        elif key not in _IGNORED and (key, value) != ("additionalProperties", False):
            raise _Unfit
    if told:
        closed["description"] = f"{closed.get('description', '')} {' '.join(told)}".strip()
    if "type" not in closed and "anyOf" not in closed:
        allowed = [closed["const"]] if "const" in closed else closed.get("enum", ())
        kinds = [_TYPES.get(type(each)) for each in allowed]
        if not kinds or None in kinds:
            raise _Unfit
        if openai:  # Anthropic refuses an enum beside a list of types.
            closed["type"] = list(dict.fromkeys(kinds))
    types = closed["type"] if isinstance(closed.get("type"), list) else [closed.get("type")]
    if "array" in types and "items" not in closed:
        raise _Unfit
    if "object" in types:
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


def without_root_union(spec: ToolSpec) -> ToolSpec:
    """Anthropic refuses one, so its branches become one object, and the description explains."""
    root = spec.parameters
    unions = [key for key in _UNIONS if key in root]
    if not unions:
        return spec
    options, required = _merged(root, root, ())
    schema = {key: value for key, value in root.items() if key not in _UNIONS}
    schema["properties"] = {n: x[0] if len(x) == 1 else {"anyOf": x} for n, x in options.items()}
    schema["required"] = required
    rules = [f"The arguments must fit {_UNIONS[key]} of: {dumps(root[key])}" for key in unions]
    return evolve(
        spec, description="\n".join([spec.description, *rules]).strip(), parameters=schema
    )


def _merged(
    schema: Any, root: Json, seen: tuple[str, ...]
) -> tuple[dict[str, list[Any]], list[str]]:
    """What each property may be in any branch, and the names that no branch does without."""
    if not isinstance(schema, dict):
        return {}, []
    own = schema.get("properties") or {}
    options = {name: [each] for name, each in own.items()}
    required = list(schema.get("required") or ())
    groups = {key: schema[key] for key in _UNIONS if isinstance(schema.get(key), list)}
    if isinstance(ref := schema.get("$ref"), str) and ref not in seen:
        groups["$ref"], seen = [_target(ref, root)], (*seen, ref)
    for key, branches in groups.items():
        merged = [_merged(each, root, seen) for each in branches]
        for found, needed in merged:
            for name in found:
                if name not in own:
                    known = options.setdefault(name, [])
                    known += [each for each in found[name] if each not in known]
            required += [n for n in needed if key == "allOf" or all(n in x for _, x in merged)]
    return options, list(dict.fromkeys(required))


def _target(ref: str, root: Any) -> Any:
    for step in ref.split("/")[1:]:
        root = root.get(step) if isinstance(root, dict) else None
    return root

"""JSON schemas, changed into what providers take. Every tool passes through here.

A provider refuses a whole request for one valid schema that it dislikes, so there are two steps:

  - `fit_tool` rewrites any tool into the forms that all providers take. What it takes out of the
    schema, it says in a description. The loop still checks a call against the original.
  - `openai_strict` and `anthropic_strict` narrow a schema further, to the subset that the provider
    can hold a model to. They give None if that would forbid something that the schema allows.
"""

import graphlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from attrs import evolve

from bareloop.clients.wires.data import Json, any_mapping, digest, dumps
from bareloop.protocols import ToolSpec

# The keywords whose values are schemas by name, and those whose value is a schema or a list.
_NAMED = {"properties", "patternProperties", "dependentSchemas", "$defs"}
_NAMED |= {"dependencies", "definitions"}  # As drafts before 2019 wrote the last two.
_NESTED = {
    *("items", "prefixItems", "contains", "additionalProperties", "propertyNames"),
    *(
        "anyOf",
        "oneOf",
        "allOf",
        "not",
        "if",
        "then",
        "else",
        "unevaluatedItems",
        "unevaluatedProperties",
    ),
}
# The keywords that the root of a tool's schema may not have, with what they demand.
_NOT_AT_ROOT = {
    "anyOf": "fit at least one of",
    "oneOf": "fit exactly one of",
    "allOf": "fit all of",
    "$ref": "fit",
    "not": "not fit",
    "enum": "be one of",
    "const": "be",
}
_CLAUDE_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
# A JSON string, which may be cut short, and the colon that makes it a key.
_STRING = re.compile(r'("(?:[^"\\]|\\.)*+"?)(\s*+:)?', re.S)

# What a strict schema may have. OpenAI also enforces the bounds.
_STRICT = {"type", "description", "title", "enum", "const", "required", "$ref"}
_BOUNDS = {"minItems", "maxItems", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_FORMATS = ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"]
_BEYOND_GRAMMARS = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # Lookaround, backreference, word boundary.
# Where one of these cannot be enforced, the model is told of it in words.
_TOLD = {
    *_BOUNDS,
    *("format", "pattern", "minLength", "maxLength", "multipleOf", "uniqueItems"),
    *("default", "examples", "deprecated"),
}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
# OpenAI's limits on one strict schema.
_MAX_DEPTH, _MAX_PROPERTIES, _MAX_ENUM_VALUES = 10, 5000, 1000


# What every provider takes


class FittedTool(NamedTuple):
    spec: ToolSpec
    #: The name that the model sees for each property whose own name the provider refuses.
    aliases: dict[str, str]


def fit_tool(spec: ToolSpec, *, for_claude: bool) -> FittedTool:
    schema = normalized(spec.parameters)
    aliases = claude_aliases(schema) if for_claude else {}
    if aliases:
        schema = _rewrite(schema, lambda node: _with_aliases(node, aliases))
    # OpenAI refuses an object schema without `properties`.
    fitted = {"type": "object", "properties": {}} | schema | {"type": "object"}
    rules = [
        f"The arguments must {demand}: {dumps(fitted.pop(key))}"
        for key, demand in _NOT_AT_ROOT.items()
        if key in schema
    ]
    if rules:
        options, fitted["required"] = _merged(schema, schema, set())
        fitted["properties"] = {
            name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in options.items()
        }
    description = "\n".join(filter(None, [spec.description, *rules]))
    return FittedTool(evolve(spec, description=description, parameters=fitted), aliases)


def normalized(root: Json) -> Json:
    """The same schema in draft 2020-12, with `items` on every array.

    It refers only to `#` and its `$defs`. A reference to any other place would break when that
    place is renamed or merged, and providers follow no `$id` or `$anchor`.
    """
    by_id = {
        prefix + node[key].removesuffix("#"): node
        for node, _ in _nodes(root)
        for key, prefix in (("$id", ""), ("$anchor", "#"))
        if isinstance(node.get(key), str)
    }
    moved: dict[str, str] = {}
    waiting: list[tuple[str, Any]] = []

    def local(ref: str) -> str:
        base, _, fragment = ref.partition("#")
        document = by_id.get(base, root)
        if not fragment or fragment.startswith("/"):
            target = _target(f"#{fragment}", document)
        else:
            target = by_id.get(f"#{fragment}", {})
        if target is root:
            return "#"
        if document is root and re.fullmatch(r"/\$defs/[^/]+", fragment):
            return f"#{fragment}"
        if ref not in moved:
            moved[ref] = _alias(ref.rpartition("/")[2], ref)
            waiting.append((moved[ref], target))
        return f"#/$defs/{moved[ref]}"

    def normalize(node: Json) -> Json:
        # Some servers write null for an empty list or object.
        node = {k: v for k, v in node.items() if v is not None or k in ("const", "default")}
        for key in "$schema", "$id", "$anchor", "definitions":
            node.pop(key, None)
        for bound, flag in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
            # In draft 4, this was a flag beside the bound.
            if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
                node[flag] = node.pop(bound)
        if isinstance(node.get("items"), list):  # A tuple, as drafts before 2020 wrote it.
            node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", {})
        if "array" in _types(node) and not isinstance(node.get("items"), dict):
            if node.get("items") is False:
                node.setdefault("maxItems", len(node.get("prefixItems", ())))
            node["items"] = {}
        if isinstance(node.get("$ref"), str):
            node["$ref"] = local(node["$ref"])
        return node

    schema: Json = _rewrite(root, normalize)
    for name, target in waiting:  # It grows, as the moved schemas refer to others.
        schema.setdefault("$defs", {})[name] = _rewrite(target, normalize)
    return schema


def claude_aliases(schema: Json) -> dict[str, str]:
    """Other names for the properties, at any depth, whose own names Claude refuses."""
    names = (name for node, _ in _nodes(schema) for name in any_mapping(node.get("properties")))
    return {name: _alias(name, name) for name in names if not _CLAUDE_NAME.fullmatch(name)}


def _alias(name: str, identity: str) -> str:
    """The digest keeps it apart from every other key, so it can be mapped back wherever it is."""
    return f"{re.sub(r'[^a-zA-Z0-9_]+', '_', name)[:50].strip('_')}_{digest(identity)}"


def _with_aliases(node: Json, aliases: Mapping[str, str]) -> Json:
    if isinstance(properties := node.get("properties"), dict):
        node["properties"] = {
            aliases.get(name, name): _noted(each, "real name", name) if name in aliases else each
            for name, each in properties.items()
        }
    if isinstance(required := node.get("required"), list):
        node["required"] = [aliases.get(name, name) for name in required]
    return node


def rename_keys(arguments: str, names: Mapping[str, str]) -> str:
    """JSON text with keys renamed at any depth. The rest stays as written, even if it is broken."""

    def rename(found: re.Match[str]) -> str:
        try:
            name = names.get(json.loads(found[1])) if found[2] else None
        except ValueError:
            name = None
        return found[0] if name is None else dumps(name) + found[2]

    return _STRING.sub(rename, arguments)


def _merged(schema: Any, root: Json, seen: set[str]) -> tuple[dict[str, list[Any]], list[str]]:
    """What each property may be in any branch, and the names that no branch does without."""
    if not isinstance(schema, dict):
        return {}, []
    own = schema.get("properties") or {}
    options = {name: [each] for name, each in own.items()}
    required = list(schema.get("required") or ())
    groups = {key: schema.get(key) or [] for key in ("anyOf", "oneOf", "allOf")}
    # Each reference is followed once, since a few of them can name one schema a million times.
    if isinstance(ref := schema.get("$ref"), str) and ref not in seen:
        seen.add(ref)
        groups["$ref"] = [_target(ref, root)]
    for key, branches in groups.items():
        merged = [_merged(each, root, seen) for each in branches]
        for found, needed in merged:
            for name in found:
                if name not in own:
                    known = options.setdefault(name, [])
                    known += [each for each in found[name] if each not in known]
            required += [n for n in needed if key == "allOf" or all(n in x for _, x in merged)]
    return options, list(dict.fromkeys(required))


# What a provider can hold a model to


class _CannotBeStrict(Exception):
    pass


def openai_format(schema: Json) -> Json:
    """The schema of an answer, strict if it can be."""
    schema = normalized(schema)
    strict = openai_strict(schema)
    return {"name": "answer", "schema": strict or schema, "strict": bool(strict)}


def openai_strict(schema: Json) -> Json | None:
    """An optional field becomes one that may be null."""
    try:
        closed = _closed(schema, openai=True)
    except _CannotBeStrict:
        return None
    nodes = list(_nodes(closed))
    fits = (
        "anyOf" not in closed
        and max(depth for _, depth in nodes) <= _MAX_DEPTH
        and sum(len(node.get("properties", ())) for node, _ in nodes) <= _MAX_PROPERTIES
        and sum(len(node.get("enum", ())) for node, _ in nodes) <= _MAX_ENUM_VALUES
    )
    return closed if fits else None


def anthropic_strict(schema: Json) -> Json | None:
    """None also for a recursive schema."""
    try:
        closed = _closed(schema, openai=False)
    except _CannotBeStrict:
        return None
    named = {"#": closed} | {f"#/$defs/{n}": each for n, each in closed.get("$defs", {}).items()}
    refs = {n: {x["$ref"] for x, _ in _nodes(each) if "$ref" in x} for n, each in named.items()}
    try:
        graphlib.TopologicalSorter(refs).prepare()
    except graphlib.CycleError:
        return None
    return closed if refs["#"] <= named.keys() and not claude_aliases(closed) else None


def complexity(closed: Json) -> tuple[int, int]:
    """Its optional parameters and those of union type, which Anthropic limits."""
    optional = unions = 0
    for node, _ in _nodes(closed):
        for name, each in node.get("properties", {}).items():
            optional += name not in node.get("required", ())
            unions += "anyOf" in each or isinstance(each.get("type"), list)
    return optional, unions


def _closed(schema: Any, *, openai: bool) -> Json:
    """The schema with no properties but those that it names, and only enforceable keywords."""
    if not isinstance(schema, dict):
        raise _CannotBeStrict
    closed: Json = {}
    told: Json = {}
    for key, value in schema.items():
        if key in ("properties", "$defs") and isinstance(value, dict):
            closed[key] = {name: _closed(each, openai=openai) for name, each in value.items()}
        elif key == "anyOf" and isinstance(value, list):
            closed[key] = [_closed(each, openai=openai) for each in value]
        elif key == "items":
            closed[key] = _closed(value, openai=openai)
        elif key in ("required", "enum") and not isinstance(value, list):
            raise _CannotBeStrict
        elif _is_enforced(key, value, openai=openai):
            closed[key] = value
        elif key in _TOLD:
            told[key] = value
        elif key != "$comment" and (key, value) != ("additionalProperties", False):
            raise _CannotBeStrict
    for key, value in told.items():
        closed = closed if value is None else _noted(closed, key, value)

    if "$ref" in closed:
        if not closed.keys() <= {"$ref", "description", "title"}:
            raise _CannotBeStrict
        # Nothing may stand beside a reference, but a union of one can hold its description.
        ref = {"$ref": str(closed.pop("$ref"))}
        return {**closed, "anyOf": [ref]} if "description" in closed else ref
    if "type" not in closed and "anyOf" not in closed:
        allowed = [closed["const"]] if "const" in closed else closed.get("enum", ())
        kinds = [_TYPES.get(type(each)) for each in allowed]
        if not kinds or None in kinds:
            raise _CannotBeStrict
        if openai:  # Anthropic refuses an enum beside a list of types.
            closed["type"] = list(dict.fromkeys(kinds))
    if "object" in _types(closed):
        if "properties" not in closed:
            raise _CannotBeStrict
        closed["additionalProperties"] = False
        if openai:
            _require_all(closed)
    return closed


def _is_enforced(key: str, value: object, *, openai: bool) -> bool:
    if key == "pattern":
        return not _BEYOND_GRAMMARS.search(str(value))
    return key in _STRICT or (key in _BOUNDS and openai) or (key == "format" and value in _FORMATS)


def _require_all(schema: Json) -> None:
    null = {"type": "null"}
    properties = schema["properties"]
    for name, each in properties.items():
        if name not in schema.get("required", ()) and null not in each.get("anyOf", ()):
            properties[name] = {"anyOf": [each, null]}
    schema["required"] = list(properties)


# Finding the way through a schema


def _rewrite(schema: Any, change: Callable[[Json], Json]) -> Any:
    """A copy in which `change` has edited each schema, from the outside in."""
    if isinstance(schema, list):
        return [_rewrite(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    node = change(dict(schema))
    for key, value in node.items():
        if key in _NAMED and isinstance(value, dict):
            node[key] = {name: _rewrite(each, change) for name, each in value.items()}
        elif key in _NESTED:
            node[key] = _rewrite(value, change)
    return node


def _nodes(schema: Any, depth: int = 0) -> Iterator[tuple[Json, int]]:
    """Each schema in it, and how many objects deep that is. A definition counts from 0 again."""
    if isinstance(schema, list):
        for each in schema:
            yield from _nodes(each, depth)
    elif isinstance(schema, dict):
        depth += "properties" in schema
        yield schema, depth
        for key, value in schema.items():
            if key in _NAMED:
                yield from _nodes([*any_mapping(value).values()], 0 if key == "$defs" else depth)
            elif key in _NESTED:
                yield from _nodes(value, depth)


def _target(ref: str, root: Any) -> Any:
    """What a reference points to. One that leads nowhere allows anything."""
    for step in unquote(ref).split("/")[1:]:
        if isinstance(root, list):
            root = {str(index): each for index, each in enumerate(root)}
        root = any_mapping(root).get(step.replace("~1", "/").replace("~0", "~"), {})
    return root


def _types(schema: Json) -> list[Any]:
    return schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]


def _noted(schema: object, key: str, value: object) -> Json:
    """The schema with "(key: value)" added to its description."""
    node = any_mapping(schema)
    return {**node, "description": f"{node.get('description', '')} ({key}: {dumps(value)})".strip()}

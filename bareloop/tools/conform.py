"""Holding JSON to a schema that someone wrote by hand.

Such schemas follow any draft, or none. So a keyword that is unknown or malformed, or a `$ref`
that leads elsewhere, refuses nothing. Nothing is ever fetched.
"""

import contextlib
import functools
import math
import operator
import re
import reprlib
import urllib.parse
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from bareloop.tools import values
from bareloop.tools.values import Load, Mismatch, Reading, at, same_json, unexpected

Schema = dict[str, Any]

_TYPES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "null": ("null", lambda x: x is None),
    "boolean": ("true or false", lambda x: isinstance(x, bool)),
    "integer": ("an integer", lambda x: _is_number(x) and x % 1 == 0),
    "number": ("a number", lambda x: _is_number(x)),
    "string": ("a string", lambda x: isinstance(x, str)),
    "array": ("an array", lambda x: isinstance(x, list)),
    "object": ("an object", lambda x: isinstance(x, dict)),
}
_LIMITS: dict[str, tuple[str, Callable[[Any, Any], bool], str]] = {
    "minimum": ("number", operator.ge, "at least {}"),
    "maximum": ("number", operator.le, "at most {}"),
    "exclusiveMinimum": ("number", operator.gt, "more than {}"),
    "exclusiveMaximum": ("number", operator.lt, "less than {}"),
    "multipleOf": ("number", lambda x, step: _is_multiple(x, step), "a multiple of {}"),
    "minLength": ("string", operator.ge, "at least {} characters"),
    "maxLength": ("string", operator.le, "at most {} characters"),
    "minItems": ("array", operator.ge, "at least {} items"),
    "maxItems": ("array", operator.le, "at most {} items"),
    "minProperties": ("object", operator.ge, "at least {} fields"),
    "maxProperties": ("object", operator.le, "at most {} fields"),
}
# The keywords that are understood, and the form that each must have.
_FORMS: dict[str, Any] = {
    **dict.fromkeys(_LIMITS, int | float),
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "enum", "required", "prefixItems"], list),
    **dict.fromkeys(["properties", "patternProperties", "dependentRequired"], dict),
    **dict.fromkeys(["not", "if", "then", "else", "contains", "propertyNames"], dict | bool),
    **dict.fromkeys(["additionalProperties", "additionalItems"], dict | bool),
    **dict.fromkeys(["const", "title", "description", "default", "examples"], object),
    **dict.fromkeys(["$ref", "pattern"], str),
    "type": str | list,
    "items": dict | bool | list,
    "uniqueItems": bool,
}


def conforming(schema: Schema) -> Load:
    """A load that gives the JSON back, with quoted values read, and null for "left out" dropped."""
    return lambda data, reading: _Judge(schema).load(schema)(data, reading)


class _Judge:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._seen: dict[tuple[int, int, bool], tuple[object, object, bool]] = {}
        # How often something was let through unjudged. `not`, `oneOf` and `if` must know.
        self._doubts = 0

    def load(self, schema: object) -> Load:
        return values.unquoting(functools.partial(self._once, schema))

    def _once(self, schema: object, data: object, reading: Reading) -> object:
        key, doubts = (id(data), id(schema), reading.loose), self._doubts
        if key not in self._seen:
            self._seen[key] = data, data, True  # For a $ref that goes in a circle.
            try:
                value = self._check(schema, data, reading)
            except Mismatch as exc:
                value = exc
            self._seen[key] = data, value, self._doubts > doubts
        _, value, doubtful = self._seen[key]
        self._doubts += doubtful
        if isinstance(value, Mismatch):
            raise value.with_traceback(None)
        return value

    def _fits(self, schema: object, data: object) -> bool | None:
        """None if there is no telling."""
        doubts = self._doubts
        try:
            self._once(schema, data, Reading(False, {}))
        except Mismatch:
            return False if self._doubts == doubts else None
        return True if self._doubts == doubts else None

    def _check(self, given: object, data: Any, reading: Reading) -> object:
        if given is False:
            raise Mismatch("it is not allowed")
        if not isinstance(given, dict):
            self._doubts += given is not True
            return data
        schema = {k: v for k, v in given.items() if isinstance(v, _FORMS.get(k, ()))}
        self._doubts += len(schema) < len(given)
        if data is None and given.get("nullable") is True:
            return None
        self._check_kind(schema, data)
        if isinstance(data, dict):
            data = self._object(schema, data, reading)
        elif isinstance(data, list):
            data = self._array(schema, data, reading)
        data = self._combined(schema, data, reading)
        self._check_limits(schema, data)
        return data

    def _check_kind(self, schema: Schema, data: object) -> None:
        kinds = schema.get("type", [])
        kinds = [str(kind) for kind in kinds] if isinstance(kinds, list) else [kinds]
        if not set(kinds) <= _TYPES.keys():
            self._doubts += 1
        elif kinds and not any(_TYPES[kind][1](data) for kind in kinds):
            raise unexpected(" or ".join(_TYPES[kind][0] for kind in kinds), data)
        for options in (schema.get("enum"), [schema["const"]] if "const" in schema else None):
            if options and not any(same_json(option, data) for option in options):
                raise unexpected(f"one of {options}", data)

    def _check_limits(self, schema: Schema, data: Any) -> None:
        for keyword in filter(schema.__contains__, _LIMITS):
            kind, holds, wanted = _LIMITS[keyword]
            limit = schema[keyword]
            if limit is True and keyword.startswith("exclusive"):  # As in draft 4.
                limit = schema.get(keyword.removeprefix("exclusive").lower())
            if not _is_number(limit):
                self._doubts += 1
            elif _TYPES[kind][1](data) and not holds(
                data if kind == "number" else len(data), limit
            ):
                raise unexpected(wanted.format(limit), data)
        pattern = schema.get("pattern")
        if pattern and isinstance(data, str) and self._matches(pattern, data) is False:
            raise unexpected(f"a string that matches {pattern}", data)

    def _combined(self, schema: Schema, data: object, reading: Reading) -> object:
        parts = [*schema.get("allOf", ())]
        if "$ref" in schema:
            parts.append(self._follow(schema["$ref"]))
        for part in parts:
            data = self.load(part)(data, reading)
        for keyword in filter(schema.get, ("anyOf", "oneOf")):
            data = values.best_fit([self.load(each) for each in schema[keyword]], data, reading)
            if isinstance(data, Mismatch):
                raise data
        if [self._fits(each, data) for each in schema.get("oneOf", ())].count(True) > 1:
            raise Mismatch("it fits more than one of the choices in oneOf")
        if "not" in schema and self._fits(schema["not"], data):
            raise Mismatch(f"it must not fit {reprlib.repr(schema['not'])}")
        if "if" in schema and (fits := self._fits(schema["if"], data)) is not None:
            data = self.load(schema.get("then" if fits else "else", True))(data, reading)
        return data

    def _object(self, schema: Schema, data: dict[str, Any], reading: Reading) -> object:
        required = [*schema.get("required", ())]
        for key, others in schema.get("dependentRequired", {}).items():
            required += others if key in data and isinstance(others, list) else ()
        if missing := [key for key in required if isinstance(key, str) and key not in data]:
            raise Mismatch(f"required fields are missing: {missing}")
        properties, fields = schema.get("properties", {}), {}
        for key, value in data.items():
            if self._fits(schema.get("propertyNames", True), key) is False:
                raise Mismatch(f"a field cannot be named {reprlib.repr(key)}")
            parts = [properties[key]] if key in properties else []
            for pattern, part in schema.get("patternProperties", {}).items():
                if (matches := self._matches(pattern, key)) is not False:
                    parts.append(part if matches else True)
            if not parts and schema.get("additionalProperties") is False:
                raise Mismatch(f"unknown field {reprlib.repr(key)}; the fields are {[*properties]}")
            try:
                for part in parts or [schema.get("additionalProperties", True)]:
                    fields[key] = value = at(f".{key[:80]}", self.load(part), value, reading)
            except Mismatch:
                is_optional = key in properties and key not in required
                if not (is_optional and reading.loose and values.is_left_out(value, reading)):
                    raise
                fields.pop(key, None)
        return fields

    def _array(self, schema: Schema, data: list[Any], reading: Reading) -> object:
        first, rest = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(rest, list):  # As before draft 2020.
            first, rest = rest, schema.get("additionalItems", True)
        items = [
            at(f"[{n}]", self.load(first[n] if n < len(first) else rest), item, reading)
            for n, item in enumerate(data)
        ]
        if schema.get("uniqueItems") and len(set(map(_frozen, items))) < len(items):
            raise unexpected("items that all differ", data)
        wanted = schema.get("contains")
        if wanted is not None and items and all(self._fits(wanted, x) is False for x in items):
            raise unexpected(f"an item that fits {reprlib.repr(wanted)}", data)
        self._doubts += wanted is not None  # minContains may say otherwise.
        return items

    def _follow(self, reference: str) -> object:
        target: Any = self._root
        with contextlib.suppress(LookupError, TypeError, ValueError):
            start, *steps = urllib.parse.unquote(reference).split("/")
            for step in steps:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
            if start == "#":
                return target
        return None

    def _matches(self, pattern: str, text: str) -> bool | None:
        # A match cannot be interrupted, and a repeated group may take exponential time.
        longest = 16 if re.search(r"\)[*+{]", pattern) else 300
        foreign = re.search(r"\[\[|\[\^?\]|--|&&|~~|\|\|", pattern)  # Dialects differ on these.
        if len(text) <= longest and not foreign:
            with contextlib.suppress(re.error, OverflowError, ValueError):
                verdicts = {bool(re.search(pattern, text, flags)) for flags in (0, re.ASCII)}
                if len(verdicts) == 1:
                    return verdicts.pop()
        self._doubts += 1
        return None


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_multiple(number: float, step: float) -> bool:
    try:
        rest = Decimal(repr(number)).remainder_near(Decimal(repr(step)))
    except ArithmeticError:
        return True
    return math.isclose(rest, 0, abs_tol=abs(step) * 1e-9 if isinstance(step, float) else 0)


def _frozen(value: object) -> object:
    if isinstance(value, dict):
        return frozenset((key, _frozen(each)) for key, each in value.items())
    return (list, *map(_frozen, value)) if isinstance(value, list) else (type(value) is bool, value)


def map_schemas(change: Callable[[Any], Any], schema: Schema) -> Schema:
    """A copy with `change` applied to the schemas directly inside, and never to data."""
    changed = {}
    for key, value in schema.items():
        if key in ("default", "const", "enum", "examples"):
            changed[key] = value
        elif isinstance(value, list):
            changed[key] = [change(each) if isinstance(each, dict) else each for each in value]
        elif not isinstance(value, dict):
            changed[key] = value
        elif key in ("properties", "patternProperties", "$defs", "definitions"):
            changed[key] = {k: change(v) if isinstance(v, dict) else v for k, v in value.items()}
        else:
            changed[key] = change(value)
    return changed

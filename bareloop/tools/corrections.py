"""Reading a model's JSON, and correcting the slips in it that have only one meaning.

Data that fits is used as it is. Otherwise it is corrected once, by its schema, and tried again:

- A string that quotes a value, such as "3", becomes that value.
- A number for a `Decimal` becomes the string with the same digits.
- A null for an optional field is left out, which is what providers' strict modes mean by it.

A value is changed only if no part of the schema takes it as it is and some part takes the new one.
This module judges nothing. cattrs, pydantic or jsonschema does, and raises a `Mismatch`.
"""

import contextlib
import decimal
import re
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, Self

from attrs import frozen

from bareloop.conversation.arguments import read_json
from bareloop.support import paced
from bareloop.tools.scalars import is_numeric, parse_scalar

Schema = dict[str, Any]
#: Makes a value of JSON data, or raises a `Mismatch`.
Load = Callable[[Any], Any]

#: A keyword of our own, which the model never sees: the class that a string is parsed into.
PARSED_AS = "x-parsed-as"
#: The JSON types that a value of each class has, the most exact first.
JSON_TYPES: dict[type, tuple[str, ...]] = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}
_FORMATS_WITHOUT_NULL = ("date", "date-time", "time", "duration", "uuid", "ipv4", "ipv6", "uri")
_FIELD_KEYWORDS = ("properties", "patternProperties", "additionalProperties")
_NAMED_SCHEMAS = (
    *("properties", "patternProperties", "dependencies", "dependentSchemas"),
    *("$defs", "definitions"),
)
_MAX_SHOWN = 100


class Mismatch(ValueError):
    """A value that does not fit. The message is written for the model."""

    def __init__(self, problem: str, path: str = "") -> None:
        super().__init__(f"{path.lstrip('.')}: {problem}" if path else problem)
        self.problem, self.path = problem, path

    def under(self, *steps: str | int) -> Self:
        """The same problem, seen from the object or array that holds the value."""
        path = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps]
        return type(self)(self.problem, "".join(path) + self.path)


class StrictMismatch(Mismatch):
    """The field's own declaration forbids corrections."""


def shown(data: object) -> str:
    """A value for a message. A long one is not cut, since a redacting hook could miss a piece."""
    text = repr(data)
    return text if len(text) <= _MAX_SHOWN else f"a long {JSON_TYPES[type(data)][0]}"


@frozen
class JsonReader:
    """A schema, and the way from data that fits it to a value."""

    #: It may hold `PARSED_AS`.
    guide: Schema
    load: Load

    @property
    def schema(self) -> Schema:
        """A copy for the model."""
        return _without_own_keywords(self.guide)

    def read(self, data: object) -> Any:
        try:
            try:
                return self.load(data)
            except Mismatch as problem:
                is_strict = isinstance(problem, StrictMismatch)
                if is_strict or same_json(corrected := self.corrected(data), data):
                    raise
            return self.load(corrected)
        except RecursionError:
            raise Mismatch("it is nested too deeply") from None

    def corrected(self, data: object) -> Any:
        return _Corrector(self.guide).correct([self.guide], data)


class _Corrector:
    """Walks data and schema together. It never backtracks, so its time is linear in the data."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._flattened: dict[tuple[int, ...], list[Schema]] = {}

    def correct(self, schemas: list[Any], data: Any) -> Any:
        """`schemas` are all those that may describe `data`."""
        parts = self._flatten(schemas)
        if not _any_takes(parts, data):
            if is_exact(data) and any(is_numeric(part.get(PARSED_AS)) for part in parts):
                return repr(data)
            data = next((each for each in _unquoted(data) if _any_takes(parts, each)), data)
        if {} in parts:  # Anything fits here, so nothing inside is a slip.
            return data
        if isinstance(data, list):
            items = enumerate(paced(data))
            return [self.correct(_item_schemas(parts, n), item) for n, item in items]
        return self._correct_fields(parts, data) if isinstance(data, dict) else data

    def _correct_fields(self, parts: list[Schema], data: dict[str, Any]) -> dict[str, Any]:
        parts = [part for part in parts if not part.keys().isdisjoint(_FIELD_KEYWORDS)]
        if len(parts) > 1:
            parts = [part for part in parts if _could_describe(part, data)] or parts
        fields = {}
        for key, value in data.items():
            schemas = [schema for part in parts for schema in _field_schemas(part, key)]
            is_left_out = (
                value in (None, "null")
                and any(_is_optional(part, key) for part in parts)
                and not any(_any_takes(self._flatten(schemas), each) for each in (value, None))
            )
            if not is_left_out:
                fields[key] = self.correct(schemas, value)
        return fields

    def _flatten(self, schemas: list[Any]) -> list[Schema]:
        """The schemas, and all those that they refer to or are combined of."""
        key = tuple(map(id, schemas))
        if key not in self._flattened:
            found: dict[int, Schema] = {}
            waiting = list(schemas)
            while waiting:
                part = waiting.pop()
                if part is True:
                    found[id(part)] = {}
                elif isinstance(part, dict) and id(part) not in found:
                    found[id(part)] = part
                    waiting += [*part.get("anyOf", ()), *part.get("oneOf", ())]
                    waiting += [*part.get("allOf", ()), part.get("then"), part.get("else")]
                    waiting.append(self._follow(part.get("$ref", "")))
            self._flattened[key] = list(found.values())
        return self._flattened[key]

    def _follow(self, reference: str) -> object:
        start, *steps = urllib.parse.unquote(reference).split("/")
        target: Any = self._root if start == "#" else None
        try:
            for step in steps:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            return None
        return target


def _item_schemas(parts: list[Schema], index: int) -> list[Any]:
    return [
        part["prefixItems"][index] if index < len(part.get("prefixItems", ())) else part["items"]
        for part in parts
        if "items" in part or index < len(part.get("prefixItems", ()))
    ]


def _field_schemas(part: Schema, key: str) -> list[Any]:
    if key in part.get("properties", ()):
        return [part["properties"][key]]
    return [*part.get("patternProperties", {}).values(), part.get("additionalProperties")]


def _is_optional(part: Schema, key: str) -> bool:
    return key in part.get("properties", ()) and key not in part.get("required", ())


def _could_describe(part: Schema, data: dict[str, Any]) -> bool:
    """Tells the objects of a union apart by their keys, and by tags such as `"kind": "cat"`."""
    fields = part.get("properties", {})
    is_closed = part.get("additionalProperties") is False and "patternProperties" not in part
    tags = [key for key in data if isinstance(fields.get(key), dict) and _options(fields[key])]
    return (
        all(key in data for key in part.get("required", ()))
        and not (is_closed and data.keys() - fields.keys())
        and all(_takes(fields[key], data[key]) for key in tags)
    )


def _options(part: Schema) -> list[Any]:
    return [part["const"]] if "const" in part else part.get("enum", [])


def _any_takes(parts: list[Schema], value: object) -> bool:
    typed = [part for part in parts if not part or "type" in part or _options(part)]
    return not typed or any(_takes(part, value) for part in typed)


def _takes(part: Schema, value: Any) -> bool:
    """Whether the value is of the right kind. What it holds, and its bounds, do not matter."""
    if options := _options(part):
        return any(same_json(option, value) for option in options)
    if PARSED_AS in part and isinstance(value, str):
        return parse_scalar(part[PARSED_AS], value) is not None
    if value == "null" and part.get("format") in _FORMATS_WITHOUT_NULL:
        return False
    wanted = part.get("type", [])
    kinds = JSON_TYPES[int if isinstance(value, float) and value.is_integer() else type(value)]
    return not wanted or any(kind in wanted for kind in kinds)  # One name, or a list of them.


def _unquoted(data: object) -> Iterator[object]:
    """What is inside each layer of quotes."""
    with contextlib.suppress(ValueError):
        while isinstance(data, str):
            yield (data := unquote(data))


def unquote(text: str) -> object:
    """The value that a string quotes, or a `ValueError`. TRUE, +3 and .5 count too."""
    if found := re.fullmatch(r"\+?(\d[\d.]*)|(?:\+|(-?))(\.\d+)", text):
        text = found[1] or f"{found[2] or ''}0{found[3]}"
    value = read_json(text.lower() if text in ("TRUE", "FALSE", "NULL") else text)
    with contextlib.suppress(ArithmeticError):
        if not (isinstance(value, float) and value.is_integer()) or decimal.Decimal(text) == value:
            return value
    raise ValueError("it would be rounded to a whole number")


def is_exact(data: object) -> bool:
    """Whether this is a number as it was written, of which a float keeps 15 digits."""
    return type(data) is int or (type(data) is float and float(f"{data:.15g}") == data)


def is_multiple(number: float, step: float) -> bool:
    """By the digits as they were written, so that 19.99 is a multiple of 0.01."""
    with decimal.localcontext(prec=5000):  # More digits than a number from JSON can have.
        return decimal.Decimal(str(number)) % decimal.Decimal(str(step)) == 0


def same_json(a: Any, b: Any) -> bool:
    """Equality in which true is not 1."""
    return bool(a == b) and hashable(a) == hashable(b)


def hashable(data: object) -> object:
    """A form of JSON data that is equal just where the data is the same."""
    if isinstance(data, dict):
        return frozenset((key, hashable(each)) for key, each in data.items())
    if isinstance(data, list):
        return list, *map(hashable, data)
    return type(data) is bool, data


def map_schemas(change: Callable[[Any], Any], schema: Schema) -> Schema:
    """A copy with `change` applied to the schemas directly inside, and never to data."""
    changed = {}
    for key, value in schema.items():
        if key in ("default", "const", "enum", "examples", "dependentRequired"):
            changed[key] = value
        elif isinstance(value, list):
            changed[key] = [change(each) if isinstance(each, dict) else each for each in value]
        elif not isinstance(value, dict):
            changed[key] = value
        elif key in _NAMED_SCHEMAS:
            changed[key] = {k: change(v) if isinstance(v, dict) else v for k, v in value.items()}
        else:
            changed[key] = change(value)
    return changed


def _without_own_keywords(schema: Schema) -> Schema:
    schema = map_schemas(_without_own_keywords, schema)
    schema.pop(PARSED_AS, None)
    return schema

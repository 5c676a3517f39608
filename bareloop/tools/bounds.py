"""The bounds that attrs validators, `annotated_types` and pydantic's `Field()` declare."""

import enum
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from bareloop.errors import ConfigError
from bareloop.tools import hints
from bareloop.tools.corrections import Load, Mismatch, Schema, is_multiple

_NUMBER_KEYWORDS = {
    "gt": "exclusiveMinimum",
    "ge": "minimum",
    "lt": "exclusiveMaximum",
    "le": "maximum",
    "multiple_of": "multipleOf",
}
_SIZE_KEYWORDS = {"string": "Length", "array": "Items", "object": "Properties"}
_CHECKS: dict[str, Callable[[Any, Any], bool]] = {
    **{name: getattr(operator, name) for name in ("gt", "ge", "lt", "le")},
    "multiple_of": is_multiple,
    "min_length": lambda value, length: len(value) >= length,
    "max_length": lambda value, length: len(value) <= length,
}


def _bounds(notes: Iterable[object]) -> Iterator[tuple[str, Any]]:
    for note in notes:
        yield from ((x, getattr(note, x)) for x in _CHECKS if getattr(note, x, None) is not None)
        if isinstance(inner := getattr(note, "metadata", None), list):  # That of a `Field()`.
            yield from _bounds(inner)


def require_fit(hint: Any, notes: list[object], where: str) -> None:
    """Refuse a length for a number, or a number's bound for a text, which would fail each call."""
    if any(hasattr(note, "func") for note in notes):  # A validator may change the type first.
        return
    for name, bound in _bounds(notes):
        misfits = (str, list, dict, set) if name in _NUMBER_KEYWORDS else (int, float)
        kinds = [hints.origin_of(each) for each in hints.members(hint) if each is not type(None)]
        if isinstance(bound, int | float) and all(kind in misfits for kind in kinds):
            raise ConfigError(f"{where} is a {hint!r}, to which the bound {name} cannot apply")


def with_notes(schema: Schema, notes: Iterable[object]) -> Schema:
    """Add what `Gt(0)`, `Len(1, 5)` and their kin say."""
    for name, bound in _bounds(notes):
        schema = _bounded(schema, name, bound)
    return schema


def enforcing(notes: list[object], load: Load, where: str) -> Load:
    """Hold values to `Gt(0)` and its kin, in a program that has no pydantic to do it."""
    limits = [(note, _CHECKS[name], bound) for note in notes for name, bound in _bounds([note])]
    if unknown := [note for note in notes if not any(_bounds([note]))]:
        raise ConfigError(f"{where} has {unknown[0]!r}, which needs pydantic; import that first")

    def load_within(data: object) -> object:
        value = load(data)
        for note, holds, bound in limits:
            try:
                is_within = value is None or holds(value, bound)
            except (TypeError, ArithmeticError):  # Such as a naive time against an aware one.
                is_within = False
            if not is_within:
                raise Mismatch(f"it must satisfy {note!r}")
        return value

    return load_within


def with_validator(schema: Schema, validator: Any) -> Schema:
    """Add what an attrs validator says. One that is not recognised still runs."""
    kind: Any = type(validator)
    if isinstance(validator, list | tuple):
        for each in validator:
            schema = with_validator(schema, each)
        return schema
    if not kind.__module__.startswith("attr.") or not attrs.has(kind):
        return schema
    if "anyOf" in schema:
        return {**schema, "anyOf": [with_validator(each, validator) for each in schema["anyOf"]]}
    # attrs does not export these classes, so they are known by their fields.
    match {each.alias: getattr(validator, each.name) for each in attrs.fields(kind)}:
        case {"validators": inner} if "And" in kind.__name__:
            return with_validator(schema, inner)
        case {"validator": inner} if "Optional" in kind.__name__:
            return with_validator(schema, inner)
        case {"bound": bound, "compare_func": compare}:
            return _bounded(schema, compare.__name__, bound)
        case {"pattern": pattern, "match_func": function} if pattern.flags == re.UNICODE:
            form = {"fullmatch": "^(?:{})$", "match": "^(?:{})"}.get(function.__name__, "{}")
            return _bounded(schema, "pattern", form.format(pattern.pattern))
        case {"options": options}:
            return _among(schema, options)
        case {"member_validator": inner, "iterable_validator": outer}:
            return with_validator(_within(schema, "items", inner), outer)
        case {"value_validator": inner, "mapping_validator": outer}:
            return with_validator(_within(schema, "additionalProperties", inner), outer)
    return with_notes(schema, [validator])


def _within(schema: Schema, key: str, validator: object) -> Schema:
    inner = schema.get(key)
    return {**schema, key: with_validator(inner, validator)} if isinstance(inner, dict) else schema


def _among(schema: Schema, options: Any) -> Schema:
    if isinstance(options, range) and options.step == 1:
        return _bounded(_bounded(schema, "ge", options.start), "le", options.stop - 1)
    if schema.get("type") == "null" or not isinstance(options, tuple | frozenset | enum.EnumType):
        return schema
    listed = [x.value if isinstance(x, enum.Enum) else x for x in options]
    if not all(isinstance(x, str | int | float | None) for x in listed):
        return schema
    return {**schema, "enum": sorted(listed, key=repr) if type(options) is frozenset else listed}


def _bounded(schema: Schema, name: str, bound: Any) -> Schema:
    kind = schema.get("type")
    if "anyOf" in schema:
        return {**schema, "anyOf": [_bounded(each, name, bound) for each in schema["anyOf"]]}
    if name == "pattern" and kind == "string":
        return {**schema, name: bound}
    if name.endswith("_length") and kind in _SIZE_KEYWORDS:
        return {**schema, name[:3] + _SIZE_KEYWORDS[kind]: bound}
    if (keyword := _NUMBER_KEYWORDS.get(name)) and kind == "string":
        # A date or a Decimal, which no keyword bounds.
        said = f"{schema.get('description', '')} ({keyword}: {bound})"
        return {**schema, "description": said.strip()}
    is_number = kind in ("integer", "number") and isinstance(bound, int | float)
    return {**schema, keyword: bound} if keyword and is_number and math.isfinite(bound) else schema

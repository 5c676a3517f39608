"""The bounds that attrs validators and `annotated_types` declare."""

import decimal
import enum
import math
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from bareloop.errors import ConfigError
from bareloop.tools.corrections import Load, Mismatch, Schema

_NUMBERS = {
    "gt": "exclusiveMinimum",
    "ge": "minimum",
    "lt": "exclusiveMaximum",
    "le": "maximum",
    "multiple_of": "multipleOf",
}
_HOLDS: dict[str, Callable[[Any, Any], bool]] = {
    **{name: getattr(operator, name) for name in ("gt", "ge", "lt", "le")},
    "multiple_of": lambda value, step: is_multiple(value, step),
    "min_length": lambda value, length: len(value) >= length,
    "max_length": lambda value, length: len(value) <= length,
}
_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}


def with_notes(schema: Schema, notes: Iterable[object]) -> Schema:
    """Add what `Gt(0)`, `Len(1, 5)` and their kin say."""
    for note in notes:
        for name in _HOLDS:
            schema = _bounded(schema, name, getattr(note, name, None))
        schema = with_notes(schema, getattr(note, "metadata", ()))
    return schema


def enforcing(notes: Iterable[object], load: Load, where: str) -> Load:
    """Hold values to `Gt(0)` and its kin, in a program that has no pydantic to do it."""
    limits = []
    for note in notes:
        if not (names := [name for name in _HOLDS if getattr(note, name, None) is not None]):
            raise ConfigError(f"{where} has {note!r}, which needs pydantic; import that first")
        limits += [(note, _HOLDS[name], getattr(note, name)) for name in names]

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


def is_multiple(number: float, step: float) -> bool:
    """By the digits as they were written, so that 19.99 is a multiple of 0.01."""
    with decimal.localcontext(prec=5000):  # More digits than a number from JSON can have.
        return decimal.Decimal(str(number)) % decimal.Decimal(str(step)) == 0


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
    if bound is None:
        return schema
    if "anyOf" in schema:
        return {**schema, "anyOf": [_bounded(each, name, bound) for each in schema["anyOf"]]}
    if name == "pattern" and kind == "string":
        return {**schema, name: bound}
    if name.endswith("_length") and kind in _SIZES:
        return {**schema, name[:3] + _SIZES[kind]: bound}
    if name in _NUMBERS and kind in ("integer", "number") and isinstance(bound, int | float):
        return {**schema, _NUMBERS[name]: bound} if math.isfinite(bound) else schema
    if name in _NUMBERS and kind == "string":  # A date or a Decimal, which no keyword bounds.
        said = f"{schema.get('description', '')} ({_NUMBERS[name]}: {bound})"
        return {**schema, "description": said.strip()}
    return schema

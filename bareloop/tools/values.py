"""Between a model's JSON and Python values, through cattrs.

By default cattrs coerces: "false" would be True, 1.9 would be 1, and "abc" three letters. A
model is better told of its mistake, so these hooks take only what the schema allows.
"""

import contextvars
import datetime
import decimal
import enum
import functools
import json
import pathlib
import reprlib
import uuid
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import cattrs

from bareloop.tools.schema import ARRAYS, MAPPINGS, UNIONS, Field, fields_of, is_record, unwrap

_FROM_TEXT: dict[type, Callable[[str], object]] = {
    str: str,
    pathlib.Path: pathlib.Path,
    decimal.Decimal: decimal.Decimal,
    uuid.UUID: uuid.UUID,
    datetime.date: datetime.date.fromisoformat,
    datetime.datetime: datetime.datetime.fromisoformat,
}

# What each union has made of each value in this parse. Every member of a recursive union parses
# the same children, which would take exponential time.
_tried = contextvars.ContextVar[dict[tuple[int, int], object]]("tried")


class Mismatch(ValueError):
    """A value that does not fit its hint. The message is written for the model."""

    def __init__(self, problem: str, path: str = "") -> None:
        super().__init__(f"{path.lstrip('.')}: {problem}" if path else problem)
        self.problem, self.path = problem, path


def structure_fields(data: object, fields: list[Field]) -> dict[str, Any]:
    data = _expect(data, dict, "an object")
    names = [field.name for field in fields]
    if unknown := [key for key in data if key not in names]:
        raise Mismatch(f"unknown field {reprlib.repr(unknown[0])}; the fields are {names}")
    if missing := [field.name for field in fields if field.required and field.name not in data]:
        raise Mismatch(f"required fields are missing: {missing}")
    values = {}
    for field in fields:
        if field.name in data:
            try:
                values[field.name] = _at(f".{field.name}", data[field.name], field.hint)
            except Mismatch:
                # Providers' strict modes make a model write null for a field it leaves out.
                if field.required or data[field.name] is not None:
                    raise
    return values


def structure(data: object, hint: Any) -> Any:
    try:
        return _converter().structure(data, unwrap(hint))
    except Mismatch:
        raise
    except Exception as exc:  # From the class's own validators, say.
        raise Mismatch(str(exc.args[0]) if exc.args else type(exc).__name__) from exc


def to_json(value: object) -> str:
    def plain(each: object) -> object:
        simpler = _converter().unstructure(each)
        if isinstance(simpler, set | frozenset):
            return list(simpler)
        return str(each) if simpler is each else simpler

    return json.dumps(_converter().unstructure(value), ensure_ascii=False, default=plain)


def _at(step: str, data: object, hint: Any) -> Any:
    try:
        return structure(data, hint)
    except Mismatch as exc:
        raise Mismatch(exc.problem, step + exc.path) from None


def _expect(data: Any, kind: Any, name: str) -> Any:
    if not isinstance(data, kind) or (isinstance(data, bool) and kind is not bool):
        raise Mismatch(f"expected {name}, got {reprlib.repr(data)}")
    return data


def _choice(data: object, hint: Any) -> Any:
    options = [(x.value if isinstance(x, enum.Enum) else x, x) for x in get_args(hint) or hint]
    for value, option in options:
        if value == data and isinstance(value, bool) == isinstance(data, bool):
            return option
    raise Mismatch(f"expected one of {[value for value, _ in options]}, got {reprlib.repr(data)}")


def _union(data: object, hint: Any) -> Any:
    tried = _tried.get({})
    key = id(data), id(hint)
    if key not in tried:
        token = _tried.set(tried)
        try:
            tried[key] = _first_fit(data, hint)
        finally:
            _tried.reset(token)
    if isinstance(value := tried[key], Mismatch):
        raise value.with_traceback(None)
    return value


def _first_fit(data: object, hint: Any) -> object:
    """The value, or the `Mismatch`."""
    problems = []
    for option in get_args(hint):
        try:
            return structure(data, option)
        except Mismatch as exc:
            if option is not type(None):
                problems.append(exc)
    if len(problems) == 1:
        return problems[0]
    return Mismatch("; or ".join(str(problem)[:200] for problem in problems))


def _array(data: Any, hint: Any) -> Any:
    origin, args = get_origin(hint) or hint, get_args(hint) or (Any, ...)
    _expect(data, list, "an array")
    if origin is not tuple or args[-1] is ...:
        args = args[:1] * len(data)
    elif len(args) != len(data):
        raise Mismatch(f"expected {len(args)} items, got {len(data)}")
    items = [_at(f"[{n}]", item, args[n]) for n, item in enumerate(data)]
    if origin in (tuple, set, frozenset):
        return origin(items)
    return set(items) if origin.__name__ == "Set" else items


def _mapping(data: object, hint: Any) -> Any:
    keys, values = get_args(hint) or (str, Any)
    items = _expect(data, dict, "an object").items()
    return {structure(key, keys): _at(f".{key[:80]}", value, values) for key, value in items}


def _record_hook(cls: type) -> Callable[[object, Any], Any]:
    fields = fields_of(cls)
    return lambda data, _: cls(**structure_fields(data, fields))


def _from_text(data: object, cls: type) -> object:
    text = _expect(data, str, "a string")
    try:
        return _FROM_TEXT[cls](text)
    except (ValueError, ArithmeticError):
        raise Mismatch(f"{reprlib.repr(text)} is not a valid {cls.__name__}") from None


def _scalar(data: object, cls: type) -> object:
    if isinstance(cls, enum.EnumType):  # An IntEnum or StrEnum is dispatched by its base.
        return _choice(data, cls)
    if cls is bool:
        return _expect(data, bool, "true or false")
    if cls is float:
        return float(_expect(data, int | float, "a number"))
    if cls is int:
        whole = isinstance(data, float) and data.is_integer()
        return int(_expect(data, float if whole else int, "an integer"))
    return _from_text(data, cls)


@functools.cache
def _converter() -> cattrs.Converter:
    converter = cattrs.Converter()
    for cls in (int, float, enum.Enum, *_FROM_TEXT):
        converter.register_structure_hook(cls, _scalar)
    by_origin: dict[object, Callable[[Any, Any], Any]] = {
        object: lambda data, _: data,
        type(None): lambda data, _: _expect(data, type(None), "null"),
        Literal: _choice,
        **dict.fromkeys(UNIONS, _union),
        **dict.fromkeys(ARRAYS, _array),
        **dict.fromkeys(MAPPINGS, _mapping),
    }
    converter.register_structure_hook_factory(
        lambda hint: (get_origin(hint) or hint) in by_origin,
        lambda hint: by_origin[get_origin(hint) or hint],
    )
    converter.register_structure_hook_factory(is_record, _record_hook)
    return converter

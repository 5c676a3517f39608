"""From type hints to JSON schema."""

import dataclasses
import datetime
import decimal
import enum
import pathlib
import types
import typing
import uuid
from collections import abc
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import attrs

from bareloop.errors import ConfigError

Schema = dict[str, Any]

_PLAIN: dict[object, Schema] = {
    Any: {},
    object: {},
    type(None): {"type": "null"},
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    str: {"type": "string"},
    pathlib.Path: {"type": "string"},
    decimal.Decimal: {"type": "string"},
    uuid.UUID: {"type": "string", "format": "uuid"},
    datetime.date: {"type": "string", "format": "date"},
    datetime.datetime: {"type": "string", "format": "date-time"},
}
ARRAYS = (list, tuple, set, frozenset, abc.Sequence, abc.MutableSequence, abc.Set)
MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
UNIONS = (typing.Union, types.UnionType)


class Field(NamedTuple):
    name: str
    hint: Any
    required: bool
    description: str | None = None
    default: object = None


def is_record(hint: Any) -> bool:
    """Whether this is an attrs class, a dataclass or a TypedDict."""
    return isinstance(hint, type) and (
        attrs.has(hint) or dataclasses.is_dataclass(hint) or hasattr(hint, "__required_keys__")
    )


def unwrap(hint: Any) -> Any:
    """The hint without `Annotated`, `Required`, `NewType` or an alias around it."""
    while True:
        if get_origin(hint) in (Annotated, typing.Required, typing.NotRequired):
            hint = get_args(hint)[0]
        elif isinstance(hint, typing.NewType):
            hint = hint.__supertype__
        elif type(hint).__name__ == "TypeAliasType":
            hint = hint.__value__
        else:
            return type(None) if hint is None else hint


def fields_of(cls: Any) -> list[Field]:
    try:
        hints = typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    except NameError as exc:
        raise ConfigError(
            f"cannot resolve the hints of {cls.__name__}: {exc}; define it at module level"
        ) from None
    if attrs.has(cls):
        return [
            Field(each.alias, hints.get(each.name, each.type or Any), each.default is attrs.NOTHING)
            for each in attrs.fields(cls)
            if each.init
        ]
    if dataclasses.is_dataclass(cls):
        missing = dataclasses.MISSING
        return [
            Field(each.name, hints[each.name], each.default is each.default_factory is missing)
            for each in dataclasses.fields(cls)
            if each.init
        ]
    # With postponed annotations, __required_keys__ does not see Required and NotRequired.
    marks: dict[object, bool] = {typing.Required: True, typing.NotRequired: False}
    return [
        Field(name, hint, marks.get(get_origin(hint), name in cls.__required_keys__))
        for name, hint in hints.items()
    ]


def object_schema(fields: list[Field], where: str) -> Schema:
    builder = _Builder()
    schema = builder.object(fields, where)
    return {**schema, "$defs": builder.definitions} if builder.definitions else schema


class _Builder:
    """Classes are written in place, which more models follow; only recursive ones get a $ref."""

    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {}
        self._open: list[type] = []
        self._recursive: dict[type, str] = {}

    def object(self, fields: list[Field], where: str) -> Schema:
        properties = {}
        for field in fields:
            properties[field.name] = schema = self._described(field.hint, f"{where}.{field.name}")
            if field.description:
                schema.setdefault("description", field.description)
            default = field.default.value if isinstance(field.default, enum.Enum) else field.default
            if isinstance(default, str | int) or (isinstance(default, float) and default * 0 == 0):
                schema["default"] = default
        return {
            "type": "object",
            "properties": properties,
            "required": [field.name for field in fields if field.required],
            "additionalProperties": False,
        }

    def _described(self, hint: Any, where: str) -> Schema:
        schema = dict(self._schema(unwrap(hint), where))
        while get_origin(hint) in (Annotated, typing.Required, typing.NotRequired):
            hint, *notes = get_args(hint)
            if description := " ".join(note for note in notes if isinstance(note, str)):
                schema["description"] = description
        return schema

    def _schema(self, hint: Any, where: str) -> Schema:
        origin, args = get_origin(hint) or hint, get_args(hint)
        if isinstance(hint, abc.Hashable) and not args and hint in _PLAIN:
            return _PLAIN[hint]
        if origin is Literal or isinstance(hint, enum.EnumType):
            values = [x.value if isinstance(x, enum.Enum) else x for x in args or hint]
            if all(isinstance(value, str | int | float | None) for value in values):
                kinds = [_PLAIN[type(value)] for value in values]
                alike = kinds and all(kind == kinds[0] for kind in kinds)
                return {**(kinds[0] if alike else {}), "enum": values}
        elif origin in UNIONS:
            return {"anyOf": [self._described(arg, where) for arg in args]}
        elif origin is tuple and args and args[-1] is not ...:
            items = [self._described(arg, where) for arg in args]
            size = {"minItems": len(items), "maxItems": len(items)}
            if all(item == items[0] for item in items):
                return {"type": "array", "items": items[0], **size}
            return {"type": "array", "prefixItems": items, "items": {"anyOf": items}, **size}
        elif origin in ARRAYS:
            return {"type": "array", "items": self._described(args[0] if args else Any, where)}
        elif origin in MAPPINGS:
            keys, values = args or (str, Any)
            if unwrap(keys) is Any or self._described(keys, where).get("type") == "string":
                schema = self._described(values, where)
                return {"type": "object", "additionalProperties": schema or True}
        elif is_record(hint):
            return self._record(hint, where)
        raise ConfigError(
            f"{where} has the hint {hint!r}, which has no JSON schema; use str, int, float, bool, "
            "Literal, Enum, a union, a list, a dict with str keys, an attrs class, a dataclass or "
            "a TypedDict, or write the schema yourself with Tool.from_schema"
        )

    def _record(self, cls: type, where: str) -> Schema:
        if cls in self._open:
            self._recursive.setdefault(cls, f"{cls.__name__}{len(self._recursive) or ''}")
        elif cls not in self._recursive:
            self._open.append(cls)
            schema = self.object(fields_of(cls), where)
            self._open.pop()
            if cls not in self._recursive:
                return schema
            self.definitions[self._recursive[cls]] = schema
        return {"$ref": f"#/$defs/{self._recursive[cls]}"}

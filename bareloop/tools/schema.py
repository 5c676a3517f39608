"""From a type hint to its JSON schema and the way back, made together so that they agree."""

import collections
import enum
import functools
import inspect
import math
import numbers
import os
import pathlib
import typing
from collections import abc
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args, get_origin

from bareloop.errors import ConfigError
from bareloop.tools import bounds, hints, models, values
from bareloop.tools.conform import Schema, conforming
from bareloop.tools.hints import NO_DEFAULT, Field, Namespace
from bareloop.tools.plain import as_plain
from bareloop.tools.scalars import scalar_for
from bareloop.tools.values import Load, Slot, unquoting

_KINDS = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_SYNONYMS: dict[object, object] = {
    object: Any,
    abc.Hashable: str | int | float | bool | None,
    **dict.fromkeys([numbers.Number, numbers.Real], int | float),
    numbers.Integral: int,
    typing.LiteralString: str,
    os.PathLike: pathlib.Path,
}
_ARRAYS: dict[object, Callable[[Any], object]] = {
    **{cls: cls for cls in (list, tuple, set, frozenset, collections.deque)},
    **dict.fromkeys([abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable], list),
    **dict.fromkeys([abc.Set, abc.MutableSet], set),
    abc.Iterator: iter,
}
_MAPPINGS: dict[object, Callable[[Any], object]] = {
    **{cls: cls for cls in (collections.OrderedDict, collections.Counter, collections.ChainMap)},
    **dict.fromkeys([dict, abc.Mapping, abc.MutableMapping], dict),
    collections.defaultdict: functools.partial(collections.defaultdict, None),
}


class Shape(NamedTuple):
    schema: Schema
    load: Load


class Builder:
    """Classes are written in place, which more models follow; only recursive ones get a $ref."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._local_names = namespace.local_names
        self._definitions: dict[str, Schema] = {}
        self._open: list[Any] = []
        self._recursive: dict[Any, str] = {}
        self._loads: dict[Any, Load] = {}

    def finish(self, schema: Schema) -> Schema:
        """The schema as a root, with the definitions that it refers to."""
        if "$ref" in schema:
            schema = self._definitions.get(schema["$ref"].removeprefix("#/$defs/"), schema)
        return {**schema, "$defs": self._definitions} if self._definitions else schema

    def record(self, make: Callable[..., object], fields: list[Field], where: str) -> Shape:
        properties, slots, spare = {}, [], []
        for field in fields:
            schema, slot = self._field(field, f"{where}.{field.name}")
            said = schema.get("description", "")
            if field.description and field.description not in said:
                if any(isinstance(note, str) for note in hints.peel(field.hint)[1]):
                    spare.append(f"{slot.keys[0]}: {field.description}")
                else:
                    schema = {**schema, "description": f"{field.description}\n{said}".strip()}
            properties[slot.keys[0]] = bounds.with_validator(schema, field.validator)
            slots.append(slot)
        if len(properties) < len(slots):
            raise ConfigError(f"two fields of {where} have the same alias")
        schema = {
            "type": "object",
            **({"description": "\n".join(spare)} if spare else {}),
            "properties": properties,
            "required": [slot.keys[0] for slot in slots if slot.required],
            "additionalProperties": False,
        }
        return Shape(schema, unquoting(values.record(make, slots)))

    def _field(self, field: Field, where: str) -> tuple[Schema, Slot]:
        is_checked = any(getattr(x, "validate_default", 0) for x in hints.peel(field.hint)[1])
        given = field.default if is_checked or models.is_field(field.default) else NO_DEFAULT
        (schema, load), adapter = self._annotated(field.hint, given, where)
        slot = Slot(field.name, [field.name], load, field.required)
        if adapter:
            slot = slot._replace(keys=adapter.keys(field.name))
            if field.required or given is not NO_DEFAULT:  # Else Python's own default holds.
                required = adapter.info.is_required()
                slot = slot._replace(required=required, make_default=adapter.make_default)
        default = field.default.value if isinstance(field.default, enum.Enum) else field.default
        if isinstance(default, str | int) or (type(default) is float and math.isfinite(default)):
            schema = {**schema, "default": default}
        return schema, slot

    def shape(self, hint: Any, where: str) -> Shape:
        return self._annotated(hint, NO_DEFAULT, where)[0]

    def _annotated(
        self, hint: Any, default: Any, where: str
    ) -> tuple[Shape, models.Adapter | None]:
        core, notes = hints.peel(hint)
        adapter = None
        if models.claims(hint, default):
            shape, adapter = self._by_pydantic(hint, default, where)
        else:
            shape = self._bare(core, where)
            if limits := [note for note in notes if models.package_of(note) == "annotated_types"]:
                shape = _limited(shape, limits, where)
        if description := " ".join(note for note in notes if isinstance(note, str)):
            said = shape.schema.get("description", "")
            shape = Shape(
                {**shape.schema, "description": f"{description}\n{said}".strip()}, shape.load
            )
        return shape, adapter

    def _by_pydantic(
        self, hint: Any, default: Any, where: str
    ) -> tuple[Shape, models.Adapter | None]:
        core, notes = hints.peel(hint)
        try:
            adapter = models.Adapter(hint, default)
            return Shape(adapter.schema(self._reserve, self._definitions), adapter.load), adapter
        except Exception as exc:
            if models.is_pydantic(get_origin(core) or core):
                raise ConfigError(f"pydantic has no JSON schema for {where}: {exc}") from exc
        # It holds a class that pydantic does not know, such as one of attrs. That is built here,
        # and pydantic then applies its annotations.
        schema, load = self._bare(core, where)
        try:
            adapter = models.Adapter(models.built_by(load, notes), default)
        except Exception as exc:
            raise ConfigError(f"pydantic cannot apply the annotations of {where}: {exc}") from exc
        schema = bounds.with_notes(schema, [adapter.info])
        if adapter.info.description:
            schema = {**schema, "description": adapter.info.description}
        return Shape(schema, adapter.load), adapter

    def _bare(self, hint: Any, where: str) -> Shape:
        origin, args = get_origin(hint) or hint, get_args(hint)
        if not isinstance(origin, abc.Hashable):
            raise _unfit(hint, where)
        if origin in _SYNONYMS:
            return self._bare(_SYNONYMS[origin], where)
        if hint is Any:
            return Shape({}, values.anything)
        if hint is typing.Self and (records := [x for x in self._open if _is_record(x)]):
            return self._named(records[-1], where)
        if origin in hints.UNIONS:
            schemas, loads = zip(*[self.shape(arg, where) for arg in args], strict=True)
            return Shape({"anyOf": list(schemas)}, values.either(loads))
        if _is_record(hint) or hints.is_alias(hint) or isinstance(hint, str | typing.ForwardRef):
            return self._named(hint, where)
        if origin is Literal or isinstance(hint, enum.EnumType):
            schema, load = _choice(hint, where)
        elif origin in _ARRAYS:
            schema, load = self._array(hint, where)
        elif origin in _MAPPINGS:
            schema, load = self._mapping(hint, where)
        else:
            schema, load = _scalar(origin, hint, where)
        return Shape(schema, unquoting(load))

    def _array(self, hint: Any, where: str) -> Shape:
        origin, args = get_origin(hint) or hint, get_args(hint)
        make = _ARRAYS[origin]
        if hint == tuple[()] or (origin is tuple and args and args[-1] is not ...):
            shapes = [self.shape(arg, where) for arg in args]
            items = [shape.schema for shape in shapes]
            schema: Schema = {"type": "array", "items": items[0] if items else {}}
            if any(item != items[0] for item in items):
                schema = {"type": "array", "prefixItems": items, "items": {"anyOf": items}}
            schema |= {"minItems": len(items), "maxItems": len(items)}
            return Shape(schema, values.array(make, [each.load for each in shapes], repeat=False))
        item = self.shape(args[0] if args else Any, where)
        if make in (set, frozenset) and args and not _can_hash(args[0]):
            raise ConfigError(
                f"{where} has the hint {hint!r}, but a set cannot hold such items; "
                "use a list, or items that are frozen"
            )
        load = values.array(make, [item.load], repeat=True)
        return Shape({"type": "array", "items": item.schema}, load)

    def _mapping(self, hint: Any, where: str) -> Shape:
        origin, args = get_origin(hint) or hint, get_args(hint) or (str,)
        key_hint, value_hint, *_ = *args, int if origin is collections.Counter else Any
        key, value = self.shape(key_hint, where), self.shape(value_hint, where)
        if any(x.get("type") != "string" for x in key.schema.get("anyOf", [key.schema]) if x):
            raise _unfit(hint, where)
        schema = {"type": "object", "additionalProperties": value.schema or True}
        if key.schema.keys() - {"type"}:
            schema["propertyNames"] = key.schema
        return Shape(schema, values.mapping(_MAPPINGS[origin], key.load, value.load))

    def _named(self, hint: Any, where: str) -> Shape:
        """A class or an alias, which may hold itself."""
        key = get_origin(hint) or hint, repr(get_args(hint))
        if key not in self._recursive and hint in self._open:
            self._recursive[key] = self._reserve(getattr(key[0], "__name__", "Value"))
        elif key not in self._recursive:
            if len(self._open) > 50:
                raise ConfigError(f"the classes in {where[:80]} nest more than 50 levels deep")
            outer = self._namespace
            self._open.append(hint)
            shape = self._expand(hint, where)
            self._open.pop()
            self._namespace = outer
            if key not in self._recursive:
                return shape
            self._definitions[self._recursive[key]], self._loads[key] = shape
        loads = self._loads
        reference = {"$ref": f"#/$defs/{self._recursive[key]}"}
        return Shape(reference, lambda data, reading: loads[key](data, reading))

    def _expand(self, hint: Any, where: str) -> Shape:
        if isinstance(hint, str | typing.ForwardRef):
            return self.shape(self._namespace.resolve(hint, where), where)
        owner = get_origin(hint) or hint
        self._namespace = Namespace.of(owner, self._local_names)
        if hints.is_alias(hint):
            return self.shape(self._namespace.resolve(hints.aliased(hint), where), where)
        if inspect.isabstract(owner):
            raise ConfigError(
                f"{where} is a {owner.__name__}, which is abstract; name its subclasses"
            )
        return self.record(owner, hints.fields_of(hint, self._local_names), where)

    def _reserve(self, name: str) -> str:
        name += str(len(self._definitions) or "")
        self._definitions[name] = {}
        return name


def _is_record(hint: Any) -> bool:
    return hints.is_record(get_origin(hint) or hint)


def _choice(hint: Any, where: str) -> Shape:
    options = list(get_args(hint) or hint)
    if isinstance(hint, type) and issubclass(hint, enum.Flag) and len(options) <= 6:
        for flag in options.copy():
            options += [flag | other for other in options if flag not in other]
        options = list(dict.fromkeys(options))
    try:
        written = [as_plain(option) for option in options]
    except ValueError:
        written = []
    if not written:
        raise _unfit(hint, where)
    kinds = {_KINDS.get(type(each)) for each in written}
    kind = {"type": kinds.pop()} if len(kinds) == 1 and None not in kinds else {}
    return Shape({**kind, "enum": written}, values.choice(list(zip(written, options, strict=True))))


def _scalar(cls: Any, hint: Any, where: str) -> Shape:
    if cls in (bool, type(None)):
        return Shape({"type": _KINDS[cls]}, values.boolean if cls is bool else values.null)
    if isinstance(cls, type) and issubclass(cls, int | float):
        return Shape({"type": "integer" if issubclass(cls, int) else "number"}, values.number(cls))
    if isinstance(cls, type) and (scalar := scalar_for(cls)):
        return Shape({"type": "string", **scalar.keywords}, values.text(cls, scalar))
    raise _unfit(hint, where)


def _limited(shape: Shape, notes: list[Any], where: str) -> Shape:
    """`annotated_types`, in a program without pydantic."""
    schema = bounds.with_notes(shape.schema, notes)
    for note in notes:
        limited = bounds.with_notes(shape.schema, [note])
        if {**limited, "description": ""} == {**shape.schema, "description": ""}:
            raise ConfigError(f"{where} has {note!r}, which needs pydantic; import that first")
    check = conforming(schema)
    return Shape(schema, lambda data, reading: shape.load(check(data, reading), reading))


def _can_hash(hint: Any) -> bool:
    def can(each: Any) -> bool:
        cls = get_origin(each) or each
        cls = _ARRAYS.get(cls) or _MAPPINGS.get(cls) or cls
        if cls is tuple:
            return all(_can_hash(arg) for arg in get_args(each) if arg is not ...)
        return getattr(cls, "__hash__", None) is not None

    return any(map(can, hints.members(hint)))


def _unfit(hint: Any, where: str) -> ConfigError:
    return ConfigError(
        f"{where} has the hint {hint!r}, which has no JSON schema; use str, int, float, bool, "
        "Literal, Enum, a union, a list, a dict with str keys, an attrs class, a dataclass, a "
        "TypedDict or a pydantic model, or write the schema yourself"
    )

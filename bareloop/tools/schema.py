"""From a type hint to its JSON schema, and to the target that `from_json` loads data into.

One walk over the hint makes both, so they agree, and a hint that cannot work is refused before any
call. What belongs to pydantic is handed to pydantic. Classes are written in place, which more
models follow; only a recursive one gets a `$ref`.
"""

import enum
import inspect
import json
import math
import types
import typing
from collections import abc
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

from bareloop.errors import ConfigError
from bareloop.tools import bounds, from_json, hints, pydantic_types
from bareloop.tools.corrections import (
    JSON_TYPES,
    PARSED_AS,
    JsonReader,
    Load,
    Mismatch,
    Schema,
    unquote,
)
from bareloop.tools.from_json import ARRAYS, MAPPINGS, SYNONYMS, Custom, Slot, loader
from bareloop.tools.hints import NO_DEFAULT, Field, Namespace, origin_of
from bareloop.tools.pydantic_types import Adapter
from bareloop.tools.scalars import scalar_for

_KEY_PATTERNS = {
    "integer": "-?[0-9]+",
    "number": r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?",
    "boolean": "true|false",
    "null": "null",
}
_MAX_NESTING = 50


class Shape(NamedTuple):
    schema: Schema
    target: Any
    #: For a hint that pydantic reads. It knows the field's aliases and default.
    adapter: Adapter | None = None


class Builder:
    """Makes the `JsonReader` of one tool or one type of answer. `where` names a place in errors."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._local_names = namespace.local_names
        self._definitions: dict[str, Schema] = {}
        # The classes and aliases that the walk is inside of, and those that it met again there.
        self._open: list[Any] = []
        self._recursive: dict[Any, str] = {}
        self._loads: dict[Any, Load] = {}

    def finish(self, shape: Shape) -> JsonReader:
        """The shape as a root, with the definitions that it refers to."""
        schema = shape.schema
        if "$ref" in schema:
            schema = self._definitions.get(schema["$ref"].removeprefix("#/$defs/"), schema)
        definitions = {"$defs": self._definitions} if self._definitions else {}
        return JsonReader({**schema, **definitions}, loader(shape.target))

    def record(self, make: Callable[..., object], fields: list[Field], where: str) -> Shape:
        """If `Annotated` describes a field too, its docstring's note goes on the whole object."""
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
        return Shape(schema, Custom(from_json.record(make, slots)))

    def _field(self, field: Field, where: str) -> tuple[Schema, Slot]:
        # pydantic sees a default only if it is a `Field()` or is to be validated.
        is_checked = any(getattr(x, "validate_default", 0) for x in hints.peel(field.hint)[1])
        given = (
            field.default if is_checked or pydantic_types.is_field(field.default) else NO_DEFAULT
        )
        schema, target, adapter = self.shape(field.hint, where, given)
        slot = Slot(field.name, [field.name], loader(target), field.required)
        if adapter:
            slot = slot._replace(keys=adapter.keys(field.name))
            if field.required or given is not NO_DEFAULT:  # Else Python's own default holds.
                required = adapter.info.is_required()
                slot = slot._replace(required=required, make_default=adapter.make_default)
        default = field.default.value if isinstance(field.default, enum.Enum) else field.default
        if isinstance(default, str | int) or (type(default) is float and math.isfinite(default)):
            schema = {**schema, "default": default}
        return schema, slot

    def shape(self, hint: Any, where: str, default: Any = NO_DEFAULT) -> Shape:
        core, notes = hints.peel(hint)
        bounds.require_fit(core, [*notes, default], where)
        if pydantic_types.claims(hint, default):
            shape = self._by_pydantic(hint, default, where)
        else:
            shape = self._bare(core, where)
            if limits := [x for x in notes if pydantic_types.package_of(x) == "annotated_types"]:
                load = bounds.enforcing(limits, loader(shape.target), where)
                shape = Shape(bounds.with_notes(shape.schema, limits), Custom(load))
        if description := " ".join(note for note in notes if isinstance(note, str)):
            description = f"{description}\n{shape.schema.get('description', '')}".strip()
            shape = shape._replace(schema={**shape.schema, "description": description})
        return shape

    def _by_pydantic(self, hint: Any, default: Any, where: str) -> Shape:
        core, notes = hints.peel(hint)
        try:
            adapter = Adapter(hint, default)
            schema = adapter.schema(self._reserve, self._definitions)
            return Shape(schema, Custom(adapter.load), adapter)
        except Exception as exc:
            if pydantic_types.is_pydantic(origin_of(core)):
                raise ConfigError(f"pydantic has no JSON schema for {where}: {exc}") from exc
        # It holds a class that pydantic does not know, such as one of attrs. That is built here,
        # and pydantic then applies its annotations.
        schema, target, _ = self._bare(core, where)
        try:
            adapter = Adapter(pydantic_types.built_by(loader(target), notes), default)
        except Exception as exc:
            raise ConfigError(f"pydantic cannot apply the annotations of {where}: {exc}") from exc
        schema = bounds.with_notes(schema, [adapter.info])
        if adapter.info.description:
            schema = {**schema, "description": adapter.info.description}
        return Shape(schema, Custom(adapter.load), adapter)

    def _bare(self, hint: Any, where: str) -> Shape:
        origin = origin_of(hint)
        if not isinstance(origin, abc.Hashable):
            raise _unfit(hint, where)
        if origin in SYNONYMS:
            return self._bare(SYNONYMS[origin], where)
        if hint is Any:
            return Shape({}, Any)
        if hint is typing.Self and (records := [x for x in self._open if _is_record(x)]):
            return self._named(records[-1], where)
        if origin in hints.UNIONS:
            members = [self.shape(arg, where) for arg in get_args(hint)]
            load = from_json.union([loader(member.target) for member in members])
            return Shape({"anyOf": [member.schema for member in members]}, Custom(load))
        if _is_record(hint) or hints.is_alias(hint) or isinstance(hint, str | typing.ForwardRef):
            return self._named(hint, where)
        if from_json.is_choice(hint):
            return _choice(hint, where)
        if origin in ARRAYS:
            return self._array(hint, where)
        return self._mapping(hint, where) if origin in MAPPINGS else _scalar(hint, where)

    def _array(self, hint: Any, where: str) -> Shape:
        origin, args = origin_of(hint), get_args(hint)
        if from_json.is_fixed_tuple(hint):
            shapes = [self.shape(arg, where) for arg in args]
            items = [shape.schema for shape in shapes]
            schema: Schema = {"type": "array", "items": items[0] if items else {}}
            if any(item != items[0] for item in items):
                schema = {"type": "array", "prefixItems": items, "items": {"anyOf": items}}
            schema |= {"minItems": len(items), "maxItems": len(items)}
            return Shape(schema, types.GenericAlias(tuple, tuple(each.target for each in shapes)))
        item = self.shape(args[0] if args else Any, where)
        if ARRAYS[origin] in (set, frozenset) and args and not _can_hash(args[0]):
            raise ConfigError(
                f"{where} has the hint {hint!r}, but a set cannot hold such items; "
                "use a list, or items that are frozen through and through"
            )
        target = types.GenericAlias(origin, (item.target, ...) if origin is tuple else item.target)
        return Shape({"type": "array", "items": item.schema}, target)

    def _mapping(self, hint: Any, where: str) -> Shape:
        key_hint, value_hint = from_json.key_and_value(hint)
        key, value = self.shape(key_hint, where), self.shape(value_hint, where)
        if (names := _as_key(key.schema)) is None or not _can_hash(key_hint):
            raise _unfit(hint, where)
        schema = {"type": "object", "additionalProperties": value.schema or True}
        if names.keys() - {"type", PARSED_AS}:
            schema["propertyNames"] = names
        key_target = key.target if names == key.schema else _unquoting(loader(key.target))
        return Shape(schema, types.GenericAlias(origin_of(hint), (key_target, value.target)))

    def _named(self, hint: Any, where: str) -> Shape:
        """A class or an alias, which may hold itself."""
        key = origin_of(hint), repr(get_args(hint))
        if key not in self._recursive and hint in self._open:
            self._recursive[key] = self._reserve(getattr(key[0], "__name__", "Value"))
        elif key not in self._recursive:
            if len(self._open) > _MAX_NESTING:
                raise ConfigError(
                    f"the classes in {where[:80]} nest over {_MAX_NESTING} levels deep"
                )
            outer = self._namespace
            self._open.append(hint)
            schema, target, _ = self._expand(hint, where)
            self._open.pop()
            self._namespace = outer
            if key not in self._recursive:
                return Shape(schema, target)
            self._definitions[self._recursive[key]], self._loads[key] = schema, loader(target)
        loads = self._loads  # The load is not there until the walk has left the class.
        reference = {"$ref": f"#/$defs/{self._recursive[key]}"}
        return Shape(reference, Custom(lambda data: loads[key](data)))

    def _expand(self, hint: Any, where: str) -> Shape:
        if isinstance(hint, str | typing.ForwardRef):
            return self.shape(self._namespace.resolve(hint, where), where)
        owner = origin_of(hint)
        self._namespace = Namespace.of(owner, self._local_names)
        if hints.is_alias(hint):
            return self.shape(self._namespace.resolve(hints.aliased(hint), where), where)
        if inspect.isabstract(owner):
            raise ConfigError(
                f"{where} is a {owner.__name__}, which is abstract; name its subclasses"
            )
        fields = hints.fields_of(hint, self._local_names)
        try:
            if not hints.is_typed_dict(owner):
                inspect.signature(owner).bind(**{field.name: None for field in fields})
        except TypeError as exc:
            raise ConfigError(
                f"{where} is a {owner.__name__}, whose constructor must take its fields by "
                f"keyword: {exc}"
            ) from None
        return self.record(owner, fields, where)

    def _reserve(self, name: str) -> str:
        name += str(len(self._definitions) or "")
        self._definitions[name] = {}
        return name


def _is_record(hint: Any) -> bool:
    return hints.is_record(origin_of(hint))


def _choice(hint: Any, where: str) -> Shape:
    try:
        options = from_json.choices(hint)
    except ValueError:  # A member has no JSON form.
        options = []
    if not options:
        raise _unfit(hint, where)
    schema: Schema = {"enum": [written for written, _ in options]}
    kinds = {JSON_TYPES[type(written)][0] for written, _ in options}
    if len(kinds) == 1 and kinds.isdisjoint(["array", "object"]):
        schema = {"type": kinds.pop(), **schema}
    return Shape(schema, from_json.choice(options))


def _scalar(hint: Any, where: str) -> Shape:
    cls = origin_of(hint)
    if cls in (str, bool, type(None)):
        return Shape({"type": JSON_TYPES[cls][0]}, cls)
    if isinstance(cls, type) and issubclass(cls, int | float):
        return Shape({"type": "integer" if issubclass(cls, int) else "number"}, cls)
    if isinstance(cls, type) and (scalar := scalar_for(cls)):
        return Shape({"type": "string", **scalar.keywords, PARSED_AS: cls}, cls)
    raise _unfit(hint, where)


def _as_key(schema: Schema) -> Schema | None:
    """The schema of a mapping's key, which JSON writes as a string. None if it cannot be one."""
    if not schema or schema.get("type") == "string":
        return schema
    if "anyOf" in schema:
        options = [_as_key(each) for each in schema["anyOf"]]
        return None if None in options else {"anyOf": options}
    if "enum" in schema and not any(isinstance(each, list | dict) for each in schema["enum"]):
        names = [each if isinstance(each, str) else json.dumps(each) for each in schema["enum"]]
        return {"type": "string", "enum": names}
    pattern = _KEY_PATTERNS.get(str(schema.get("type")))
    return {"type": "string", "pattern": f"^({pattern})$"} if pattern else None


def _unquoting(load: Load) -> Custom:
    """For keys that are not strings, such as the "7" of a `dict[int, str]`."""

    def load_key(text: str) -> object:
        try:
            return load(text)
        except Mismatch as problem:
            try:
                key = unquote(text)
            except ValueError:
                raise problem from None
        return load(key)

    return Custom(load_key)


def _can_hash(hint: Any, within: tuple[Any, ...] = ()) -> bool:
    """Whether any value of this hint can be in a set."""

    def can(each: Any) -> bool:
        cls = origin_of(each)
        cls = ARRAYS.get(cls) or MAPPINGS.get(cls) or cls
        if cls is tuple:
            return all(_can_hash(arg, within) for arg in get_args(each) if arg is not ...)
        if cls not in within and (names := hints.attributes_of(cls)):
            # Only the class knows which fields it hashes, so it gets lists where they would be.
            fits = {x: _can_hash(hints.hint_of(each, x, {}), (*within, cls)) for x in names}
            try:
                hash(from_json.assemble(cls, {x: None if fits[x] else [] for x in names}))
            except Exception as exc:
                return "unhashable" not in str(exc)
        return getattr(cls, "__hash__", None) is not None

    return any(map(can, hints.members(hint)))


def _unfit(hint: Any, where: str) -> ConfigError:
    return ConfigError(
        f"{where} has the hint {hint!r}, which has no JSON schema; use str, int, float, bool, "
        "Literal, Enum, a union, a list, a dict with scalar keys, an attrs class, a dataclass, a "
        "TypedDict or a pydantic model, or write the schema yourself"
    )

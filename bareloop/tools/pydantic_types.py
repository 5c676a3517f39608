"""Handing pydantic's types and annotations to pydantic.

It is imported only once one of them has been met, so the user has imported it already.
"""

import json
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Any, get_args, get_origin

from bareloop.errors import ConfigError
from bareloop.tools.corrections import Load, Mismatch, Schema, StrictMismatch, map_schemas
from bareloop.tools.hints import NO_DEFAULT, UNIONS, origin_of, peel

_PACKAGES = ("pydantic", "pydantic_core", "annotated_types")
_MARKS = ("__get_pydantic_core_schema__", "__pydantic_validator__", "__pydantic_config__")
# Where a field is not strict, pydantic's complaint about a string is "int_parsing" and so on.
_STRICT_ERRORS = ("int_type", "float_type", "bool_type")


def package_of(thing: object) -> str:
    cls = thing if isinstance(thing, type) else type(thing)
    return cls.__module__.partition(".")[0]


def in_use() -> bool:
    return sys.modules.get("pydantic") is not None


def is_field(thing: object) -> bool:
    """Whether `pydantic.Field()` made this."""
    fields = sys.modules.get("pydantic.fields")
    return fields is not None and isinstance(thing, fields.FieldInfo)


def is_pydantic(thing: Any) -> bool:
    """Whether this class or annotation means something to pydantic alone."""
    if not in_use():
        return False
    if package_of(thing) in _PACKAGES or any(hasattr(thing, mark) for mark in _MARKS):
        return True
    # A plain dataclass with a @field_validator, or a model of pydantic 1.
    bases = thing.__mro__ if isinstance(thing, type) else ()
    return any(
        package_of(base) == "pydantic" or any(map(_is_decorator, vars(base).values()))
        for base in bases
    )


def _is_decorator(thing: object) -> bool:
    return type(thing).__name__ == "PydanticDescriptorProxy"


def claims(hint: Any, default: object = NO_DEFAULT) -> bool:
    """Whether this hint, at its outermost, is for pydantic to read."""
    core, notes = peel(hint)
    if is_field(default) or any(map(is_pydantic, notes)):
        return True
    if get_origin(core) in UNIONS:  # It picks the best of several models, not the first.
        return sum(map(claims, get_args(core))) > 1
    return is_pydantic(origin_of(core))


class Adapter:
    """One hint, as the only field of a model: only there does all of `Field()` have a meaning."""

    def __init__(self, hint: Any, default: object = NO_DEFAULT, *, any_class: bool = False) -> None:
        import pydantic
        from pydantic_core import PydanticUndefined

        core, notes = peel(hint, aliases=False)
        if any(base.__module__.startswith("pydantic.v1") for base in getattr(core, "__mro__", ())):
            raise ConfigError(f"{core.__name__} is from pydantic.v1; use pydantic 2's own classes")
        self._model: Any = pydantic.create_model(
            "Value",
            __config__={"populate_by_name": True, "arbitrary_types_allowed": any_class},
            value=(
                Annotated[core, *notes] if notes else core,
                PydanticUndefined if default is NO_DEFAULT else default,
            ),
        )
        self.info = self._model.model_fields["value"]

    def keys(self, name: str) -> list[str]:
        alias = self.info.validation_alias or name
        keys = [key for key in getattr(alias, "choices", [alias]) if isinstance(key, str)]
        if not keys:
            raise ConfigError(f"{name} has an AliasPath, which works only inside a pydantic model")
        return keys

    def schema(self, reserve: Callable[[str], str], definitions: dict[str, Schema]) -> Schema:
        """Models are written in place. Recursive ones get a reserved name in `definitions`."""
        from pydantic.json_schema import GenerateJsonSchema

        class Generator(GenerateJsonSchema):
            ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

            def field_title_should_be_set(self, schema: object) -> bool:
                return False

        whole = self._model.model_json_schema(schema_generator=Generator)
        recursive: dict[str, str] = {}

        def inline(schema: Schema, within: tuple[str, ...] = ()) -> Schema:
            schema = map_schemas(lambda each: inline(each, within), schema)
            if schema.pop("discriminator", None) and "oneOf" in schema:
                schema["anyOf"] = schema.pop("oneOf")  # The same here, and providers know it.
            name = schema.get("$ref", "").removeprefix("#/$defs/")
            if name not in whole.get("$defs", ()):
                return schema
            del schema["$ref"]
            if name in within and name not in recursive:
                recursive[name] = reserve(name)
            elif name not in recursive:
                body = inline(whole["$defs"][name], (*within, name))
                if name not in recursive:
                    return {**body, **schema}
                definitions[recursive[name]] = body
            return {"$ref": f"#/$defs/{recursive[name]}", **schema}

        return inline(next(iter(whole["properties"].values()), {}))

    def load(self, data: object) -> object:
        import pydantic

        try:  # As JSON, since a strict field takes a date as a string only there.
            return self._model.model_validate_json(json.dumps({"value": data})).value
        except pydantic.ValidationError as exc:
            errors = exc.errors()
        is_strict = any(e["type"] in _STRICT_ERRORS and isinstance(e["input"], str) for e in errors)
        kind = StrictMismatch if is_strict else Mismatch
        first, *others = [kind(error["msg"]).under(*error["loc"][1:]) for error in errors[:10]]
        raise kind("; ".join([first.problem, *map(str, others)]), first.path)

    def make_default(self) -> object:
        import pydantic

        try:
            return self._model().value
        except pydantic.ValidationError as exc:
            raise TypeError(f"a default fails its own validation: {exc}") from None

    def dump(self, value: object, fallback: Callable[[Any], object]) -> list[object]:
        """The value as JSON data, in a list that is empty if the field is excluded."""
        return list(dump_model(self._model.model_construct(value=value), fallback).values())


def built_by(load: Load, notes: list[Any]) -> Any:
    """A hint that applies annotations to a type that pydantic does not know."""
    import pydantic

    return Annotated[Any, pydantic.PlainValidator(lambda data: load(data)), *notes]


def dump_model(model: Any, fallback: Callable[[Any], object]) -> Any:
    """The model's own JSON data. `fallback` writes the classes that pydantic does not know."""
    options = {"by_alias": True, "warnings": False}
    if _holds_iterator(model):  # It may never end, and this leaves it unread.
        return model.model_dump(**options)
    try:
        return json.loads(model.model_dump_json(**options))
    except ValueError:  # Only now, since pydantic before 2.11 lacks the option.
        return json.loads(model.model_dump_json(**options, fallback=fallback))


def _holds_iterator(value: object) -> bool:
    if hasattr(type(value), "__pydantic_serializer__"):
        value = getattr(value, "__dict__", None)
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_iterator, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Iterator)

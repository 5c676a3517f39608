"""Checking JSON, with jsonschema, against a schema that someone wrote by hand.

What cannot be checked is refused. A schema that is invalid, refers to something outside itself or
has an unusable pattern is a `ConfigError`. Data whose check takes too long is a `Mismatch`.

The schema may come from a browser or a server, so a check has a budget of steps, and the keywords
on which jsonschema could spend unbounded time are replaced. Older drafts are respelled as 2020-12,
since schemas often mix them.
"""

import contextvars
import functools
import json
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from bareloop.conversation.text import JsonOutline
from bareloop.errors import ConfigError
from bareloop.tools.corrections import (
    JsonReader,
    Mismatch,
    Schema,
    hashable,
    is_multiple,
    map_schemas,
    shown,
)
from bareloop.tools.patterns import compile_for_schema

#: The processor time that the patterns of one check may take, beyond what its size needs.
PATTERN_SECONDS = 0.25
#: How many parts of its schema a check may apply, to begin with and for each value in the data.
BASE_STEPS, STEPS_PER_VALUE = 20_000, 500
#: Each has the same form as a keyword of draft 7.
_NEWER_KEYWORDS = {
    **dict.fromkeys(["$defs", "dependentSchemas"], "properties"),
    **dict.fromkeys(["unevaluatedProperties", "unevaluatedItems", "contentSchema"], "not"),
    **dict.fromkeys(["minContains", "maxContains"], "minItems"),
    **dict.fromkeys(["$anchor", "$dynamicAnchor"], "$id"),
    "prefixItems": "allOf",
}
_NOTES = ("title", "description", "examples", "format", "deprecated", "$comment", "$schema")


def copy_of(schema: Mapping[str, Any], label: str) -> Schema:
    try:
        return dict(json.loads(json.dumps({**schema}, allow_nan=False)))
    except (TypeError, ValueError, RecursionError) as exc:
        raise ConfigError(f"the schema of {label} is not a JSON object: {exc}") from None


def reader_for(schema: Mapping[str, Any], label: str) -> JsonReader:
    """A reader whose value is the data itself."""
    try:
        return _reader_for(json.dumps({**schema}))
    except (ValueError, RecursionError) as exc:
        raise ConfigError(f"the schema of {label} cannot be used: {exc}") from None


@functools.lru_cache(256)
def _reader_for(text: str) -> JsonReader:
    schema = _respelled(json.loads(text))
    patterns = compile_for_schema(_check_schema(schema))
    return JsonReader(schema, lambda data: _Check(patterns, data).run(schema))


def _respelled(schema: Schema) -> Schema:
    """Draft 2020-12 for the spellings of OpenAPI and of older drafts, without mere notes."""
    choices = schema.get("oneOf")
    schema = map_schemas(_respelled, schema)
    # `format` refuses nothing, so of the choices that differ only by it several would fit.
    if isinstance(choices, list) and any(isinstance(x, dict) and "format" in x for x in choices):
        schema["oneOf"] = [{"anyOf": schema["oneOf"]}]
    for keyword in _NOTES:
        if not isinstance(schema.get(keyword), dict) or keyword == "examples":
            schema.pop(keyword, None)
    if isinstance(name := schema.get("$id"), str) and name.startswith("#"):
        schema |= {} if "/" in schema.pop("$id") or name == "#" else {"$anchor": name[1:]}
    if isinstance(schema.get("$ref"), str):
        schema["$ref"] = re.sub(r"(?<!properties)/items/(?=\d)", "/prefixItems/", schema["$ref"])
    if isinstance(schema.get("items"), list):
        schema |= {"prefixItems": schema["items"], "items": schema.pop("additionalItems", True)}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(needs := schema.get("dependencies"), dict):
        schema["dependentSchemas"] = {
            key: {"required": each} if isinstance(each, list) else each
            for key, each in needs.items()
        }
    if schema.get("nullable") is True and isinstance(schema.get("type"), str):
        schema["type"] = [*dict.fromkeys([schema["type"], "null"])]
        if isinstance(schema.get("enum"), list):
            schema["enum"] = [*schema["enum"], None]
    return schema


@functools.cache
def _meta_validator() -> Any:
    """Draft 7's meta-schema with the newer keywords: that of 2020-12 is several times slower."""
    import jsonschema

    meta = dict(jsonschema.Draft7Validator.META_SCHEMA)
    keywords = dict(meta["properties"])
    for new, like in _NEWER_KEYWORDS.items():
        keywords[new] = keywords[like]
    keywords["dependentRequired"] = {"type": "object", "additionalProperties": keywords["required"]}
    return jsonschema.Draft7Validator({**meta, "properties": keywords})


def _check_schema(schema: Schema) -> set[str]:
    """Raise a `ValueError` unless all that a check could reach is valid. Gives its patterns."""
    import jsonschema
    from referencing import Registry
    from referencing.jsonschema import DRAFT202012

    root = DRAFT202012.create_resource(schema)
    waiting = [(root, Registry().resolver_with_root(root), True)]
    parts: dict[int, Schema] = {}
    while waiting:
        resource, resolver, is_unchecked = waiting.pop(0)
        if isinstance(part := resource.contents, bool) or id(part) in parts:
            continue
        if is_unchecked:
            errors = _meta_validator().iter_errors(part)
            if error := jsonschema.exceptions.best_match(errors):
                raise ValueError(_mismatch(error))
        parts[id(part)] = part
        waiting[:0] = [(x, resolver.in_subresource(x), False) for x in resource.subresources()]
        if "$ref" in part:
            try:
                found = resolver.lookup(part["$ref"])
            except Exception:
                raise ValueError(
                    f"$ref {part['$ref']!r} leads to nothing in it; put that part under $defs"
                ) from None
            waiting.append((DRAFT202012.create_resource(found.contents), found.resolver, True))
    keywords = {keyword for part in parts.values() for keyword in part}
    if unsupported := keywords & {"$dynamicRef", "$recursiveRef", "$schema"}:
        raise ValueError(f"{min(unsupported)} is not supported there; use $ref and $defs")
    if {"unevaluatedProperties", "patternProperties"} <= keywords:  # jsonschema would use `re`.
        raise ValueError("with patternProperties, use additionalProperties, not unevaluated ones")
    patterns = {part["pattern"] for part in parts.values() if "pattern" in part}
    return patterns.union(*(part.get("patternProperties", ()) for part in parts.values()))


class _Check:
    """One check of some data, with the keywords that need to remember something during it."""

    def __init__(self, patterns: dict[str, Any], data: object) -> None:
        self._patterns, self._data = patterns, data
        values = JsonOutline().count_values(json.dumps(data))
        self._steps_left = BASE_STEPS + STEPS_PER_VALUE * values
        self._seconds_left = PATTERN_SECONDS
        self._referred: dict[tuple[int, int], Any] = {}

    def run(self, schema: Schema) -> object:
        from referencing import Registry

        validator = _validator_class()(schema, registry=Registry())  # Which fetches nothing.
        token = _current.set(self)
        try:
            error = next(validator.iter_errors(self._data), None)
        finally:
            _current.reset(token)
        if error:
            raise _mismatch(error)
        return self._data

    def count_step(self) -> None:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise Mismatch("it could not be checked in time, since its schema branches too much")

    def ref(self, validator: Any, ref: str, data: object, schema: Schema) -> Iterator[Any]:
        """Remembers its verdicts: each branch of a recursive `anyOf` checks the same children."""
        import jsonschema

        key = id(schema), id(data)
        if key not in self._referred:
            follow = jsonschema.Draft202012Validator.VALIDATORS["$ref"]
            error = next(follow(validator, ref, data, schema), None)
            self._referred[key] = error and (_message(error), error.path)
        if verdict := self._referred[key]:
            yield _error(verdict[0], path=verdict[1])

    def _matches(self, pattern: str, text: str) -> bool:
        self._seconds_left += 1e-4 + 1e-6 * len(text)
        began = time.thread_time()
        try:
            return bool(self._patterns[pattern].search(text, timeout=max(self._seconds_left, 0)))
        except TimeoutError:  # Raised past jsonschema, so that a `not` cannot turn it into a pass.
            raise Mismatch(
                f"{shown(text)} could not be checked against {pattern} in time"
            ) from None
        finally:
            self._seconds_left -= time.thread_time() - began

    def pattern(self, validator: Any, pattern: str, data: object, _: Schema) -> Iterator[Any]:
        if isinstance(data, str) and not self._matches(pattern, data):
            yield _error(f"{data!r} does not match {pattern}")

    def pattern_properties(
        self, validator: Any, parts: Schema, data: object, _: Schema
    ) -> Iterator[Any]:
        for key, value in data.items() if isinstance(data, dict) else ():
            for pattern, part in parts.items():
                if self._matches(pattern, key):
                    yield from validator.descend(value, part, path=key)

    def additional_properties(
        self, validator: Any, part: object, data: object, schema: Schema
    ) -> Iterator[Any]:
        known, patterns = schema.get("properties", {}), schema.get("patternProperties", ())
        for key, value in data.items() if isinstance(data, dict) else ():
            if key in known or any(self._matches(pattern, key) for pattern in patterns):
                continue
            if part is False:
                yield _error(f"unknown field {shown(key)}; the fields are {[*known]}")
            else:
                yield from validator.descend(value, part, path=key)


_current: contextvars.ContextVar[_Check] = contextvars.ContextVar("check")


@functools.cache
def _validator_class() -> Any:
    import jsonschema

    keywords = {
        "$ref": lambda *args: _current.get().ref(*args),
        "pattern": lambda *args: _current.get().pattern(*args),
        "patternProperties": lambda *args: _current.get().pattern_properties(*args),
        "additionalProperties": lambda *args: _current.get().additional_properties(*args),
        "uniqueItems": _unique_items,
        "multipleOf": _multiple_of,
    }
    extend: Any = jsonschema.validators.extend
    cls = extend(jsonschema.Draft202012Validator, keywords)
    evolve = cls.evolve  # jsonschema calls it for each part of a schema that it enters.

    def counting_evolve(validator: Any, **changes: Any) -> Any:
        _current.get().count_step()
        return evolve(validator, **changes)

    cls.evolve = counting_evolve
    return cls


def _unique_items(validator: Any, wanted: bool, data: object, _: Schema) -> Iterator[Any]:
    """jsonschema compares each object with every other."""
    if wanted and isinstance(data, list) and len(set(map(hashable, data))) < len(data):
        yield _error("its items must all differ")


def _multiple_of(validator: Any, step: float, data: Any, _: Schema) -> Iterator[Any]:
    if validator.is_type(data, "number") and not is_multiple(data, step):
        yield _error(f"{data!r} is not a multiple of {step}")


def _error(message: str, **details: Any) -> Any:
    import jsonschema

    return jsonschema.ValidationError(message, **details)


def _message(error: Any) -> str:
    """jsonschema's own, without a long value, and with the reasons why no choice fits."""
    reasons = [str(Mismatch(_message(each)).under(*each.path)) for each in error.context[:10]]
    own: str = error.message.replace(repr(error.instance), shown(error.instance), 1)
    return "; or ".join(reason for reason in reasons if len(reason) < 500) or own


def _mismatch(error: Any) -> Mismatch:
    return Mismatch(_message(error)).under(*error.absolute_path)

"""Structured output: the schema to ask for, and the value in the reply.

A reply may have prose, thinking or a code block around its JSON. Every outermost object and array
in it is a candidate, and the answer is the one that fits. All of this takes linear time.
"""

import contextlib
import copy
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from bareloop.conversation.arguments import read_json, standard_json
from bareloop.conversation.text import JsonOutline, parse_json
from bareloop.conversation.thinking import without_reasoning
from bareloop.errors import ConfigError
from bareloop.tools import raw_schemas
from bareloop.tools.corrections import JsonReader, Mismatch, Schema, map_schemas, same_json
from bareloop.tools.hints import Namespace
from bareloop.tools.schema import Builder

# Providers want an object at the root, so any other answer is asked for as this field of one.
_KEY = "value"
_LONG = 8192
_ROOT_KEYWORDS = ["$schema", "$defs", "definitions"]
_FENCED = re.compile(r"```(?:json\b|[a-z]*+\n)?([^`]*+)```", re.I)
_OBJECT = r"""\{\s*+(?:["'}]|\w++\s*+:|\Z)"""
_ARRAY = r"""\[\s*+(?:[-\d"'\[\]{]|(?:true|false|null|True|False|None)\b|\Z)"""
_START = re.compile(f"{_OBJECT}|{_ARRAY}")
_OBJECT_START = re.compile(_OBJECT)
_NUMBERS_START = re.compile(r"\[\s*+[-\d]")
_TOKEN = re.compile(
    r""""(?:[^"\\]|\\.)*+(?:"|(?P<unended>\\?\Z))|(?<!\w)'(?:[^'\\]|\\.)*+'?"""
    r"|(?P<open>[\[{])|(?P<close>[\]}])|(?P<comma>,)",
    re.S,
)
_HALF_A_PAIR = re.compile(r"(?<!\\)\\u[dD][89abAB]..(?:\\(?:u.{0,3})?)?\Z")


class _Answer(NamedTuple):
    schema: Schema
    reader: JsonReader
    is_wrapped: bool
    #: That of the value itself, which is `schema` unless it is wrapped.
    own_schema: Schema

    def unwrap(self, data: Any) -> list[Any]:
        """What the data may mean, the likeliest first."""
        is_wrapper = self.is_wrapped and isinstance(data, dict) and data.keys() == {_KEY}
        return [data[_KEY], data] if is_wrapper else [data]

    def read(self, data: object) -> Any:
        problems = []
        for each in self.unwrap(data):
            try:
                return self.reader.read(each)
            except Mismatch as exc:
                problems.append(exc)
        raise problems[0]


def answer_schema(output_type: Any) -> Schema:
    """The schema of an object, for a type hint or a JSON schema."""
    return copy.deepcopy(_answer(output_type).schema)


def schema_to_store(output_type: Any) -> Schema:
    """A JSON schema that can stand in for this output type, once the type itself is gone."""
    return copy.deepcopy(_answer(output_type).own_schema)


def parse_answer(text: str, output_type: Any) -> Any:
    """The one fitting value in a reply, or a `ValueError` written for the model."""
    answer = _answer(output_type)
    text = without_reasoning(text).strip().removeprefix("\ufeff")
    found, problem = _values_in(text, scalars=answer.is_wrapped)
    fitting: list[tuple[object, object]] = []
    for data in found:
        if fitting and same_json(answer.unwrap(data)[0], fitting[0][0]):
            continue
        try:
            fitting.append((answer.unwrap(data)[0], answer.read(data)))
        except Mismatch as exc:
            if isinstance(data, dict) or not isinstance(problem, Mismatch):
                problem = exc
        if len(fitting) > 1:
            raise ValueError("it holds several different answers; give exactly one")
    if fitting:
        return fitting[0][1]
    if answer.is_wrapped and text and not re.search(r'\{\s*"', text) and text[0] not in "{[":
        with contextlib.suppress(Mismatch):  # A string that is written without its quotes.
            return answer.read(text)
    raise problem or ValueError("it is not JSON")


def _values_in(text: str, *, scalars: bool) -> tuple[list[object], ValueError | None]:
    try:
        return [read_json(text)], None
    except ValueError as exc:
        problem = ValueError(f"it is not JSON: {exc}")
    pieces = []
    for piece, is_closed in _excerpts(text):
        if not is_closed and not re.match(r"\[\s*[-\d]|.\s*\Z", piece):
            # What came before may be a draft of this one.
            raise ValueError("it is not JSON: an object or array in it is never closed")
        pieces.append(piece)
    if scalars:
        pieces += [piece for piece in _FENCED.findall(text) if piece.lstrip()[:1] not in "{["]
    found = []
    for piece in dict.fromkeys(pieces):
        try:
            found.append(read_json(piece))
        except ValueError as exc:
            problem = ValueError(f"it is not JSON: {exc}")
    return found, problem


def _excerpts(text: str) -> Iterator[tuple[str, bool]]:
    """Each outermost object or array, and whether it is closed."""
    at, starts = 0, _START
    while found := starts.search(text, at):
        start, depth = found.start(), 0
        for token in _TOKEN.finditer(text, start):
            depth += bool(token["open"]) - bool(token["close"])
            if not depth:
                at = token.end()
                yield text[start:at], True
                break
        else:
            yield text[start:], False
            if not _NUMBERS_START.match(text, start):
                return
            at, starts = start + 1, _OBJECT_START  # It may be prose, as in "[0, 1)".


class PartialAnswer:
    """Reads a growing text in linear time, however often it is asked.

    A long text is read again only when it has grown by a 32nd, or its last bracket has closed.
    """

    def __init__(self) -> None:
        self._text, self._outline, self._depth = "", JsonOutline(), 0
        self._read = 0
        self._value: Any = None

    def of(self, text: str, output_type: Any, *, whole: bool) -> Any:
        if len(text) < _LONG:
            return partial_answer(text, output_type)
        if not text.startswith(self._text):  # Another reply.
            self._text, self._outline, self._depth, self._read = "", JsonOutline(), 0, 0
        marks, was_open = self._outline.feed(text[len(self._text) :]), self._depth > 0
        self._depth += sum(map(marks.count, "[{")) - sum(map(marks.count, "]}"))
        self._text, news = text, len(text) - self._read
        if news > self._read // 32 or (news and (whole or (was_open and self._depth <= 0))):
            self._value, self._read = partial_answer(text, output_type), len(text)
        return self._value


def partial_answer(text: str, output_type: Any) -> Any:
    """The JSON of a reply that may still be streaming, or None if there is none yet."""
    is_wrapped = output_type is not None and _answer(output_type).is_wrapped
    # A space at the end may be inside an open string.
    text = without_reasoning(text).strip() + " " * text.endswith(" ")
    bare = re.sub(r"\A```\w*\s*", "", text).rstrip().rstrip("`\n")
    is_scalar = re.fullmatch(r'"(?:[^"\\]|\\.)*+["\\]?|[-+.\deE]+|true|false', bare, re.S)
    if is_scalar and (is_wrapped or output_type is None):
        pieces = [bare]
    else:
        pieces = [piece for piece, _ in _excerpts(text)]
        # An array beside an object is more likely a footnote than the answer.
        objects = [piece for piece in pieces if piece[0] == "{"]
        pieces = objects or (pieces if is_wrapped or output_type is None else [])
    for piece in reversed(pieces):
        with contextlib.suppress(ValueError):
            data = parse_json(standard_json(_completed(piece)))
            is_wrapper = is_wrapped and isinstance(data, dict) and data.keys() <= {_KEY}
            return data.get(_KEY) if is_wrapper else data
    return None


def _completed(text: str) -> str:
    """The start of a JSON value, closed. A key that has no value yet is left out.

    partial-json-parser takes quadratic time, so it is given only the last, unfinished item.
    """
    from partial_json_parser import Allow, ensure_json  # type: ignore[import-untyped]

    opened, start, last = [], 0, None
    for last in _TOKEN.finditer(text):
        if last["open"]:
            opened.append(last[0])
        elif last["close"]:
            del opened[-1:]
        if last["open"] or last["close"] or last["comma"]:
            start = last.end()
    done, item = text[:start], text[start:]
    if last and last["unended"] is not None:  # The library would strip a space from the string.
        item = re.sub(r" \Z", r"\\u0020", _HALF_A_PAIR.sub("", item))
    closers = ["}" if bracket == "{" else "]" for bracket in reversed(opened)]
    if not item.strip():
        return done + "".join(closers)
    opener = "".join(opened[-1:])
    try:
        partial = Allow.STR | Allow.NUM | Allow.COLLECTION
        closed: str = ensure_json(opener + item, partial, use_fast_fix=False)
    except (ValueError, IndexError):
        closed = opener + "".join(closers[:1])
    return done + closed.removeprefix(opener) + "".join(closers[1:])


def _answer(output_type: Any) -> _Answer:
    if isinstance(output_type, Mapping):
        return _of_schema(output_type)
    try:
        hash(output_type)
    except TypeError:
        return _of_hint.__wrapped__(output_type, "")
    return _of_hint(output_type, repr(output_type))


@functools.lru_cache(128)
def _of_hint(hint: Any, spelling: str) -> _Answer:
    """Unions in another order are equal, so the cache needs `spelling` to tell them apart."""
    if isinstance(hint, str):
        raise ConfigError(f"output_type is a type or a JSON schema, not the string {hint!r}")
    builder = Builder(Namespace({}))
    reader = builder.finish(builder.shape(hint, "output_type"))
    return _with_object_root(reader.schema, reader)


def _of_schema(given: Mapping[str, Any]) -> _Answer:
    schema = raw_schemas.copy_of(given, "output_type")
    if "properties" in schema:
        schema = {"type": "object", **schema}
    return _with_object_root(schema, raw_schemas.reader_for(schema, "output_type"))


def _with_object_root(schema: Schema, reader: JsonReader) -> _Answer:
    if schema.get("type") == "object" and schema.keys().isdisjoint(["anyOf", "oneOf"]):
        return _Answer(schema, reader, False, schema)

    def moved(part: Schema) -> Schema:
        part = map_schemas(moved, part)
        if re.match(r"#(?:$|/(?!\$defs/|definitions/))", str(part.get("$ref"))):
            part["$ref"] = f"#/properties/{_KEY}{part['$ref'][1:]}"
        return part

    inner = moved(schema)
    outer = {key: inner.pop(key) for key in _ROOT_KEYWORDS if key in inner}
    wrapper = {"properties": {_KEY: inner}, "required": [_KEY], "additionalProperties": False}
    return _Answer({"type": "object", **wrapper, **outer}, reader, True, schema)

"""The arguments of a call, from the text that the model wrote."""

import contextlib
import functools
import json
import re
from typing import Any

from bareloop.conversation.text import parse_json

_FENCED = re.compile(r"(`{1,4}+)(?:json5?|python|js|javascript)?(.*)\1", re.I | re.S)
# A string that is cut short matches too, so that nothing in it is taken for syntax.
_LOOSE = re.compile(
    r""""(?P<double>(?:[^"\\]+|\\.)*+)(?P<ended>"?)"""
    r"|'(?P<single>(?:[^'\\]+|\\.)*+)(?P<closed>')?"
    r"|(?P<space>\\[nrt]|\xa0)|,(?=\s*+[}\]])|\b(?P<word>[A-Za-z_]\w*+)(?P<colon>\s*+:)?",
    re.S,
)
_IN_STRING = re.compile(r"\\.|[^\\]+", re.S)
# A backslash that may begin an escape in some language, unlike those in `\d+\.py` or `C:\Users`.
_ESCAPE = re.compile(r"\\(?:[abefnrtuvx]|U\d|N\{|[^A-Za-z.()[\]{}+*?|^])")
_END_OF_CALL = re.compile(r"(?<=\})\s{0,9}(?:<\|\w+\|>|</(?:tool_call|function)>)\Z")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_MAX_WRAPPINGS = 5
MAX_REPAIR_CHARS = 1_000_000  # Respelling is slow, and holds up every other task.


def parse_arguments(text: str) -> dict[str, object]:
    """A call's arguments, or a `ValueError` if they could not be sent back to a provider."""
    arguments = parse_json(text)
    if not isinstance(arguments, dict):
        raise ValueError("they are not a JSON object")
    try:
        escaped = "\\ud" in text or "\\uD" in text
        (json.dumps(arguments, ensure_ascii=False) if escaped else text).encode()
    except UnicodeEncodeError:
        raise ValueError("they hold a lone surrogate, which is not valid Unicode") from None
    return arguments


def arguments_problem(text: str) -> str | None:
    if not isinstance(text, str):
        return _problem(text)
    return _of_short(text) if len(text) < 4096 else _of_long(text)


def _problem(text: str) -> str | None:
    try:
        parse_arguments(text)
    except (ValueError, TypeError) as exc:
        return str(exc)
    return None


# A call is judged three times in a row. The caches keep their texts alive, so only one long one.
_of_short, _of_long = functools.lru_cache(16)(_problem), functools.lru_cache(1)(_problem)


def repair_arguments(text: str) -> str:
    """The JSON object that is the one lossless reading of `text`, or else `text` itself.

    Nothing is ever completed, and no value dropped, so arguments that were cut short stay invalid.
    """
    if len(text) > MAX_REPAIR_CHARS or arguments_problem(text) is None:
        return text
    inner = text if _ESCAPE.search(text) else text.replace("\\", "\\\\")
    with contextlib.suppress(ValueError):
        for _ in range(_MAX_WRAPPINGS):
            inner = _once(_END_OF_CALL.sub("", inner.strip().removeprefix("\ufeff")))
            if fenced := _FENCED.fullmatch(inner):
                inner = fenced[2].strip()
            if re.match(r'\{(?:\s|\\n)*+\\"', inner):  # Encoded twice, less the outer quotes.
                inner = f'"{inner}"'
            inner = standard_json(inner) or "null"
            match read_json(inner):
                case None | []:
                    return "{}"
                case str(encoded):
                    inner = encoded
                case [dict()]:
                    inner = inner[1:-1]
                case _:
                    parse_arguments(inner)
                    return inner
    return text


def _once(text: str) -> str:
    """An object that is written several times over, once."""
    first = text[: (text + text).find(text, 1)]
    return first if first.startswith("{") and first.endswith("}") else text


def read_json(text: str) -> Any:
    """The one value that JSON, or nearly JSON, stands for. Otherwise a `ValueError`."""
    text = standard_json(text)
    value = parse_json(text)
    if isinstance(value, dict | list):
        json.loads(text, object_pairs_hook=_refuse_rivals)
    return value


def standard_json(text: str) -> str:
    """Respell raw line breaks, single quotes, bare keys, trailing commas and Python's constants."""
    return text if len(text) > MAX_REPAIR_CHARS else _LOOSE.sub(_respell, text)


def _respell(token: re.Match[str]) -> str:
    if word := token["word"]:
        return f'"{word}":' if token["colon"] else _PYTHON_WORDS.get(word, word)
    if token["space"]:
        return " "
    if token["closed"]:
        return f'"{_IN_STRING.sub(_escape, token["single"])}"'
    if token["double"] is not None:
        return f'"{_IN_STRING.sub(_escape, token["double"])}{token["ended"]}'
    return "" if token[0] == "," else token[0]


def _escape(found: re.Match[str]) -> str:
    if not found[0].startswith("\\"):
        return json.dumps(found[0], ensure_ascii=False)[1:-1]
    return "'" if found[0] == "\\'" else found[0]


def _refuse_rivals(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if any(fields[key] != value for key, value in pairs):
        raise ValueError("a key has two values")
    return fields

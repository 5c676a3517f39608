"""Text and JSON from outside, made safe to keep."""

import json
import math
from typing import Any

#: How many levels deep JSON from a model or a server may nest.
MAX_JSON_DEPTH = 200
MAX_JSON_VALUES = 250_000
_SLICE = 1 << 16


def valid_unicode(text: str) -> str:
    """Join surrogate pairs and replace lone surrogates, which UTF-8 cannot carry."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def shorten(text: str, limit: int) -> str:
    """Cut the middle out of a long text: both ends tend to matter, in logs above all."""
    if len(text) <= limit:
        return text
    marker = f"\n[... cut: the whole has {len(text):,} characters ...]\n"
    keep = max(limit - len(marker), 0)
    tail = keep // 3
    return text[: keep - tail] + marker + text[len(text) - tail :]


def excerpt(text: str, limit: int) -> str:
    """The start of a long text, for one that a `call` hook has yet to see.

    It ends with a line, a sentence or a quotation mark, so that no secret is cut in two.
    """
    if len(text) <= limit:
        return text
    end = max(text.rfind("\n", 0, limit), text.rfind('"', 0, limit), text.rfind(". ", 0, limit))
    return f"{text[: end + 1]}[... cut: the whole has {len(text):,} characters]"


class JsonOutline:
    """Follows JSON text, in pieces, to tell its punctuation from the contents of its strings."""

    def __init__(self) -> None:
        self._in_string = self._escaped = False

    def feed(self, piece: str) -> str:
        """The piece without its strings."""
        if self._escaped and piece:
            piece, self._escaped = piece[1:], False
        if "\\" in piece:
            piece = piece.replace("\\\\", "").replace('\\"', "")
            self._escaped = piece.endswith("\\")
        if '"' not in piece:
            return "" if self._in_string else piece
        runs = piece.split('"')
        outside = runs[self._in_string :: 2]
        self._in_string ^= len(runs) % 2 == 0
        return "".join(outside)

    def count_values(self, piece: str) -> int:
        """Feed a piece, and count its commas and opening brackets: each announces one value."""
        return sum(map(self.feed(piece).count, ",[{"))


def has_more_values(text: str, limit: int) -> bool:
    """Count the values in JSON text without parsing it."""
    if len(text) <= limit:
        return False
    outline = JsonOutline()
    for start in range(0, len(text), _SLICE):
        limit -= outline.count_values(text[start : start + _SLICE])
        if limit < 0:
            return True
    return False


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _integer(digits: str) -> int:
    return int(digits)


def _finite(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise ValueError(f"the number {digits[:40]} is out of range")
    return number


_standard = json.JSONDecoder(parse_constant=_no_constant, parse_float=_finite)
_with_nan = json.JSONDecoder()


class JsonTooDeep(ValueError):
    pass


def parse_json(
    text: str,
    max_depth: int = MAX_JSON_DEPTH,
    max_values: int | None = MAX_JSON_VALUES,
    allow_nan: bool = False,
) -> Any:
    """Parse standard JSON within limits. Anything else is a `ValueError`.

    It may nest `max_depth` (200) levels deep and hold `max_values` (250,000) values, or any number
    for None. An empty array or object counts as two. `allow_nan` admits `NaN` and `Infinity`.
    """
    if max_values is not None and has_more_values(text, max_values):
        raise ValueError(f"JSON holds more than {max_values:,} values")
    decoder = _with_nan if allow_nan else _standard
    if len(text) > _SLICE:
        # Other threads get a turn only in Python code, so have it call some.
        constant, real = decoder.parse_constant, decoder.parse_float
        decoder = json.JSONDecoder(parse_constant=constant, parse_float=real, parse_int=_integer)
    try:
        # This runs for every delta, so spare it `decode`'s two searches for outer whitespace.
        value, end = decoder.raw_decode(text) if text[:1] == "{" else (None, -1)
        if end != len(text):
            value = decoder.decode(text)
    except RecursionError:
        pass
    else:
        # Each level takes two characters, so most texts need no look at all.
        if len(text) <= 2 * max_depth or not _deeper(text, value, max_depth):
            return value
    raise JsonTooDeep(f"JSON is nested more than {max_depth} levels deep")


def _deeper(text: str, value: Any, max_depth: int) -> bool:
    if len(text) < _SLICE and text.count("{") + text.count("[") <= max_depth:
        return False
    level: list[Any] = [[value]]
    for _ in range(max_depth + 1):
        level = [
            inner
            for each in level
            for inner in (each.values() if isinstance(each, dict) else each)
            if type(inner) is dict or type(inner) is list
        ]
        if not level:
            return False
    return True


def literal(text: str, keep: str = "") -> str:
    """Spell out all that is invisible, but for `keep`, so that a person approves what they read."""
    if text.isprintable():
        return text
    return "".join(
        each if each.isprintable() or each in keep else each.encode("unicode_escape").decode()
        for each in text
    )

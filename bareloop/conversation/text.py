"""Text and JSON from outside, made safe to keep."""

import json
from typing import Any

MAX_JSON_DEPTH = 200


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


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_decoder = json.JSONDecoder(parse_constant=_no_constant)


def parse_json(text: str, max_depth: int = MAX_JSON_DEPTH) -> Any:
    """Parse standard JSON of bounded depth. Anything else is a `ValueError`."""
    try:
        # This runs for every delta, so spare it `decode`'s two searches for outer whitespace.
        value, end = _decoder.raw_decode(text) if text[:1] == "{" else (None, -1)
        if end != len(text):
            value = _decoder.decode(text)
    except RecursionError:
        pass
    else:
        # Each level takes two characters, so most texts need no look at all.
        if len(text) <= 2 * max_depth or not _deeper(text, value, max_depth):
            return value
    raise ValueError(f"JSON is nested more than {max_depth} levels deep")


def _deeper(text: str, value: Any, max_depth: int) -> bool:
    if text.count("{") + text.count("[") <= max_depth:
        return False
    level = [value]
    for _ in range(max_depth + 1):
        level = [each for each in level if isinstance(each, dict | list)]
        if not level:
            return False
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
    return True

"""Finding JSON among other text, whole or still being written. It takes linear time."""

import re
from collections.abc import Iterator

_OBJECT = r"""\{\s*+(?:["'}]|\w++\s*+:|\Z)"""
_ARRAY = r"""\[\s*+(?:[-\d"'\[\]{]|(?:true|false|null|True|False|None)\b|\Z)"""
_START = re.compile(f"{_OBJECT}|{_ARRAY}")
_OBJECT_START = re.compile(_OBJECT)
_NUMBERS_START = re.compile(r"\[\s*+[-\d]")
_BRACKET = re.compile(
    r""""(?:[^"\\]|\\.)*+"?|(?<!\w)'(?:[^'\\]|\\.)*+'?|(?P<open>[\[{])|(?P<close>[\]}])""", re.S
)
_TOKEN = re.compile(
    r'\s*+(?:(?P<string>"(?:[^"\\]|\\u[\da-fA-F]{4}|\\[^u])*+)(?P<closed>")?'
    r"|(?P<word>true|false|null|-?\d++(?:\.\d++)?(?:[eE][-+]?\d++)?)|(?P<mark>[][{}:,]))"
)


def excerpts(text: str) -> Iterator[tuple[str, bool]]:
    """Each outermost object or array, and whether it is closed."""
    at, starts = 0, _START
    while found := starts.search(text, at):
        start, depth = found.start(), 0
        for token in _BRACKET.finditer(text, start):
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


def completed(text: str) -> str:
    """The start of a JSON value, closed. A key that has no value yet is left out."""
    closers: list[str] = []
    at = end = 0
    quote, is_key = "", False
    while (token := _TOKEN.match(text, at)) and (closers or not at):
        at, mark = token.end(), token["mark"]
        if mark in ("{", "["):
            closers.append("}" if mark == "{" else "]")
        elif mark in ("}", "]") and closers:
            closers.pop()
        if mark not in (":", ",") and (mark or not is_key):
            end = at
        if token["string"] and not token["closed"]:
            quote = "" if is_key else '"'
            break
        is_key = mark in ("{", ",") and closers[-1:] == ["}"]
    start = text[:end]
    if quote and re.search(r"(?<!\\)\\u[dD][89abAB]..\Z", start[-7:]):  # Half of a pair.
        start = start[:-6]
    return start + quote + "".join(reversed(closers))

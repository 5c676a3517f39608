"""Regular expressions from a model, a browser or a server.

They are compiled by the `regex` package, whose matches take a `timeout`. Compiling takes none, and
writes each repeat out, so that size is bounded first. A bad pattern is a `ValueError`.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

#: The size of a search's pattern, or of all of a schema's, with their repeats written out.
MAX_PATTERN_SIZE = 30_000

# An escape, a class in brackets, a repeat in braces, or any one character.
_TOKEN = re.compile(
    r"\\[pPN]\{[\w &.=:/^-]*\}|\\.|\[\^?\]?(?:\[:\^?[\w &.=:/-]+:\]|\\.|[^\]\\])*+\]?"
    r"|\{(?:(?P<least>\d{1,30})|,)[,\d]*\}|.",
    re.S,
)
# To `regex` alone, "a{e}" means an "a" with any number of errors, which matches every text.
_AS_IN_PYTHON = {"{": r"\{"}
_AS_IN_JAVASCRIPT = {**_AS_IN_PYTHON, "$": r"\Z", ".": r"[^\n\r\u2028\u2029]"}


def compile_search(pattern: str, *, ignore_case: bool = True) -> Any:
    """A model's pattern, as `re` would read it."""
    if _written_out_size(pattern) > MAX_PATTERN_SIZE:
        raise ValueError("it is too long, or repeats too much")
    return _compile(pattern, _AS_IN_PYTHON, re.MULTILINE | (re.IGNORECASE if ignore_case else 0))


def compile_for_schema(patterns: Collection[str]) -> dict[str, Any]:
    """As in JavaScript, `$` and `.` allow no line break, and `\\d` and `\\w` are ASCII."""
    import regex

    if sum(map(_written_out_size, patterns)) > MAX_PATTERN_SIZE:
        raise ValueError("its patterns repeat too much; use minLength and maxLength for that")
    return {
        x: _compile(x, _AS_IN_JAVASCRIPT, 0 if re.search(r"\\[pP]|\(\?\w*u", x) else regex.ASCII)
        for x in patterns
    }


def _compile(pattern: str, spellings: Mapping[str, str], flags: int) -> Any:
    import regex

    if re.search(r"\(\?[a-z]*s", pattern):  # This flag lets a dot match line breaks.
        spellings = {**spellings, ".": "."}
    try:
        return regex.compile(_TOKEN.sub(lambda x: spellings.get(x[0], x[0]), pattern), flags)
    except Exception as exc:
        raise ValueError(f"the pattern {pattern!r} is invalid: {exc}") from None


def _written_out_size(pattern: str) -> int:
    if re.search(r"(?<!\\)(?:\\\\)*+\(\?[\w-]{0,20}[xV#]", pattern):  # They change the syntax.
        raise ValueError(f"the pattern {pattern!r} has a comment or a flag that is not supported")
    groups, last = [0], 0  # The size of each open group, and of what a repeat would apply to.
    for token in _TOKEN.finditer(pattern):
        if token[0] == "(":
            groups.append(0)
        elif token["least"] or token[0] == "+":
            groups[-1] += last * int(token["least"] or 1)
        else:
            last = groups.pop() + 1 if token[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
        if groups[-1] > MAX_PATTERN_SIZE:
            break
    return sum(groups)

"""Descriptions of a tool and its parameters, from a Google, NumPy or Sphinx docstring.

Text is moved and never deleted: a line is taken only if it belongs to a known parameter.
"""

import re
from collections.abc import Mapping

_HEAD = re.compile(
    r"[#* ]*(?:(?:keyword|other|optional) )?(?:args|arguments|parameters|params|kwargs)[:*]*", re.I
)
_UNDERLINE = re.compile(r"-{3,}|={3,}")
_OTHER_HEAD = re.compile(r"#.*|[A-Z][\w ]*:|(?:Returns?|Yields?|Raises|Notes?|Examples?):.*")
_NAME = r"[`*\\]*+\w++[`*]*+"
_ENTRY = re.compile(
    rf"(?:[-*+] +)?(?P<names>{_NAME}(?:, *{_NAME})*) *(?:\((?P<kind>.*?)\))? *"
    r"(?:(?::|--? )\**(?P<text>.*)|$)"
)
_SPHINX = re.compile(
    r"[:@](?P<role>param|parameter|arg|argument|key|keyword|type) +"
    r"(?:(?P<kind>[^:]*) )?(?P<names>\w+) *:(?P<text>.*)"
)
_FILLER = {"optional", "or", "of", "none"}


def parse_docstring(doc: str, types: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """The description, and that of each parameter. `types` has each one's hint, as text."""
    lines = doc.splitlines()
    notes: dict[str, list[str]] = {}
    kept: list[str] = []
    at = 0
    while at < len(lines):
        line = lines[at].strip()
        if _HEAD.fullmatch(line):
            start = at + 1 + _is_underlined(lines, at)
            end = _end_of_section(lines, at, start)
            rest = _take_entries(lines[start:end], types, notes, numpy=start > at + 1)
            kept += lines[at:start] + rest if "".join(rest).strip() or start == end else []
        elif (entry := _SPHINX.fullmatch(line)) and entry["names"] in types:
            end = _end_of_block(lines, at)
            kind, text = entry["kind"], entry["text"]
            kind, text = (text, "") if entry["role"] == "type" else (kind, text)
            _note(notes, types, entry["names"], kind, [text, *lines[at + 1 : end]])
        else:
            if line or kept[-1:] != [""]:
                kept.append(lines[at])
            end = at + 1
        at = end
    joined = {name: " ".join(" ".join(note).split()) for name, note in notes.items()}
    return "\n".join(kept).strip(), joined


def _take_entries(
    lines: list[str], types: Mapping[str, str], notes: dict[str, list[str]], *, numpy: bool
) -> list[str]:
    """Move the entries of a section to `notes`, and return the other lines."""
    rest: list[str] = []
    names: list[str] = []
    at = 0
    while at < len(lines):
        end = _end_of_block(lines, at)
        line, more = lines[at].strip(), lines[at + 1 : end]
        entry = _ENTRY.fullmatch(line)
        named = re.findall(r"\w+", entry["names"]) if entry else []
        if entry and all(name in types for name in named):
            names, kind, text = named, entry["kind"], entry["text"] or ""
            kind, text = (text, "") if numpy and not kind and more else (kind, text)
            for name in names:
                _note(notes, types, name, kind, [text, *more])
            names = [] if numpy else names
        elif names and line and not (entry and entry["text"] is not None):  # It wraps unindented.
            for name in names:
                notes[name] += [line, *more]
        else:
            names = []
            rest += lines[at:end]
        at = end
    return rest


def _note(
    notes: dict[str, list[str]],
    types: Mapping[str, str],
    name: str,
    kind: str | None,
    text: list[str],
) -> None:
    note = notes.setdefault(name, [])
    note += text
    # A type that only repeats the hint is in the schema already.
    if kind and not _words(kind) <= _words(types[name]) | _FILLER:
        note.append(f"({kind.strip()})")


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+|[<>=%$]", text.lower()))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _is_underlined(lines: list[str], at: int) -> bool:
    return at + 1 < len(lines) and bool(_UNDERLINE.fullmatch(lines[at + 1].strip()))


def _end_of_block(lines: list[str], first: int) -> int:
    """Where the lines that are indented under this one end."""
    end = first + 1
    for at in range(end, len(lines) if lines[first].strip() else end):
        if lines[at].strip():
            if _indent(lines[at]) <= _indent(lines[first]):
                break
            end = at + 1
    return end


def _end_of_section(lines: list[str], head: int, start: int) -> int:
    if (end := _end_of_block(lines, head)) > start:
        return end
    # Its entries are level with its heading, so it runs to the next heading.
    for at in range(start, len(lines)):
        is_level = _indent(lines[at]) <= _indent(lines[head])
        line = lines[at].strip()
        if is_level and line and (_is_underlined(lines, at) or _OTHER_HEAD.fullmatch(line)):
            return at
    return len(lines)

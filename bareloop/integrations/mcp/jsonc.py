"""A JSON file as editors save it and people type it."""

import json
import re
from pathlib import Path
from typing import Any

from bareloop import ConfigError

MAX_BYTES = 16 * 1024 * 1024

# A string or comment that never closes still matches, so that the time stays linear.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
# Comments, and what comes along from a web page: Markdown fences and unusual spaces.
_NOISE = re.compile(_STRING + r"|(//.*|/\*(?s:.*?)(?:\*/|\Z)|```\w*|[^\S \t\n])")
_TRAILING_COMMAS = re.compile(_STRING + r"|(,)(?=\s*+[]}])")


def read_jsonc(path: Path) -> Any:
    """Errors say where the fault is, and never quote it, since such files hold keys."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as exc:
        raise ConfigError(f"cannot read it ({exc.strerror}); check the path") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"it has over {MAX_BYTES:,} bytes; move the servers to a smaller file")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as exc:
        line = data.count(b"\n", 0, exc.start) + 1
        problem = f"line {line} is not UTF-8 or UTF-16; save the file as UTF-8"
    else:
        text = re.sub(r"\r+\n?", "\n", text).lstrip("\ufeff").rstrip("\x1a")
        for pattern in _NOISE, _TRAILING_COMMAS:
            text = pattern.sub(_blank, text)
        try:
            return json.loads(text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as exc:
            problem = _explain(exc)
        except (RecursionError, ValueError):
            problem = (
                "it is nested too deeply, or has a huge number; check that it is the right file"
            )
    raise ConfigError(problem)  # Out here, no exception that holds the text is its context.


def _blank(match: re.Match[str]) -> str:
    """Spaces, so that errors keep their line and column."""
    return match[0] if match[1] is None else re.sub(r".", " ", match[1])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) != value and not key.startswith(("//", "_comment")):
            raise ConfigError(f"{key!r} is given twice in one object; remove or rename one")
    return result


def _explain(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return 'it is empty; start with {"mcpServers": {}}'
    if "escape" in error.msg:
        hint = "write each backslash twice"
    elif error.doc.startswith(tuple("'\u2018\u2019\u201c\u201d"), error.pos):
        hint = "use straight double quotes"
    else:
        hint = "check the commas, quotes and braces up to there"
    what = error.msg.removesuffix(" at")
    return f"it is not JSON at line {error.lineno}, column {error.colno} ({what}); {hint}"

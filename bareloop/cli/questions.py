"""What a person is shown before a call runs, and what their answer means."""

import json
import re
import unicodedata
from typing import TYPE_CHECKING, Literal

from bareloop import Deny, ToolCall
from bareloop.cli.narrator import Kind
from bareloop.cli.text import literal

if TYPE_CHECKING:
    from bareloop.integrations.workspace import Question

Answer = bool | Deny | Literal["always"]
#: What to show ahead of a question.
Details = list[tuple[Kind, str]]

_YES = {"y", "yes", "yea", "yeah", "yep", "yup", "ok", "okay", "sure", "approve", "allow"}
_ALWAYS = {"a", "always"}
_MAYBE_YES = re.compile(
    r"(?:y+|ye+[aps]*h?|yup|ya|a|always|all|k|ok(?:ay)?|sure|(?:approv|allow|accept|confirm)\w*"
    r"|go|do|run|fine|good|great|proceed|continue|alright|absolutely|definitely|certainly|lgtm"
    r"|of course|why not|(?:looks|sounds|that's) (?:good|fine|ok|right)"
    r"|np|no (?:problem|worries|objections?)|\d$)(?![\w'])"
)
_MANNERS = {"please", "pls", "thanks"}


def details(question: "Question") -> Details:
    """The whole of a call, or of its change. Nothing is cut, hidden or able to pose as us."""
    parts: Details = []
    if change := question.change:
        verb = "create" if change.old is None else "change"
        texts = (change.old or "") + change.new
        is_crlf = texts.count("\r\n") == texts.count("\n") > 0  # Then no line differs by it.
        ends = " (CRLF line endings)" * is_crlf
        parts.append(
            ("question", literal(f"{question.call.name} wants to {verb} {change.path}{ends}:"))
        )
        diff = change.diff.replace("\r\n", "\n") if is_crlf else change.diff
        # The first two lines only name the file again.
        parts += [("diff", _with_tabs(line)) for line in diff.split("\n")[2:-1]]
    else:
        parts.append(("question", spell_out(question.call)))
    if question.warning:
        parts.append(("warning", literal(question.warning)))
    return parts


def _with_tabs(line: str) -> str:
    return "\t".join(map(literal, line.split("\t")))


def spell_out(call: ToolCall) -> str:
    lines = [f"{call.name} wants to run with:"]
    # The loop asks only about calls whose arguments are an object, or blank.
    for name, value in (json.loads(call.arguments.strip() or "{}") or {}).items():
        if not isinstance(value, str):
            lines.append(f"  {name}: {json.dumps(value, ensure_ascii=False)}")
        elif "\n" in value:
            lines += [f"  {name}:", *(f"  | {line}" for line in value.split("\n"))]
        else:
            lines.append(f"  {name}: {value}")
    return "\n".join(map(literal, lines))


def headline(question: "Question", shown: Details, columns: int, rows: int) -> str:
    """What to ask, once `shown` is on a screen of this size."""
    lines = [line.expandtabs() for _, text in shown for line in text.split("\n")]
    height = sum(len(line) // max(columns, 1) + 1 for line in lines)
    warning = f" ({height} lines: scroll up)" if height > rows - 4 else ""
    return f"Allow {question.call.name}{warning}?"


def choices(question: "Question") -> str:
    always = f"a (always allow {literal(question.always)}), " if question.always else ""
    return f"y, n, {always}or say why not"


def read_answer(line: str) -> Answer | None:
    """None if it sounds like consent but says more, so that it is best to ask again."""
    words = re.findall(r"[\w'?]+", unicodedata.normalize("NFKC", line).lower())
    plain = " ".join(word for word in words if word not in _MANNERS)
    if plain in _YES:
        return True
    if plain in _ALWAYS:
        return "always"
    if not line.strip() or plain in ("n", "no"):
        return Deny()
    if not plain.strip("?") or _MAYBE_YES.match(plain):
        return None
    return Deny(f"The user said: {line.strip()}")

"""A write, as the user is shown it."""

import difflib
import io
import time
from pathlib import Path
from typing import Any

from attrs import field, frozen

from bareloop.integrations.workspace.root import Refused
from bareloop.integrations.workspace.text import shown

MAX_EDIT_BYTES = 32 * 1024 * 1024
_DIFF_SECONDS = 1.0


@frozen
class Change:
    """What a write would do to the file at the absolute `path`.

    `old` is None for a new file, and a note in brackets for one that is binary or over 32 MiB.
    `diff` is a unified diff of the two. All three are raw text: escape them for a terminal.
    """

    path: Path
    old: str | None = field(repr=False)
    new: str = field(repr=False)
    diff: str = field(repr=False, eq=False)


def change_of(path: Path, place: Path, old: bytes | None, new: bytes) -> Change:
    before = None if old is None else _old_text(old)
    try:
        after = shown(new)
    except Refused:
        after = new.decode(errors="backslashreplace")
    return Change(path, before, after, _unified_diff(str(place), before, after))


def _old_text(data: bytes) -> str:
    try:
        return shown(data) if len(data) <= MAX_EDIT_BYTES else "[A very large file.]\n"
    except Refused as error:
        return f"[Not shown: {error}.]\n"


def _unified_diff(name: str, old: str | None, new: str) -> str:
    before, after = (io.StringIO(text, newline="\n").readlines() for text in (old, new))
    lines = ["--- /dev/null\n" if old is None else f"--- a/{name}\n", f"+++ b/{name}\n"]
    for hunk in _Matcher(before, after).get_grouped_opcodes():
        (_, a, _, b, _), (_, _, a_end, _, b_end) = hunk[0], hunk[-1]
        lines.append(f"@@ -{a + (a_end > a)},{a_end - a} +{b + (b_end > b)},{b_end - b} @@\n")
        for kind, a, a_end, b, b_end in hunk:
            lines += [(" " if kind == "equal" else "-") + line for line in before[a:a_end]]
            lines += [] if kind == "equal" else ["+" + line for line in after[b:b_end]]
    return "".join(x if x[-1] == "\n" else x + "\n\\ No newline at end of file\n" for x in lines)


class _Matcher(difflib.SequenceMatcher[str]):
    """difflib can take minutes. This stops looking, which makes a diff longer but never wrong."""

    def __init__(self, before: list[str], after: list[str]) -> None:
        super().__init__(None, before, after)
        self._before, self._after = before, after
        self._deadline = time.monotonic() + _DIFF_SECONDS

    def find_longest_match(self, *bounds: Any) -> difflib.Match:
        a, a_end, b, b_end = bounds
        most = min(a_end - a, b_end - b)
        # Equal ends first: that is quick, and right even where every line is a common one.
        if size := next((n for n in range(most) if self._differ(a + n, b + n)), most):
            return difflib.Match(a, b, size)
        if size := next((n for n in range(most) if self._differ(a_end + ~n, b_end + ~n)), most):
            return difflib.Match(a_end - size, b_end - size, size)
        if time.monotonic() > self._deadline:
            return difflib.Match(a, b, 0)
        return super().find_longest_match(a, min(a_end, a + 5000), b, min(b_end, b + 5000))

    def _differ(self, a: int, b: int) -> bool:
        return self._before[a] != self._after[b]

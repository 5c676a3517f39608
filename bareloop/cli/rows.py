"""The chat's transcript, cut into rows as it streams in. No I/O.

Prose is wrapped between words. Code, approvals and URLs are left for the terminal to wrap, so that
they can be copied as they are.
"""

import re

from prompt_toolkit.utils import get_cwidth

from bareloop.cli.screen import Kind

# What later rows of a line are indented under: its own indent, and a bullet, number or arrow.
_LEAD = re.compile(r" *(?:(?:[-*>]|->|<-|\d{1,3}\.) +)?")
_APART = ("answer", "reasoning", "user", "question")


class Rows:
    def __init__(self) -> None:
        self.width = 80
        #: The kind of the text last added, and its row that is still growing.
        self.kind: Kind = "note"
        self.tail = ""
        self._done: list[tuple[Kind, str]] = []
        self._indent: int | None = None  # Set once the open line has been wrapped.
        self._in_code = False
        self._after_blank = True

    def take(self) -> list[tuple[Kind, str]]:
        """The rows finished since the last call."""
        done, self._done = self._done, []
        return done

    def add(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if kind != self.kind:
            self.end()
            if kind in _APART or self.kind in _APART:
                self._emit("")
            self.kind = kind
        *lines, rest = text.split("\n")
        for line in lines:
            self._extend(line)
            self._end_line()
        self._extend(rest)

    def end(self) -> None:
        if self.tail:
            self._end_line()
        self._indent, self._in_code = None, False

    def _end_line(self) -> None:
        if self.kind == "answer" and self._indent is None and self.tail.lstrip().startswith("```"):
            self._in_code ^= self.tail.count("```") == 1
        if self._indent is None or self.tail.strip():
            self._emit(self.tail)
        self.tail, self._indent = "", None

    def _emit(self, row: str) -> None:
        if row or self._in_code or not self._after_blank:
            self._done.append((self.kind, row))
        self._after_blank = not row

    def _extend(self, text: str) -> None:
        if self._in_code or self.kind == "question":
            self.tail += text
            return
        text = text.replace("\t", "    ")
        for start in range(0, len(text), 1000):  # In bits, so that the work stays linear.
            self.tail += text[start : start + 1000]
            while cut := self._cut():
                row, rest = self.tail[:cut], self.tail[cut:]
                self._indent = self._lead()
                self._emit(row.rstrip(" "))
                self.tail = " " * self._indent + rest.removeprefix(" ")

    def _lead(self) -> int:
        if self._indent is not None:
            return min(self._indent, self.width // 2)
        match = _LEAD.match(self.tail)
        return min(match.end() if match else 0, self.width // 2)

    def _cut(self) -> int | None:
        """Where the open row ends, if it is full."""
        line, used, least = self.tail, 0, self._lead() + 1
        for end, character in enumerate(line):
            used += get_cwidth(character)
            if used >= self.width and end >= least:  # The last column is left for the cursor.
                break
        else:
            return None
        if (space := line.rfind(" ", least, end + 1)) > 0:
            return space
        if "://" in line[:end] and len(line) < 4000:
            return space if (space := line.find(" ", end)) > 0 else None
        return end

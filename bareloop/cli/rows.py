"""A transcript, cut into a terminal's rows as it streams in. No I/O.

A finished row is never looked at again, so the work is linear. Prose is wrapped between words.
Code, approvals and URLs are left for the terminal to wrap, so that they can be copied as they are.
"""

import os
import re
from collections import deque
from typing import NamedTuple

from rich.cells import cell_len
from rich.color import ColorSystem
from rich.console import Console
from rich.segment import Segment
from rich.text import Text

from bareloop.cli import markdown
from bareloop.cli.markdown import Line
from bareloop.cli.screen import Kind
from bareloop.cli.text import Pieces, last_lines, visible

_STYLES = {
    "reasoning": "bright_black italic",
    "note": "bright_black",
    "user": "bold",
    "tool": "cyan",
    "warning": "yellow",
    "error": "red",
    "question": "bold",
}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_APART = ("answer", "reasoning", "user", "question")
# What later rows of a line are indented under: its own indent, and a bullet, number or arrow.
_LEAD = re.compile(r"( *)(?:([-*+>]|->|<-|\d{1,4}[.)]|#{1,6}) +)?")
_FENCE = re.compile(r"\s*(?:(?:[-*+]|\d+\.) +)?(`{3,}+(?!.*`)|~{3,}+)\s*([\w+#.-]*).*")
_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
_LONGEST_SPAN = 400  # Characters that emphasis or a link may hold a row back for.
_LONGEST_TABLE = 200  # Lines that are lined up together.
_TAIL_ROWS = 6


class _Row(NamedTuple):
    """A row that was written during an attempt."""

    text: str
    cells: int
    columns: int
    is_kept: bool  # It was said meanwhile, and is no part of the attempt.


class Rows:
    """Takes text as it came, and gives what to write to the terminal."""

    def __init__(self) -> None:
        self.columns, self.height = 80, 24
        self._console = Console(color_system="standard", legacy_windows=False)
        self._colourless = bool(os.environ.get("NO_COLOR"))
        self._pieces = Pieces()
        self._out: list[str] = []
        self._kind: Kind = "note"
        self._after_blank = True
        self._attempt: deque[_Row] | None = None
        self._before: tuple[Kind, bool] = ("note", True)
        self._saying = False
        self._fence: markdown.Fence | None = None
        self._table: list[str] = []
        self._in_list = False
        self._progress = ""
        # The open line: its source that is not yet styled, and its row that is not yet full.
        self._source = ""
        self._line: Line | None = None

    def take(self) -> str:
        """What has been finished since the last call."""
        out, self._out = self._out, []
        return "".join(out)

    def stream(self, kind: Kind, piece: str) -> None:
        if self._attempt is None:
            self._attempt = deque(maxlen=1000)
            self._before = self._kind, self._after_blank
        self._add(kind, self._pieces.feed(piece))

    def end(self) -> None:
        """The attempt stays."""
        self._add(self._kind, self._pieces.end())
        self._close()
        self._attempt, self._fence, self._in_list = None, None, False

    def take_back(self) -> None:
        """Erase the attempt, as far as it is still on the screen."""
        rows, self._attempt = self._attempt or (), None
        self._pieces, self._source, self._line = Pieces(), "", None
        self._fence, self._table, self._in_list = None, [], False
        if not rows:
            return
        # After a resize, err towards leaving text rather than erasing what came before it.
        height = sum(-(-row.cells // max(row.columns, self.columns)) or 1 for row in rows)
        self._out.append(erase(min(height, self.height)))
        self._out += [row.text for row in rows if row.is_kept]
        self._kind, self._after_blank = self._before
        if height > self.height - _TAIL_ROWS - 4:
            self.say("warning", "[the start of the discarded reply may remain above]")

    def progress(self, piece: str) -> None:
        """The latest lines of this are the tail, until something is said."""
        self._progress = (self._progress + piece)[-4000:]

    def say(self, kind: Kind, text: str) -> None:
        self._close()
        self._progress = ""
        self._saying = True
        self._add(kind, visible(text) + "\n")
        self._saying = False

    def tail(self) -> list[str]:
        """The last rows of what is not finished, for now. None is as wide as the terminal."""
        room = max(self.columns - 1, 2)
        source = self._source[-_TAIL_ROWS * room :]
        texts = [Text(line[:room]) for line in self._table[-_TAIL_ROWS:]]
        for output in last_lines(self._progress, _TAIL_ROWS):
            texts.append(Text(f"   {visible(output)}"[: 2 * room], "bright_black"))
        if self._in_code and source:
            assert self._fence
            texts.append(self._fence.highlight(source, whole=False))
        elif self._line or source:
            line, rest = (self._line, source) if self._line else self._begin(source)
            texts += line.preview(rest)
        rows = [row for text in texts for row in text.wrap(self._console, room, overflow="fold")]
        return [self._paint(row) for row in rows[-_TAIL_ROWS:]]

    @property
    def _in_code(self) -> bool:
        return self._fence is not None and self._kind == "answer"

    def _add(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if kind != self._kind:
            self._close()
            if kind in _APART or self._kind in _APART:
                self._emit(Text())
            self._kind = kind
        *lines, rest = text.split("\n")
        for line in lines:
            self._source += line
            self._end_line()
        self._source += rest
        if self._is_prose(self._source):
            self._settle()

    def _close(self) -> None:
        if self._source or self._line:
            self._end_line()
        self._end_table()

    def _is_prose(self, source: str) -> bool:
        """Whether a line that starts so can be wrapped before its end has come."""
        if self._in_code or self._kind == "question":
            return False
        if self._line or self._kind != "answer":
            return True
        lead = _LEAD.match(source)
        assert lead
        is_indented_code = len(lead[1]) >= 4 and not (lead[2] or self._in_list)
        is_other = source.startswith(("|", "```", "~~~"), lead.end())
        return not (is_indented_code or is_other) or len(source) > 10 * _LONGEST_SPAN

    def _end_line(self) -> None:
        source = self._source
        is_markdown = self._kind == "answer" and self._line is None
        if self._kind == "question":
            self._emit(Text(source, _DIFF_STYLES.get(source[:1], "")))
        elif self._in_code:
            assert self._fence
            if self._fence.ends_at(source):
                self._emit(Text(source, "bright_black"))
                self._fence = None
            else:
                self._emit(self._fence.highlight(source, whole=True))
        elif is_markdown and source.lstrip().startswith("|") and not self._is_prose(source):
            self._table.append(source.expandtabs(4))
            if len(self._table) == _LONGEST_TABLE:
                self._end_table()
        else:
            self._end_table()
            if is_markdown and (fence := _FENCE.fullmatch(source)):
                self._emit(Text(source, "bright_black"))
                self._fence = markdown.Fence(fence[1], fence[2])
            elif is_markdown and len(source) < 200 and _RULE.fullmatch(source):
                self._emit(Text("─" * min(self.columns - 1, 40), "bright_black"))
            elif self._is_prose(source):
                self._settle(whole=True)
            else:
                self._emit(Text(source))
        self._source, self._line = "", None

    def _end_table(self) -> None:
        lines, self._table = self._table, []
        table = markdown.table(lines)
        if table is None or 8 * len(table.columns) > self.columns:  # Squeezed, it would lose cells.
            for line in lines:
                self._emit(Text(line))
            return
        options = self._console.options.update(width=self.columns - 1)
        for segments in self._console.render_lines(table, options, pad=False):
            self._emit(Text.assemble(*[(each.text, each.style or "") for each in segments]))

    def _settle(self, *, whole: bool = False) -> None:
        """Style and wrap the open line, as far as what is to come cannot change it."""
        if len(self._source) <= self.columns and not whole:
            return
        if self._line is None:
            self._end_table()
            self._line, self._source = self._begin(self._source)
            if self._source and self._kind == "answer":
                self._in_list = self._line.is_item or (self._in_list and self._line.indent > 0)
        source, done, most = self._source, 0, self.columns + _LONGEST_SPAN
        while len(part := source[done : done + most]) > self.columns:
            cut = markdown.gap(part, self.columns // 2, most) if self._line.is_markdown else None
            if cut is None and self._line.is_markdown and len(part) < most:
                break
            cut = cut or (part.rfind(" ", 1) if " " in part[1:] else len(part))
            for row in self._line.extend(part[:cut]):
                self._emit(row)
            done += cut
        self._source = source[done:]
        if whole:
            for row in self._line.preview(self._source):
                self._emit(row)

    def _begin(self, source: str) -> tuple[Line, str]:
        """A line for the source's lead, and the rest of the source."""
        lead = _LEAD.match(source)
        assert lead
        mark, shown, style = lead[2] or "", lead[0], ""
        if lead.end() > self.columns // 2:
            return Line(self._console, self.columns, "", "", self._kind == "answer"), source
        if self._kind == "answer" and mark.startswith("#"):
            shown, style = "", "bold underline" if len(mark) < 3 else "bold"
        elif self._kind == "answer" and mark in ("-", "*", "+", ">"):
            shown = lead[1] + ("│ " if mark == ">" else "• ")
        line = Line(self._console, self.columns, shown, style, self._kind == "answer")
        return line, source[lead.end() :]

    def _emit(self, row: Text) -> None:
        if self._kind != "question" and not self._in_code:
            row.rstrip()
        if row or self._in_code or not self._after_blank:
            self._out.append(self._paint(row) + "\n")
            if self._attempt is not None:
                cells = cell_len(row.plain.expandtabs())
                self._attempt.append(_Row(self._out[-1], cells, self.columns, self._saying))
        self._after_blank = not row

    def _paint(self, row: Text) -> str:
        base = self._console.get_style(_STYLES.get(self._kind, "none"))
        own = self._console.get_style(row.style or "none")
        segments = Segment.apply_style(row.render(self._console), base + own)
        if self._colourless:
            segments = Segment.remove_color(segments)
        return "".join(
            style.render(text, color_system=ColorSystem.STANDARD) if style else text
            for text, style, _ in Segment.simplify(segments)
        )


def erase(rows: int) -> str:
    """Clears from the start of the row that is this far above the cursor, downwards."""
    return f"\r\x1b[{rows}A\x1b[J" if rows else "\r\x1b[J"

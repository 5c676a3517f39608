"""A transcript, as the rows of a terminal.

Finished rows are written once and scroll away. What is not finished, such as an open block of
Markdown or a running command's latest output, is the *tail*, which the terminal draws again below
them. Only styles leave this module: any other control character is spelled out.
"""

import os
import re
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from rich.cells import cell_len
from rich.color import ColorSystem
from rich.console import Console
from rich.segment import Segment
from rich.text import Text

from bareloop.cli import markdown
from bareloop.cli.narrator import Kind, ReplyEnd
from bareloop.cli.text import Pieces, erase, last_lines, terminal_size, visible

_STYLES = {
    "reasoning": "bright_black italic",
    "note": "bright_black",
    "output": "bright_black",
    "user": "bold",
    "tool": "cyan",
    "warning": "yellow",
    "error": "red",
    "question": "bold",
}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
# A blank row sets these kinds apart from any other.
_APART = ("answer", "reasoning", "user")
# The terminal wraps these kinds, so that they can be copied as they are.
_VERBATIM = ("question", "diff", "output")
# What the later rows of a line are indented under.
_LEAD = re.compile(r" *(?:(?:>|->|<-) )?")
_PROGRESS_ROWS = 6
_RECENT_CHARS = 4000


class _AttemptRow(NamedTuple):
    """A row that was written during an attempt."""

    text: str
    cells: int
    columns: int
    is_kept: bool  # It was said meanwhile, and is no part of the attempt.


class Rows:
    """A `Screen` for a terminal of `columns` and `height`. It is safe from any thread.

    After each change it calls `changed`, with whether that should be seen at once. The terminal
    then writes what it can `take`, and the `tail` below that.
    """

    def __init__(self, changed: Callable[[bool], object] = lambda is_urgent: None) -> None:
        self.columns, self.height = terminal_size()
        self._changed = changed
        self._lock = threading.RLock()
        self._console = Console(color_system="standard", legacy_windows=False, theme=markdown.THEME)
        self._colourless = bool(os.environ.get("NO_COLOR"))
        self._out: list[str] = []
        self._kind: Kind = "note"  # Of the last row.
        self._after_blank = True
        self._progress = ""
        self._attempt: deque[_AttemptRow] | None = None
        self._before: tuple[Kind, bool] = ("note", True)  # The last row ahead of the attempt.
        self._tallest_tail = 0  # During the attempt. It has pushed as many rows off the screen.
        self._open("answer")

    def take(self) -> str:
        """What has been finished since the last call."""
        with self._lock:
            out, self._out = self._out, []
            return "".join(out)

    def stream(self, kind: Kind, piece: str) -> None:
        with self._lock:
            if self._attempt is None:
                self._attempt, self._tallest_tail = deque(maxlen=1000), 0
                self._before = self._kind, self._after_blank
            if kind != self._streaming:
                self._finish()
                self._open(kind)
            self._add(self._pieces.feed(piece))
        self._changed(False)

    def end(self, how: ReplyEnd = "answer") -> None:
        with self._lock:
            if how == "discarded":
                self._take_back()
            else:
                self._finish()
            self._attempt = None
            self._open("answer")
        self._changed(True)

    def progress(self, piece: str) -> None:
        """The latest lines of this are the tail, until something is said."""
        with self._lock:
            self._progress = (self._progress + piece)[-_RECENT_CHARS:]
        self._changed(False)

    def say(self, kind: Kind, text: str) -> None:
        with self._lock:
            self._progress = ""
            for line in visible(text).split("\n"):
                if kind in _VERBATIM:
                    rows = [Text(line, _DIFF_STYLES.get(line[:1], "") if kind == "diff" else "")]
                else:
                    rows = self._hanging(line)
                self._write(kind, rows, is_kept=True)
        self._changed(True)

    def tail(self) -> list[str]:
        """The last rows of what is not finished. None is as wide as the terminal."""
        with self._lock:
            console = self._sized()
            if self._blocks.is_short:
                texts = [
                    row for each in self._blocks.rest() for row in markdown.render(each, console)
                ]
            else:
                texts = list(map(Text, self._recent.split("\n")))
            if texts and not self._after_blank and self._kind != self._streaming:
                texts.insert(0, Text())
            for line in last_lines(self._progress, _PROGRESS_ROWS):
                texts.append(Text(f"   {visible(line)}"[: 2 * console.width], "bright_black"))
            room = max(self.height // 2, 1)
            rows = [row for text in texts[-room:] for row in text.wrap(console, console.width)]
            self._tallest_tail = max(self._tallest_tail, min(len(rows), room))
            return [self._paint(self._streaming, row) for row in rows[-room:]]

    def _take_back(self) -> None:
        """Erase the attempt, as far as it is still on the screen."""
        if not (rows := self._attempt):
            return
        # After a resize, err towards leaving text rather than erasing what came before it.
        height = sum(-(-row.cells // max(row.columns, self.columns)) or 1 for row in rows)
        self._out.append(erase(min(height, self.height)))
        self._out += [row.text for row in rows if row.is_kept]
        self._kind, self._after_blank = self._before
        if height > self.height - self._tallest_tail - 6:
            told = Text("[the start of the discarded reply may remain above]")
            self._write("warning", [told], is_kept=True)

    def _open(self, kind: Kind) -> None:
        self._streaming = kind
        self._pieces, self._blocks, self._recent = Pieces(), markdown.Blocks(), ""

    def _add(self, text: str) -> None:
        self._recent = (self._recent + text)[-_RECENT_CHARS:]
        self._write_blocks(self._blocks.feed(text))

    def _finish(self) -> None:
        self._add(self._pieces.end())
        self._write_blocks(self._blocks.rest())

    def _write_blocks(self, blocks: list[str]) -> None:
        for block in blocks:
            self._write(self._streaming, markdown.render(block, self._sized()), is_kept=False)

    def _sized(self, indent: int = 0) -> Console:
        self._console.width = max(self.columns - 1 - indent, 2)  # The last column is the cursor's.
        return self._console

    def _hanging(self, line: str) -> list[Text]:
        lead = _LEAD.findall(line)[0][: self.columns // 2]
        first, *rest = markdown.wrap(Text(line[len(lead) :].expandtabs(4)), self._sized(len(lead)))
        return [Text(lead) + first, *(Text(" " * len(lead)) + row for row in rest)]

    def _write(self, kind: Kind, rows: list[Text], *, is_kept: bool) -> None:
        if not self._after_blank and rows and kind != self._kind:
            is_next_call = kind == "question" or (kind, self._kind) == ("tool", "output")
            is_apart = is_next_call or kind in _APART or self._kind in _APART
            rows = [Text(), *rows] if is_apart and rows[0] else rows
        elif self._after_blank and rows and not rows[0] and kind not in _VERBATIM:
            rows = rows[1:]
        for row in rows:
            self._out.append(self._paint(kind, row) + "\n")
            self._kind, self._after_blank = kind, not row
            if self._attempt is not None:
                cells = cell_len(row.plain.expandtabs())
                self._attempt.append(_AttemptRow(self._out[-1], cells, self.columns, is_kept))

    def _paint(self, kind: Kind, row: Text) -> str:
        base = self._console.get_style(_STYLES.get(kind, "none"))
        own = self._console.get_style(row.style or "none")
        segments = Segment.apply_style(row.render(self._console), base + own)
        if self._colourless:
            segments = Segment.remove_color(segments)
        return "".join(
            style.render(visible(text), color_system=ColorSystem.STANDARD)
            if style
            else visible(text)
            for text, style, _ in Segment.simplify(segments)
        )

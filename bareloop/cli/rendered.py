"""One turn on a terminal, with its Markdown rendered."""

import threading
from collections.abc import Callable
from typing import Literal

from bareloop.cli.console import Console
from bareloop.cli.rows import Rows, erase
from bareloop.cli.screen import Kind


class Rendered:
    """A `Screen` that redraws its unfinished rows in place."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._rows = Rows()
        self._tail: list[str] = []
        self._lock = threading.RLock()

    @property
    def width(self) -> int:
        return self._console.width

    def stream(self, kind: Literal["answer", "reasoning"], piece: str) -> None:
        self._change(lambda: self._rows.stream(kind, piece))

    def end(self, how: Literal["whole", "discarded", "cut"]) -> None:
        self._change(self._rows.take_back if how == "discarded" else self._rows.end)

    def say(self, kind: Kind, text: str) -> None:
        self._change(lambda: self._rows.say(kind, text))

    def progress(self, piece: str) -> None:
        self._change(lambda: self._rows.progress(piece))

    def _change(self, change: Callable[[], None]) -> None:
        with self._lock:
            rows, old = self._rows, self._tail
            rows.columns, rows.height = self._console.size
            change()
            finished, self._tail = rows.take(), rows.tail()[-max(rows.height - 1, 1) :]
            if finished or self._tail != old:
                tail = "".join(f"{row}\n" for row in self._tail)
                self._console.draw(erase(len(old)) + finished + tail)

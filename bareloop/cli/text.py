"""Text from outside, made fit for a terminal.

Escaping goes character by character, so it makes no difference where a sequence is split.
"""

import contextlib
import os
import re
import threading
from collections.abc import Iterator

from bareloop import LoopError

_PATIENCE = 3.0  # Seconds before the user is told what we are waiting for.
# C0 but for tab and newline, DEL, C1, line separators, bidi overrides and isolates, surrogates.
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = re.compile(r"\x1b\[[\d;]*[mK]")


def _escape(character: str) -> str:
    return character.encode("unicode_escape").decode()


def visible(text: str, crlf: str = "\n") -> str:
    """Spell out whatever a terminal would act on. `crlf` is what a CRLF becomes."""
    lines = text.split("\r\n")
    return crlf.join(_CONTROL.sub(lambda match: _escape(match[0]), line) for line in lines)


def literal(line: str) -> str:
    """Also spell out tabs, newlines and all that is invisible: for text that is about to run."""
    if line.isprintable():
        return line
    return "".join(each if each.isprintable() else _escape(each) for each in line)


def one_line(text: str, limit: int) -> str:
    line = visible(" ".join(text[: 20 * limit].split()))
    return line if len(line) <= limit else line[: max(limit - 3, 0)] + "..."


def last_lines(output: str, count: int) -> list[str]:
    """The end of a command's output, without colours, and with a progress bar's last state."""
    lines = _COLOURS.sub("", output).split("\n")
    lines = [line.rstrip().rpartition("\r")[2] for line in lines]
    return list(filter(None, lines))[-count:]


def describe(error: BaseException) -> str:
    text = "; ".join([str(error), *getattr(error, "__notes__", ())])
    if not isinstance(error, LoopError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return one_line(text, 4000)


def warn(text: str) -> None:
    """A line on stderr, for when there is no screen yet."""
    with contextlib.suppress(OSError):
        os.write(2, f"bareloop: {literal(text)}\n".encode())


@contextlib.contextmanager
def warn_if_slow(text: str) -> Iterator[None]:
    timer = threading.Timer(_PATIENCE, warn, [text])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class Pieces:
    """`visible` for text that comes in pieces, where a CR and its LF may arrive apart."""

    def __init__(self, crlf: str = "\n") -> None:
        self._crlf = crlf
        self._held = ""

    def feed(self, piece: str) -> str:
        text = self._held + piece
        self._held = "\r" if text.endswith("\r") else ""
        return visible(text.removesuffix("\r"), self._crlf)

    def end(self) -> str:
        text, self._held = self._held, ""
        return visible(text)

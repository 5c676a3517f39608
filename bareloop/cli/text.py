"""Text for a terminal: escaping what comes from outside, and wording errors and warnings.

Escaping goes character by character, so it makes no difference where a sequence is split.
"""

import contextlib
import logging
import os
import re
import traceback
from collections.abc import Callable, Iterator

from bareloop import ApiError, ApiErrorKind, LimitExceeded, LimitKind, LoopError
from bareloop.cli.interrupts import call_later
from bareloop.conversation.text import literal
from bareloop.errors import AdviceCode
from bareloop.secrets import hide_credentials

_PATIENCE = 3.0  # Seconds before the user is told what we are waiting for.
# C0 but for tab and newline, DEL, C1, line separators, bidi overrides and isolates, surrogates.
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = re.compile(r"\x1b\[[\d;]*[mK]")

# The library's errors advise a programmer. By the advice's code, this is what to do here instead.
_ADVICE: dict[AdviceCode, str] = {
    "code": "no flag changes that",
    "api_key": "pass --api-key-env NAME",
    "base_url": "give the right address as --base-url, with --model openai-chat:NAME if need be",
    "compactor": "it is too long for the model: send less, or pass --context-window N",
    "rewind": "check --model and the other flags; in the chat, /rewind drops the last turn",
    "summarizer": "try again, or use another --model",
    "try_again": "try again",
}


def visible(text: str, crlf: str = "\n") -> str:
    """Spell out whatever a terminal would act on. `crlf` is what a CRLF becomes."""
    lines = text.split("\r\n")
    return crlf.join(_CONTROL.sub(lambda match: literal(match[0]), line) for line in lines)


def one_line(text: str, limit: int) -> str:
    line = visible(" ".join(text[: 20 * limit].split()))
    return line if len(line) <= limit else line[: max(limit - 3, 0)] + "..."


def last_lines(output: str, count: int) -> list[str]:
    """The end of a command's output, without colours, and with a progress bar's last state."""
    lines = _COLOURS.sub("", output).split("\n")
    lines = [line.rstrip().rpartition("\r")[2] for line in lines]
    return list(filter(None, lines))[-count:]


def erase(rows: int) -> str:
    """Clears from the start of the row that is this far above the cursor, downwards."""
    return f"\r\x1b[{rows}A\x1b[J" if rows else "\r\x1b[J"


def terminal_size() -> os.terminal_size:
    """That of stderr or stdout, or a generous one if neither is a terminal."""
    for number in 2, 1:
        with contextlib.suppress(OSError):
            if (size := os.get_terminal_size(number)).columns:
                return size
    return os.terminal_size((200, 50))


def describe(error: BaseException) -> str:
    text = "; ".join([str(error), *getattr(error, "__notes__", ())])
    if not isinstance(error, LoopError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return one_line(hide_credentials(text), 4000)


def advise(error: BaseException) -> str:
    """Describe an error in one line, with the flag or command that is the way out."""
    text, advice = describe(error), error.advice if isinstance(error, LoopError) else None
    if advice and isinstance(error, LimitExceeded):
        limit = "--max-rounds" if error.limit is LimitKind.ROUNDS else f"its limit on {error.limit}"
        return text.replace(advice.text, f"the turn has reached {limit}; another prompt goes on")
    if advice and advice.code in _ADVICE:
        return text.replace(advice.text, _ADVICE[advice.code])
    if isinstance(error, ApiError) and error.kind is ApiErrorKind.AUTH:
        return f"{text}; --api-key-env NAME sends the key in that environment variable"
    return text


def warn(text: str) -> None:
    """A line on stderr, for when there is no screen yet."""
    with contextlib.suppress(OSError):
        os.write(2, f"bareloop: {literal(text)}\n".encode())


@contextlib.contextmanager
def warn_if_slow(text: str) -> Iterator[None]:
    timer = call_later(_PATIENCE, lambda: warn(text))
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def show_warnings(show: Callable[[str], None] = warn) -> Iterator[None]:
    """Show each logged warning as one escaped line, unless a tools file has set up logging."""
    usual, logging.lastResort = logging.lastResort, _OneLineHandler(show)
    try:
        yield
    finally:
        logging.lastResort = usual


class _OneLineHandler(logging.Handler):
    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "bareloop.retries":  # AttemptDiscarded tells of those.
            return
        if os.environ.get("BARELOOP_DEBUG"):
            for line in self.format(record).split("\n"):
                self._show(line)
            return
        text = one_line(record.getMessage(), 4000)
        if error := record.exc_info and record.exc_info[1]:
            text += f": {describe(error)}"
            for frame in traceback.extract_tb(error.__traceback__)[-1:]:
                text += f" ({os.path.basename(frame.filename)}, line {frame.lineno})"
        self._show(text)


def log_to_stderr() -> None:
    """For a server: whole records with their times, unless its factory has set up logging."""
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return visible(super().format(record))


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

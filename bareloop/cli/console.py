"""Standard output and error, written by a thread so that a full pipe never blocks a cancel."""

import contextlib
import functools
import os
import queue
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from typing import Literal, TextIO

import trio

from bareloop import ConfigError
from bareloop.cli.interrupts import HUNG_UP
from bareloop.cli.narrator import Kind, ReplyEnd
from bareloop.cli.text import Pieces, terminal_size, visible

CLOSED_PIPE = 141  # What a shell reports for SIGPIPE.
DISCARDED = "[bareloop: the text above was discarded; the reply starts again]"
_BACKLOG_BYTES = 64 * 1024
_LAST_WORDS = 1.0  # Seconds that a cancelled command waits for its reader.
_COLOURS = {
    "reasoning": "2",
    "note": "2",
    "output": "2",
    "tool": "36",
    "warning": "33",
    "question": "1",
}


class _StandardStream:
    def __init__(self, stream: TextIO | None) -> None:
        # Unbuffered: a thread that is stuck in a buffer's lock would break the interpreter's exit.
        number = os.open(os.devnull, os.O_WRONLY) if stream is None else os.dup(stream.fileno())
        self.raw = open(number, "wb", buffering=0)  # noqa: SIM115 (lives as long as the process)
        self.encoding = stream.encoding if stream else "utf-8"
        self.is_terminal = self.raw.isatty()
        self.mid_line = False

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            if (written := self.raw.write(view)) is None:  # Handed to us in non-blocking mode.
                time.sleep(0.01)
            view = view[written or 0 :]


class Console:
    """A `Screen` with the answer on stdout and all else on stderr.

    A pipe or a file cannot take text back. So unless stdout is a terminal or the user asked to
    `stream`, replies are held: one that is not the answer goes to stderr, and `conclude` writes the
    answer.
    """

    def __init__(self, stop: Callable[[int], None], *, stream: bool = False) -> None:
        """`stop` is called with an exit status, from a thread, if stdout fails."""
        if sys.stdout is None:
            raise ConfigError("stdout is closed, so there is nowhere to write")
        self._out, self._err = _StandardStream(sys.stdout), _StandardStream(sys.stderr)
        self._shared = os.path.sameopenfile(self._out.raw.fileno(), self._err.raw.fileno())
        os.dup2(self._err.raw.fileno(), 1)  # A tool's child process must not write in the answer.
        # A pipe may well lead to a terminal. A file does not, and gets the answer unescaped.
        self._exact = self._out.raw.seekable() and not (self._out.is_terminal or self._shared)
        self._colour = self._err.is_terminal and not (
            os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        )
        self.columns = terminal_size().columns
        self._stop = stop
        self._failure: OSError | None = None
        crlf = "\n" if self._out.is_terminal else "\r\n"
        self._pieces = {"answer": Pieces(crlf), "reasoning": Pieces()}
        self._progress = Pieces()
        self._echo = _Echo()
        self._held: list[str] | None = None if stream or self._out.is_terminal else []
        self._jobs = queue.SimpleQueue[Callable[[], object]]()
        self._backlog = 0
        threading.Thread(target=self._work, name="bareloop output", daemon=True).start()

    @property
    def can_render(self) -> bool:
        """Whether both streams are one terminal that wants styles."""
        return self._shared and self._colour and self._out.encoding.lower() == "utf-8"

    def draw(self, text: str) -> None:
        """Write to the terminal as it is."""
        self._write(self._out, text)
        self._out.mid_line = False

    def progress(self, piece: str) -> None:
        if self._err.is_terminal:  # A script's log gets the result alone.
            self._write(self._err, self._progress.feed(piece), "note")

    def stream(self, kind: Literal["answer", "reasoning"], piece: str) -> None:
        if kind == "reasoning":
            self._write(self._err, self._pieces[kind].feed(piece), kind)
        elif self._held is not None:
            self._held.append(piece)
        else:
            self._end_line(self._err)
            self._answer(self._echo.feed(piece))

    def conclude(self, answer: str) -> None:
        """Write the turn's answer, if it was held."""
        if self._held is not None:
            self._held = None
            self.stream("answer", answer)
            self.end("answer")

    def end(self, how: ReplyEnd) -> None:
        self._write(self._err, self._pieces["reasoning"].end(), "reasoning")
        self._end_line(self._err)
        if self._held:
            text, self._held = "".join(self._held), []
            if how in ("aside", "cut") and text.strip():
                self.say("answer", text.strip("\n"))
        if how == "discarded" and not (self._shared or self._out.is_terminal):
            self._echo.restart()
            return
        if how in ("answer", "aside"):
            self._answer(self._echo.finish())
        self._echo = _Echo()
        self._write(self._out, self._pieces["answer"].end())
        self._end_line(self._out)

    def say(self, kind: Kind, text: str, end: str = "\n") -> None:
        self._end_line(self._err)
        self._write(self._err, visible(text) + end, kind)
        self._err.mid_line = False  # After a question, the user's Enter ends the line.

    def print(self, line: str) -> None:
        """Write a line of the command's own result."""
        self._write(self._out, visible(line) + "\n")

    def _answer(self, text: str) -> None:
        self._write(self._out, text if self._exact else self._pieces["answer"].feed(text))

    def _end_line(self, file: _StandardStream) -> None:
        if file.mid_line:
            self._write(file, "\n")

    def _write(self, file: _StandardStream, text: str, kind: str = "") -> None:
        if not text:
            return
        if self._shared:
            self._end_line(self._err if file is self._out else self._out)
        file.mid_line = not text.endswith("\n")
        if self._colour and kind in _COLOURS:
            text = f"\x1b[{_COLOURS[kind]}m{text}\x1b[0m"
        data = text.encode(file.encoding, "backslashreplace")
        self._backlog += len(data)
        self._jobs.put(functools.partial(self._send, file, data))

    def _work(self) -> None:
        while True:
            self._jobs.get()()

    def _send(self, file: _StandardStream, data: bytes) -> None:
        try:
            if self._failure is None:
                file.write(data)
        except OSError as error:
            if file.is_terminal and not file.raw.isatty():
                self._stop(HUNG_UP)
            elif file is self._out:
                self._failure = error
                self._stop(CLOSED_PIPE)

    async def keep_pace(self) -> None:
        """Wait for a reader that has fallen behind."""
        if self._backlog > _BACKLOG_BYTES:
            await self.flush()

    async def flush(self) -> None:
        token, done = trio.lowlevel.current_trio_token(), trio.Event()

        def report() -> None:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(done.set)

        self._backlog = 0
        self._jobs.put(report)
        await done.wait()

    @contextlib.asynccontextmanager
    async def flushing(self) -> AsyncIterator[None]:
        """Get everything written by the end of the block; after a cancel, try only briefly."""
        try:
            yield
        finally:
            try:
                await self.flush()
            finally:
                with trio.move_on_after(_LAST_WORDS, shield=True):
                    await self.flush()
                if self._failure and not isinstance(self._failure, ConnectionError):
                    raise OSError(f"cannot write to stdout: {self._failure.strerror}")


class _Echo:
    """Keeps a retry from doubling text that a pipe cannot take back.

    While the new attempt repeats what is already out, nothing is written. If it departs from
    that, a marker line sets the old text aside.
    """

    def __init__(self) -> None:
        self._written: list[str] = []
        self._old = ""
        self._repeated = 0

    def restart(self) -> None:
        self._old, self._repeated = "".join(self._written), 0

    def feed(self, piece: str) -> str:
        """What to write for this piece."""
        expected = self._old[self._repeated : self._repeated + len(piece)]
        if not piece.startswith(expected):
            return self.finish() + self.feed(piece)
        self._repeated += len(expected)
        self._written.append(piece[len(expected) :])
        return self._written[-1]

    def finish(self) -> str:
        """What to write if the attempt repeats no more than it has."""
        if self._repeated == len(self._old):
            return ""
        self._written = [self._old[: self._repeated]]
        self._old, self._repeated = "", 0
        return f"\n{DISCARDED}\n{self._written[0]}"

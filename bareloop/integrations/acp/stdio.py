"""The server's end of the connection: this process's stdin and stdout, in lines."""

import contextlib
import io
import os
import sys

import trio

from bareloop import ConfigError


class Stdio:
    """Takes stdin and stdout for `serve_acp`, before code that may print is run.

    Once this is made, whatever is printed goes to stderr, and stdin seems empty.
    That holds for C code and child processes too. It is never undone: an abandoned thread or an
    `atexit` hook may print at any time.
    """

    def __init__(self) -> None:
        if os.name != "posix":
            raise ConfigError("ACP over stdio works on Linux and macOS only; on Windows, use WSL")
        if sys.__stdin__ is None or sys.__stdout__ is None:
            raise ConfigError("stdin or stdout is closed, and ACP needs both")
        # Opened first, so that it stands in for stderr if that is closed.
        null = os.open(os.devnull, os.O_RDWR)
        self._incoming, self._outgoing = os.dup(0), os.dup(1)
        os.dup2(null, 0)
        os.dup2(2, 1)
        if null > 2:
            os.close(null)
        if isinstance(sys.stdout, io.TextIOWrapper):
            with contextlib.suppress(OSError):
                sys.stdout.reconfigure(line_buffering=True)

    def stream(self) -> trio.abc.Stream:
        """The real stdin and stdout. Call this once."""
        # A terminal's ends share one blocking mode, which the end that closes last must restore.
        receiving = trio.lowlevel.FdStream(self._incoming)
        return trio.StapledStream(trio.lowlevel.FdStream(self._outgoing), receiving)


class Lines:
    """Splits a stream into lines, and holds no more of one than `max_bytes` and a little."""

    def __init__(self, stream: trio.abc.ReceiveStream, max_bytes: int) -> None:
        self._stream = stream
        self._max_bytes = max_bytes
        self._unread = bytearray()

    async def receive(self) -> bytes:
        """A line, or b"" after the last. One over the limit is cut, but still longer than that."""
        await trio.lowlevel.checkpoint()
        unread, searched = self._unread, 0
        while (end := unread.find(b"\n", searched) + 1) == 0:
            del unread[self._max_bytes + 1 :]
            end = searched = len(unread)
            if not (data := await self._stream.receive_some()):
                break
            unread += data
        line = bytes(unread[:end])
        del unread[:end]
        return line

"""Child processes that never outlive their block. POSIX only.

A child leads a session of its own. When it exits, or its block does, one shielded task ends
every process group in that session: EOF on stdin, then SIGTERM, then SIGKILL, each with a deadline.
"""

import os
import re
import signal
import subprocess
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

import trio

from bareloop.clients.presets import PRESETS
from bareloop.errors import ConfigError
from bareloop.support import open_plain_nursery

if TYPE_CHECKING:  # Windows has none.
    from trio.lowlevel import FdStream

TERM_GRACE = 1.0
KILL_GRACE = 5.0  # Only a process that is stuck in the kernel uses this up.
_PIPE_BYTES = 1 << 20  # The most that a pipe holds.

_SECRET_NAME = re.compile(
    r"API_?KEY|ACCESS_KEY|PRIVATE_KEY|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|TOKEN(_|$)"
    r"|(^|_)(KEY|PAT|PASS|AUTH|HEADERS|DSN)$|_PWD$",
    re.IGNORECASE,
)
URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/\s]+)@")

_sessions: set[int] = set()  # Of the children that have not been ended yet.


def is_secret_name(name: str) -> bool:
    """Whether a variable or option of this name probably holds a secret."""
    return _SECRET_NAME.search(name) is not None


def environment_without_secrets() -> dict[str, str]:
    """This process's environment, less provider keys, secret names and URLs with passwords."""
    keys = {name for preset in PRESETS.values() for name in preset.key_variables}
    return {
        name: value
        for name, value in os.environ.items()
        if not (name in keys or is_secret_name(name) or URL_PASSWORD.search(value))
    }


class Capture:
    """The first `head` and the last `tail` bytes of any amount of output.

    A line that the cut falls in is left out whole, unless it is the only one on its side.
    """

    def __init__(self, *, head: int = 0, tail: int = 2000) -> None:
        self._head, self._tail = head, tail
        self._first, self._last = bytearray(), bytearray()
        self._size = 0

    def add(self, data: bytes) -> None:
        room = self._head - len(self._first)
        self._first += data[:room]
        self._last += data[room:]
        del self._last[: max(0, len(self._last) - self._tail)]
        self._size += len(data)

    @property
    def text(self) -> str:
        first, last = self._first, self._last
        if self._size > len(first) + len(last):
            first = first[: first.rfind(b"\n") + 1 or len(first)]
            last = last[last.find(b"\n", 0, -1) + 1 :]
            first += (
                f"\n[... {self._size - len(first) - len(last):,} bytes left out ...]\n".encode()
            )
        return (first + last).decode(errors="replace")


class _Pipe:
    """A pipe that can be ended from this side, since a stray process may hold it open for ever."""

    def __init__(self, stream: object) -> None:
        self._stream = cast("FdStream", stream)
        self._waiting = trio.CancelScope()
        self._ended = self._emptied = False

    def end(self) -> None:
        """What is already in the pipe is still received."""
        self._ended = True
        self._waiting.cancel()

    async def receive(self) -> bytes:
        if not self._ended:
            with trio.CancelScope() as self._waiting:
                return await self._stream.receive_some()
        if not self._emptied:
            self._emptied = True
            with suppress(BlockingIOError):
                return os.read(self._stream.fileno(), _PIPE_BYTES)
        return b""

    async def drain(self, sink: Callable[[bytes], object]) -> None:
        with trio.CancelScope(shield=True):
            while data := await self.receive():
                sink(data)


class Child:
    """A running process. `send` and `receive_line` need `talk=True`, and one task each."""

    def __init__(self, process: trio.Process, log: Capture, *, talk: bool) -> None:
        self.pid = process.pid
        #: How long the child gets to exit by itself on EOF. Raise it once the child is listening.
        self.eof_grace = 0.0
        self._process = process
        self._log = log
        self._stdout = _Pipe(process.stdout)
        self._logged = _Pipe(process.stderr) if talk else self._stdout
        self._unread = bytearray()
        self._wanted = trio.CancelScope()
        self._gone = trio.Event()

    @property
    def exit_code(self) -> int | None:
        """None while it runs; -N if signal N ended it."""
        return self._process.returncode

    async def wait(self) -> None:
        """Until the child has exited, its group is gone and the log is complete."""
        await self._gone.wait()

    async def send(self, data: bytes) -> None:
        """Raises `trio.BrokenResourceError` if the child no longer reads."""
        assert self._process.stdin is not None
        try:
            await self._process.stdin.send_all(data)
        except trio.ClosedResourceError:
            raise trio.BrokenResourceError("the process has exited") from None

    async def receive_line(self, max_bytes: int) -> bytes:
        """A line with its ending, or b"" after the last. A longer line is a `ValueError`."""
        await trio.lowlevel.checkpoint()
        searched = 0
        while (end := self._unread.find(b"\n", searched) + 1) == 0:
            end = searched = len(self._unread)
            if end > max_bytes or not (data := await self._stdout.receive()):
                break
            self._unread += data
        if end > max_bytes:
            raise ValueError(f"it wrote a line of more than {max_bytes:,} bytes")
        line = bytes(self._unread[:end])
        del self._unread[:end]
        return line

    @asynccontextmanager
    async def supervised(self) -> AsyncIterator[Self]:
        """The block that the process ends with. `open_child` enters it for you."""
        try:
            async with open_plain_nursery() as nursery:
                nursery.start_soon(self._supervise)
                try:
                    yield self
                finally:
                    self._wanted.cancel()
                    # A child that is blocked on a full pipe would never see its EOF.
                    if self._stdout is not self._logged:
                        nursery.start_soon(self._stdout.drain, len)
        finally:
            for stream in filter(None, (self._process.stdout, self._process.stderr)):
                cast("FdStream", stream).close()

    @trio.lowlevel.enable_ki_protection
    async def _supervise(self) -> None:
        _sessions.add(self.pid)
        with trio.CancelScope(shield=True):
            async with open_plain_nursery() as nursery:
                nursery.start_soon(self._logged.drain, self._log.add)
                with self._wanted:
                    await self._process.wait()
                    if self._stdout is not self._logged:
                        self._stdout.end()
                # This cannot wait for the block to end, when another process may have the id.
                await self._end_group()
                _sessions.discard(self.pid)
                self._stdout.end()
                self._logged.end()
        self._gone.set()

    async def _end_group(self) -> None:
        if self._process.stdin is not None:
            await self._process.stdin.aclose()
            with trio.move_on_after(self.eof_grace):
                await self._process.wait()
        for number, grace in (signal.SIGTERM, TERM_GRACE), (signal.SIGKILL, KILL_GRACE):
            groups = {self.pid, *_running_groups(self.pid)}
            if not sum(_signal_group(group, number) for group in groups):
                break
            with trio.move_on_after(grace):
                await self._process.wait()
                while _running_groups(self.pid):  # noqa: ASYNC110 (there is no event for this)
                    await trio.sleep(0.01)
        with trio.move_on_after(KILL_GRACE):
            await self._process.wait()


@asynccontextmanager
async def open_child(
    command: Sequence[str],
    *,
    env: Mapping[str, str],
    log: Capture,
    cwd: str | os.PathLike[str] | None = None,
    talk: bool = False,
    stdin: int = subprocess.DEVNULL,
) -> AsyncIterator[Child]:
    """Run `command`, or raise `OSError` if it cannot start.

    With `talk`, stdin and stdout are the caller's, and stderr goes to `log`. Without, both
    outputs go to `log`, and there is no input unless `stdin` is a file descriptor.
    """
    if os.name != "posix":
        raise ConfigError("bareloop starts processes on Linux and macOS only; on Windows, use WSL")
    process = await trio.lowlevel.open_process(
        list(command),
        stdin=subprocess.PIPE if talk else stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE if talk else subprocess.STDOUT,
        env=env,
        cwd=cwd,
        # In a session of its own, a password prompt fails instead of taking the terminal.
        start_new_session=True,
    )
    async with Child(process, log, talk=talk).supervised() as child:
        yield child


def kill_children() -> None:
    """Kill all that `open_child` still runs, from any thread, before an exit without cleanup."""
    for session in _sessions.copy():
        for group in {session, *_running_groups(session)}:
            _signal_group(group, signal.SIGKILL)


def describe_exit(code: int) -> str:
    """A `Child.exit_code` in words."""
    if code >= 0:
        return f"exit code {code}"
    return f"signal {-code} ({signal.strsignal(-code)})"


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):  # macOS raises the latter for zombies.
        return False
    return True


def _running_groups(session: int) -> set[int]:
    """The session's process groups that still run.

    `timeout` and job control start groups of their own, which only Linux lets us find.
    """
    if not os.path.exists("/proc/self/stat"):
        return {session} if _signal_group(session, 0) else set()
    groups = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            if os.getsid(pid) == session:
                status = Path(f"/proc/{pid}/stat").read_bytes()
                # The init of many containers never reaps a zombie, and we may be that init.
                if not status.rpartition(b") ")[2].startswith(b"Z"):
                    groups.add(os.getpgid(pid))
                elif pid != session:  # The leader's exit code is trio's to take.
                    os.waitpid(pid, os.WNOHANG)
    return groups

"""The engine, in a child process that lives as long as the client.

In our own process it would hold the GIL for seconds while it loads, log to stdout, and take the
program down if it ran out of memory. Nor can it be stopped while it reads a prompt, which may take
minutes. A process can always be killed.
"""

import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import trio

from bareloop import ApiError, ApiErrorKind, ConfigError, LoopError
from bareloop.adapters import open_plain_nursery
from bareloop.integrations.local.leftovers import remove_leftovers

# How long a cancelled job may go on reading its prompt. Loading again costs about as much.
_GRACE = 2.0

JsonLine = dict[str, Any]


class LocalEngine:
    """Runs jobs side by side, and replaces its process when that has died or been killed."""

    def __init__(self, nursery: trio.Nursery, model: str) -> None:
        self._nursery = nursery
        self._process = _EngineProcess(model)
        self.window: int | None = None
        nursery.start_soon(self._process.run)

    async def load(self) -> str:
        """Wait for the model, and return its full name."""
        await self._process.loaded.wait()
        if self._process.failure:
            raise self._process.failure
        self._folder, self.window = self._process.folder, self._process.window
        return self._process.model

    async def generate(
        self, job: JsonLine, on_token: Callable[[JsonLine], Awaitable[None]]
    ) -> JsonLine:
        """Run a job, and return its last line."""
        while True:
            if self._nursery.cancel_scope.cancel_called:
                raise ConfigError("the local model is closed; use it inside its `async with` block")
            if self._process.ended:
                self._process = _EngineProcess(self._folder)
                self._nursery.start_soon(self._process.run)
            process = self._process
            if ending := await process.generate(job, on_token):
                return ending
            if process.failure:
                raise ApiError(str(process.failure), kind=ApiErrorKind.SERVER)


class _EngineProcess:
    """One run of the child process, and the jobs that it has been sent.

    A job that is cancelled while the engine reads its prompt cannot be stopped. It is "abandoned",
    and the process is killed if it is still at it after `_GRACE` and no other job would suffer.
    """

    def __init__(self, model: str) -> None:
        self.model = model
        self.folder = ""
        self.window: int | None = None
        self.loaded = trio.Event()
        self.ended = False
        self.failure: LoopError | None = None
        self._ids = itertools.count()
        self._outbox, self._unsent = trio.open_memory_channel[JsonLine](math.inf)
        # Unbounded, so that one slow reader holds up no other loop. `max_tokens` is the bound.
        self._readers: dict[int, trio.MemorySendChannel[JsonLine]] = {}
        self._answering: set[int] = set()
        self._abandoned: dict[int, float] = {}
        self._watchdog = trio.CancelScope()
        self._mid_line = False
        self._download: Path | None = None

    async def generate(
        self, job: JsonLine, on_token: Callable[[JsonLine], Awaitable[None]]
    ) -> JsonLine | None:
        """None if the process ended first. Without a `failure`, the job had given no output."""
        id = next(self._ids)
        self._readers[id], lines = trio.open_memory_channel[JsonLine](math.inf)
        self._outbox.send_nowait({"id": id, **job})
        try:
            async for line in lines:
                if "error" in line:
                    raise ApiError(line["error"], kind=line["kind"])
                if "end" in line:
                    return line
                await on_token(line)
            return None
        finally:
            if self._readers.pop(id, None):
                self._outbox.send_nowait({"id": id, "stop": True})
                self._answering.discard(id)
                self._abandoned[id] = trio.current_time() + _GRACE
                self._watch()

    def _watch(self) -> None:
        """Kill a process that works on for nobody, unless a reply or an earlier job needs it."""
        oldest = min(self._readers, default=math.inf)
        deadlines = [deadline for id, deadline in self._abandoned.items() if id < oldest]
        spared = self._answering or not self.loaded.is_set()
        self._watchdog.deadline = min(deadlines) if deadlines and not spared else math.inf

    async def run(self) -> None:
        try:
            with tempfile.TemporaryFile() as log, self._watchdog:
                status = await self._supervise(log.fileno())
                log.seek(0)
                said = " ".join(log.read()[-400:].decode(errors="replace").split())
                self.failure = self.failure or ApiError(
                    f"the local model's process ended with status {status} "
                    f"({said or 'it may have run out of memory'})",
                    kind=ApiErrorKind.SERVER,
                )
        except (OSError, ValueError) as error:
            self.failure = ConfigError(f"cannot start the local model's process: {error}")
        finally:
            self.ended = True
            self.loaded.set()
            while self._readers:
                self._readers.popitem()[1].close()
            if self._mid_line:
                self._note("\n")

    async def _supervise(self, log: int) -> int | None:
        process = await trio.lowlevel.open_process(
            [sys.executable, "-P", "-m", f"{__package__}.worker", self.model],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=_environment(),
            start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
        )
        assert process.stdin and process.stdout
        try:
            async with process.stdin, process.stdout, open_plain_nursery() as nursery:
                nursery.start_soon(self._write, process.stdin)
                await self._read(process.stdout)
                nursery.cancel_scope.cancel()
        finally:
            self.ended = True
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()
            if self._download:
                remove_leftovers(self._download)
        return process.returncode

    async def _write(self, stdin: trio.abc.SendStream) -> None:
        with suppress(trio.BrokenResourceError):  # The reader sees the death too.
            async for line in self._unsent:
                await stdin.send_all(json.dumps(line).encode() + b"\n")

    async def _read(self, stdout: trio.abc.ReceiveStream) -> None:
        rest = b""
        async for data in stdout:
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                # Only start-up code, such as a sitecustomize, can have printed anything else.
                if line.startswith(b'{"'):
                    self._receive(json.loads(line))
            if self.failure:
                return
            self._watch()

    def _receive(self, line: JsonLine) -> None:
        match line:
            case {"id": id, "end": _}:
                self._answering.discard(id)
                self._abandoned.pop(id, None)
                if reader := self._readers.pop(id, None):
                    reader.send_nowait(line)
            case {"id": id} if id in self._readers:
                self._answering.add(id)
                self._readers[id].send_nowait(line)
            case {"download": repository}:
                self._download = Path(repository)
            case {"note": text}:
                self._note(text)
            case {"error": text, "kind": kind}:
                self.failure = ApiError(text, kind=kind)
            case {"error": text}:
                self.failure = ConfigError(text)
            case {"model": model, "folder": folder, "window": window}:
                self.model, self.folder, self.window = model, folder, window
                self._abandoned.clear()  # They never began, and will end at once.
                self.loaded.set()

    def _note(self, text: str) -> None:
        if text and sys.stderr:
            self._mid_line = not text.endswith("\n")
            with suppress(OSError):
                print(text, end="", file=sys.stderr, flush=True)


def _environment() -> dict[str, str]:
    ours = {"RAYON_NUM_THREADS": str(_threads()), "RUST_LOG": "error", "NO_COLOR": "1"}
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return {**ours, **os.environ, "PYTHONPATH": path, "RUST_BACKTRACE": "0"}


def _threads() -> int:
    """Half of the idle cores. The threads spin as they wait, so one too many is ruinous."""
    cores: float = os.cpu_count() or 1
    with suppress(AttributeError, OSError):  # Not on every system.
        cores -= os.getloadavg()[0]
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # A container's share.
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, int(quota) / int(period))
    return max(1, min(round(cores / 2), 8))

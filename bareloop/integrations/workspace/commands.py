"""`run_command`, and the commands that it leaves running in the background.

The output is handed to the loop whole, up to `MAX_OUTPUT_BYTES`, so that a hook can redact it
before the loop cuts it to the tool's `result_chars`. The cuts that are made here fall at line ends.
"""

import codecs
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

import trio
from attrs import frozen

from bareloop import ConfigError, Outcome, ToolContext, ToolResult
from bareloop.adapters import unfinished
from bareloop.adapters.processes import (
    Capture,
    Child,
    describe_exit,
    environment_without_secrets,
    open_child,
)
from bareloop.integrations.workspace.sandbox import Sandbox
from bareloop.support import open_plain_nursery

MAX_OUTPUT_BYTES = 1_000_000
MAX_BACKGROUND = 16
_REPORT_SECONDS = 0.1
_REPORT_CHARS = 4000
_STARTING_SECONDS = 0.5  # Long enough to see a background command fail at once.

_NO_EDITOR = (
    "sh -c 'echo No editor can open here, as there is no terminal. Give the text another way, "
    "such as git commit -m, or set EDITOR=true to accept it as it is. >&2; exit 1' editor"
)
# Settings in this form outrank git's files, but not what a command sets with -c or a variable.
_GIT_EDITORS = (
    r"""'core.editor=sh -c "${VISUAL:-$EDITOR} \"\$@\"" editor' """
    r"""'sequence.editor=sh -c "$(git var GIT_EDITOR) \"\$@\"" editor'"""
)


def _environment() -> dict[str, str]:
    """Our environment without secrets, and without editors, which would wait for keys."""
    env = environment_without_secrets()
    editors = [name for name in env if name == "VISUAL" or name.endswith("EDITOR")]
    unattended = {name: env[name] for name in editors if env[name] in ("true", ":")}
    for name in editors:
        del env[name]
    env |= dict.fromkeys(("EDITOR", "HGEDITOR", "SVN_EDITOR", "JJ_EDITOR"), _NO_EDITOR)
    git = os.environ.get("GIT_CONFIG_PARAMETERS", "")
    env["GIT_CONFIG_PARAMETERS"] = f"{_GIT_EDITORS} {git}".rstrip()
    return env | unattended


class _Output(Capture):
    """A command's output, which can also be taken piece by piece while it runs."""

    def __init__(self, max_bytes: int, unread_chars: int) -> None:
        super().__init__(head=max_bytes // 2, tail=max_bytes // 2)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unread_chars = unread_chars
        self._unread, self._missed = "", 0

    def add(self, data: bytes) -> None:
        super().add(data)
        self._unread += self._decoder.decode(data)
        if (excess := len(self._unread) - self._unread_chars) > 0:
            cut = self._unread.find("\n", excess - 1, -1) + 1 or excess
            self._unread, self._missed = self._unread[cut:], self._missed + cut

    @property
    def text(self) -> str:
        """The loop's cut takes the note of what is missing, and counts only what it was given."""
        if self._size <= self._head + self._tail:
            return super().text
        return f"[The command wrote {self._size:,} bytes. This is only a part.]\n{super().text}"

    def take_unread(self, *, whole_lines: bool = False) -> str:
        end = max(map(self._unread.rfind, "\r\n")) + 1 if whole_lines else len(self._unread)
        gap = f"\n[... {self._missed:,} characters left out ...]\n" if self._missed else ""
        taken, self._unread, self._missed = self._unread[:end], self._unread[end:], 0
        return gap + taken


@frozen
class _BackgroundCommand:
    child: Child
    log: _Output
    scope: trio.CancelScope


class Shell:
    """The tools that run commands. Their docstrings are for the model.

    Commands can be left running in the background only inside `open`.
    """

    def __init__(
        self,
        folder: Path,
        env: dict[str, str],
        max_seconds: float,
        max_output: int,
        sandbox: Sandbox | None,
    ) -> None:
        self._folder = folder
        self._env = env
        self._max_seconds = max_seconds
        self._max_bytes = max(MAX_OUTPUT_BYTES, 4 * max_output)
        self._sandbox = sandbox
        self._nursery: trio.Nursery | None = None
        self._jobs: dict[int, _BackgroundCommand] = {}

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        if self._nursery is not None:
            raise ConfigError("this workspace is open already; make one for each conversation")
        async with open_plain_nursery() as nursery:
            self._nursery = nursery
            try:
                yield
            finally:
                self._nursery = None
                nursery.cancel_scope.cancel()

    async def run_command(
        self,
        command: str,
        timeout: float | None = None,
        background: bool = False,
        *,
        context: ToolContext | None = None,
    ) -> ToolResult:
        """Run a shell command in the workspace, and get its output and errors as one text.

        Each call is a new shell without stdin or a terminal, and what it starts with & ends with
        it. Long output loses its middle.

        Args:
            command: The command line.
            timeout: Seconds after which to stop it, if sooner than the workspace's limit.
            background: Leave it running, as for a server, without a timeout. You get its id.
        """
        if not background:
            return await self._run(command, timeout, context, self._sandbox)
        if self._nursery is None:
            return _not_started("background commands need `async with workspace.open()`")
        if len(self._nursery.child_tasks) >= MAX_BACKGROUND:
            return _not_started(f"{MAX_BACKGROUND} run already; stop one of {list(self._jobs)}")
        try:
            job: _BackgroundCommand = await self._nursery.start(self._hold, command)
        except (OSError, ValueError) as exc:
            return _not_started(exc)
        self._jobs[job.child.pid] = job
        try:
            return await self.command_output(job.child.pid, _STARTING_SECONDS)
        except trio.Cancelled:  # The model will never learn its id.
            job.scope.cancel()
            raise

    async def run_outside_sandbox(
        self, command: str, timeout: float | None = None, *, context: ToolContext | None = None
    ) -> ToolResult:
        """Ask the user to let one command run outside the sandbox, as for the network or a commit.

        Args:
            command: The command line.
            timeout: Seconds after which to stop it, if sooner than the workspace's limit.
        """
        if context is None or not context.approved:
            text = "Denied: nobody is there to approve a command outside the sandbox."
            return ToolResult("", text, Outcome.DENIED)
        return await self._run(command, timeout, context, None)

    async def command_output(self, id: int, wait: float = 0) -> ToolResult:
        """Get what a background command has written since you last looked, and whether it runs.

        Args:
            id: The id that run_command gave.
            wait: Seconds to wait first for it to end.
        """
        if (job := self._jobs.get(id)) is None:
            known = f"the ids are {list(self._jobs)}"
            return _result("", f"No background command has the id {id}; {known}", failed=True)
        with trio.move_on_after(min(max(0, wait), self._max_seconds)):
            await job.child.wait()
        if (code := job.child.exit_code) is None:
            lines = job.log.take_unread(whole_lines=True)
            return _result(lines, f"Running in the background, with the id {id}")
        await job.child.wait()
        self._jobs.pop(id, None)
        if job.scope.cancel_called:
            return _result(job.log.take_unread(), "Stopped")
        return _result(job.log.take_unread(), f"Ended with {describe_exit(code)}", failed=code != 0)

    async def stop_command(self, id: int) -> ToolResult:
        """Stop a background command, and get the rest of its output.

        Args:
            id: The id that run_command gave.
        """
        if (job := self._jobs.get(id)) and job.child.exit_code is None:
            job.scope.cancel()
            await job.child.wait()
        return await self.command_output(id)

    async def _run(
        self,
        command: str,
        timeout: float | None,
        context: ToolContext | None,
        sandbox: Sandbox | None,
    ) -> ToolResult:
        seconds = min(timeout, self._max_seconds) if timeout and timeout > 0 else self._max_seconds
        log = _Output(self._max_bytes, _REPORT_CHARS)
        try:
            async with self._start(command, log, sandbox) as child:
                with trio.move_on_after(seconds):
                    await _report_until_exit(child, log, context)
                code = child.exit_code
        except (OSError, ValueError) as exc:  # Too long, say, or with a NUL in it.
            return _not_started(exc)
        except trio.Cancelled:
            if context is None or not log.text:
                raise
            # The loop stores this, and is cancelled again at its next checkpoint.
            text = f"{unfinished('', began=True).text}\nIts output so far:\n{log.text}"
            return ToolResult("", text, Outcome.INTERRUPTED)
        if code == 0:
            return ToolResult("", log.text)
        if code is None:
            return _result(log.text, f"Timed out after {seconds:g} s and was stopped", failed=True)
        return _result(log.text, f"Ended with {describe_exit(code)}", failed=True)

    async def _hold(self, command: str, task_status: trio.TaskStatus[_BackgroundCommand]) -> None:
        log = _Output(0, self._max_bytes)
        with trio.CancelScope() as scope:
            async with self._start(command, log, self._sandbox) as child:
                task_status.started(_BackgroundCommand(child, log, scope))
                await child.wait()

    def _start(
        self, command: str, log: Capture, sandbox: Sandbox | None
    ) -> AbstractAsyncContextManager[Child]:
        words = [shutil.which("bash") or "/bin/sh", "-c", command]
        if sandbox:
            return sandbox.start(words, _environment() | self._env, log)
        return open_child(words, env=_environment() | self._env, cwd=self._folder, log=log)


async def _report_until_exit(child: Child, log: _Output, context: ToolContext | None) -> None:
    while True:
        with trio.move_on_after(_REPORT_SECONDS) as tick:
            await child.wait()
        if not tick.cancelled_caught:
            return  # The result has the rest.
        if context is not None and (text := log.take_unread()):
            context.report(text)


def _result(output: str, ending: str, *, failed: bool = False) -> ToolResult:
    text = f"{output.rstrip()}\n[{ending}.]".lstrip("\n")
    return ToolResult("", text, Outcome.ERROR if failed else Outcome.OK)


def _not_started(why: object) -> ToolResult:
    return ToolResult("", f"The command could not start: {why}", Outcome.ERROR)

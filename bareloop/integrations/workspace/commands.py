"""`run_command`, and the commands that it leaves running in the background."""

import codecs
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

import trio
from attrs import field, frozen

from bareloop import ConfigError, Outcome, ToolContext, ToolResult
from bareloop.adapters import open_plain_nursery, unfinished
from bareloop.adapters.processes import (
    Capture,
    Child,
    describe_exit,
    environment_without_secrets,
    open_child,
)

MAX_BACKGROUND = 16
_REPORT_SECONDS = 0.1
_REPORT_CHARS = 4000
_STARTING_SECONDS = 0.5  # Long enough to see a background command fail at once.

_NO_EDITOR = (
    "sh -c 'echo No editor can open here, as there is no terminal. Give the text another way, "
    "such as git commit -m, or set EDITOR=true to accept it as it is. >&2; exit 1' editor"
)
# As git's own -c passes them on: they outrank its files, and yield to what a command sets.
_GIT_EDITORS = (
    r"""'core.editor=sh -c "${VISUAL:-$EDITOR} \"\$@\"" editor' """
    r"""'sequence.editor=sh -c "$(git var GIT_EDITOR) \"\$@\"" editor'"""
)


def _environment() -> dict[str, str]:
    """An editor would wait for keys until the timeout."""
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
    """Also gives the output piece by piece, keeping the last `news_chars` of each."""

    def __init__(self, max_bytes: int, news_chars: int) -> None:
        super().__init__(head=max_bytes // 3, tail=max_bytes - max_bytes // 3)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._news_chars = news_chars
        self._news, self._missed = "", 0

    def add(self, data: bytes) -> None:
        super().add(data)
        news = self._news + self._decoder.decode(data)
        self._news = news[-self._news_chars :]
        self._missed += len(news) - len(self._news)

    def take_news(self) -> str:
        gap = f"\n[... {self._missed:,} characters left out ...]\n" if self._missed else ""
        news, self._news, self._missed = self._news, "", 0
        return gap + news


@frozen
class Shell:
    folder: Path
    env: dict[str, str] = field(repr=False)
    max_seconds: float
    max_output: int

    async def run_command(
        self, command: str, timeout: float | None = None, *, context: ToolContext | None = None
    ) -> ToolResult:
        """Run a shell command in the workspace, and get its output and errors as one text.

        Each call is a new shell without stdin or a terminal. Background processes are stopped
        when the command ends. Long output loses its middle.

        Args:
            command: The command line.
            timeout: Seconds after which to stop it, if sooner than the workspace's limit.
        """
        seconds = min(timeout, self.max_seconds) if timeout and timeout > 0 else self.max_seconds
        log = _Output(self.max_output, _REPORT_CHARS)
        try:
            async with self.start(command, log) as child:
                with trio.move_on_after(seconds):
                    await _follow(child, log, context)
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

    def start(self, command: str, log: Capture) -> AbstractAsyncContextManager[Child]:
        words = [shutil.which("bash") or "/bin/sh", "-c", command]
        return open_child(words, env=_environment() | self.env, cwd=self.folder, log=log)


async def _follow(child: Child, log: _Output, context: ToolContext | None) -> None:
    while True:
        with trio.move_on_after(_REPORT_SECONDS) as tick:
            await child.wait()
        if not tick.cancelled_caught:
            return  # The result has the rest.
        if context is not None and (news := log.take_news()):
            context.report(news)


@frozen
class _Job:
    child: Child
    log: _Output
    scope: trio.CancelScope


class Jobs:
    """A shell that can also leave commands running, inside `open`."""

    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._nursery: trio.Nursery | None = None
        self._jobs: dict[int, _Job] = {}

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
            return await self._shell.run_command(command, timeout, context=context)
        if self._nursery is None:
            return _not_started("background commands need `async with workspace.open()`")
        if len(self._nursery.child_tasks) >= MAX_BACKGROUND:
            return _not_started(f"{MAX_BACKGROUND} run already; stop one of {list(self._jobs)}")
        try:
            job: _Job = await self._nursery.start(self._hold, command)
        except (OSError, ValueError) as exc:
            return _not_started(exc)
        self._jobs[job.child.pid] = job
        try:
            return await self.command_output(job.child.pid, _STARTING_SECONDS)
        except trio.Cancelled:  # The model will never learn its id.
            job.scope.cancel()
            raise

    async def command_output(self, id: int, wait: float = 0) -> ToolResult:
        """Get what a background command has written since you last looked, and whether it runs.

        Args:
            id: The id that run_command gave.
            wait: Seconds to wait first for it to end.
        """
        if (job := self._jobs.get(id)) is None:
            known = f"the ids are {list(self._jobs)}"
            return _result("", f"No background command has the id {id}; {known}", failed=True)
        with trio.move_on_after(min(max(0, wait), self._shell.max_seconds)):
            await job.child.wait()
        if (code := job.child.exit_code) is None:
            return _result(job.log.take_news(), f"Running in the background, with the id {id}")
        await job.child.wait()
        self._jobs.pop(id, None)
        if job.scope.cancel_called:
            return _result(job.log.take_news(), "Stopped")
        return _result(job.log.take_news(), f"Ended with {describe_exit(code)}", failed=code != 0)

    async def stop_command(self, id: int) -> ToolResult:
        """Stop a background command, and get the rest of its output.

        Args:
            id: The id that run_command gave.
        """
        if (job := self._jobs.get(id)) and job.child.exit_code is None:
            job.scope.cancel()
            await job.child.wait()
        return await self.command_output(id)

    async def _hold(self, command: str, task_status: trio.TaskStatus[_Job]) -> None:
        log = _Output(0, self._shell.max_output)
        with trio.CancelScope() as scope:
            async with self._shell.start(command, log) as child:
                task_status.started(_Job(child, log, scope))
                await child.wait()


def _result(output: str, ending: str, *, failed: bool = False) -> ToolResult:
    text = f"{output.rstrip()}\n[{ending}.]".lstrip("\n")
    return ToolResult("", text, Outcome.ERROR if failed else Outcome.OK)


def _not_started(why: object) -> ToolResult:
    return ToolResult("", f"The command could not start: {why}", Outcome.ERROR)

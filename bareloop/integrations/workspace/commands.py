"""`run_command`."""

import shutil
from pathlib import Path

import trio
from attrs import field, frozen

from bareloop import Outcome, ToolResult
from bareloop.adapters.processes import (
    Capture,
    describe_exit,
    environment_without_secrets,
    open_child,
)


@frozen
class Shell:
    folder: Path
    env: dict[str, str] = field(repr=False)
    max_seconds: float
    max_output: int

    async def run_command(self, command: str, timeout: float | None = None) -> ToolResult:
        """Run a shell command in the workspace, and get its output and errors as one text.

        Each call is a new shell without stdin or a terminal. Background processes are stopped
        when the command ends. Long output loses its middle.

        Args:
            command: The command line.
            timeout: Seconds after which to stop it, if sooner than the workspace's limit.
        """
        seconds = min(timeout, self.max_seconds) if timeout and timeout > 0 else self.max_seconds
        head = self.max_output // 3
        log = Capture(head=head, tail=self.max_output - head)
        try:
            async with open_child(
                [shutil.which("bash") or "/bin/sh", "-c", command],
                env=environment_without_secrets() | self.env,
                cwd=self.folder,
                log=log,
            ) as child:
                with trio.move_on_after(seconds):
                    await child.wait()
                code = child.exit_code
        except (OSError, ValueError) as exc:  # Too long, say, or with a NUL in it.
            return ToolResult("", f"The command could not start: {exc}", Outcome.ERROR)
        if code == 0:
            return ToolResult("", log.text)
        if code is None:
            ending = f"[Timed out after {seconds:g} s and was stopped.]"
        else:
            ending = f"[Ended with {describe_exit(code)}.]"
        return ToolResult("", f"{log.text.rstrip()}\n{ending}".lstrip("\n"), Outcome.ERROR)

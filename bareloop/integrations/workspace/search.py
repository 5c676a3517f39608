"""`search_files`. A thread reads the files, and a process that can be stopped matches them."""

import json
import math
import os
import stat
import sys
from contextlib import closing, suppress
from pathlib import Path

import trio
from attrs import frozen

from bareloop import Outcome, ToolResult
from bareloop.adapters.processes import Capture, Child, environment_without_secrets, open_child
from bareloop.integrations.workspace.root import Refused, Root, refusal
from bareloop.integrations.workspace.text import SAMPLE_BYTES, TextFormat, shown
from bareloop.integrations.workspace.walk import IGNORED_NOTE, Walk, label
from bareloop.support import open_plain_nursery

MAX_SECONDS = 20
MAX_FILE_BYTES = 8 * 1024 * 1024
_BATCH_BYTES = 1 << 18
_MATCHER = str(Path(__file__).with_name("matcher.py"))


@frozen
class Search:
    """The tool `search_files`. It gives up after `seconds`."""

    root: Root
    seconds: float
    max_output: int

    async def search_files(
        self, pattern: str, path: str = ".", glob: str | None = None, ignore_case: bool = False
    ) -> ToolResult:
        """Find the lines of text files that match, as file:line:text. Skips what git ignores.

        Args:
            pattern: A Python regular expression, tried on each line.
            path: The folder or file to search, relative to the workspace.
            glob: Only search files with such a name, such as *.py or *.{js,ts}.
            ignore_case: Let upper and lower case match each other.
        """
        found: list[str] = []
        notes: list[str] = []
        log = Capture()
        command = [sys.executable, "-ISWignore", _MATCHER, str(math.ceil(self.seconds) + 5)]
        try:
            with trio.move_on_after(self.seconds) as clock:
                async with (
                    open_child(command, env=environment_without_secrets(), log=log, talk=True) as c,
                    open_plain_nursery() as nursery,
                ):
                    wanted = "(?i)" * ignore_case + pattern
                    nursery.start_soon(
                        trio.to_thread.run_sync, self._feed, c, wanted, path, glob, notes
                    )
                    await self._collect(c, found)
                    nursery.cancel_scope.cancel()
        except (Refused, OSError) as error:
            return refusal("search", path, error)
        if clock.cancelled_caught:
            ending = f"[Stopped after {self.seconds:g} s. Use a simpler pattern or narrower path.]"
            return ToolResult("", "\n".join([*found, ending]), Outcome.ERROR)
        if log.text:
            return refusal("search", path, Refused(log.text.strip()))
        notes = [note for note in notes if note != IGNORED_NOTE or not found]
        lines = [*(found or ["[Nothing matches.]"]), *(f"[{note}]" for note in notes)]
        return ToolResult("", "\n".join(lines))

    async def _collect(self, matcher: Child, found: list[str]) -> None:
        size = 0
        while line := await matcher.receive_line(MAX_FILE_BYTES):
            found.append(json.loads(line))
            if (size := size + len(found[-1]) + 1) > self.max_output:
                found[-1] = "[There are more. Give a narrower pattern, path or glob.]"
                return
        await matcher.wait()

    def _feed(
        self, matcher: Child, pattern: str, path: str, glob: str | None, notes: list[str]
    ) -> None:
        """Send the matcher the pattern and the files, and add `notes` on what is left out."""
        batch = bytearray()

        def send(message: object) -> None:
            batch.extend(json.dumps(message).encode() + b"\n")
            if len(batch) > _BATCH_BYTES:
                trio.from_thread.run(matcher.send, bytes(batch))
                batch.clear()

        with suppress(trio.BrokenResourceError):  # It has ended, and its log says why.
            send(pattern)
            place = self.root.resolve(path)
            if (self.root.path / place).is_dir():
                walk, large, secret = Walk(self.root, place, glob or "*"), [], []
                with closing(walk.entries()) as entries:
                    for file in (file for file, mode in entries if stat.S_ISREG(mode)):
                        if self.root.is_secret(file):
                            secret.append(label(file))
                            continue
                        try:
                            send([label(file), self._text(file)])
                        except _TooLarge:
                            large.append(label(file))
                        except (Refused, OSError):  # Binary, a store's, or not ours to read.
                            pass
                if large:
                    notes.append(f"Too large to search: {len(large)}, such as {large[0]}.")
                if secret:
                    notes.append(f"Skipped as secret: {len(secret)}, such as {secret[0]}.")
                notes += [IGNORED_NOTE] * walk.skipped
            elif self.root.leads_to_secret(path):
                raise Refused("it may hold secrets; read_file can ask the user for it")
            else:
                send([label(place), self._text(place)])
            trio.from_thread.run(matcher.send, bytes(batch) + b"\n")

    def _text(self, place: Path) -> str:
        with self.root.open_file(place) as file:
            TextFormat.of(file.read(SAMPLE_BYTES))
            if (size := file.seek(0, os.SEEK_END)) > MAX_FILE_BYTES:
                raise _TooLarge(f"it is over {MAX_FILE_BYTES:,} bytes; use a command such as grep")
            file.seek(0)
            return shown(file.read(size))


class _TooLarge(Refused):
    pass

"""`search_files`. It uses the `regex` package, since a match by `re` cannot be stopped."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import trio
from attrs import frozen

from bareloop import Outcome, ToolResult
from bareloop.integrations.workspace.root import Refused, Root, check_cancelled, refusal
from bareloop.integrations.workspace.text import SAMPLE_BYTES, TextFormat, shown
from bareloop.integrations.workspace.walk import Walk, label
from bareloop.tools.patterns import compile_search

MAX_SECONDS = 20
MAX_FILE_BYTES = 8 * 1024 * 1024
LINE_CHARS = 1000
_QUICK_SECONDS = 0.01
_SEPARATOR = re.compile(r"""["'<>{}]|[,;.] """)


class _TooLarge(Refused):
    pass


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
        try:
            with trio.move_on_after(self.seconds):
                wanted = pattern, ignore_case, path, glob or "*"
                await trio.to_thread.run_sync(self._search, *wanted, found, abandon_on_cancel=True)
                return ToolResult("", "\n".join(found))
        except (Refused, OSError) as error:
            return refusal("search", path, error)
        ending = f"[Stopped after {self.seconds:g} s. Use a simpler pattern or narrower path.]"
        return ToolResult("", "\n".join([*found, ending]), Outcome.ERROR)

    def _search(
        self, pattern: str, ignore_case: bool, path: str, glob: str, found: list[str]
    ) -> None:
        """Add the result to `found` line by line, so that a timeout keeps what there is."""
        try:
            compiled = compile_search(pattern, ignore_case=ignore_case)
        except ValueError as error:
            raise Refused(f"{error}; in a regular expression, escape signs with \\") from None
        walk, size = Walk(self.root, self.root.resolve_ordinary(path), glob), 0
        for place, text in self._texts(walk):
            lines = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")
            for number, line in enumerate(lines, 1):
                if number % 100 == 0:
                    check_cancelled()
                if (position := _position(compiled, line)) is None:
                    continue
                entry = f"{label(place)}:{number}:{_excerpt(line, position)}"
                if (size := size + len(entry) + 1) > self.max_output:
                    found.append("[There are more. Give a narrower pattern, path or glob.]")
                    return
                found.append(entry)
        found += walk.notes(has_matches=bool(found))

    def _texts(self, walk: Walk) -> Iterator[tuple[Path, str]]:
        if not (self.root.path / walk.place).is_dir():
            yield walk.place, self._text(walk.place)
            return
        with closing(walk.entries()) as entries:
            for place in (place for place, mode in entries if stat.S_ISREG(mode)):
                try:
                    yield place, self._text(place)
                except _TooLarge:
                    walk.left_out["Too large to search"].append(place)
                except (Refused, OSError):  # Binary, a store's, or not ours to read.
                    pass

    def _text(self, place: Path) -> str:
        with self.root.open_file(place) as file:
            TextFormat.of(file.read(SAMPLE_BYTES))
            if (size := file.seek(0, os.SEEK_END)) > MAX_FILE_BYTES:
                raise _TooLarge(f"it is over {MAX_FILE_BYTES:,} bytes; use a command such as grep")
            file.seek(0)
            return shown(file.read(size))


def _position(compiled: Any, line: str) -> int | None:
    """Where the line matches. A slow match is tried again for ever longer, until a cancel."""
    seconds = _QUICK_SECONDS
    while True:
        try:
            # Letting other threads run during each quick match would cost more than the match.
            found = compiled.search(line, timeout=seconds, concurrent=seconds > _QUICK_SECONDS)
        except TimeoutError:
            check_cancelled()
            seconds *= 2
        except MemoryError:
            raise Refused("the pattern needs too much memory; use a simpler one") from None
        else:
            return found.start() if found else None


def _excerpt(line: str, position: int) -> str:
    """A long line is cut between values where it can be, so that a hook finds a secret whole."""
    if len(line) <= LINE_CHARS:
        return line
    start, end = max(0, position - 100), position + 200
    if earlier := list(_SEPARATOR.finditer(line, max(0, start - LINE_CHARS), start)):
        start = earlier[-1].start()
    elif start <= LINE_CHARS:
        start = 0
    if later := _SEPARATOR.search(line, end, end + LINE_CHARS):
        end = later.end()
    elif end + LINE_CHARS >= len(line):
        end = len(line)
    return "..." * (start > 0) + line[start:end] + "..." * (end < len(line))

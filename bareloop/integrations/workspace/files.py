"""The file tools. They are sync, so each runs in a thread, and a cancel waits for a write."""

import codecs
import fnmatch
import functools
import io
import os
import re
import stat
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from typing import ParamSpec, TextIO

import trio
from attrs import frozen

from bareloop import Image, Outcome, ToolResult
from bareloop.adapters import MAX_IMAGE_BYTES
from bareloop.integrations.workspace.root import Refused, Root

MAX_EDIT_BYTES = 32 * 1024 * 1024
UNSEARCHED = frozenset({".git", ".hg", ".venv", "node_modules", "__pycache__"})
_SAMPLE_BYTES = 8192
_MARKS = {  # UTF-32 first: its little-endian mark starts with that of UTF-16.
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}

P = ParamSpec("P")


@frozen
class _Format:
    """How a text is stored. The model sees plain text with \\n, and this is put back."""

    mark: bytes = b""
    encoding: str = "utf-8"
    newline: str = "\n"

    @classmethod
    def of(cls, data: bytes) -> "_Format":
        mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
        encoding = _MARKS.get(mark, "utf-8")
        sample = data[:_SAMPLE_BYTES].decode(encoding, "replace")
        if "\0" in sample:
            raise Refused("it is a binary file, not text")
        mostly_crlf = 2 * sample.count("\r\n") > sample.count("\n")
        return cls(mark, encoding, "\r\n" if mostly_crlf else "\n")

    def decode(self, data: bytes) -> str:
        return data[len(self.mark) :].decode(self.encoding, self._lossless)

    def encode(self, text: str) -> bytes:
        return self.mark + text.encode(self.encoding, self._lossless)

    @property
    def _lossless(self) -> str:
        return "surrogateescape" if self.encoding == "utf-8" else "surrogatepass"


def _explained(function: Callable[P, str | Image]) -> Callable[P, str | Image | ToolResult]:
    @functools.wraps(function)
    def explained(*args: P.args, **kwargs: P.kwargs) -> str | Image | ToolResult:
        try:
            return function(*args, **kwargs)
        except (Refused, OSError, UnicodeError) as exc:
            why = getattr(exc, "strerror", None) or exc
            verb = function.__name__.partition("_")[0]
            text = f"Cannot {verb} {kwargs.get('path', 'the path')!r}: {why}."
            return ToolResult("", text, Outcome.ERROR)

    return explained


@frozen
class Files:
    root: Root
    max_output: int

    @_explained
    def read_file(self, path: str, offset: int = 1, limit: int | None = None) -> str | Image:
        """Read a text file, or look at a PNG, JPEG, GIF or WebP image. A long text comes in parts.

        Args:
            path: The file, relative to the workspace.
            offset: The first line to read, counting from 1.
            limit: The most lines to read.
        """
        if offset < 0 or (limit is not None and limit < 1):
            raise Refused("offset and limit start at 1")
        with self.root.open_file(self.root.resolve(path)) as file:
            sample = file.read(_SAMPLE_BYTES)
            if Image(sample).media_type:
                data = sample + file.read(MAX_IMAGE_BYTES)
                if len(data) > MAX_IMAGE_BYTES:
                    raise Refused(f"the image is over {MAX_IMAGE_BYTES:,} bytes; scale it down")
                return Image(data)
            form = _Format.of(sample)
            file.seek(len(form.mark))
            with io.TextIOWrapper(file, form.encoding, "backslashreplace") as text:
                return self._page(text, max(offset, 1), limit)

    def _page(self, text: TextIO, offset: int, limit: int | None) -> str:
        page: list[str] = []
        size = number = 0
        for number, line in enumerate(_lines(text, self.max_output), 1):
            if number < offset:
                continue
            size += len(line)
            if len(page) == limit or (page and size > self.max_output):
                page.append(f"[Lines {offset} to {number - 1}. Read on with offset={number}.]")
                break
            page.append(line)
        if number and not page:
            raise Refused(f"its last line is number {number}")
        return "".join(page) or "[The file is empty.]"

    @_explained
    def write_file(self, path: str, content: str) -> str:
        """Create a text file and its folders, or replace all that a file holds.

        Args:
            path: The file, relative to the workspace.
            content: The whole new text.
        """
        if path.endswith("/"):
            raise Refused("it names a folder; add the name of the file")
        place = self.root.resolve(path)
        form = _Format()
        with suppress(FileNotFoundError, Refused), self.root.open_file(place) as file:
            form = _Format.of(file.read(_SAMPLE_BYTES))
        keeps_crlf = form.newline == "\r\n"
        data = form.encode(_with_newline(content, "\r\n") if keeps_crlf else content)
        self.root.replace(place, data)
        note = ", keeping its CRLF line endings" if keeps_crlf else ""
        return f"Wrote {len(data):,} bytes to {place}{note}."

    @_explained
    def edit_file(self, path: str, old_text: str, new_text: str, replace_all: bool = False) -> str:
        """Replace one exact piece of a text file.

        Args:
            path: The file, relative to the workspace.
            old_text: The text to replace, with enough around it to occur only once.
            new_text: What takes its place.
            replace_all: Replace every occurrence instead.
        """
        if not old_text:
            raise Refused("old_text is empty; write_file makes a new file")
        place = self.root.resolve(path)
        with self.root.open_file(place) as file:
            data = file.read(MAX_EDIT_BYTES + 1)
        if len(data) > MAX_EDIT_BYTES:
            raise Refused(f"it is over {MAX_EDIT_BYTES:,} bytes; use a command such as sed")
        form = _Format.of(data)
        text = form.decode(data)
        if not new_text.isascii() and re.search("[\udc80-\udcff]", text):
            raise Refused("it is not UTF-8, so new_text must be ASCII; iconv can convert the file")
        lines = map(re.escape, _with_newline(old_text, "\n").split("\n"))
        old = re.compile(r"(?>\r\n?|\n)".join(lines))
        new = _with_newline(new_text, form.newline)
        if (first := old.search(text)) is None:
            raise Refused("old_text is not in it; read the file, and copy the text exactly")
        # One that overlaps the first makes the place just as unclear.
        after = first.start() + 1 + first[0].startswith("\r\n")
        if not replace_all and old.search(text, after):
            raise Refused("old_text occurs more than once; add lines around it, or set replace_all")
        text, count = old.subn(lambda _: new, text)
        self.root.replace(place, form.encode(text))
        return f"Replaced {count} occurrence{'s' * (count > 1)} in {place}."

    @_explained
    def list_files(self, path: str = ".", pattern: str | None = None) -> str:
        """List a folder, or search it and its subfolders by name. Folders end in /, links in @.

        Args:
            path: The folder, relative to the workspace.
            pattern: A glob to search for, such as *.py or tests/*.json.
        """
        if pattern and re.search(r"^/|^\.\./|\{[^{}]*,", pattern):  # "Nothing matches" would lie.
            raise Refused("a pattern is relative to path, and its only wildcards are *, ? and []")
        place = self.root.resolve(path)
        found: list[str] = []
        size = 0
        with self.root.open_folder(place) as folder, closing(_walk(folder, pattern)) as entries:
            for entry in entries:
                line = f"{place}/{entry}" if place.parts else entry
                found.append(line if line.isprintable() else ascii(line))
                if (size := size + len(line) + 1) > self.max_output:
                    found[-1] = "[There are more. Give a narrower path or pattern.]"
                    break
        return "\n".join(found) or ("[Nothing matches.]" if pattern else "[The folder is empty.]")


def _with_newline(text: str, newline: str) -> str:
    return text.replace("\r\n", "\n").replace("\n", newline)


def _check_cancelled() -> None:
    with suppress(RuntimeError):  # Called directly, outside of any loop.
        trio.from_thread.check_cancelled()


def _lines(text: TextIO, max_chars: int) -> Iterator[str]:
    """Each line, cut at `max_chars`, without ever holding more of it."""
    unchecked = 0
    while line := text.readline(max_chars):
        length, piece = len(line), line
        while piece and not piece.endswith("\n"):
            _check_cancelled()
            piece = text.readline(1 << 20)
            length += len(piece)
        if (unchecked := unchecked + length) > 1 << 16:
            unchecked = 0
            _check_cancelled()
        if length > max_chars:
            line += f"[... cut: the line has {length:,} characters]\n"
        yield line


def _walk(folder: int, pattern: str | None) -> Generator[str, None, None]:
    """The entries of a folder or, with a pattern, the matches at any depth. Follows no links."""
    glob = (pattern or "*").removeprefix("./").removeprefix("**/")
    globs = [start + each for each in (glob, glob.replace("**/", "")) for start in ("", "*/")]
    for parent, folders, files, descriptor in os.fwalk(dir_fd=folder):
        _check_cancelled()
        for name in sorted(folders + files):
            entry = f"{parent}/{name}".removeprefix("./")
            if any(fnmatch.fnmatchcase(entry, each) for each in globs):
                with suppress(FileNotFoundError):
                    mode = os.lstat(name, dir_fd=descriptor).st_mode
                    yield entry + {stat.S_IFDIR: "/", stat.S_IFLNK: "@"}.get(stat.S_IFMT(mode), "")
        folders[:] = sorted(set(folders) - UNSEARCHED) if pattern else []

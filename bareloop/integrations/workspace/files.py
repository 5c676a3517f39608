"""The file tools. They are sync, so each runs in a thread, and a cancel waits for a write."""

import functools
import io
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO, ParamSpec, TextIO, TypeVar

from attrs import frozen

from bareloop import File, Image, ToolResult
from bareloop.adapters import MAX_IMAGE_BYTES, MAX_PDF_BYTES
from bareloop.integrations.workspace import text as texts
from bareloop.integrations.workspace.root import Refused, Root, check_cancelled, refusal
from bareloop.integrations.workspace.text import SAMPLE_BYTES, Format
from bareloop.integrations.workspace.walk import IGNORED_NOTE, Walk, children, label

MAX_EDIT_BYTES = 32 * 1024 * 1024
_CRLF = "\r\n"

P = ParamSpec("P")
T = TypeVar("T")


def _explained(function: Callable[P, T]) -> Callable[P, T | ToolResult]:
    @functools.wraps(function)
    def explained(*args: P.args, **kwargs: P.kwargs) -> T | ToolResult:
        try:
            return function(*args, **kwargs)
        except (Refused, OSError, UnicodeError) as error:
            return refusal(function.__name__.partition("_")[0], kwargs.get("path", "."), error)

    return explained


@frozen
class Files:
    root: Root
    max_output: int
    #: Carries a write out, or only takes note of it.
    save: Callable[[Path, bytes], object]

    @_explained
    def read_file(self, path: str, offset: int = 1, limit: int | None = None) -> str | Image | File:
        """Read a text file, a PDF, or a PNG, JPEG, GIF or WebP image. A long text comes in parts.

        Args:
            path: The file, relative to the workspace.
            offset: The first line to read, counting from 1.
            limit: The most lines to read.
        """
        if offset < 0 or (limit is not None and limit < 1):
            raise Refused("offset and limit start at 1")
        with self.root.open_file(self.root.resolve(path)) as file:
            sample = file.read(SAMPLE_BYTES)
            if Image(sample).media_type:
                return Image(_whole(file, MAX_IMAGE_BYTES, "scale it down"))
            if File(sample).media_type == "application/pdf":
                data = _whole(file, MAX_PDF_BYTES, "split it, or extract its text")
                return File(data, Path(path).name)
            form = Format.of(sample)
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
        form, old, stored, note = Format(), None, "", ""
        with suppress(FileNotFoundError, Refused, UnicodeError), self.root.open_file(place) as file:
            form = Format.of(old := file.read(MAX_EDIT_BYTES))
            stored = form.decode(old)
            if file.read(1):  # The cut may have split a character.
                stored = stored[:-3]
        if texts.has_raw_bytes(stored):
            if texts.has_raw_bytes(content := texts.unescape(content, stored)):
                texts.refuse_mixing(content, stored)
            else:
                note += ", now in UTF-8"
        newline = texts.usual_newline(stored)
        if newline == _CRLF or ("\r" in stored and "\r" not in content):
            content = texts.ended_like(content, stored, newline)
            note += f", keeping its {'CRLF ' * (newline == _CRLF)}line endings" * ("\r" in content)
        self.save(place, data := form.encode(content))
        if data == old:
            hint = " To convert its line endings, replace them with edit_file."
            return f"Nothing changed: {place} already held that." + hint * ("\r" in stored)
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
            data = _whole(file, MAX_EDIT_BYTES, "use a command such as sed")
        form = Format.of(data)
        text = form.decode(data)
        if texts.has_raw_bytes(text):
            letters = texts.latin_letters(old_text, text)
            old_text = texts.unescape(old_text, text).translate(letters)
            new_text = texts.unescape(new_text, text).translate(letters)
            texts.refuse_mixing(new_text, text)
        text, count = texts.replace(text, old_text, new_text, everywhere=replace_all)
        self.save(place, form.encode(text))
        return f"Replaced {count} occurrence{'s' * (count > 1)} in {place}."

    @_explained
    def list_files(self, path: str = ".", pattern: str | None = None) -> str:
        """List a folder, or search it and its subfolders by name. Folders end in /, links in @.

        Args:
            path: The folder, relative to the workspace.
            pattern: A glob to search for, such as *.py or tests/*.json. Skips what git ignores.
        """
        place = self.root.resolve(path)
        walk = Walk(self.root, place, pattern) if pattern else None
        found: list[str] = []
        size = 0
        with closing(walk.entries() if walk else children(self.root, place)) as entries:
            for entry in entries:
                found.append(label(*entry))
                if (size := size + len(found[-1]) + 1) > self.max_output:
                    found[-1] = "[There are more. Give a narrower path or pattern.]"
                    break
        if found or not walk:
            return "\n".join(found) or "[The folder is empty.]"
        return "[Nothing matches.]" + f"\n[{IGNORED_NOTE}]" * walk.skipped


def _whole(file: BinaryIO, max_bytes: int, advice: str) -> bytes:
    file.seek(0)
    if len(data := file.read(max_bytes + 1)) > max_bytes:
        raise Refused(f"it is over {max_bytes:,} bytes; {advice}")
    return data


def _lines(text: TextIO, max_chars: int) -> Iterator[str]:
    """Each line, cut at `max_chars`, without ever holding more of it."""
    unchecked = 0
    while line := text.readline(max_chars):
        length, piece = len(line), line
        while piece and not piece.endswith("\n"):
            check_cancelled()
            piece = text.readline(1 << 20)
            length += len(piece)
        if (unchecked := unchecked + length) > 1 << 16:
            unchecked = 0
            check_cancelled()
        if length > max_chars:
            line += f"[... cut: the line has {length:,} characters]\n"
        yield line

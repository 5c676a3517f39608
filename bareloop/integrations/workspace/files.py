"""The file tools. They are sync, so each runs in a thread, and a cancel waits for a write.

A write must not erase what the user has saved meanwhile, so it is refused in two cases:

- The file differs from the version that the model last read or wrote, as `WorkspaceReads` has it.
  An edit may still go ahead, since it leaves the rest of the file as it now is.
- The file changed while the write waited for approval. `Permissions` notes the version that it
  showed in its `Suspend`. Otherwise, the file's time is compared with the start of the wait.
"""

import functools
import hashlib
import io
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO, ParamSpec, TextIO, TypeVar

from attrs import Factory, define, frozen

from bareloop import File, Image, State, ToolContext, ToolResult
from bareloop.conversation.media import MAX_IMAGE_BYTES, MAX_PDF_BYTES
from bareloop.conversation.text import shorten
from bareloop.integrations.workspace import text as texts
from bareloop.integrations.workspace.changes import MAX_EDIT_BYTES, Change, change_of
from bareloop.integrations.workspace.root import Refused, Root, check_cancelled, refusal
from bareloop.integrations.workspace.sensitive import has_consent
from bareloop.integrations.workspace.text import SAMPLE_BYTES, TextFormat
from bareloop.integrations.workspace.walk import Walk, children, label

MAX_LINE_CHARS = 1_000_000
MAX_REMEMBERED = 500
_CRLF = "\r\n"

P = ParamSpec("P")
T = TypeVar("T")

#: When each call was put to the guards, by the system's own clock, which the disk goes by.
asked_at = weakref.WeakKeyDictionary[ToolContext, float]()


def _explained(function: Callable[P, T]) -> Callable[P, T | ToolResult]:
    @functools.wraps(function)
    def explained(*args: P.args, **kwargs: P.kwargs) -> T | ToolResult:
        try:
            return function(*args, **kwargs)
        except (Refused, OSError, UnicodeError) as error:
            return refusal(function.__name__.partition("_")[0], kwargs.get("path", "."), error)

    return explained


@define
class WorkspaceReads:
    """The versions of the files that a conversation read or wrote last, oldest first."""

    #: By a digest of the path, since the whole table is stored whenever it changes.
    versions: dict[str, str] = Factory(dict)

    def version_of(self, path: Path) -> str | None:
        return self.versions.get(_digest(bytes(path)))

    def is_current(self, path: Path, data: bytes) -> bool:
        """Whether the conversation has seen no other version of this file."""
        return self.version_of(path) in (None, _digest(data))

    def remember(self, path: Path, version: str) -> None:
        if self is not _NO_CONVERSATION:
            key = _digest(bytes(path))
            others = [each for each in self.versions.items() if each[0] != key]
            self.versions = dict([*others, (key, version)][-MAX_REMEMBERED:])


# For a tool that is called directly, outside of any loop. It remembers nothing.
_NO_CONVERSATION = WorkspaceReads()


@frozen
class Preview:
    change: Change
    #: For `Suspend.note`: the file and its version, as the change was made from it.
    note: dict[str, str | None]


@frozen
class Files:
    """The tools that read, list, write and edit. Their docstrings are for the model."""

    root: Root
    max_output: int
    #: Whether commands are in a sandbox, which a write to git's files would be a way out of.
    is_sandboxed: bool
    #: If this is a list, a write changes nothing, and adds what it would have done.
    previews: list[Preview] | None = None

    @_explained
    def read_file(
        self,
        path: str,
        offset: int = 1,
        limit: int | None = None,
        *,
        reads: State[WorkspaceReads] = _NO_CONVERSATION,
        context: ToolContext | None = None,
    ) -> str | Image | File:
        """Read a text file, a PDF, or a PNG, JPEG, GIF or WebP image. A long text comes in parts.

        Args:
            path: The file, relative to the workspace.
            offset: The first line to read, counting from 1.
            limit: The most lines to read.
        """
        if offset < 0 or (limit is not None and limit < 1):
            raise Refused("offset and limit start at 1")
        place = self._resolve_to_read(path, context)
        with self.root.open_file(place) as file:
            reads.remember(self.root.path / place, _digest_of_file(file))
            file.seek(0)
            sample = file.read(SAMPLE_BYTES)
            if Image(sample).media_type:
                return Image(_whole(file, MAX_IMAGE_BYTES, "scale it down"))
            if File(sample).media_type == "application/pdf":
                data = _whole(file, MAX_PDF_BYTES, "split it, or extract its text")
                return File(data, Path(path).name)
            form = TextFormat.of(sample)
            file.seek(len(form.mark))
            with io.TextIOWrapper(file, form.encoding, "backslashreplace") as text:
                return self._page(text, max(offset, 1), limit)

    def _page(self, text: TextIO, offset: int, limit: int | None) -> str:
        page: list[str] = []
        size = number = 0
        for number, line in enumerate(_lines(text, max(self.max_output, MAX_LINE_CHARS)), 1):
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
    def write_file(
        self,
        path: str,
        content: str,
        *,
        reads: State[WorkspaceReads] = _NO_CONVERSATION,
        context: ToolContext | None = None,
    ) -> str:
        """Create a text file and its folders, or replace all that a file holds.

        Args:
            path: The file, relative to the workspace.
            content: The whole new text.
        """
        if path.endswith("/"):
            raise Refused("it names a folder; add the name of the file")
        place = self.root.resolve(path)
        form, old, stored, note = TextFormat(), None, "", ""
        with suppress(FileNotFoundError), self.root.open_file(place) as file:
            old = file.read(MAX_EDIT_BYTES + 1)
        if old is not None and not reads.is_current(self.root.path / place, old):
            raise Refused("it has changed since you last saw it; read it again first")
        with suppress(Refused, UnicodeError):  # What is not text is replaced by UTF-8.
            form = TextFormat.of(old or b"")
            stored = form.decode((old or b"")[:MAX_EDIT_BYTES])
            if old and len(old) > MAX_EDIT_BYTES:  # The cut may have split a character.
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
        self._save(place, old, data := form.encode(content), reads, context)
        reads.remember(self.root.path / place, _digest(data))
        if data == old:
            hint = " To convert its line endings, replace them with edit_file."
            return f"Nothing changed: {place} already held that." + hint * ("\r" in stored)
        return f"Wrote {len(data):,} bytes to {place}{note}."

    @_explained
    def edit_file(
        self,
        path: str,
        old_text: str,
        new_text: str,
        replace_all: bool = False,
        *,
        reads: State[WorkspaceReads] = _NO_CONVERSATION,
        context: ToolContext | None = None,
    ) -> str:
        """Replace one exact piece of a text file.

        Args:
            path: The file, relative to the workspace.
            old_text: The text to replace, with enough around it to occur only once.
            new_text: What takes its place.
            replace_all: Replace every occurrence instead.
        """
        if not old_text:
            raise Refused("old_text is empty; write_file makes a new file")
        place = self._resolve_to_read(path, context)  # Whether old_text is there says something.
        with self.root.open_file(place) as file:
            data = _whole(file, MAX_EDIT_BYTES, "use a command such as sed")
        form = TextFormat.of(data)
        text = form.decode(data)
        if texts.has_raw_bytes(text):
            old_text, new_text = texts.unescape(old_text, text), texts.unescape(new_text, text)
            texts.refuse_mixing(new_text, text)
        text, count = texts.replace(text, old_text, new_text, everywhere=replace_all)
        self._save(place, data, edited := form.encode(text), reads, context)
        # If someone else has changed the file, the model still has not seen that change.
        if reads.is_current(self.root.path / place, data):
            reads.remember(self.root.path / place, _digest(edited))
        return f"Replaced {count} occurrence{'s' * (count > 1)} in {place}."

    def _resolve_to_read(self, path: str, context: ToolContext | None) -> Path:
        may_be_secret = self.previews is not None or has_consent(context)
        return self.root.resolve(path) if may_be_secret else self.root.resolve_ordinary(path)

    def _save(
        self,
        place: Path,
        old: bytes | None,
        new: bytes,
        reads: WorkspaceReads,
        context: ToolContext | None,
    ) -> None:
        self.root.refuse_store(place)
        path, version = self.root.path / place, None if old is None else _digest(old)
        note = {"file": str(path), "version": version}
        if self.previews is not None:
            self.previews.append(Preview(change_of(path, place, old, new), note))
            return
        if context and _changed_since_asked(path, note, reads, context):
            raise Refused("it has changed while the approval waited; read it again first")
        if self.is_sandboxed and self.root.write_warning(place) and not has_consent(context):
            raise Refused("it is protected, and the user has not approved this")
        self.root.replace(place, new)
        if context and not self.root.is_secret(place):
            context.report(shorten(change_of(path, place, old, new).diff, self.max_output))

    @_explained
    def list_files(self, path: str = ".", pattern: str | None = None) -> str:
        """List a folder, or search it and its subfolders by name. Folders end in /, links in @.

        Args:
            path: The folder, relative to the workspace.
            pattern: A glob to search for, such as *.py or tests/*.json. Skips what git ignores.
        """
        place = self.root.resolve_ordinary(path)
        walk = Walk(self.root, place, pattern) if pattern else None
        found: list[str] = []
        size = 0
        with closing(walk.entries() if walk else children(self.root, place)) as entries:
            for entry in entries:
                found.append(label(*entry))
                if (size := size + len(found[-1]) + 1) > self.max_output:
                    found[-1] = "[There are more. Give a narrower path or pattern.]"
                    break
        if walk:
            found += walk.notes(has_matches=bool(found))
        return "\n".join(found) or "[The folder is empty.]"


def _changed_since_asked(
    path: Path, note: dict[str, str | None], reads: WorkspaceReads, context: ToolContext
) -> bool:
    wait = context.suspension
    if wait and isinstance(wait.note, dict) and wait.note.get("file") == note["file"]:
        return bool(wait.note != note)
    if note["version"] in (None, reads.version_of(path)):  # There is nothing unseen to lose.
        return False
    since = wait.at.timestamp() if wait and wait.at else asked_at.get(context)
    return since is not None and path.stat().st_ctime > since


def _digest(data: bytes) -> str:
    """Of no more than a write reads of a file."""
    return hashlib.sha256(data[: MAX_EDIT_BYTES + 1]).hexdigest()[:12]


def _digest_of_file(file: BinaryIO) -> str:
    """The `_digest` of a file, without holding it all."""
    digest, left = hashlib.sha256(), MAX_EDIT_BYTES + 1
    while chunk := file.read(min(left, 1 << 20)):
        digest.update(chunk)
        left -= len(chunk)
    return digest.hexdigest()[:12]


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

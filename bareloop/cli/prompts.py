"""What goes into a prompt: stdin, attached files, and the history of earlier prompts.

Only a path that the user typed attaches a file, since pasted text may be anyone's. So the chat's
editor writes `TYPED_AT` for the @ key, and a plain @, wherever it came from, is only text.
"""

import contextlib
import hashlib
import os
import re
import sys
import tempfile
import time
from collections.abc import Container, Iterable
from pathlib import Path

from bareloop import ConfigError, File, Image
from bareloop.cli.config import data_file, data_folder
from bareloop.cli.text import warn, warn_if_slow
from bareloop.conversation.media import attachment_of, decode_text

#: A noncharacter, which Unicode reserves for a program's own use.
TYPED_AT = "\ufdd0"
MAX_ATTACHED_BYTES = MAX_STDIN_BYTES = 32 * 1024 * 1024
_PATH = r"""(?:"([^"\n]+)"|((?:\\ |\S)+))"""


def plain(line: str) -> str:
    """A line of the editor, as the user sees it."""
    return line.replace(TYPED_AT, "@")


def mentions(
    text: str, workspace: Path | None, sign: str = TYPED_AT
) -> tuple[list[Path], list[str]]:
    """The files that `@path` names in a prompt, and the paths that name none.

    A path starts from the current folder, or else from the workspace.
    """
    found: dict[Path, None] = {}
    missing = []
    for match in re.finditer(rf"(?<![^\s(]){sign}{_PATH}", text):
        name = plain(match[1] or match[2].replace("\\ ", " "))
        places = [
            Path(folder, os.path.expanduser(each))
            for each in (name, name.rstrip(".,;:!?)'\""))
            for folder in ("", workspace or "")
            if "\0" not in each
        ]
        if file := next(filter(os.path.isfile, places), None):
            found[file] = None
        elif re.search(r"\w[./]\w|/", name) or any(map(os.path.isdir, places[:2])):
            missing.append(name)  # Any other is more likely someone's name.
    return list(found), missing


def read_files(paths: Iterable[Path]) -> list[Image | File]:
    parts: list[Image | File] = []
    room = MAX_ATTACHED_BYTES
    for path in paths:
        try:
            with path.open("rb") as file:
                data = file.read(room + 1)
        except OSError as error:
            raise ConfigError(f"cannot attach {path}: {error.strerror}") from None
        if (room := room - len(data)) < 0:
            limit = MAX_ATTACHED_BYTES >> 20
            raise ConfigError(f"cannot attach {path}: a prompt's files may hold {limit} MiB in all")
        parts.append(attachment_of(data, str(path)))
    return parts


def read_prompt(words: list[str]) -> str:
    piped = "" if sys.stdin is None or sys.stdin.isatty() else _decode(_read_stdin())
    prompt = "\n\n".join(part for part in (" ".join(words), piped) if part.strip())
    if not prompt:
        raise ConfigError("the prompt is empty; give one as an argument or on stdin")
    return prompt


def _read_stdin() -> bytes:
    with warn_if_slow("waiting for stdin; if it has none, add </dev/null"):
        data = bytearray(read_input(1 << 20))
    while 0 < len(data) <= MAX_STDIN_BYTES and (chunk := read_input(1 << 20)):
        data += chunk
    if len(data) > MAX_STDIN_BYTES:
        raise ConfigError(f"stdin holds over {MAX_STDIN_BYTES >> 20} MiB; send a part of it")
    return bytes(data)


def read_input(size: int) -> bytes:
    """The next bytes of stdin, or none at its end."""
    while True:
        try:
            return os.read(0, size)
        except BlockingIOError:
            time.sleep(0.01)
        except OSError:  # As under nohup, which leaves stdin open for writing only.
            return b""


def _decode(data: bytes) -> str:
    if (text := decode_text(data, sys.stdin.encoding)) is None:
        warn("stdin is not valid text; its undecodable bytes were replaced")
        return data.decode("utf-8-sig", "replace")
    return text


# The history is one private file. An entry is a line of "# " and its conversation's tag, and then
# the prompt's lines, each after a "+". Earlier releases wrote the time in place of the tag.


def earlier_prompts() -> list[str]:
    """The prompts typed in saved chats, the oldest first."""
    with contextlib.suppress(OSError):
        return [text for _, text in _read_history()]
    return []


def remember(session_id: str, line: str) -> None:
    with contextlib.suppress(OSError):  # A full disk must not cost the prompt.
        number = os.open(data_file("history"), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        with open(number, "wb") as file:
            file.write(_entry(_tag(session_id), line))


def forget(session_id: str, said: Container[str]) -> None:
    """Erase a conversation's prompts. Entries without a tag are known by what it `said`."""
    entries, own = _read_history(), _tag(session_id)
    kept = [
        (tag, text)
        for tag, text in entries
        if (tag != own if tag.isalnum() else plain(text) not in said)
    ]
    if kept != entries:
        with tempfile.NamedTemporaryFile(dir=data_folder(), delete=False) as file:
            file.writelines(_entry(tag, text) for tag, text in kept)
        os.replace(file.name, data_file("history"))


def _read_history() -> list[tuple[str, str]]:
    if not (path := data_folder() / "history").exists():
        return []
    found = re.findall(r"(?m)^# (.*)\n((?:\+.*\n)+)", path.read_bytes().decode(errors="replace"))
    return [(tag, lines[1:-1].replace("\n+", "\n")) for tag, lines in found]


def _entry(tag: str, text: str) -> bytes:
    lines = "".join(f"+{line}\n" for line in text.split("\n"))
    return f"\n# {tag}\n{lines}".encode()


def _tag(session_id: str) -> str:
    return hashlib.sha256(session_id.encode(errors="backslashreplace")).hexdigest()[:16]

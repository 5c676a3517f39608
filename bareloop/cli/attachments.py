"""Files that go with a prompt."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from bareloop import ConfigError, File, Image

MAX_ATTACHED_BYTES = 32 * 1024 * 1024
_MENTION = re.compile(r"""(?<![^\s(])@(?:"([^"\n]+)"|((?:\\ |\S)+))""")


def mentions(text: str, workspace: Path | None) -> tuple[list[Path], list[str]]:
    """The files that `@path` names in a prompt, and the paths that name none.

    A path starts from the current folder, or else from the workspace.
    """
    found: dict[Path, None] = {}
    missing = []
    for match in _MENTION.finditer(text):
        name = match[1] or match[2].replace("\\ ", " ")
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


def read_all(paths: Iterable[Path]) -> list[Image | File]:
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
        parts.append(Image(data) if Image(data).media_type else File(data, str(path)))
    return parts

"""Access to the disk that stays inside one folder.

A path is resolved and checked, and then opened one folder at a time without following links, so
a link that appears after the check leads nowhere.
"""

import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs
import trio

from bareloop import ConfigError, Outcome, ToolResult
from bareloop.integrations.workspace.sensitive import (
    belongs_to_store,
    controls_git,
    is_within,
    looks_secret,
)

SECRET_WARNING = "This file may hold secrets."


class Refused(Exception):
    """Why a file tool did nothing. The message is written for the model."""


def refusal(verb: str, path: object, error: Exception) -> ToolResult:
    why = getattr(error, "strerror", None) or error
    return ToolResult("", f"Cannot {verb} {path!r}: {why}.", Outcome.ERROR)


def check_cancelled() -> None:
    with suppress(RuntimeError):  # Called directly, outside of any loop.
        trio.from_thread.check_cancelled()


def real_paths(option: str, paths: Iterable[str | os.PathLike[str]]) -> frozenset[Path]:
    if isinstance(paths, str | os.PathLike):
        raise ConfigError(f"{option} takes a list of paths, not one path")
    return frozenset(Path(os.path.realpath(os.path.expanduser(each))) for each in paths)


class Root:
    """A folder, and the only way in which the tools reach its files.

    A *place* is a path relative to the folder with no link in it, as `resolve` gives.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        secret_paths: frozenset[Path] = frozenset(),
        protected: frozenset[Path] = frozenset(),
    ) -> None:
        if os.name != "posix":
            raise ConfigError("the workspace tools need Linux or macOS; on Windows, use WSL")
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"a workspace's root is the path of a folder, not {path!r}")
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        if not self.path.is_dir():
            raise ConfigError(f"the workspace {self.path} is not a folder; create it first")
        chats_and_logins = platformdirs.user_data_path("bareloop", appauthor=False).resolve()
        self.secret_paths = secret_paths | {chats_and_logins}
        self.protected = protected

    def project(self) -> "Root":
        """The git repository that this folder is part of, or else the folder itself."""
        tops = filter(is_repository, (self.path, *self.path.parents))
        return Root(next(tops, self.path), self.secret_paths)

    def is_secret(self, path: str | Path) -> bool:
        """Whether the name is that of a secret. A link to a secret is not followed."""
        whole = os.path.normpath(os.path.join(self.path, path))
        return looks_secret(whole) or is_within(whole, self.secret_paths)

    def leads_to_secret(self, path: str) -> bool:
        """Whether a path as the model gave it is that of a secret, or a link to one."""
        return self.is_secret(path) or self.is_secret(self._real(path))

    def write_warning(self, place: Path) -> str | None:
        """Why a write here needs more care than other writes, if it does."""
        if self.is_secret(place):
            return SECRET_WARNING
        if controls_git(self.path / place):
            return "Files under .git can make git run commands."
        if is_within(self.path / place, self.protected):
            return "This file decides what bareloop may do."
        return None

    def read(self, path: str, max_bytes: int) -> bytes:
        """The start of a file that is no secret."""
        with self.open_file(self.resolve_ordinary(path)) as file:
            return file.read(max_bytes)

    def resolve_ordinary(self, path: str) -> Path:
        """`resolve`, for a path that is no secret."""
        place = self.resolve(path)
        if self.leads_to_secret(path):
            raise Refused("it may hold secrets, and the user has not approved this")
        return place

    def resolve(self, path: str) -> Path:
        """Where `path` really leads, relative to the root."""
        if not (real := self._real(path)).is_relative_to(self.path):
            raise Refused(f"it leads outside the workspace; use a path inside {self.path}")
        return real.relative_to(self.path)

    def _real(self, path: str) -> Path:
        if "\0" in path:
            raise Refused("a path cannot hold a NUL character")
        # A model that writes ~/notes means the home folder, not a new folder named "~".
        named = os.path.expanduser(path) if path.partition("/")[0] == "~" else path
        return Path(os.path.realpath(self.path / named))

    @contextmanager
    def open_folder(self, place: Path, *, create: bool = False) -> Iterator[int]:
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        folder = os.open(self.path, flags)
        try:
            for name in place.parts:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=folder)
                parent, folder = folder, os.open(name, flags, dir_fd=folder)
                os.close(parent)
            yield folder
        finally:
            os.close(folder)

    def refuse_store(self, place: Path) -> None:
        if belongs_to_store(self.path / place):
            raise Refused("it belongs to a database, which opening or replacing it could damage")

    def open_file(self, place: Path) -> BinaryIO:
        self.refuse_store(place)
        with self.open_folder(place.parent) as folder:

            def opener(name: str, flags: int) -> int:
                # Should a FIFO take the file's place after the check, this still does not block.
                return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)

            _regular_file(place, folder)  # First, because merely opening a device has effects.
            return open(place.name, "rb", opener=opener)

    def replace(self, place: Path, data: bytes) -> None:
        """Leave the old content or the new, whatever happens, and keep the mode and owner."""
        self.refuse_store(place)
        with self.open_folder(place.parent, create=True) as folder:
            old = None
            with suppress(FileNotFoundError):
                old = _regular_file(place, folder)
            # A rename would get past the file's own permissions.
            if old and not (old.st_mode & 0o222 and os.access(place.name, os.W_OK, dir_fd=folder)):
                raise Refused("it is read-only")
            draft = f".bareloop-{secrets.token_hex(8)}.tmp"
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            descriptor = os.open(draft, flags, 0o600 if old else 0o666, dir_fd=folder)
            try:
                with open(descriptor, "wb") as file:
                    file.write(data)
                    file.flush()
                    if old:
                        with suppress(OSError):  # Only root can give a file away.
                            os.fchown(descriptor, old.st_uid, old.st_gid)
                        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
                    os.fsync(descriptor)
                os.replace(draft, place.name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                os.unlink(draft, dir_fd=folder)
                raise


def is_repository(folder: Path) -> bool:
    """An empty `.git` does not count, for git or here. The sandbox makes one for a while."""
    return os.path.isfile(folder / ".git") or os.path.lexists(folder / ".git/HEAD")


def _regular_file(place: Path, folder: int) -> os.stat_result:
    status = os.stat(place.name or ".", dir_fd=folder, follow_symlinks=False)
    if stat.S_ISDIR(status.st_mode):
        raise Refused("it is a folder; list_files shows what it holds")
    if not stat.S_ISREG(status.st_mode):
        raise Refused("it is not a regular file, but a pipe, socket, device or loop of links")
    return status

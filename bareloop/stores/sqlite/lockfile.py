"""Locks that the operating system drops when their process dies: one byte of a file for each.

In the file `NAME-lock`, byte N stands for the conversation in row N, byte `_TURNS` + N for its
running turn, and byte `_WRITER` for the right to write to the database. A process opens that file
once, and keeps its own table of which claim holds what.

An ordinary POSIX lock is dropped when its process closes *any* descriptor of the file, as a tool
that searches a folder does. SQLite relies on such locks, and corrupts the database without them.
So on Linux and macOS our locks belong to the descriptor instead, and they stand in for SQLite's:

- We repeat the two shared locks by which SQLite tells other processes that the log is in use.
- Every open, write, checkpoint and close holds `_WRITER`. That also avoids a bug of SQLite before
  3.51.3, in which a write and a checkpoint at the same instant corrupt the file.
"""

import contextlib
import errno
import os
import struct
import sys
import threading
import time
from collections.abc import Iterator

from bareloop.stores.backend import Claim
from bareloop.stores.files import open_files

_TURNS = 2**40
_WRITER = 2**41
#: The suffix of a file, and a byte of it on which every SQLite connection holds a shared lock.
_IN_USE = {"": 2**30 + 2, "-shm": 128}
_LOCKS_FOLLOW_DESCRIPTORS = sys.platform in ("linux", "darwin")

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int, byte: int, *, shared: bool = False) -> None:
        os.lseek(descriptor, byte, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

    def _unlock(descriptor: int, byte: int) -> None:
        os.lseek(descriptor, byte, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

    def _is_locked(descriptor: int, byte: int) -> bool:
        if is_free := _try_lock(descriptor, byte):
            _unlock(descriptor, byte)
        return not is_free
else:
    import fcntl

    # F_OFD_GETLK and F_OFD_SETLK, which not every build of Python names. The numbers and the
    # layouts of `struct flock` are those of each system's fcntl.h.
    _GET, _SET = {"linux": (36, 37), "darwin": (92, 90)}.get(
        sys.platform, (fcntl.F_GETLK, fcntl.F_SETLK)
    )

    def _control(descriptor: int, command: int, kind: int, byte: int) -> int:
        """Pass a `struct flock` for one byte to `fcntl`, and return its `l_type` afterwards."""
        if sys.platform == "linux":
            layout, fields, type_at = "hhqqi4x", (kind, os.SEEK_SET, byte, 1, 0), 0
        else:
            layout, fields, type_at = "qqihh8x", (byte, 1, 0, kind, os.SEEK_SET), 3
        answer = fcntl.fcntl(descriptor, command, struct.pack(layout, *fields))
        return int(struct.unpack(layout, answer)[type_at])

    def _lock(descriptor: int, byte: int, *, shared: bool = False) -> None:
        _control(descriptor, _SET, fcntl.F_RDLCK if shared else fcntl.F_WRLCK, byte)

    def _unlock(descriptor: int, byte: int) -> None:
        _control(descriptor, _SET, fcntl.F_UNLCK, byte)

    def _is_locked(descriptor: int, byte: int) -> bool:
        return _control(descriptor, _GET, fcntl.F_WRLCK, byte) != fcntl.F_UNLCK


def _try_lock(descriptor: int, byte: int) -> bool:
    try:
        _lock(descriptor, byte)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        raise
    return True


#: Held while a store of this process opens or closes its files.
opening = threading.RLock()
_files: dict[tuple[int, int], "LockFile"] = {}


def create_private(path: str) -> os.stat_result:
    """Create a file for the user alone. One that exists is not opened, since it may be locked."""
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    return os.stat(path)


class LockFile:
    """The locks of one database, shared by all the stores that this process has open on it.

    `open`, `protect`, `unprotect` and `close` are called with `opening` held.
    """

    def __init__(self, database: str, identity: tuple[int, int]) -> None:
        self._database = database
        self._descriptor = os.open(database + "-lock", os.O_RDWR)
        self._identity = identity
        self.users = 0
        self._protected: dict[int, int] = {}  # A descriptor of one of SQLite's files, and its byte.
        self._holders: dict[int, Claim] = {}
        self._is_writing = False
        self._mutex = threading.Lock()

    @classmethod
    def open(cls, database: str) -> "LockFile":
        status = create_private(database + "-lock")
        identity = status.st_dev, status.st_ino
        if identity not in _files:
            _files[identity] = cls(database, identity)
        _files[identity].users += 1
        return _files[identity]

    def protect(self) -> None:
        """Make the database safe from a stray `close`, once a connection is using its log."""
        paths = [self._database + suffix for suffix in ("", "-wal", "-shm", "-lock")]
        open_files[self] = {path: os.stat(path) for path in paths}
        if _LOCKS_FOLLOW_DESCRIPTORS and not self._protected:
            for suffix, byte in _IN_USE.items():
                descriptor = os.open(self._database + suffix, os.O_RDONLY)
                self._protected[descriptor] = byte
                _lock(descriptor, byte, shared=True)

    def unprotect(self) -> None:
        """Let the last connection of this process remove the log as it closes."""
        if self.users == 1:
            for descriptor, byte in self._protected.items():
                _unlock(descriptor, byte)

    def close(self) -> None:
        self.users -= 1
        if not self.users:
            self.close_descriptors()

    def close_descriptors(self) -> None:
        del _files[self._identity]
        open_files.pop(self, None)
        for descriptor in (self._descriptor, *self._protected):
            os.close(descriptor)
        self._descriptor, self._protected = -1, {}

    @contextlib.contextmanager
    def writing(self, patience: float = 0) -> Iterator[bool]:
        """Gives whether this block is the only writer, after waiting `patience` seconds for it."""
        deadline = time.monotonic() + patience
        while not (is_writer := self._begin_writing()) and time.monotonic() < deadline:
            time.sleep(0.001)
        try:
            yield is_writer
        finally:
            if is_writer:
                with self._mutex:
                    self._is_writing = False
                    _unlock(self._descriptor, _WRITER)

    def _begin_writing(self) -> bool:
        with self._mutex:
            if is_free := not self._is_writing and _try_lock(self._descriptor, _WRITER):
                self._is_writing = True
            return is_free

    def acquire(self, claim: Claim) -> bool:
        with self._mutex:
            if is_free := claim.row not in self._holders and _try_lock(self._descriptor, claim.row):
                self._holders[claim.row] = claim
            return is_free

    def release(self, claim: Claim) -> None:
        self.show_turn(claim, False)
        with self._mutex:
            if self._holders.get(claim.row) is claim:
                del self._holders[claim.row]
                _unlock(self._descriptor, claim.row)

    def show_turn(self, claim: Claim, running: bool) -> None:
        # Only readers look at this lock, so a turn does not fail for the lack of it.
        with self._mutex, contextlib.suppress(OSError):
            if self._holders.get(claim.row) is claim:
                (_lock if running else _unlock)(self._descriptor, _TURNS + claim.row)

    def is_owned(self, row: int) -> bool:
        with self._mutex:
            return row in self._holders or _is_locked(self._descriptor, row)

    def in_turn(self, row: int) -> bool:
        with self._mutex:
            if claim := self._holders.get(row):
                return bool(claim.turn_mark)
            return _is_locked(self._descriptor, _TURNS + row)

    def ring(self) -> None:
        """Tell every process that has the store open to look for commands."""
        os.utime(self._database + "-lock")

    def last_ring(self) -> int:
        return os.stat(self._database + "-lock").st_mtime_ns


def _forget_in_child() -> None:
    """A forked child shares its parent's descriptors, and would keep their locks alive."""
    global opening
    opening = threading.RLock()
    for file in list(_files.values()):
        file.close_descriptors()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_in_child)

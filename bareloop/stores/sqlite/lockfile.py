"""Locks that the operating system drops when their process dies: one byte of a file for each.

A child process does not inherit them. On POSIX they belong to the whole process, and closing any
descriptor of a file drops all of them. So a process opens each lock file once, and keeps its own
table of who holds what.
"""

import contextlib
import errno
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable

from bareloop.stores.backend import Claim

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

    def _unlock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

    def _test(descriptor: int) -> None:
        _lock(descriptor)
        _unlock(descriptor)
else:

    def _lock(descriptor: int) -> None:
        os.lockf(descriptor, os.F_TLOCK, 1)

    def _unlock(descriptor: int) -> None:
        os.lockf(descriptor, os.F_ULOCK, 1)

    def _test(descriptor: int) -> None:
        os.lockf(descriptor, os.F_TEST, 1)


_TURNS = 2**40

_opening = threading.Lock()
_files: dict[tuple[int, int, int], "LockFile"] = {}
_users = Counter[tuple[int, int, int]]()


def create_private(path: str) -> os.stat_result:
    """Create a file for the user alone. One that exists is not opened, since it may be locked."""
    with _opening:
        with contextlib.suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        return os.stat(path)


class LockFile:
    """Byte N stands for the conversation in row N, and byte `_TURNS` + N for its running turn.

    Only `open` and `close` touch the disk.
    """

    def __init__(self, path: str, identity: tuple[int, int, int]) -> None:
        self._descriptor = os.open(path, os.O_RDWR)
        self._identity = identity
        self._holders: dict[int, Claim] = {}
        self._mutex = threading.Lock()

    @classmethod
    def open(cls, path: str) -> "LockFile":
        status = create_private(path)
        identity = os.getpid(), status.st_dev, status.st_ino  # A forked child starts afresh.
        with _opening:
            if identity not in _files:
                _files[identity] = cls(path, identity)
            _users[identity] += 1
            return _files[identity]

    def close(self) -> None:
        with _opening:
            _users[self._identity] -= 1
            if not _users[self._identity]:
                del _files[self._identity], _users[self._identity]
                os.close(self._descriptor)

    def acquire(self, claim: Claim) -> bool:
        with self._mutex:
            if free := claim.row not in self._holders and self._try(_lock, claim.row):
                self._holders[claim.row] = claim
            return free

    def release(self, claim: Claim) -> None:
        with self._mutex:
            if self._holders.get(claim.row) is claim:
                del self._holders[claim.row]
                self._try(_unlock, _TURNS + claim.row)
                self._try(_unlock, claim.row)

    def show_turn(self, claim: Claim, running: bool) -> None:
        # Only readers look at this lock, so a turn does not fail for the lack of it.
        with self._mutex, contextlib.suppress(OSError):
            if self._holders.get(claim.row) is claim:
                self._try(_lock if running else _unlock, _TURNS + claim.row)

    def in_turn(self, row: int) -> bool:
        with self._mutex:
            if claim := self._holders.get(row):
                return bool(claim.turn_mark)
            return not self._try(_test, _TURNS + row)

    def claim_here(self, session_id: str) -> Claim | None:
        """The claim of any store in this process."""
        with self._mutex:
            return next((c for c in self._holders.values() if c.session_id == session_id), None)

    def held_elsewhere(self, row: int) -> bool:
        with self._mutex:
            return row not in self._holders and not self._try(_test, row)

    def _try(self, operation: Callable[[int], None], byte: int) -> bool:
        os.lseek(self._descriptor, byte, os.SEEK_SET)
        try:
            operation(self._descriptor)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            raise
        return True

"""Conversations in a SQLite file, each owned through a lock in the file beside it."""

import contextlib
import errno
import os
import sqlite3
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import trio

from bareloop.errors import SessionError, SessionErrorKind
from bareloop.stores.backend import (
    BUSY_TIMEOUT,
    Busy,
    Change,
    Claim,
    Command,
    Copy,
    Spawn,
    Write,
    patiently,
)
from bareloop.stores.mail import Mail
from bareloop.stores.rows import FORMAT, check_format, damaged, key_of, store_error
from bareloop.stores.sqlite import schema
from bareloop.stores.sqlite.lockfile import LockFile, create_private
from bareloop.stores.worker import Worker

T = TypeVar("T")

_OLDEST_SQLITE = (3, 31)  # The first with generated columns.
_SMALLEST_DATABASE = 512
_SWEEP_EVERY = 0.5
_SETTINGS = (
    "synchronous = FULL",
    "fullfsync = ON",  # Without it, macOS leaves a commit in the drive's cache.
    "secure_delete = ON",
    "journal_size_limit = 8000000",
)


class Sqlite:
    """A `Backend`. Its one connection never waits for a lock, so it is always free for reads."""

    now = "now()"
    hold = ""
    sees_endings = True
    _locks: LockFile
    _file: os.stat_result

    def __init__(self, path: str, spawn: Spawn) -> None:
        self.where = os.path.abspath(os.path.expanduser(path))
        self._worker = Worker(self._open, self._close)
        self._claims: set[Claim] = set()
        self._not_writing = trio.Lock()  # So that a write never waits for a thousand opens.
        self.mail = Mail()
        self._spawn = spawn
        self._sweeping = False
        self._closed = False

    async def connect(self) -> None:
        await self._run(lambda db: None)
        await self._sweep()  # An earlier process may have had to leave it undone.

    async def aclose(self) -> None:
        self._closed = True
        for claim in list(self._claims):
            self._unlock(claim)
        await self._worker.aclose(patience=BUSY_TIMEOUT)

    async def read(self, query: str, *values: object) -> list[Any]:
        return await self._run(lambda db: db.execute(query, values).fetchall())

    async def acquire(self, claim: Claim) -> bool:
        # What was read before the lock was taken may be stale, down to the row having gone.
        while True:
            row, start, length = await self._run(partial(schema.find_or_add, claim))
            claim.check()
            if not isinstance(start, int) or not isinstance(length, int):
                raise damaged(self.where, f"the entry of {claim.session_id!r} is unreadable")
            if row == claim.row:
                claim.start, claim.length = start, length
                claim.on_turn = partial(self._locks.show_turn, claim)
                return True
            self._unlock(claim)
            claim.row = row
            with self._explained():
                if not self._locks.acquire(claim):
                    return False
            self._claims.add(claim)

    async def release(self, claim: Claim) -> None:
        self._unlock(claim)

    def _unlock(self, claim: Claim) -> None:
        if claim in self._claims:
            self._claims.remove(claim)
            self._locks.release(claim)

    async def write(self, works: Sequence[Write | Change]) -> list[int]:
        def commit(db: sqlite3.Connection) -> list[int]:
            self._check_file()
            return schema.write(works, db)

        with self._explained():
            return await self._worker.run(commit)

    async def copy(self, copy: Copy) -> bool:
        def commit(db: sqlite3.Connection) -> bool:
            self._check_file()
            return schema.copy(copy, db)

        return await self._run(commit)

    def _check_file(self) -> None:
        # SQLite would go on writing to a file that nobody can open again.
        if not (os.path.exists(self.where) and os.path.samestat(self._file, os.stat(self.where))):
            raise store_error(f"{self.where} was deleted or replaced; open the store again")

    async def in_turn(self, row: int) -> bool:
        with self._explained():
            return not self._closed and self._locks.in_turn(row)

    async def erase(self, claim: Claim) -> None:
        await self._run(partial(schema.erase, claim))
        await self._sweep()

    async def _sweep(self) -> None:
        """Empty the log, which has copies of deleted text: now, or once no reader needs it."""
        if not await self._swept() and not self._sweeping and not self._closed:
            self._sweeping = True
            self._spawn(self._keep_sweeping)

    async def _keep_sweeping(self) -> None:
        await trio.sleep(_SWEEP_EVERY)
        self._sweeping = False
        await self._sweep()

    async def _swept(self) -> bool:
        try:
            return await self._attempt(schema.empty_the_log)
        except SessionError:
            return False

    async def send(self, session_id: str, command: Command) -> bool:
        await trio.lowlevel.checkpoint_if_cancelled()
        if claim := self._locks.claim_here(session_id):
            return await _obey_in_its_thread(claim, command)
        query = "SELECT id FROM bareloop_conversations WHERE key = ?"
        rows = await self.read(query, key_of(session_id))
        with self._explained():
            if rows and not self._closed and self._locks.held_elsewhere(rows[0][0]):
                raise SessionError(
                    f"conversation {session_id!r} is open in another process, which a SQLite "
                    f"store cannot reach; {command.action} it there, or use a PostgreSQL store",
                    kind=SessionErrorKind.OWNED,
                )
        return False

    async def _run(self, job: Callable[[sqlite3.Connection], T]) -> T:
        return await patiently(partial(self._attempt, job))

    async def _attempt(self, job: Callable[[sqlite3.Connection], T]) -> T:
        async with self._not_writing:
            with self._explained():
                return await self._worker.run(job)

    def _open(self) -> sqlite3.Connection:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise store_error(f"a store needs SQLite 3.31 or later, not {sqlite3.sqlite_version}")
        path = os.path.realpath(self.where)  # Every name of the file must lead to one lock file.
        if os.path.isdir(path):
            raise store_error(f"{self.where} is a folder; name a file in it, such as agent.db")
        self._file = create_private(path)
        # SQLite would take a file of one byte for an empty one.
        if not stat.S_ISREG(self._file.st_mode) or 0 < self._file.st_size < _SMALLEST_DATABASE:
            raise self._not_a_database()
        db = sqlite3.connect(
            path, timeout=BUSY_TIMEOUT, isolation_level=None, check_same_thread=False
        )
        try:
            db.text_factory = partial(bytes.decode, errors="replace")  # Checksums find the damage.
            for setting in _SETTINGS:
                db.execute(f"PRAGMA {setting}")
            db.create_function("now", 0, time.time)
            if (version := self._format(db)) < FORMAT:
                if not version:
                    os.chmod(path, 0o600)
                with schema.transaction(db):
                    schema.upgrade(db, self._format(db))  # Another process may have been first.
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA busy_timeout = 0")
            self._locks = LockFile.open(path + "-lock")
        except BaseException:
            db.close()
            raise
        return db

    def _close(self, db: sqlite3.Connection) -> None:
        self._locks.close()
        db.close()

    def _format(self, db: sqlite3.Connection) -> int:
        """0 for a blank database. Raises unless it is that, or a store that this version knows."""
        application, version, tables = db.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application == schema.APPLICATION_ID:
            return check_format(self.where, version)
        if application or version or tables:
            raise store_error(
                f"{self.where} is another program's database, not a bareloop store, "
                "and was left as it is; choose another path"
            )
        return 0

    def _not_a_database(self) -> SessionError:
        return store_error(
            f"{self.where} is not a database, or is damaged, and was left as it is; "
            "choose another path, or restore a backup"
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> SessionError:
        name = getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_")
        name = name or errno.errorcode.get(getattr(error, "errno", 0), "")
        if name in ("FULL", "ENOSPC", "EDQUOT"):
            problem = "the disk is full; free some space and try again"
        elif name in ("IOERR_WRITE", "IOERR_SHMSIZE"):
            problem = "the disk is full, over a limit or failing; free some space and try again"
        elif name.startswith("BUSY"):
            return Busy(self.where, for_all=True)
        elif name == "ENOENT":
            problem = "its folder does not exist; create that first"
        elif name == "NOTADB":
            return self._not_a_database()
        elif name.startswith(("CORRUPT", "CONSTRAINT", "ERROR")) or isinstance(error, ValueError):
            return damaged(self.where, error)
        else:
            problem = f"{error}; check the file, its folder and their permissions"
        return store_error(f"cannot use the store {self.where}: {problem}")


async def _obey_in_its_thread(claim: Claim, command: Command) -> bool:
    if claim.trio_token is trio.lowlevel.current_trio_token():
        return await claim.obey(command)
    mark = claim.turn_mark

    async def obey() -> bool:
        return claim.turn_mark == mark and await claim.obey(command)

    def call() -> bool:
        try:
            return trio.from_thread.run(obey, trio_token=claim.trio_token)
        except (trio.RunFinishedError, trio.Cancelled):
            return False

    limiter = trio.CapacityLimiter(1)
    return await trio.to_thread.run_sync(call, limiter=limiter, abandon_on_cancel=True)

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

from bareloop.errors import SessionError
from bareloop.stores.backend import (
    BUSY_TIMEOUT,
    Busy,
    Claim,
    Command,
    Copy,
    Spawn,
    Statements,
    Write,
    retry_while_busy,
)
from bareloop.stores.mail import Mail
from bareloop.stores.rows import (
    FORMAT,
    UNSETTLED,
    check_format,
    damaged,
    store_error,
)
from bareloop.stores.sqlite import lockfile, schema
from bareloop.stores.sqlite.commands import SqliteCommands
from bareloop.stores.sqlite.lockfile import LockFile, create_private
from bareloop.stores.worker import Worker

T = TypeVar("T")
Job = Callable[[sqlite3.Connection], T]

_OLDEST_SQLITE = (3, 31)  # The first with generated columns.
_SMALLEST_DATABASE = 512
_SCRUB_EVERY = 0.5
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
    _commands: SqliteCommands
    _file: os.stat_result

    def __init__(self, path: str, spawn: Spawn) -> None:
        self.where = os.path.abspath(os.path.expanduser(path))
        self._worker = Worker(self._open, self._close)
        self._claims: set[Claim] = set()
        self._not_writing = trio.Lock()  # So that a write never waits for a thousand opens.
        self.mail = Mail()
        self._spawn = spawn
        self._will_scrub = False
        self._is_connected = self._closed = False

    def is_owned(self, alias: str) -> str:
        return f"is_owned({alias}.id)"

    def fence(self, claim: Claim) -> str:
        return ""  # Its lock is lost only with the process, or by being released.

    async def connect(self) -> None:
        await self._run(lambda db: None)
        self._commands = SqliteCommands(self._locks, self.read, self._change, self._spawn)
        self._is_connected = True
        await self.scrub()  # An earlier process may have had to leave it undone.

    async def aclose(self) -> None:
        self._closed = True
        try:
            if self._is_connected:
                await self._commands.aclose()
        finally:
            for claim in list(self._claims):
                self._unlock(claim)
            await self._worker.aclose(patience=BUSY_TIMEOUT)

    async def read(self, query: str, *values: object) -> list[Any]:
        return await self._run(lambda db: db.execute(query, values).fetchall())

    async def _change(self, statement: str, *values: object) -> int:
        return await self._run(self._as_writer(lambda db: db.execute(statement, values).rowcount))

    async def acquire(self, claim: Claim) -> bool:
        query = "SELECT id, start, length, indexed_to FROM bareloop_conversations WHERE key = ?"

        def add(db: sqlite3.Connection) -> Any:
            with schema.transaction(db):
                schema.add(claim, db)
                return db.execute(query, [claim.key]).fetchone()

        def find_or_add(db: sqlite3.Connection) -> Any:
            found = db.execute(query, [claim.key]).fetchone()
            return found or self._as_writer(add)(db)

        # What was read before the lock was taken may be stale, down to the row having gone.
        while True:
            row, start, length, indexed_to = await self._run(find_or_add)
            claim.check()
            if not isinstance(start, int) or not isinstance(length, int):
                raise damaged(self.where, f"the entry of {claim.session_id!r} is unreadable")
            if row == claim.row:
                claim.is_unsettled = indexed_to == UNSETTLED and not length
                claim.start, claim.length = start, length
                claim.on_turn = partial(self._commands.on_turn, claim)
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
            claim.on_turn = None
            self._commands.on_turn(claim, False)
            self._locks.release(claim)

    async def write(self, works: Sequence[Write | Statements]) -> list[int]:
        with self._explained():
            return await self._worker.run(self._as_writer(partial(schema.write, works)))

    async def finish_copy(self, copy: Copy) -> bool:
        return await self._run(self._as_writer(partial(schema.finish_copy, copy)))

    def _as_writer(self, job: Job[T]) -> Job[T]:
        """The job, made to raise `Busy` unless it is the only one that writes to the file."""

        def write(db: sqlite3.Connection) -> T:
            # SQLite would go on writing to a file that nobody can open again.
            if not (
                os.path.exists(self.where) and os.path.samestat(self._file, os.stat(self.where))
            ):
                raise store_error(f"{self.where} was deleted or replaced; open the store again")
            with self._locks.writing() as is_writer:
                if not is_writer:
                    raise Busy(self.where, for_all=True)
                return job(db)

        return write

    async def in_turn(self, row: int) -> bool:
        with self._explained():
            return not self._closed and self._locks.in_turn(row)

    async def scrub(self) -> None:
        """Empty the log, which has copies of deleted text: now, or once no reader needs it."""
        with contextlib.suppress(SessionError):
            if await self._attempt(self._as_writer(schema.empty_the_log)):
                return
        if not self._will_scrub and not self._closed:
            self._will_scrub = True
            self._spawn(self._scrub_later)

    async def _scrub_later(self) -> None:
        await trio.sleep(_SCRUB_EVERY)
        self._will_scrub = False
        await self.scrub()

    async def send(self, session_id: str, command: Command) -> str:
        with self._explained():
            return await self._commands.send(session_id, command)

    async def _run(self, job: Job[T]) -> T:
        return await retry_while_busy(partial(self._attempt, job))

    async def _attempt(self, job: Job[T]) -> T:
        async with self._not_writing:
            with self._explained():
                return await self._worker.run(job)

    def _open(self) -> sqlite3.Connection:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise store_error(f"a store needs SQLite 3.31 or later, not {sqlite3.sqlite_version}")
        path = os.path.realpath(self.where)  # Every name of the file must lead to one lock file.
        if os.path.isdir(path):
            raise store_error(f"{self.where} is a folder; name a file in it, such as agent.db")
        with lockfile.opening, contextlib.ExitStack() as undo:
            self._file = create_private(path)
            # SQLite would take a file of one byte for an empty one.
            if not stat.S_ISREG(self._file.st_mode) or 0 < self._file.st_size < _SMALLEST_DATABASE:
                raise self._not_a_database()
            # No lock file is put beside a file that is refused.
            if self._file.st_size and not os.path.exists(path + "-lock"):
                with contextlib.closing(_connect(path)) as db:
                    self._format(db)
            self._locks = LockFile.open(path)
            undo.callback(self._locks.close)
            # Until `protect`, only this lock keeps another process from removing the log.
            with self._locks.writing(patience=BUSY_TIMEOUT) as is_writer:
                if not is_writer:
                    raise Busy(self.where, for_all=True)
                db = undo.enter_context(contextlib.closing(_connect(path)))
                self._prepare(db)
                self._locks.protect()
            undo.pop_all()
        return db

    def _prepare(self, db: sqlite3.Connection) -> None:
        for setting in _SETTINGS:
            db.execute(f"PRAGMA {setting}")
        db.create_function("now", 0, time.time)
        db.create_function("is_owned", 1, self._locks.is_owned)
        if (version := self._format(db)) < FORMAT:
            if not version:
                os.chmod(self.where, 0o600)
            with schema.transaction(db):
                schema.upgrade(db, self._format(db))  # An earlier release may have been first.
        if db.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
            raise store_error(
                f"{self.where} is on a file system where SQLite cannot keep its write-ahead log, "
                "such as a network share; put the store on a local disk"
            )
        self._format(db)  # The first read creates the log's files.
        db.execute("PRAGMA busy_timeout = 0")

    def _close(self, db: sqlite3.Connection) -> None:
        with lockfile.opening:
            try:
                with self._locks.writing(patience=BUSY_TIMEOUT):
                    self._locks.unprotect()
                    db.close()
            finally:
                self._locks.close()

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


def _connect(path: str) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=BUSY_TIMEOUT, isolation_level=None, check_same_thread=False)
    db.text_factory = partial(bytes.decode, errors="replace")  # Checksums find the damage.
    return db

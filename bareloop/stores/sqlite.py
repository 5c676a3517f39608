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
from bareloop.stores.backend import BUSY_TIMEOUT, Claim, Command, Write
from bareloop.stores.lockfile import LockFile, create_private
from bareloop.stores.rows import FORMAT, check_format, damaged, encode_id, key_of, store_error
from bareloop.stores.worker import Worker

T = TypeVar("T")

_APPLICATION_ID = int.from_bytes(b"brlp")
_SMALLEST_DATABASE = 512
_SCHEMA = (
    """CREATE TABLE bareloop_conversations (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        key TEXT NOT NULL UNIQUE,
        name TEXT NOT NULL,
        created REAL NOT NULL,
        updated REAL NOT NULL,
        start INTEGER NOT NULL DEFAULT 0,
        length INTEGER NOT NULL DEFAULT 0
    )""",
    """CREATE TABLE bareloop_records (
        conversation INTEGER NOT NULL,
        position INTEGER NOT NULL,
        checksum INTEGER NOT NULL,
        data TEXT NOT NULL,
        PRIMARY KEY (conversation, position)
    )""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_SETTINGS = (
    "synchronous = FULL",
    "fullfsync = ON",  # Without it, macOS leaves a commit in the drive's cache.
    "secure_delete = ON",
    "journal_size_limit = 8000000",
)


class Sqlite:
    """A `Backend`."""

    _locks: LockFile
    _file: os.stat_result

    def __init__(self, path: str) -> None:
        self.where = os.path.abspath(os.path.expanduser(path))
        self._worker = Worker(self._open, self._close)
        self._claims: set[Claim] = set()
        self._not_writing = trio.Lock()  # So that a write never waits for a thousand opens.
        self._closed = False

    async def connect(self) -> None:
        await self._run(lambda db: None)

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
            row, start, length = await self._run(partial(_find_or_add, claim))
            claim.check()
            if not isinstance(start, int) or not isinstance(length, int):
                raise damaged(self.where, f"the entry of {claim.session_id!r} is unreadable")
            if row == claim.row:
                claim.start, claim.length = start, length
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

    async def write(self, writes: Sequence[Write]) -> set[int]:
        def commit(db: sqlite3.Connection) -> set[int]:
            # SQLite would go on writing to a file that nobody can open again.
            if not (
                os.path.exists(self.where) and os.path.samestat(self._file, os.stat(self.where))
            ):
                raise store_error(f"{self.where} was deleted or replaced; open the store again")
            with _transaction(db):
                return {write.claim.row for write in writes if _append(db, write)}

        with self._explained():
            return await self._worker.run(commit)

    async def erase(self, claim: Claim) -> None:
        def erase(db: sqlite3.Connection) -> None:
            with _transaction(db):
                db.execute("DELETE FROM bareloop_records WHERE conversation = ?", [claim.row])
                db.execute("DELETE FROM bareloop_conversations WHERE id = ?", [claim.row])
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # The log has copies of the text.

        await self._run(erase)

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
        async with self._not_writing:
            with self._explained():
                return await self._worker.run(job)

    def _open(self) -> sqlite3.Connection:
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
            if self._is_blank(db):
                os.chmod(path, 0o600)
                with _transaction(db):
                    for statement in _SCHEMA if self._is_blank(db) else ():
                        db.execute(statement)
            _use_wal(db)
            self._locks = LockFile.open(path + "-lock")
        except BaseException:
            db.close()
            raise
        return db

    def _close(self, db: sqlite3.Connection) -> None:
        self._locks.close()
        db.close()

    def _is_blank(self, db: sqlite3.Connection) -> bool:
        """Raises unless the database is blank, or a store that this version can use."""
        application, version, tables = db.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application == _APPLICATION_ID:
            check_format(self.where, version)
        elif application or version or tables:
            raise store_error(
                f"{self.where} is another program's database, not a bareloop store, "
                "and was left as it is; choose another path"
            )
        return not application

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
            problem = f"another program has kept it locked for {BUSY_TIMEOUT} s; try again"
        elif name == "ENOENT":
            problem = "its folder does not exist; create that first"
        elif name == "NOTADB":
            return self._not_a_database()
        elif name.startswith(("CORRUPT", "CONSTRAINT", "ERROR")) or isinstance(error, ValueError):
            return damaged(self.where, error)
        else:
            problem = f"{error}; check the file, its folder and their permissions"
        return store_error(f"cannot use the store {self.where}: {problem}")


@contextlib.contextmanager
def _transaction(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


def _use_wal(db: sqlite3.Connection) -> None:
    # When several processes make this switch at once, SQLite fails some without waiting.
    deadline = time.monotonic() + BUSY_TIMEOUT
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _find_or_add(claim: Claim, db: sqlite3.Connection) -> Any:
    query = "SELECT id, start, length FROM bareloop_conversations WHERE key = ?"
    if found := db.execute(query, [claim.key]).fetchone():
        return found
    with _transaction(db):
        db.execute(
            "INSERT OR IGNORE INTO bareloop_conversations (key, name, created, updated) "
            "VALUES (:key, :name, :now, :now)",
            {"key": claim.key, "name": encode_id(claim.session_id), "now": time.time()},
        )
        return db.execute(query, [claim.key]).fetchone()


def _append(db: sqlite3.Connection, write: Write) -> bool:
    claim, rows, start = write
    if claim.lost:  # It may have been released while this thread waited for the database.
        return False
    moved = db.execute(
        "UPDATE bareloop_conversations SET start = ?, length = length + ?, updated = ? "
        "WHERE id = ? AND length = ?",
        (start, len(rows), time.time(), claim.row, claim.length),
    ).rowcount
    if moved:
        insert = "INSERT INTO bareloop_records VALUES (?, ?, ?, ?)"
        db.executemany(insert, [(claim.row, *row) for row in rows])
    return bool(moved)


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

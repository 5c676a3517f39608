"""One connection, and what its failures mean. psycopg's async API does not run on trio."""

import contextlib
import socket
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from bareloop.errors import ConfigError, SessionError, SessionErrorKind
from bareloop.stores.backend import BUSY_TIMEOUT, Busy, Uncertain, retry_while_busy
from bareloop.stores.rows import damaged, store_error
from bareloop.stores.worker import Worker

T = TypeVar("T")
Database = psycopg.Connection[Any]
Values = Mapping[str, object] | tuple[object, ...]

_OLDEST_SERVER = 14  # The first with idle_session_timeout.
_DEFAULTS = {"connect_timeout": 10, "fallback_application_name": "bareloop", "keepalives_idle": 60}
# These override whatever the database or the role sets. A stricter synchronous_commit is kept.
_SETTINGS = """
SET default_transaction_isolation = 'read committed';
SET idle_session_timeout = 0;
SET statement_timeout = 0;
SET lock_timeout = 0;
SET tcp_keepalives_idle = 60;
SELECT set_config('synchronous_commit', 'on', false)
WHERE current_setting('synchronous_commit') = 'off';
"""


class Address:
    """A parsed URL. libpq quotes what it cannot make sense of, which may be the password."""

    def __init__(self, url: str) -> None:
        before, at, _ = url.partition("://")[2].rpartition("@")
        parts = None
        if "\0" not in url and not (at and ("@" in before or "/" in before)):
            with contextlib.suppress(psycopg.Error, UnicodeError):
                parts = conninfo_to_dict(url)
        if parts is None:
            raise ConfigError(
                "the store's URL is invalid: write postgresql://user:password@host:port/database, "
                "with any libpq options after a ?, and percent-encode @ / % & = or space in a value"
            )
        self._parts: dict[str, Any] = {**_DEFAULTS, **parts, "client_encoding": "UTF8"}
        port = f":{parts['port']}" if "port" in parts else ""
        self.name = f"postgresql://{parts.get('host', '')}{port}/{parts.get('dbname', '')}"
        self._has_sessions = False

    def connect(self) -> Database:
        return psycopg.connect(autocommit=True, **self._parts)

    def refuse_a_pooler(self, db: Database) -> None:
        """Raise if connections share sessions. It must come first, and leaves nothing behind."""
        # A pooler greets its clients with ids of its own.
        if self._has_sessions or _session(db) == db.info.backend_pid:
            return
        # A pool that reuses the latest session gives both the same, and any other keeps changing.
        with self.connect() as other:
            seen = {(each, _session(each)) for each in [db, db, other, other, db, other] * 2}
        if len(seen) != 2 or len({session for _, session in seen}) != 2:
            raise store_error(
                f"{self.name} is a connection pooler, such as PgBouncer, in transaction or "
                "statement mode, which would let two processes own one conversation; "
                "connect to PostgreSQL directly, or set pool_mode = session"
            )
        self._has_sessions = True


class PostgresConnection:
    """Each statement is a transaction, so that a frozen client holds no locks on rows.

    It connects again when it finds itself closed.
    """

    #: A duplicate, which stays ours when libpq closes its own after an error.
    socket: socket.socket

    def __init__(self, address: Address, settings: str) -> None:
        self._address = address
        self._settings = _SETTINGS + settings
        self._worker = Worker(self._open, self._close, _is_broken)

    async def query(self, statement: str, values: Values, *, repeatable: bool = True) -> list[Any]:
        """`attempt`, and wait out a lock."""
        return await retry_while_busy(
            partial(self.attempt, statement, values, repeatable=repeatable)
        )

    async def attempt(
        self, statement: str, values: Values, *, repeatable: bool = True
    ) -> list[Any]:
        """If `repeatable`, the statement is sent once more when the connection breaks under it."""
        send = partial(self.run, lambda db: db.execute(statement, values).fetchall())
        if repeatable:
            with contextlib.suppress(Uncertain):
                return await send()
        return await send()

    async def run(self, job: Callable[[Database], T]) -> T:
        where, connected = self._address.name, False

        def work(db: Database) -> T:
            nonlocal connected
            connected = True
            return job(db)

        try:
            return await self._worker.run(work)
        except psycopg.Error as error:
            # Only an ordinary error from the server is sure to have been rolled back.
            if error.diag.severity_nonlocalized == "ERROR":
                failure = _explain(where, error)
            else:
                said = " ".join(str(error).split())
                failure = (Uncertain if connected else SessionError)(
                    f"cannot reach {where}: {said}; check the server and the URL",
                    kind=SessionErrorKind.STORE,
                )
        raise failure  # Not chained: psycopg's error holds the connection, and so the password.

    def sever(self) -> None:
        """Begin nothing more, and wake a job that is waiting for the server."""
        if self._worker.stop():
            with contextlib.suppress(OSError, AttributeError):  # It may still be connecting.
                self.socket.shutdown(socket.SHUT_RDWR)

    async def aclose(self) -> None:
        self.sever()
        await self._worker.aclose(patience=1)

    def _open(self) -> Database:
        with contextlib.ExitStack() as undo:
            db = undo.enter_context(contextlib.closing(self._address.connect()))
            if db.info.server_version < _OLDEST_SERVER * 10_000:
                raise store_error(
                    f"{self._address.name} needs PostgreSQL {_OLDEST_SERVER} or later"
                )
            self.socket = socket.socket(fileno=socket.dup(db.fileno()))
            undo.enter_context(self.socket)
            self._address.refuse_a_pooler(db)
            db.execute(self._settings)
            undo.pop_all()
        return db

    def _close(self, db: Database) -> None:
        db.close()
        self.socket.close()


def _session(db: Database) -> object:
    return db.execute("SELECT pg_backend_pid()", prepare=False).fetchall()[0][0]


def _is_broken(db: Database) -> bool:
    try:
        catch_up(db.pgconn)
    except psycopg.Error:
        return True
    return False


def catch_up(connection: psycopg.pq.abc.PGconn) -> None:
    """Take what the server has sent, without blocking. Raises if it has hung up."""
    for _ in range(2):  # The end of the stream comes after the server's last words.
        connection.consume_input()


def _explain(where: str, error: psycopg.Error) -> SessionError:
    said = error.diag.message_primary  # The details may quote a conversation.
    match error:
        case errors.DiskFull():
            problem = "the disk is full; free some space and try again"
        case errors.LockNotAvailable() | errors.DeadlockDetected():
            return Busy(where)
        case errors.QueryCanceled():
            problem = f"it was busy or locked for up to {BUSY_TIMEOUT} s ({said}); try again"
        case errors.InsufficientPrivilege():
            problem = (
                f"{said}; check the role's privileges. The start that creates the tables, and the "
                "first start of a release that upgrades them, must be as the role that owns them"
            )
        case errors.DuplicateTable():
            problem = f"another program's table is in the way ({said}); choose another schema"
        case (
            errors.DataCorrupted()
            | errors.IndexCorrupted()
            | errors.UndefinedTable()
            | errors.UndefinedColumn()
            | errors.IntegrityError()
        ):
            return damaged(where, said)
        case _:
            problem = f"{said}; check the server, and the role's privileges"
    return store_error(f"cannot use the store {where}: {problem}")

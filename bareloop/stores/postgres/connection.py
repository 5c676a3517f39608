"""One connection, and what its failures mean. psycopg's async API does not run on trio."""

import contextlib
import socket
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from bareloop.errors import ConfigError, SessionError
from bareloop.stores.backend import BUSY_TIMEOUT
from bareloop.stores.rows import damaged, store_error
from bareloop.stores.worker import Worker

T = TypeVar("T")
Database = psycopg.Connection[Any]

_OLDEST_SERVER = 14  # The first with idle_session_timeout.
_DEFAULTS = {"connect_timeout": 10, "fallback_application_name": "bareloop", "keepalives_idle": 60}
# These override whatever the database or the role sets. A stricter synchronous_commit is kept.
_SETTINGS = """
SET default_transaction_isolation = 'read committed';
SET idle_session_timeout = 0;
SET statement_timeout = 0;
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

    def connect(self) -> Database:
        return psycopg.connect(autocommit=True, **self._parts)


class Connection:
    """Each statement is a transaction, so that a frozen client holds no locks on rows."""

    #: A duplicate, which stays ours when libpq closes its own after an error.
    socket: socket.socket

    def __init__(self, address: Address, on_broken: Callable[[str], None]) -> None:
        self._address = address
        self._on_broken = on_broken
        self._worker = Worker(self._open, self._close)

    async def open(self, settings: str = "") -> None:
        await self.run(lambda db: db.execute(_SETTINGS + settings))

    async def query(
        self, statement: str, values: Mapping[str, object] | tuple[object, ...]
    ) -> list[Any]:
        return await self.run(lambda db: db.execute(statement, values).fetchall())

    async def run(self, job: Callable[[Database], T]) -> T:
        where = self._address.name
        try:
            return await self._worker.run(job)
        except psycopg.Error as error:
            # Only an ordinary error from the server is sure to have been rolled back.
            if error.diag.severity_nonlocalized == "ERROR":
                failure = _explain(where, error)
            else:
                said = " ".join(str(error).split())
                self._on_broken(f"the connection to {where} was lost ({said})")
                failure = store_error(f"cannot reach {where}: {said}; check the server and the URL")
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
        db = self._address.connect()
        try:
            if db.info.server_version < _OLDEST_SERVER * 10_000:
                raise store_error(
                    f"{self._address.name} needs PostgreSQL {_OLDEST_SERVER} or later"
                )
            self.socket = socket.socket(fileno=socket.dup(db.fileno()))
        except BaseException:
            db.close()
            raise
        return db

    def _close(self, db: Database) -> None:
        db.close()
        self.socket.close()


def _explain(where: str, error: psycopg.Error) -> SessionError:
    said = error.diag.message_primary  # The details may quote a conversation.
    match error:
        case errors.DiskFull():
            problem = "the disk is full; free some space and try again"
        case errors.QueryCanceled() | errors.LockNotAvailable():
            problem = f"it was busy or locked for up to {BUSY_TIMEOUT} s ({said}); try again"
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

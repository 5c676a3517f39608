"""`open_store`. Nothing else of the stores is imported until it is called."""

import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import TYPE_CHECKING

import trio

from bareloop.errors import ConfigError
from bareloop.support import open_plain_nursery, require_extra, require_number, require_trio

if TYPE_CHECKING:
    from bareloop.stores.backend import Backend, Spawn
    from bareloop.stores.store import Store

__all__ = ["open_store"]

# Other ways to name a database. As file names they would mislead, and might show a password.
# `Path` turns the "://" of a URL into ":/".
_NOT_A_PATH = r"\w\w:/|(^|[\s;?&\"'])(host|dbname|password)\s*=|^(:memory:)?$"


@asynccontextmanager
async def open_store(
    location: str | os.PathLike[str], *, takeover_after: float = 30
) -> AsyncIterator["Store"]:
    """Open a SQLite file, or a `postgresql://` URL, and create or upgrade its tables.

    On PostgreSQL, this store loses its conversations if it is frozen or cut off for
    `takeover_after` seconds, so that another can take them over.
    """
    from bareloop.stores.committer import Committer
    from bareloop.stores.store import Store

    require_trio()
    require_number("takeover_after", takeover_after, least=1)
    if takeover_after > 86_400:
        raise ConfigError(f"takeover_after must be at most 86400 s, a day, not {takeover_after!r}")
    async with _open_background() as spawn:
        backend = _backend(location, takeover_after, spawn)
        committer = Committer(backend)
        try:
            await backend.connect()
            spawn(committer.run)
            with ExitStack() as on_exit:
                store = Store(backend, committer, spawn, on_exit)
                await store._tidy()  # noqa: SLF001
                yield store
        finally:
            await backend.aclose()


def _backend(location: object, takeover_after: float, spawn: "Spawn") -> "Backend":
    if isinstance(location, str) and location.startswith(("postgresql://", "postgres://")):
        require_extra("postgres", "psycopg")
        from bareloop.stores.postgres.database import Postgres

        return Postgres(location, takeover_after, spawn)
    path = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(path, str) or "\0" in path or re.search(_NOT_A_PATH, path):
        raise ConfigError(
            "a store is the path of a SQLite file, or a URL that starts postgresql://"
        )
    from bareloop.stores.sqlite.database import Sqlite

    return Sqlite(path, spawn)


@asynccontextmanager
async def _open_background() -> AsyncIterator["Spawn"]:
    """Tasks that end with the block and no sooner: a cancelled turn still has writes to make."""

    async def host(task_status: trio.TaskStatus[trio.Nursery]) -> None:
        with trio.CancelScope(shield=True):
            async with open_plain_nursery() as tasks:
                task_status.started(tasks)
                await trio.sleep_forever()

    @trio.lowlevel.enable_ki_protection
    async def protected(task: Callable[[], Awaitable[None]]) -> None:
        await task()

    async with open_plain_nursery() as nursery:
        with trio.CancelScope(shield=True):
            tasks = await nursery.start(host)
        assert isinstance(tasks, trio.Nursery)
        try:
            yield lambda task: tasks.start_soon(protected, task, name="bareloop store")
        finally:
            tasks.cancel_scope.cancel()

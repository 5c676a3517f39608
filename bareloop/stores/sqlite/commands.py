"""Cancel and steer between the stores that share a SQLite file.

The sender posts a command in `bareloop_commands`, stamped with the mark of the conversation's
running turn, and touches the lock file. A store watches that file's time for as long as it runs a
turn. It takes the command, obeys only if that very turn is still running, and writes its answer in
the same row. Either the owner takes a command or the sender withdraws it, and never both.
"""

import contextlib
import json
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import trio

from bareloop.errors import SessionError
from bareloop.stores.backend import (
    BUSY_TIMEOUT,
    COMMAND_TIMEOUT,
    Claim,
    Command,
    Spawn,
    pause,
    random_id,
)
from bareloop.stores.rows import key_of
from bareloop.stores.sqlite.lockfile import LockFile

_LOOK_EVERY = 0.05

_FIND = "SELECT id, turn_mark FROM bareloop_conversations WHERE key = ?"
_POST = "INSERT INTO bareloop_commands VALUES (?, ?, ?, ?, NULL)"
_POSTED = "SELECT id, conversation, turn_mark, data FROM bareloop_commands WHERE answer IS NULL"
_TAKE = "UPDATE bareloop_commands SET answer = 'taken' WHERE id = ? AND answer IS NULL"
_ANSWER = "UPDATE bareloop_commands SET answer = ? WHERE id = ?"
_READ_ANSWER = "SELECT answer FROM bareloop_commands WHERE id = ? AND answer <> 'taken'"
_REMOVE = "DELETE FROM bareloop_commands WHERE id = ?"
_WITHDRAW = f"{_REMOVE} AND answer IS NULL"


class SqliteCommands:
    """Both ends of the exchange. `read` runs a query, and `change` counts the rows it touched."""

    def __init__(
        self,
        locks: LockFile,
        read: Callable[..., Awaitable[list[Any]]],
        change: Callable[..., Awaitable[int]],
        spawn: Spawn,
    ) -> None:
        self._locks = locks
        self._read = read
        self._change = change
        self._spawn = spawn
        self._running: dict[int, Claim] = {}
        self._is_listening = False
        self._serving = trio.Lock()

    async def send(self, session_id: str, command: Command) -> str:
        found = await self._read(_FIND, key_of(session_id))
        if not found or not self._locks.in_turn(row := found[0][0]):
            return "no"
        number, began = random_id(), trio.current_time()
        await self._change(_POST, number, row, found[0][1], json.dumps(command))
        while not (answers := await self._read(_READ_ANSWER, number)):
            is_late = trio.current_time() >= began + COMMAND_TIMEOUT
            has_ended = not self._locks.in_turn(row)
            if (is_late or has_ended) and await self._change(_WITHDRAW, number):
                return "no" if has_ended else "withdrawn"
            if is_late:
                return "failed"
            self._locks.ring()
            await pause(since=began)
        await self._change(_REMOVE, number)
        return str(answers[0][0])

    def on_turn(self, claim: Claim, running: bool) -> None:
        if running:
            self._running[claim.row] = claim
        elif self._running.get(claim.row) is claim:
            del self._running[claim.row]
        self._locks.show_turn(claim, running)
        if running and not self._is_listening:
            self._is_listening = True
            self._spawn(self._listen)

    async def aclose(self) -> None:
        """A sender still gets the answer to a command that ended the last turn."""
        self._running.clear()
        with trio.move_on_after(BUSY_TIMEOUT, shield=True):
            async with self._serving:
                pass

    async def _listen(self) -> None:
        # The waiting is in a thread, where it neither wakes trio nor spins under a mock clock.
        wait = partial(trio.to_thread.run_sync, limiter=trio.CapacityLimiter(1))
        heard = None
        while self._running:
            heard = await wait(self._wait_for_ring, heard, abandon_on_cancel=True)
            if self._running:
                async with self._serving:
                    with contextlib.suppress(SessionError):  # The sender rings again, or gives up.
                        await self._serve()
        self._is_listening = False

    def _wait_for_ring(self, heard: int | None) -> int | None:
        while self._running:
            time.sleep(_LOOK_EVERY)
            with contextlib.suppress(OSError):
                if (ring := self._locks.last_ring()) != heard:
                    return ring
        return heard

    async def _serve(self) -> None:
        for number, row, mark, data in await self._read(_POSTED):
            if (claim := self._running.get(row)) and await self._change(_TAKE, number):
                answer = await claim.answer(mark, Command(*json.loads(data)))
                await self._change(_ANSWER, answer, number)

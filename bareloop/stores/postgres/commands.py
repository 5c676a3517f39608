"""Cancel and steer between processes.

The sender posts a command, stamped with the mark of the conversation's running turn, and notifies
the owner. The owner takes it, obeys only if that very turn is still running, and notifies back.
A notice is the command's id, followed by the answer if it is one.
"""

import contextlib
import json
from functools import partial

import trio

from bareloop.errors import SessionError
from bareloop.stores.backend import COMMAND_TIMEOUT, Command, Spawn, random_id
from bareloop.stores.postgres import schema
from bareloop.stores.postgres.lease import Lease
from bareloop.stores.rows import key_of

_LOOK_EVERY = 0.25  # For the death of an owner that has not answered yet.


class PostgresCommands:
    """Both ends of the exchange, for one store."""

    def __init__(self, spawn: Spawn) -> None:
        self._spawn = spawn
        self._waiting: dict[str, trio.MemorySendChannel[str]] = {}

    async def send(self, lease: Lease, session_id: str, command: Command) -> str:
        number = random_id()
        post = {
            "id": number,
            "me": lease.id,
            "key": key_of(session_id),
            "data": json.dumps(command),
        }
        self._waiting[str(number)], answers = trio.open_memory_channel[str](1)
        try:
            posted = await lease.quick.query(schema.POST, post, repeatable=False)
            return await _wait(lease, number, posted[0][0], answers) if posted else "no"
        finally:
            del self._waiting[str(number)]

    def on_notice(self, lease: Lease, notice: str) -> None:
        number, _, answer = notice.partition(" ")
        if answer and number in self._waiting:
            with contextlib.suppress(trio.WouldBlock):
                self._waiting[number].send_nowait(answer)
        elif not answer and number.isdecimal() and len(number) <= 19:
            self._spawn(partial(self._serve, lease, int(number)))

    async def _serve(self, lease: Lease, number: int) -> None:
        try:
            for sender, row, mark, data in await _take(lease, number):
                claim, command = lease.claims.get(row), Command(*json.loads(data))
                answer = await claim.answer(mark, command) if claim else "no"
                values = {"sender": sender, "answer": f"{number} {answer}"}
                await lease.quick.query(schema.ANSWER, values)
        except SessionError:
            pass  # The sender finds out by itself, and says so.


async def _wait(
    lease: Lease, number: int, owner: int, answers: trio.MemoryReceiveChannel[str]
) -> str:
    gone, deadline = False, trio.current_time() + COMMAND_TIMEOUT
    while True:
        with trio.move_on_after(_LOOK_EVERY):
            return await answers.receive()
        if gone or trio.current_time() > deadline:
            break
        [(gone,)] = await lease.quick.query(schema.IS_GONE, {"owner": owner})
    if await _take(lease, number):
        return "no" if gone else "withdrawn"
    return "failed"


async def _take(lease: Lease, number: int) -> list[tuple[int, int, int, str]]:
    return await lease.quick.query(schema.TAKE, {"id": number, "me": lease.id})

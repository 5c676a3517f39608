"""The engine that runs turns in this process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal, cast

import trio

from bareloop.errors import SessionError, TurnCancelled
from bareloop.runner.broadcast import Broadcast
from bareloop.runner.core import Runner
from bareloop.runner.engine import Tune, line_is_full, pass_on, unknown_turn
from bareloop.runner.job import MakeLoop
from bareloop.runner.lines import Lines, remains_of
from bareloop.runner.orders import (
    Cancel,
    Ending,
    Order,
    Terms,
    encode_ending,
    prompt_digest,
    terms_of,
)
from bareloop.runner.trace import replay
from bareloop.stores.store import Store
from bareloop.stores.submissions import Submission
from bareloop.support import (
    open_plain_nursery,
    require_attribute,
    require_number,
    require_trio,
)


@asynccontextmanager
async def open_runner(
    store: Store, make_loop: MakeLoop, *, max_waiting: int = 100, grace: float = 3
) -> AsyncIterator[Runner]:
    """Run turns in this process, starting with the submitted ones that have not ended.

    `make_loop(journal)` returns a new `BareLoop(..., journal=journal)` for each turn, and may be
    async. A conversation's line holds `max_waiting` turns, the running one included.

    Leaving the block, even by a cancel, hands the turns over to the next runner on this store.
    A reply that is streaming is dropped, to be asked for again. Tools that are running get `grace`
    seconds to finish, and are then interrupted. Those who wait for a turn get a `SessionError`.
    """
    require_trio()
    require_attribute("store", store, "submissions", "the result of `async with open_store(...)`")
    require_attribute("make_loop", make_loop, "__call__", "a function from a journal to a BareLoop")
    require_number("max_waiting", max_waiting, least=1, whole=True)
    require_number("grace", grace)
    async with open_plain_nursery() as nursery:
        lines = Lines(store, make_loop, nursery)
        try:
            await lines.sweep()
            nursery.start_soon(lines.keep_sweeping)
            yield Runner(_Engine(store, lines, max_waiting))
        finally:
            await lines.aclose(grace)
            nursery.cancel_scope.cancel()


class _Engine:
    def __init__(self, store: Store, lines: Lines, max_waiting: int) -> None:
        self.store = store
        self._table = store.submissions
        self._lines = lines
        self._max_waiting = max_waiting

    async def enqueue(self, order: Order, output_type: object = None) -> str:
        session_id, turn_id = order["session_id"], order["turn_id"]
        digest = prompt_digest(order)
        with self._lines.use(session_id) as line:
            async with line.admitting:
                self._check_open()
                is_full = await self._table.count(session_id) >= self._max_waiting
                if not is_full or "resolution" in order:
                    with trio.CancelScope(shield=True):  # So that what is stored is also begun.
                        if await self._table.add(session_id, turn_id, {**order, "digest": digest}):
                            line.fresh[turn_id] = output_type
                            self._lines.wake(session_id)
                            return digest
                if (earlier := await self._table.get(session_id, turn_id)) is None:
                    raise line_is_full(session_id, self._max_waiting)
                return str(earlier.data["digest"])

    async def standing(self, session_id: str, turn_id: str) -> Literal["unknown", "open", "ended"]:
        self._check_open()
        found = await self._table.get(session_id, turn_id)
        return "unknown" if found is None else "open" if found.ending is None else "ended"

    async def terms(self, session_id: str, turn_id: str) -> Terms:
        found = await self._table.get(session_id, turn_id)
        return terms_of(found.data if found else {})

    async def line(self, session_id: str, limit: int | None = None) -> list[str]:
        self._check_open()
        return [each.turn_id for each in await self._table.waiting(session_id, limit=limit)]

    async def ending(self, session_id: str, turn_id: str) -> Ending:
        with self._lines.use(session_id) as line:
            while True:
                changed = line.changed
                if line.job_of(turn_id):
                    await changed.wait()
                elif (ending := (await self._get(session_id, turn_id)).ending) is None:
                    await line.wait(changed)
                elif not line.job_of(turn_id):  # Or else the conversation is still open.
                    return cast(Ending, ending)

    async def cancel(self, session_id: str, turn_id: str, cancel: Cancel) -> bool:
        with self._lines.use(session_id) as line:
            job, reason = line.job_of(turn_id), cancel["reason"]
            taken = job is not None and job.control.cancel(reason)
            found = await self._get(session_id, turn_id)
            if found.ending is not None:
                return taken
            with trio.CancelScope(shield=True):
                await self._table.amend(session_id, turn_id, {"cancel": cancel, **found.data})
                if await self.line(session_id, 1) == [turn_id]:
                    return taken or await pass_on(self.store, session_id, turn_id, cancel)
                ending = encode_ending(None, TurnCancelled(reason))
                await self._table.finish(session_id, turn_id, ending, data=remains_of(found))
                line.fresh.pop(turn_id, None)
                line.tell()
            return taken

    @asynccontextmanager
    async def listen(self, session_id: str, turn_id: str) -> AsyncIterator[Tune]:
        with self._lines.use(session_id) as line:
            if not line.job_of(turn_id):
                await self._get(session_id, turn_id)
            changed = None

            async def tune() -> Broadcast:
                nonlocal changed
                if changed is not None and not line.job_of(turn_id):
                    await line.wait(changed)
                changed, ending = line.changed, None
                if not line.job_of(turn_id):
                    ending = (await self._get(session_id, turn_id)).ending
                if job := line.job_of(turn_id):
                    return job.broadcast
                if ending is None and line.job:
                    return Broadcast(stored=True)
                return await replay(self.store, session_id, turn_id, cast(Ending | None, ending))

            yield tune

    async def _get(self, session_id: str, turn_id: str) -> Submission:
        self._check_open()
        if (found := await self._table.get(session_id, turn_id)) is None:
            raise unknown_turn(session_id, turn_id)
        return found

    def _check_open(self) -> None:
        if self._lines.closed:
            message = "the runner was closed; its turns go on when one is next opened on its store"
            raise SessionError(message, kind="process")

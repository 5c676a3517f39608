"""`open_runner`, whose engine keeps its line in `store.submissions`."""

import contextlib
import inspect
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Any, Literal, cast

import trio

from bareloop import clock
from bareloop.errors import ConfigError, SessionError, TurnCancelled
from bareloop.eventlog import EventLog
from bareloop.plugins import caller_plugins
from bareloop.runner.core import Runner
from bareloop.runner.engine import InLine, Tune, line_is_full, pass_on, unknown_turn
from bareloop.runner.job import Job, MakeLoop
from bareloop.runner.requests import (
    Cancel,
    Ending,
    TurnRequest,
    continues,
    encode_ending,
    request_digest,
)
from bareloop.runner.scheduler import (
    Scheduler,
    add_request,
    fitting_max_running,
    in_line,
    remains_of,
)
from bareloop.runner.stored import outlast_outage
from bareloop.stores.rows import Damaged
from bareloop.stores.store import Store
from bareloop.support import open_plain_nursery, require_attribute, require_number, require_trio

_REMEMBERED_TYPES = 10_000


@contextlib.asynccontextmanager
async def open_runner(
    store: Store,
    make_loop: MakeLoop | None,
    *,
    max_waiting: int = 100,
    max_running: int | None = None,
    retry_for: timedelta | None = None,
    grace: float = 3,
) -> AsyncIterator[Runner]:
    """Run turns in this process, starting with the submitted ones that have not ended.

    `make_loop(journal)` returns a new `BareLoop(..., journal=journal)` for each turn, and may be
    async. With None in its place, this runner runs nothing, and leaves its turns to another.

    A conversation's line holds `max_waiting` turns, the running one included and timers left out.
    At most `max_running` turns run at once: by default, one for every four files that the process
    may open. With `retry_for`, a turn that ends in a retryable `ApiError` is put aside and goes on
    later, until it has failed for that long.

    Leaving the block, even by a cancel, hands the turns over to the next runner on this store.
    A reply that is streaming is dropped, to be asked for again. Tools that are running get `grace`
    seconds to finish, and are then cut off. Those who wait for a turn get a `SessionError`.
    """
    require_trio()
    require_attribute("store", store, "submissions", "the result of `async with open_store(...)`")
    if make_loop is not None:
        example = "a function from a journal to a BareLoop, or None"
        require_attribute("make_loop", make_loop, "__call__", example)
    require_number("max_waiting", max_waiting, least=1, whole=True)
    require_number("max_running", max_running, least=1, whole=True, optional=True)
    require_number("grace", grace)
    if retry_for is not None and (not isinstance(retry_for, timedelta) or retry_for < timedelta()):
        raise ConfigError(f"retry_for is a timedelta that is not negative, not {retry_for!r}")

    engine = StoreEngine(store, max_waiting)
    plugins = caller_plugins.get()
    if make_loop is not None and inspect.iscoroutinefunction(make_loop):
        for plugin in plugins:
            make_loop = plugin.wrap(make_loop)

    def make_job(session_id: str, turn_id: str) -> Job:
        assert make_loop is not None
        return Job(
            store,
            make_loop,
            turn_id,
            retry_for=retry_for.total_seconds() if retry_for else 0,
            output_types=lambda given_in: engine.output_types.get((session_id, given_in)),
            plugins=plugins,
        )

    async with open_plain_nursery() as nursery:
        try:
            if make_loop is not None:
                most = max_running or fitting_max_running()
                engine.scheduler = Scheduler(store, make_job, most, nursery)
                await engine.scheduler.poll(held_too=True)
                nursery.start_soon(engine.scheduler.keep_polling)
            yield Runner(engine)
        finally:
            await engine.aclose(grace)
            nursery.cancel_scope.cancel()


class StoreEngine:
    """An `Engine` on a store alone. Without a `scheduler`, it only gives orders."""

    def __init__(self, store: Store, max_waiting: int) -> None:
        self.store = store
        self.scheduler: Scheduler | None = None
        #: The latest that were given here, by session id and turn id. No store can keep a type.
        self.output_types: dict[tuple[str, str | None], object] = {}
        self._table = store.submissions
        self._max_waiting = max_waiting
        self._closed = False

    @trio.lowlevel.enable_ki_protection
    async def aclose(self, grace: float) -> None:
        self._closed = True
        self._table.changes.tell_all()
        if self.scheduler is not None:
            await self.scheduler.aclose(grace)

    async def enqueue(self, request: TurnRequest, output_type: object = None) -> tuple[str, bool]:
        self._check_open()
        ids = session_id, turn_id = request["session_id"], request["turn_id"]
        request = request | {"position": await self._table.position(session_id)}
        most = 2**31 if "at" in request or continues(request) else self._max_waiting
        if output_type is not None:
            self.output_types[ids] = output_type
            if len(self.output_types) > _REMEMBERED_TYPES:
                del self.output_types[next(iter(self.output_types))]
        if await add_request(self.store, request, most=most):
            if request.get("at", 0) <= clock.now().timestamp():
                self._wake(session_id)
            return request_digest(request), True
        if (earlier := await self._table.get(session_id, turn_id, whole=False)) is None:
            raise line_is_full(session_id, self._max_waiting)
        return earlier.data.get("digest") or request_digest(request), False

    async def status(self, session_id: str, turn_id: str) -> Literal["unknown", "open", "ended"]:
        self._check_open()
        return (await self._table.status(session_id, turn_id))[0]

    async def request(self, session_id: str, turn_id: str) -> TurnRequest | None:
        self._check_open()
        try:
            found = await self._table.get(session_id, turn_id, whole=False)
        except Damaged:  # Its job will say so, and meanwhile it can be watched or cancelled.
            return TurnRequest(session_id=session_id, turn_id=turn_id, prompt=None)
        return cast(TurnRequest | None, found and found.data)

    async def line(self, session_id: str) -> list[InLine]:
        self._check_open()
        return in_line(await self._table.line(session_id, clock.now().timestamp()))

    async def ending(self, session_id: str, turn_id: str) -> Ending:
        async with self._listen(session_id, turn_id) as tune:
            while not isinstance(found := await tune(), dict):
                if found is not None:
                    await found.wait_closed()
            return found

    async def cancel(self, session_id: str, turn_id: str, cancel: Cancel) -> bool:
        job, reason = self._job(session_id, turn_id), cancel["reason"]
        taken = job is not None and job.control.cancel(reason)
        with trio.CancelScope(shield=True):  # Or a caller who leaves could stop it halfway.
            if (request := await self.request(session_id, turn_id)) is None:
                raise unknown_turn(session_id, turn_id)
            # A request without a position is from a release that did not mark it as begun.
            if "position" in request and not continues(request):
                ending = encode_ending(None, TurnCancelled(reason))
                remains = remains_of(cast(dict[str, Any], request))
                finish = self._table.finish
                if await finish(session_id, turn_id, ending, data=remains, unless_begun=True):
                    self._wake(session_id)
                    return taken
            if await self._table.request_cancel(session_id, turn_id, cancel):
                self._wake(session_id)
                return taken or await pass_on(self.store, session_id, turn_id, cancel)
        return taken

    @contextlib.asynccontextmanager
    async def listen(self, session_id: str, turn_id: str) -> AsyncIterator[Tune]:
        if not self._job(session_id, turn_id):
            await self._ending_now(session_id, turn_id)
        async with self._listen(session_id, turn_id) as tune:
            yield tune

    @contextlib.asynccontextmanager
    async def _listen(self, session_id: str, turn_id: str) -> AsyncIterator[Tune]:
        require_trio()
        is_first = True

        async def tune() -> EventLog | Ending | None:
            nonlocal is_first
            ending = None
            if not self._job(session_id, turn_id):
                if not is_first:
                    await changed()
                is_first = True  # In case the read is cancelled.
                ending = await self._ending_now(session_id, turn_id)
            is_first = False
            # While there is a job, its conversation is still open, even if it has an ending.
            return job.log if (job := self._job(session_id, turn_id)) else ending

        with self._table.changes.listen(session_id) as changed:
            yield tune

    async def _ending_now(self, session_id: str, turn_id: str) -> Ending | None:
        async def read() -> Any:
            self._check_open()
            return await self._table.status(session_id, turn_id)

        status, ending = await outlast_outage(self.store, read)
        if status == "unknown":
            raise unknown_turn(session_id, turn_id)
        return cast(Ending | None, ending)

    def _job(self, session_id: str, turn_id: str) -> Job | None:
        job = self.scheduler and self.scheduler.jobs.get(session_id)
        return job if job and job.control.turn_id == turn_id else None

    def _wake(self, session_id: str) -> None:
        self._table.changes.tell(session_id)
        if self.scheduler is not None:
            self.scheduler.wake(session_id)

    def _check_open(self) -> None:
        if self._closed:
            message = "the runner was closed; its turns go on when one is next opened on its store"
            raise SessionError(message, kind="process")

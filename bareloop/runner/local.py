"""The engine that runs turns in this process.

The lines are in `store.submissions`. Only the owner of a conversation runs its turns, and it
stores a turn's ending before it lets go, so processes that share a store never run one twice.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any, Literal, cast

import trio

from bareloop.errors import SessionError, TurnCancelled
from bareloop.plugins.plugin import caller_plugins
from bareloop.runner.broadcast import Broadcast
from bareloop.runner.core import Runner
from bareloop.runner.engine import Tune, line_is_full, pass_on, unknown_turn
from bareloop.runner.job import Job, MakeLoop, logger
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

_SWEEP_EVERY = 5  # For the turns of another process that has died.
_LOOK_EVERY = 0.25  # At a turn that another process may be running.
_LONGEST_PAUSE = 2
_TRIES = 10  # At a conversation that cannot be read or written, while the rest of the store can.


@asynccontextmanager
async def open_runner(
    store: Store, make_loop: MakeLoop, *, max_waiting: int = 100, grace: float = 3
) -> AsyncIterator[Runner]:
    """Run turns in this process, starting with those that `store` has unfinished or in line.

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
        engine = _Engine(store, make_loop, max_waiting, nursery)
        try:
            await engine.sweep()
            nursery.start_soon(engine.keep_sweeping)
            yield Runner(engine)
        finally:
            await engine.aclose(grace)
            nursery.cancel_scope.cancel()


class _Line:
    """A conversation that has a task at work on it, or a caller waiting for it."""

    def __init__(self) -> None:
        self.users = 0
        self.admitting = trio.Lock()
        #: The turns that were submitted here and not tried yet, with their output types.
        self.fresh: dict[str, object] = {}
        #: Of the task, if there is one. `due` tells it to look at the line again.
        self.scope: trio.CancelScope | None = None
        self.due = False
        self.job: Job | None = None
        #: Is set and replaced when a job begins or ends.
        self.changed = trio.Event()

    def job_of(self, turn_id: str) -> Job | None:
        return self.job if self.job and self.job.control.turn_id == turn_id else None

    def tell(self) -> None:
        self.changed.set()
        self.changed = trio.Event()


class _Engine:
    def __init__(
        self, store: Store, make_loop: MakeLoop, max_waiting: int, nursery: trio.Nursery
    ) -> None:
        self.store = store
        self._table = store.submissions
        self._plugins = caller_plugins.get()
        for plugin in self._plugins if inspect.iscoroutinefunction(make_loop) else ():
            make_loop = plugin.wrap(make_loop)
        self._make_loop = make_loop
        self._max_waiting = max_waiting
        self._nursery = nursery
        self._context = contextvars.copy_context()  # A turn must not depend on who woke its line.
        self._lines: dict[str, _Line] = {}
        self._closed = False

    # For callers

    async def enqueue(self, order: Order, output_type: object = None) -> str:
        session_id, turn_id = order["session_id"], order["turn_id"]
        digest = prompt_digest(order)
        with self._line(session_id) as line:
            async with line.admitting:
                self._check_open()
                is_full = await self._table.count(session_id) >= self._max_waiting
                if not is_full or "resolution" in order:
                    with trio.CancelScope(shield=True):  # So that what is stored is also begun.
                        if await self._table.add(session_id, turn_id, {**order, "digest": digest}):
                            line.fresh[turn_id] = output_type
                            self._wake(session_id)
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

    async def first_in_line(self, session_id: str) -> str | None:
        self._check_open()
        first = await self._table.waiting(session_id, limit=1)
        return first[0].turn_id if first else None

    async def ending(self, session_id: str, turn_id: str) -> Ending:
        with self._line(session_id) as line:
            while True:
                changed = line.changed
                if line.job_of(turn_id):
                    await changed.wait()
                elif (ending := (await self._get(session_id, turn_id)).ending) is None:
                    await self._wait(line, changed)
                elif not line.job_of(turn_id):  # Or else the conversation is still open.
                    return cast(Ending, ending)

    async def cancel(self, session_id: str, turn_id: str, cancel: Cancel) -> bool:
        with self._line(session_id) as line:
            job, reason = line.job_of(turn_id), cancel["reason"]
            taken = job is not None and job.control.cancel(reason)
            found = await self._get(session_id, turn_id)
            if found.ending is not None:
                return taken
            with trio.CancelScope(shield=True):
                await self._table.amend(session_id, turn_id, {"cancel": cancel, **found.data})
                if await self.first_in_line(session_id) == turn_id:
                    return taken or await pass_on(self.store, session_id, turn_id, cancel)
                ending = encode_ending(None, TurnCancelled(reason))
                await self._table.finish(session_id, turn_id, ending, data=_remains(found))
                line.fresh.pop(turn_id, None)
                line.tell()
            return taken

    @asynccontextmanager
    async def listen(self, session_id: str, turn_id: str) -> AsyncIterator[Tune]:
        with self._line(session_id) as line:
            if not line.job_of(turn_id):
                await self._get(session_id, turn_id)
            changed = None

            async def tune() -> Broadcast:
                nonlocal changed
                if changed is not None and not line.job_of(turn_id):
                    await self._wait(line, changed)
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

    async def _wait(self, line: _Line, changed: trio.Event) -> None:
        # Behind a turn that runs here, only a cancel from elsewhere could go unnoticed.
        with trio.move_on_after(_LONGEST_PAUSE if line.job else _LOOK_EVERY):
            await changed.wait()

    def _check_open(self) -> None:
        if self._closed:
            message = "the runner was closed; its turns go on when one is next opened on its store"
            raise SessionError(message, kind="process")

    @contextlib.contextmanager
    def _line(self, session_id: str) -> Iterator[_Line]:
        line = self._lines.get(session_id) or self._lines.setdefault(session_id, _Line())
        line.users += 1
        try:
            yield line
        finally:
            line.users -= 1
            if not line.users and line.scope is None:
                del self._lines[session_id]

    # Running the lines

    async def sweep(self) -> None:
        for session_id in await self._table.sessions():
            self._wake(session_id)

    async def keep_sweeping(self) -> None:
        while True:
            await trio.sleep(_SWEEP_EVERY)
            with contextlib.suppress(SessionError):
                await self.sweep()

    @trio.lowlevel.enable_ki_protection
    async def aclose(self, grace: float) -> None:
        self._closed = True
        working = [(line, line.job) for line in self._lines.values() if line.job]
        for line in self._lines.values():
            if line.job:
                line.job.hand_over(drop_reply=True)
            elif line.scope:
                line.scope.cancel()
            line.tell()
        with trio.move_on_after(grace, shield=True):
            for line, job in working:
                while line.job is job:
                    await line.changed.wait()
        for _, job in working:
            job.hand_over(drop_tools=True)

    def _wake(self, session_id: str) -> None:
        with self._line(session_id) as line:
            line.due = True
            if line.scope is None and not self._closed:
                line.scope = trio.CancelScope(shield=True)
                start = functools.partial(self._nursery.start_soon, name="bareloop runner")
                self._context.run(start, self._serve, session_id, line.scope)

    @trio.lowlevel.enable_ki_protection
    async def _serve(self, session_id: str, scope: trio.CancelScope) -> None:
        with self._line(session_id) as line:
            with scope:
                pause, failures = 0.01, 0
                while line.due and not self._closed:
                    line.due = False
                    try:
                        if await self._run_first(session_id, line, failures >= _TRIES):
                            line.due = True
                        pause, failures = 0.01, 0
                    except SessionError as error:
                        if error.kind != "owned":
                            failures += 1
                            logger.warning("the turns of %r must wait: %s", session_id, error)
                        line.due, pause = True, min(2 * pause, _LONGEST_PAUSE)
                        await trio.sleep(0 if self._closed else pause)
            line.scope = None

    async def _run_first(self, session_id: str, line: _Line, is_last_try: bool) -> bool:
        """Returns whether there was a turn in line."""
        if not (waiting := await self._table.waiting(session_id, limit=1)):
            return False
        turn_id, remains = waiting[0].turn_id, _remains(waiting.pop())
        finish = functools.partial(self._table.finish, session_id, turn_id, data=remains)
        job, ending = None, None
        try:
            async with self.store.open(session_id) as journal:
                line.job = job = Job(
                    self.store,
                    self._make_loop,
                    turn_id,
                    tried=turn_id not in line.fresh,
                    output_type=line.fresh.pop(turn_id, None),
                    plugins=self._plugins,
                )
                line.tell()
                orders = functools.partial(self._read_orders, session_id, turn_id)
                if ending := await job.run(journal, orders):
                    await finish(ending)
        except _Gone:
            pass
        except SessionError as error:
            if ending or error.kind == "owned" or not is_last_try:
                ending = None
                raise
            await finish(encode_ending(None, error))
        finally:
            if job is not None:
                if ending is not None:
                    job.announce(ending)
                job.broadcast.close()
                line.job = None
                line.tell()
        return True

    async def _read_orders(self, session_id: str, turn_id: str) -> tuple[Any, Cancel | None]:
        found = await self._table.get(session_id, turn_id)
        if found is None or found.ending is not None:
            raise _Gone
        return found.data, found.data.get("cancel")


def _remains(submission: Submission) -> dict[str, Any]:
    """What is kept of a turn that has ended. Its prompt is in the journal."""
    return {**terms_of(submission.data), "digest": submission.data["digest"]}


class _Gone(Exception):
    """The turn ended, or was deleted, before this process came to own its conversation."""

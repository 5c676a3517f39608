"""The tasks that work through each conversation's line, which is in `store.submissions`.

Only the owner of a conversation runs its turns, and it stores a turn's ending before it lets go.
So processes that share a store never run one twice.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import trio

from bareloop.errors import LoopError, SessionError
from bareloop.plugins import caller_plugins
from bareloop.runner.job import Job, MakeLoop, logger
from bareloop.runner.orders import Cancel, encode_ending, terms_of
from bareloop.stores.store import Store
from bareloop.stores.submissions import Submission
from bareloop.support import require_trio

_SWEEP_EVERY = 5  # For the turns of another process that has died.
_LOOK_EVERY = 0.25  # At a turn that another process may be running.
_LONGEST_PAUSE = 2
_TRIES = 10  # At a conversation that cannot be read or written, while the rest of the store can.


class Line:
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

    async def wait(self, changed: trio.Event) -> None:
        """Until it is worth reading a waiting turn again."""
        # Behind a turn that runs here, only a cancel from elsewhere could go unnoticed.
        with trio.move_on_after(_LONGEST_PAUSE if self.job else _LOOK_EVERY):
            await changed.wait()


class Lines:
    def __init__(self, store: Store, make_loop: MakeLoop, nursery: trio.Nursery) -> None:
        self.closed = False
        self._store = store
        self._table = store.submissions
        self._plugins = caller_plugins.get()
        for plugin in self._plugins if inspect.iscoroutinefunction(make_loop) else ():
            make_loop = plugin.wrap(make_loop)
        self._make_loop = make_loop
        self._nursery = nursery
        self._context = contextvars.copy_context()  # A turn must not depend on who woke its line.
        self._lines: dict[str, Line] = {}

    @contextlib.contextmanager
    def use(self, session_id: str) -> Iterator[Line]:
        require_trio()
        line = self._lines.get(session_id) or self._lines.setdefault(session_id, Line())
        line.users += 1
        try:
            yield line
        finally:
            line.users -= 1
            if not line.users and line.scope is None:
                del self._lines[session_id]

    async def sweep(self) -> None:
        for session_id in await self._table.sessions():
            self.wake(session_id)

    async def keep_sweeping(self) -> None:
        while True:
            await trio.sleep(_SWEEP_EVERY)
            with contextlib.suppress(SessionError):
                await self.sweep()

    @trio.lowlevel.enable_ki_protection
    async def aclose(self, grace: float) -> None:
        self.closed = True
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

    def wake(self, session_id: str) -> None:
        with self.use(session_id) as line:
            line.due = True
            if line.scope is None and not self.closed:
                line.scope = trio.CancelScope(shield=True)
                start = functools.partial(self._nursery.start_soon, name="bareloop runner")
                self._context.run(start, self._serve, session_id, line.scope)

    @trio.lowlevel.enable_ki_protection
    async def _serve(self, session_id: str, scope: trio.CancelScope) -> None:
        with self.use(session_id) as line:
            with scope:
                pause, failures = 0.01, 0
                while line.due and not self.closed:
                    line.due = False
                    try:
                        if await self._run_first(session_id, line, failures >= _TRIES):
                            line.due = True
                        pause, failures = 0.01, 0
                        continue
                    except _Owned:
                        pass
                    except SessionError as error:
                        failures += 1
                        logger.warning("the turns of %r must wait: %s", session_id, error)
                    except Exception:  # It must not take the other conversations down with it.
                        failures += 1
                        logger.exception("the turns of %r must wait", session_id)
                    line.due, pause = True, min(2 * pause, _LONGEST_PAUSE)
                    await trio.sleep(0 if self.closed else pause)
            line.scope = None

    async def _run_first(self, session_id: str, line: Line, is_last_try: bool) -> bool:
        """Returns whether there was a turn in line."""
        if not (waiting := await self._table.waiting(session_id, limit=1)):
            return False
        turn_id, remains = waiting[0].turn_id, remains_of(waiting.pop())
        finish = functools.partial(self._table.finish, session_id, turn_id, data=remains)
        job, ending = None, None
        try:
            async with self._store.open(session_id) as journal:
                line.job = job = Job(
                    self._store,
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
        except Exception as error:
            failure = error if isinstance(error, SessionError) else None
            if job is None and failure and failure.kind == "owned":
                raise _Owned from None
            was_over, ending = ending is not None, None
            if not is_last_try or (was_over and failure):
                raise
            await finish(encode_ending(None, failure or LoopError("the turn failed; see the log")))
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


def remains_of(submission: Submission) -> dict[str, Any]:
    """What is kept of a turn that has ended. Its prompt is in the journal."""
    return {**terms_of(submission.data), "digest": submission.data["digest"]}


class _Owned(Exception):
    """The conversation is open elsewhere, which may last for any time."""


class _Gone(Exception):
    """The turn ended, or was deleted, before this process came to own its conversation."""

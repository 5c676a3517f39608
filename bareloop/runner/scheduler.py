"""Runs what is due in `store.submissions`, in this process.

A conversation with work to do has one task, which ends when nothing in its line can run. So one
that sleeps, waits for an answer or is run by another process costs nothing here. A task is started
by a submission in this process, or else by a poll, which finds timers, deadlines, what other
processes submitted, and what a process left when it died.

Only the owner of a conversation runs its turns, and it stores what came of a turn before it lets
go. So processes that share a store never run one twice. No failure of the store ends a turn,
unless its own data is damaged: the task waits, and tries again.
"""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable
from typing import Any, cast

import trio

from bareloop import clock
from bareloop.errors import LoopError, SessionError
from bareloop.protocols import Journal
from bareloop.runner.engine import InLine
from bareloop.runner.job import Briefing, Job, Postponed, logger
from bareloop.runner.requests import (
    Cancel,
    TurnRequest,
    encode_ending,
    outline_of,
    request_digest,
    wake_request,
)
from bareloop.stores.rows import Damaged, damaged
from bareloop.stores.store import Store
from bareloop.stores.submissions import Waiting, pause_after

_RELEASE_EVERY = 5  # Seconds between looks for held prompts whose calls a plain loop has answered.
_LONGEST_PAUSE = 2
_LOOKAHEAD = 1000  # How many conversations a poll may start beyond those that can run at once.
_DESCRIPTORS_PER_TURN = 4
_SPARE_DESCRIPTORS = 128


def fitting_max_running() -> int:
    """How many turns fit the limit of open files, each with a connection and a few files."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 1024
    return 1000 if limit < 0 else max(1, (limit - _SPARE_DESCRIPTORS) // _DESCRIPTORS_PER_TURN)


class Scheduler:
    """The tasks of one runner. `make_job` gets a session id and a turn id."""

    def __init__(
        self,
        store: Store,
        make_job: Callable[[str, str], Job],
        max_running: int,
        nursery: trio.Nursery,
    ) -> None:
        #: The job of each conversation that this runner owns now.
        self.jobs: dict[str, Job] = {}
        self._store = store
        self._table = store.submissions
        self._make_job = make_job
        self._running = trio.CapacityLimiter(max_running)
        self._nursery = nursery
        self._context = contextvars.copy_context()  # A turn must not depend on who woke its line.
        self._tasks: dict[str, trio.CancelScope] = {}
        self._woken: set[str] = set()
        #: Jobs whose last records the store refused. The next job offers those again.
        self._cut_off: dict[str, Job] = {}
        self._job_ended = trio.lowlevel.ParkingLot()
        self._closed = False

    def wake(self, session_id: str) -> None:
        """Have a task look at this conversation's line."""
        if self._closed:
            return
        self._woken.add(session_id)
        if session_id not in self._tasks:
            self._tasks[session_id] = scope = trio.CancelScope(shield=True)
            start = functools.partial(self._nursery.start_soon, name="bareloop runner")
            self._context.run(start, self._serve, session_id, scope)

    async def poll(self, *, held_too: bool) -> None:
        now = clock.now().timestamp()
        if overdue := await self._table.overdue(now):
            async with trio.open_nursery() as nursery:  # So that they share a commit.
                for session_id, position in overdue:
                    nursery.start_soon(self._enqueue_wake, session_id, position)
        ready = await self._table.ready(now)
        del ready[int(self._running.total_tokens) + _LOOKAHEAD :]
        for session_id in ready + (await self._table.released() if held_too else []):
            self.wake(session_id)

    async def keep_polling(self) -> None:
        began = released_at = trio.current_time()
        while True:
            await trio.sleep(pause_after(began))
            began = trio.current_time()
            if held_too := began >= released_at + _RELEASE_EVERY:
                released_at = began
            with contextlib.suppress(SessionError):
                await self.poll(held_too=held_too)

    async def _enqueue_wake(self, session_id: str, position: int) -> None:
        request = wake_request(session_id, position)
        with contextlib.suppress(SessionError):  # The next poll finds it again.
            await add_request(self._store, request | {"position": position})
            await self._table.clear_deadline(session_id, position)

    @trio.lowlevel.enable_ki_protection
    async def aclose(self, grace: float) -> None:
        """Hand every turn over. Tools that are running get `grace` seconds."""
        self._closed = True
        for session_id, scope in self._tasks.items():
            if job := self.jobs.get(session_id):
                job.hand_over(drop_reply=True)
            else:
                scope.cancel()
        with trio.move_on_after(grace, shield=True):
            while self.jobs:
                await self._job_ended.park()
        for job in self.jobs.values():
            job.hand_over(drop_tools=True)

    @trio.lowlevel.enable_ki_protection
    async def _serve(self, session_id: str, scope: trio.CancelScope) -> None:
        pause = 0.0
        with scope:
            while session_id in self._woken and not self._closed:
                try:
                    async with self._running:
                        self._woken.discard(session_id)
                        if await self._run_first(session_id):
                            self._woken.add(session_id)
                    pause = 0
                except Exception as error:  # It must not take other conversations down with it.
                    if not pause:
                        trace = None if isinstance(error, SessionError) else error
                        message = "the turns of %r must wait: %s"
                        logger.warning(message, session_id, error, exc_info=trace)
                    self._woken.add(session_id)
                    pause = min(2 * pause + 0.01, _LONGEST_PAUSE)
                    await trio.sleep(0 if self._closed else pause)
        del self._tasks[session_id]
        self._cut_off.pop(session_id, None)

    async def _run_first(self, session_id: str) -> bool:
        """Returns whether to look at the line again. What joins it meanwhile wakes it anyway."""
        line = await self._table.line(session_id, _now(), scheduled=False)
        if (turn_id := _runnable(line)) is None:
            return False
        job, has_ended = None, False
        try:
            async with self._store.open(session_id) as journal:
                self.jobs[session_id] = job = self._make_job(session_id, turn_id)
                self._table.changes.tell(session_id)
                has_ended = await self._run(job, journal)
        except Damaged as error:
            logger.error("the turn %r of %r failed: %s", turn_id, session_id, error)
            remains = {"digest": None}
            await self._table.finish(session_id, turn_id, encode_ending(None, error), data=remains)
        except SessionError as error:
            if job is None and error.kind == "owned":
                return False  # A poll finds it once its owner has let go.
            raise
        finally:
            if job is not None:
                job.log.close()
                del self.jobs[session_id]
                self._job_ended.unpark_all()
            self._table.changes.tell(session_id)
        return len(line) > 1 or not has_ended

    async def _run(self, job: Job, journal: Journal) -> bool:
        """Run a job and store what came of it. Returns whether that was an ending."""
        session_id, turn_id, table = journal.session_id, job.control.turn_id, self._table
        remains: dict[str, Any] = {}

        async def read() -> Briefing | None:
            # Another process may have worked on the line before this one came to own it.
            line = await table.line(session_id, _now(), scheduled=False)
            found = await table.get(session_id, turn_id) if _runnable(line) == turn_id else None
            if found is None or found.ending is not None:
                return None
            if "prompt" not in found.data:
                raise damaged(f"the request of the turn {turn_id!r}", "it has no prompt")
            remains.update(remains_of(found.data), digest=line[0].outline.get("digest"))
            cancel = cast(Cancel | None, found.cancel or found.data.get("cancel"))
            return Briefing(cast(TurnRequest, found.data), cancel, found.notes, in_line(line))

        if earlier := self._cut_off.get(session_id):
            job.unsaved = earlier.unsaved
        self._cut_off[session_id] = job
        try:
            outcome = await job.run(
                journal, read, functools.partial(table.begin, session_id, turn_id)
            )
        except KeyboardInterrupt:
            with contextlib.suppress(LoopError):  # This process has not died of the turn.
                await table.postpone(session_id, turn_id, notes=job.notes)
            raise
        del self._cut_off[session_id]
        if not isinstance(outcome, Postponed):
            await table.finish(session_id, turn_id, outcome, data=remains)
            job.announce(outcome)
        elif outcome.held:
            await table.hold(session_id, turn_id, await table.position(session_id))
        elif outcome.begun:
            await table.postpone(session_id, turn_id, notes=outcome.notes, until=outcome.until)
        return not isinstance(outcome, Postponed)


async def add_request(store: Store, request: TurnRequest, *, most: int = 2**31) -> bool:
    """False if its id is taken, or if the line has `most` turns beside its timers."""
    # A runner of the last release would run a timer early. It leaves alone a request that has no
    # digest, so only the outline has one.
    return await store.submissions.add(
        request["session_id"],
        request["turn_id"],
        request,
        outline={**outline_of(request), "digest": request_digest(request)},
        due=request.get("at", 0),
        most=most,
    )


def remains_of(data: dict[str, Any]) -> dict[str, Any]:
    """What is kept of a request that has ended. The rest of it is in the journal."""
    # A release that wrote no position kept a turn's options out of the journal.
    kept = ("position",) if "position" in data else ("timeout", "output_schema", "tools")
    remains = {key: data[key] for key in ("digest", *kept) if key in data}
    if "resolution" in data:
        remains["resolution"] = {"asked_in": data["resolution"]["asked_in"]}
    return remains


def in_line(line: list[Waiting]) -> list[InLine]:
    return [InLine(each.turn_id, each.state, cast(TurnRequest, each.outline)) for each in line]


def _runnable(line: list[Waiting]) -> str | None:
    can_run = line and line[0].state in ("begun", "ready") and line[0].due <= _now()
    return line[0].turn_id if can_run else None


def _now() -> float:
    return clock.now().timestamp()

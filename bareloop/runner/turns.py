"""The handle of a submitted turn."""

import math
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, Generic

import trio
from attrs import evolve
from typing_extensions import TypeVar

from bareloop.conversation.history import Status
from bareloop.conversation.messages import Message, StopReason
from bareloop.errors import ConfigError, LoopError, SessionError, TurnCancelled
from bareloop.events import Event
from bareloop.output import TurnOutput
from bareloop.runner.engine import Engine, InLine, pass_on, unknown_turn
from bareloop.runner.requests import (
    Cancel,
    Ending,
    continues,
    last_event,
    require_label,
    wake_request,
)
from bareloop.runner.stored import ABANDONED, StoredTurn, close_turn, find_stored, outlast_outage
from bareloop.runner.watcher import Watcher
from bareloop.support import open_plain_nursery, require_number, require_trio
from bareloop.tools.answers import parse_answer

T_co = TypeVar("T_co", covariant=True, default=Any)

_ANSWERED = (StopReason.END_TURN, StopReason.STOP_SEQUENCE, StopReason.OTHER)
_LONGEST_PAUSE = 0.25


class SubmittedTurn(Generic[T_co]):
    """One turn, waiting, running or ended. It goes on whatever becomes of its handle.

    It has a `session_id` and a `turn_id`. One that was never submitted is a `ConfigError` to use.
    `is_new` says that the call which gave this handle was the one whose prompt or answer counted.

    A turn whose calls wait runs in parts, and each answer's part has a handle of its own. `output`,
    `watch` and `messages` tell of one part, while `final_output`, `steer` and `cancel` reach all.
    """

    def __init__(
        self, engine: Engine, session_id: str, turn_id: str, output_type: object = None
    ) -> None:
        require_label("session_id", session_id)
        require_label("turn_id", turn_id)
        self.session_id = session_id
        self.turn_id = turn_id
        self.is_new = False
        self._engine = engine
        self._store = engine.store
        self._output_type = output_type

    def __repr__(self) -> str:
        return f"<turn {self.turn_id!r} of {self.session_id!r}>"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SubmittedTurn):
            return NotImplemented
        return (self.session_id, self.turn_id) == (other.session_id, other.turn_id)

    def __hash__(self) -> int:
        return hash((self.session_id, self.turn_id))

    @asynccontextmanager
    async def watch(
        self, *, after: int | None = None, whole: bool = False
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """The turn's events from its start, and then live: `async with turn.watch() as events`.

        Nothing comes while it waits in line. The first event is `TurnStarted` and the last is
        `TurnEnded`, which holds any error: that is not raised. What happened in a process that is
        gone is told from the journal, a whole text to a delta, without progress. If half a reply is
        lost with its process, `AttemptDiscarded` comes. So every word shows exactly once.

        `after` leaves out all up to the event with that `position`. With `whole`, the events run
        from the prompt through every part, until the turn ends or waits with no answer in line.

        Leaving never stops the turn, and a read that is cancelled loses nothing. A watcher that
        lags gets merged deltas, and only the last 100 `ToolProgress` of each call.
        """
        require_trio()
        require_number("after", after, whole=True, optional=True)
        watcher = Watcher(self._engine, self.session_id, self.turn_id, after)
        async with AsyncExitStack() as stack:
            if whole:
                stored = await self._find_stored(whole=True)
                events = await stored.catch_up()
                await self._require_known(stored)
                tell = partial(watcher.tell_whole, stored, events)
            else:
                listening = self._engine.listen(self.session_id, self.turn_id)
                tell = partial(watcher.tell_part, await stack.enter_async_context(listening))
            async with open_plain_nursery() as nursery:
                nursery.start_soon(tell)
                yield watcher
                nursery.cancel_scope.cancel()

    async def output(self) -> TurnOutput[T_co]:
        """Wait until the turn ends or is suspended, or raise what it raised.

        The output has `text`, `stop_reason`, `usage` and `pending`, and `value` if this handle was
        made with an `output_type`. For the rest, there are `messages()` and `watch()`.
        """
        ending, stored = await self._engine.ending(self.session_id, self.turn_id), None
        if ending["text"] is None or ending["stop_reason"] == StopReason.SUSPENDED:
            stored = await self._read_stored()
            if not stored.began and ending["error"] is None:
                raise ConfigError(
                    f"the text of {self!r} is only in its journal, which this store lacks: "
                    "it was deleted, or the workers use another database"
                )
        return self._conclude(ending, stored)

    async def final_output(self) -> TurnOutput[T_co]:
        """Like `output`, but wait on through answers and deadlines, however long they take.

        If the calls that it waits for are withdrawn, it raises `TurnCancelled`. If it is left
        unfinished and nobody will go on with it, as a fork can be, it raises a `SessionError`.
        """
        require_trio()
        engine, session_id, store = self._engine, self.session_id, self._store
        stored = await self._find_stored(whole=True)
        part_id, awaited = self.turn_id, None
        with store.submissions.changes.listen(session_id) as changed:
            while True:
                status = await outlast_outage(store, partial(engine.status, session_id, part_id))
                if part_id != awaited and status != "unknown":
                    part = SubmittedTurn[T_co](engine, session_id, part_id, self._output_type)
                    if (output := await part.output()).stop_reason is not StopReason.SUSPENDED:
                        return output
                awaited = part_id
                await outlast_outage(store, stored.catch_up)
                if stored.part_id is None:
                    raise unknown_turn(session_id, self.turn_id)
                if (part_id := stored.part_id) != awaited:
                    continue
                if stored.is_over:
                    return self._conclude(stored.as_ending(), stored)
                is_unfinished = stored.history.status is Status.UNFINISHED
                if is_unfinished and await stored.is_abandoned(engine):
                    raise SessionError(ABANDONED, kind="process")
                # A plain loop that dies changes nothing, so an unfinished turn is looked at again.
                with trio.move_on_after(1 if is_unfinished else math.inf):
                    await changed()

    async def has_ended(self) -> bool:
        """Whether `output` would not have to wait. False also for a turn never submitted."""
        return await self._engine.status(self.session_id, self.turn_id) == "ended"

    async def messages(self) -> tuple[Message, ...]:
        """What the turn has added to the history so far."""
        await self._require_known(stored := await self._read_stored())
        return tuple(stored.messages)

    async def steer(self, text: str) -> bool:
        """Add a user message after this round. True means that the text is in the journal.

        False means that the turn is not running, and that nothing was stored. If it is next to
        run, this waits for it to begin, so a turn can be steered as soon as it is submitted.
        """
        require_trio()
        part_id, stored, pause = self.turn_id, None, 0.001
        while not await self._store.steer(self.session_id, text, turn_id=part_id):
            line = await self._engine.line(self.session_id)
            if not line or line[0].state in ("held", "scheduled"):
                return False
            stored = stored or await self._find_stored(whole=True)
            await stored.catch_up()
            part_id = line[0].turn_id
            is_put_aside = stored.has_api_error and part_id == stored.part_id
            if is_put_aside or part_id != stored.next_part(line):
                return False
            await trio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        return True

    async def cancel(self, reason: str | None = None) -> bool:
        """Stop this turn for good, whether it is in line, running or suspended.

        The pending calls of a suspended one are withdrawn, and its `output` stays as it was. To
        withdraw them, this waits until nobody else has the conversation open. Returns whether it
        stopped a turn that had begun.
        """
        require_trio()
        if reason not in (None, ""):
            require_label("reason", reason)
        cancel = Cancel(reason=reason)
        position, is_recorded = math.inf, False

        async def note_position() -> None:
            nonlocal position
            with suppress(SessionError):
                position = await self._store.submissions.position(self.session_id)

        # The position is read alongside, so that no slow read can delay the cancel itself.
        async with open_plain_nursery() as nursery:
            nursery.start_soon(note_position)
            with suppress(ConfigError):  # A fork or a plain loop has turns that no engine knows.
                if await self._engine.cancel(self.session_id, self.turn_id, cancel):
                    nursery.cancel_scope.cancel()
                    return True
                is_recorded = True
        stored = await self._find_stored(whole=True)
        pause = 0.001
        while (parts := await self._open_parts(stored)) is not None:
            if await self._stop_parts(parts, stored, cancel) or await self._close(stored, cancel):
                return True
            await trio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        if not (is_recorded or stored.began or await self.has_ended()):
            raise unknown_turn(self.session_id, self.turn_id)  # If it has come since, it will run.
        # A job may have found the cancel that was recorded, and closed the turn just now.
        ending = stored.history.ending
        return stored.position > position and bool(ending and ending.stop_reason == "cancelled")

    async def _open_parts(self, stored: StoredTurn) -> list[InLine] | None:
        """The turn's requests that are in line, or None if nothing more can come of it."""
        line = await self._engine.line(self.session_id)
        await stored.catch_up()
        parts = [each for each in line if continues(each.outline) or each[0] == stored.part_id]
        is_put_aside = parts and stored.has_api_error
        is_open = stored.began and not stored.left_behind and (is_put_aside or not stored.is_over)
        return parts if is_open else None

    async def _stop_parts(self, parts: list[InLine], stored: StoredTurn, cancel: Cancel) -> bool:
        """Returns whether one of them was running."""
        taken = [await self._engine.cancel(self.session_id, each.turn_id, cancel) for each in parts]
        if parts or stored.ending:
            return any(taken)
        return await pass_on(self._store, self.session_id, stored.part_id or "", cancel)

    async def _close(self, stored: StoredTurn, cancel: Cancel) -> bool:
        """End a turn that nobody is running. False if somebody has its conversation open."""
        try:
            async with self._store.open(self.session_id) as journal:
                if (parts := await self._open_parts(stored)) is None:
                    return False
                requests = (each.outline for each in parts)
                answers = [each["resolution"] for each in requests if "resolution" in each]
                await close_turn(journal, stored.part_id, TurnCancelled(cancel["reason"]), answers)
        except SessionError as error:
            if error.kind != "owned":
                raise
            return False
        line = await self._engine.line(self.session_id)
        if any(each.state != "scheduled" and not continues(each.outline) for each in line):
            await stored.catch_up()  # A wake makes the engine look at the prompts that were held.
            await self._engine.enqueue(wake_request(self.session_id, stored.position))
        self._store.submissions.changes.tell(self.session_id)
        return True

    async def _find_stored(self, *, whole: bool = False) -> StoredTurn:
        return await find_stored(self._engine, self.session_id, self.turn_id, whole=whole)

    async def _read_stored(self) -> StoredTurn:
        await outlast_outage(self._store, (stored := await self._find_stored()).catch_up)
        return stored

    async def _require_known(self, stored: StoredTurn) -> None:
        ids = self.session_id, self.turn_id
        if not stored.began and await self._engine.status(*ids) == "unknown":
            raise unknown_turn(*ids)

    def _conclude(self, ending: Ending, stored: StoredTurn | None) -> TurnOutput[T_co]:
        end = last_event(ending, self.turn_id)
        output = TurnOutput[Any](
            text=stored.text if stored else ending["text"] or "",
            stop_reason=end.stop_reason,
            usage=end.usage,
            pending=stored.history.pending if stored else (),
        )
        error = end.error
        if error is None and self._output_type is not None and end.stop_reason in _ANSWERED:
            try:
                output = evolve(output, value=parse_answer(output.text, self._output_type))
            except ValueError as problem:
                error = LoopError(f"the answer of {self!r} does not fit output_type: {problem}")
        if isinstance(error, LoopError):
            error.output = output
            raise error
        return output

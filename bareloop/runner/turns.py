"""The handle of a submitted turn."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import trio
from attrs import evolve

from bareloop.conversation.messages import Message, StopReason
from bareloop.errors import ConfigError, LoopError, SessionError
from bareloop.events import Event
from bareloop.output import TurnOutput
from bareloop.runner.engine import Engine, unknown_turn
from bareloop.runner.orders import Cancel, last_event, require_label
from bareloop.runner.trace import read_trace
from bareloop.runner.waiting import ANSWER, withdraw
from bareloop.runner.watcher import Watcher
from bareloop.support import require_trio
from bareloop.tools.answers import parse_answer

_BEGINS_WITHIN = 2


class SubmittedTurn:
    """One turn, waiting, running or ended. It goes on whatever becomes of its handle.

    It has a `session_id` and a `turn_id`. One that was never submitted is a `ConfigError` to use.
    """

    def __init__(
        self, engine: Engine, session_id: str, turn_id: str, output_type: object = None
    ) -> None:
        require_label("session_id", session_id)
        require_label("turn_id", turn_id)
        self.session_id = session_id
        self.turn_id = turn_id
        self._engine = engine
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
    async def watch(self) -> AsyncIterator[AsyncIterator[Event]]:
        """The turn's events from its start, and then live: `async with turn.watch() as events`.

        Nothing comes while it waits in line. The first event is `TurnStarted` and the last is
        `TurnEnded`, which holds any error: that is not raised. What happened in a process that is
        gone is told from the journal, a whole text to a delta, without progress. If half a reply is
        lost with its process, `AttemptDiscarded` comes. So every word shows exactly once.

        Leaving never stops the turn, and a read that is cancelled loses nothing. A watcher that
        lags gets merged deltas, and only the last 100 of a run of `ToolProgress`.
        """
        async with self._engine.listen(self.session_id, self.turn_id) as tune:
            yield Watcher(tune)

    async def output(self) -> TurnOutput[Any]:
        """Wait for the turn to end, or raise what it raised.

        The output has `text`, `stop_reason`, `usage` and `pending`, and `value` if this handle was
        made with an `output_type`. For the rest, there are `messages()` and `watch()`.
        """
        ending = await self._engine.ending(self.session_id, self.turn_id)
        end = last_event(ending, self.turn_id)
        output = TurnOutput[Any](
            text=ending["text"] or "", stop_reason=end.stop_reason, usage=end.usage
        )
        if ending["text"] is None or end.stop_reason is StopReason.SUSPENDED:
            trace = await read_trace(self._engine.store, self.session_id, self.turn_id)
            if not trace.began and end.error is None:
                raise ConfigError(
                    f"the text of {self!r} is only in its journal, which this store lacks: "
                    "it was deleted, or the workers use another database"
                )
            output = evolve(output, text=trace.text, pending=trace.pending)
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

    async def has_ended(self) -> bool:
        """Whether `output` would not have to wait. False also for a turn never submitted."""
        return await self._engine.standing(self.session_id, self.turn_id) == "ended"

    async def messages(self) -> tuple[Message, ...]:
        """What the turn has added to the history so far. This reads the whole conversation."""
        trace = await read_trace(self._engine.store, self.session_id, self.turn_id)
        ids = self.session_id, self.turn_id
        if not trace.began and await self._engine.standing(*ids) == "unknown":
            raise unknown_turn(*ids)
        return tuple(trace.messages)

    async def steer(self, text: str) -> bool:
        """Add a user message after this round. True means that the text is in the journal.

        False means that the turn is not running, and that nothing was stored. One that is first in
        line is given 2 s to begin, so a turn can be steered as soon as it is submitted.
        """
        require_trio()
        deadline, pause = trio.current_time() + _BEGINS_WITHIN, 0.002
        while not await self._engine.store.steer(self.session_id, text, turn_id=self.turn_id):
            with trio.move_on_at(deadline), suppress(SessionError):
                if await self._engine.line(self.session_id, 1) == [self.turn_id]:
                    await trio.sleep(pause := min(2 * pause, 0.05))
                    continue
            return False
        return True

    async def cancel(self, reason: str | None = None) -> bool:
        """Stop this turn for good, whether it is in line, running or suspended.

        The pending calls of a suspended one are answered as `not_started`, and its output stays as
        it was. Returns whether a running or suspended turn got the cancel.
        """
        require_trio()
        if reason not in (None, ""):
            require_label("reason", reason)
        ids = self.session_id, self.turn_id
        taken = await self._engine.cancel(*ids, Cancel(reason=reason))
        if taken and not self.turn_id.startswith(ANSWER):  # An answer may not have got to its call.
            return True
        return await withdraw(self._engine.store, *ids, reason) or taken


_ANSWERED = (StopReason.END_TURN, StopReason.STOP_SEQUENCE, StopReason.OTHER)

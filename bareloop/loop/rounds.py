"""One turn of a `BareLoop`. `Rounds.play` is the loop itself."""

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

from attrs import evolve

from bareloop.conversation.messages import Message, Outcome, Role, Source, StopReason, ToolCall
from bareloop.conversation.records import CallFinished, MessageAdded, Record, Snapshot, SteerQueued
from bareloop.conversation.rules import Prompt, storable, user_message
from bareloop.errors import ApiError, ApiErrorKind, ConfigError
from bareloop.events import Compacted, MessageCompleted, Steered, ToolFinished
from bareloop.loop.limits import Meter
from bareloop.loop.turn import Turn
from bareloop.protocols import ApiClient, Reply, Request, SharedJournal, ToolSpec
from bareloop.streaming.round import Attempts
from bareloop.tools.answers import answer_schema, parse_answer
from bareloop.tools.definition import Tool
from bareloop.tools.dispatch import Dispatch

if TYPE_CHECKING:
    from bareloop.loop.core import BareLoop

_REFUSED = (StopReason.REFUSAL, StopReason.CONTENT_FILTER)
_CUT = (StopReason.MAX_TOKENS, *_REFUSED)
_GO_ON = "Your last reply was cut off. Go on from where it stopped."
_CUT_OFF = (
    "Not run: your reply was cut off at the output token limit, so the arguments may be "
    "incomplete. Try again with less in one reply."
)
_MAX_OVERFLOWS = 8

ToolChoice = Literal["auto", "none", "required"] | ToolSpec


class Rounds:
    def __init__(
        self,
        loop: "BareLoop",
        turn: Turn,
        prompt: Prompt | None,
        output_type: type | None,
        tool_choice: ToolChoice,
    ) -> None:
        self.turn = turn
        self.finishing = False
        self._loop = loop
        self._recorder = loop._recorder
        self._history = loop._recorder.history
        self._meter = Meter(loop.limits)
        self._output_type = output_type
        self._output_schema = None if output_type is None else answer_schema(output_type)
        self._tool_choice = tool_choice
        journal = self._recorder.journal
        self._shared = journal if journal and isinstance(journal, SharedJournal) else None
        self._attempts: Attempts | None = None
        self._inbox: list[Message] = []
        self._inbox_open = True
        self._inbox_lock = threading.RLock()  # A sync tool steers from its own thread.

        opening = None if prompt is None else user_message(prompt, turn.id)
        self._recorder.claim()
        try:
            if opening := opening or self._resumption():
                self._record(MessageAdded(opening))
            if self._shared:
                self._shared.attach(self)
        except BaseException:
            self._recorder.busy = False
            raise

    async def play(self) -> StopReason:
        turn = self.turn
        # Even with no prompt to store, this tells other processes that the turn has begun.
        await self._recorder.save(even_nothing=self._shared is not None)
        while True:
            await turn.proceed()
            if self.finishing and turn.round:
                return StopReason.STOPPED
            self._meter.before_round(turn.round + 1, turn.usage)
            turn.round += 1
            turn.value = None
            tools = self._loop.tools._by_name

            message, reason = await self._reply(tools)
            if calls := message.tool_calls:
                await self._answer(calls, reason, tools)
                more = reason not in _REFUSED
            else:
                more = reason is StopReason.PAUSE or not self._accept(message, reason)

            await turn.proceed()
            if not more and self._close_inbox():
                return reason
            if reason is not StopReason.PAUSE:  # A paused reply must be the last thing sent.
                await self._close_round()
            await turn.wait_for_reader()

    async def settle(self, reason: StopReason) -> None:
        try:
            with self._inbox_lock:
                self._inbox_open = False
            cut_short = reason in (StopReason.CANCELLED, StopReason.LIMIT)
            if cut_short and self._attempts and self._attempts.live:
                self._keep(Message(Role.ASSISTANT, self.turn.live_text, partial=True), reason)
            await self._close_round()
        finally:
            self._recorder.busy = False
            self._loop._running = None
            if self._shared:
                self._shared.attach(None)

    # The model's half of a round

    async def _reply(self, tools: Mapping[str, Tool]) -> tuple[Message, StopReason]:
        loop = self._loop
        # A forced call holds for one round, or the model could never give its answer.
        choice, specs = self._tool_choice, tuple([tool.spec for tool in tools.values()])
        possible = specs if choice == "required" else choice in specs
        if choice != "none" and (self.turn.round > 1 or not possible):
            choice = "auto"
        request = Request(
            tuple(self._history.messages),
            system=loop.system,
            tools=specs,
            tool_choice=choice,
            output_schema=self._output_schema,
            stream=loop.stream,
        )
        loop._window.before_request(request, loop.client)
        self._attempts = attempts = Attempts(
            self.turn, loop.client, request, self._history.fresh_id
        )
        reply = await self._fit_and_ask(attempts)
        loop._window.after_reply(reply.usage)

        message, reason = self._history.identify(reply.message), reply.stop_reason
        if not message.tool_calls:
            reason = StopReason.END_TURN if reason is StopReason.TOOL_CALL else reason
        elif reason not in _CUT:
            reason = StopReason.TOOL_CALL
        attempts.accept(reply, message)
        message = self._keep(message, reason)
        await self.save()
        self.turn.publish(MessageCompleted(message, reply.usage, reason))
        return message, reason

    async def _fit_and_ask(self, attempts: Attempts) -> Reply:
        compactor = self._loop.compactor
        if compactor is not None and self._loop._window.is_full(compactor):
            await self._compact(attempts, overflowed=False)
        overflows = 0
        while True:
            try:
                return await attempts.through(self._loop.stream_handler)
            except ApiError as error:
                if compactor is None or error.kind is not ApiErrorKind.CONTEXT_OVERFLOW:
                    raise
                overflows += 1
                if overflows > _MAX_OVERFLOWS or not await self._compact(attempts, overflowed=True):
                    error.args = (
                        f"the history cannot be compacted any further ({error}); rewind() and "
                        "send a shorter prompt, or use a model with a larger window",
                    )
                    raise

    async def _compact(self, attempts: Attempts, *, overflowed: bool) -> bool:
        compactor, window = self._loop.compactor, self._loop._window
        assert compactor is not None
        count, tokens = len(self._history.messages), window.tokens
        shorter = await window.shorter(compactor, self._ask_aside, overflowed=overflowed)
        if shorter is None:
            return False
        self._recorder.record(Snapshot("compacted", shorter, tuple(self._history.queued)))
        await self.save()
        self.turn.publish(Compacted(count, len(shorter), tokens, window.tokens))
        attempts.request = evolve(attempts.request, messages=shorter)
        return True

    async def _ask_aside(self, request: Request, client: ApiClient | None = None) -> Reply:
        request = evolve(request, stream=request.stream and self._loop.stream)
        attempts = Attempts(self.turn, client or self._loop.client, request)
        return await attempts.through(self._loop.stream_handler)

    def _accept(self, message: Message, reason: StopReason) -> bool:
        """Whether a final reply will do. If not, the model is told why."""
        if self._output_type is None or reason in _CUT:
            return True
        try:
            self.turn.value = parse_answer(message.text, self._output_type)
        except ValueError as problem:
            self._meter.count_bad_answer(str(problem))
            text = f"Your answer is invalid: {problem}\nAnswer again, with only the JSON object."
            self._record(MessageAdded(user_message(text, self.turn.id, Source.LOOP)))
            return False
        return True

    # The tools' half

    async def _answer(
        self, calls: tuple[ToolCall, ...], reason: StopReason, tools: Mapping[str, Tool]
    ) -> None:
        loop = self._loop
        # As many characters as the window has tokens: about a quarter of it.
        caps = (loop.limits.result_chars, loop.compactor.context_window if loop.compactor else None)
        dispatch = Dispatch(
            turn=self.turn,
            session_id=loop.session_id,
            tools=tools,
            approve=loop.approve,
            parallel=loop.limits.parallel_tools,
            result_chars=min(filter(None, caps), default=None),
            commit=self._commit,
        )
        if reason is StopReason.MAX_TOKENS:
            await dispatch.refuse(calls, _CUT_OFF, Outcome.ERROR)
        elif reason in _REFUSED:
            await dispatch.refuse(
                calls, f"Not run: the reply ended in {reason}.", Outcome.NOT_STARTED
            )
        elif self._tool_choice == "none":
            await dispatch.refuse(calls, "Denied: answer without tools.", Outcome.DENIED)
        else:
            await dispatch.run(calls)
        self._meter.count_calls(*self._history.messages[-2:])

    # Keeping the history

    def _resumption(self) -> Message | None:
        """What `turn(None)` must add. Many models refuse a request that ends in their text."""
        last = self._history.messages[-1] if self._history.messages else None
        if last and (last.role is not Role.ASSISTANT or last.stop_reason is StopReason.PAUSE):
            return None
        if last and (last.partial or last.stop_reason is StopReason.MAX_TOKENS):
            return user_message(_GO_ON, self.turn.id, Source.LOOP)
        raise ConfigError("there is no unfinished turn to go on with; give a prompt, not None")

    def _keep(self, message: Message, reason: StopReason) -> Message:
        message = evolve(message, turn_id=self.turn.id, stop_reason=reason)
        if stored := storable(message):
            self._record(MessageAdded(stored))
        return message

    async def _close_round(self) -> None:
        self._queue_steering()
        records = self._history.closing()
        for record in records:
            self._record(record)
        await self.save()
        for record in records:
            if isinstance(record, CallFinished):
                self.turn.publish(ToolFinished(record.result))
            elif isinstance(record, MessageAdded):
                self.turn.publish(Steered(record.message.text))

    def _record(self, record: Record) -> None:
        before = len(self._history.messages)
        self._recorder.record(record)
        self.turn.messages += self._history.messages[before:]

    async def _commit(self, record: Record) -> None:
        self._record(record)
        await self.save()

    # Steering, and the rest of `TurnControl`

    def steer(self, text: str) -> bool:
        message = user_message(text, self.turn.id, Source.STEER)
        with self._inbox_lock:
            if accepted := self._inbox_open and not self.turn.stopping and not self.finishing:
                self._inbox.append(message)
            return accepted

    def _close_inbox(self) -> bool:
        """Take no more steering, unless some is waiting."""
        with self._inbox_lock:
            self._inbox_open = bool(self._inbox or self._history.queued)
            return not self._inbox_open

    def _queue_steering(self) -> None:
        while self._inbox:
            self._record(SteerQueued(self._inbox.pop(0)))

    async def save(self) -> None:
        self._queue_steering()
        await self._recorder.save()

    @property
    def turn_id(self) -> str:
        return self.turn.id

    def cancel(self, reason: str | None = None) -> bool:
        return self.turn.cancel(reason)

    def fail(self, error: Exception) -> bool:
        return self.turn.fail(error)

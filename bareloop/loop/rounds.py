"""What a turn does, in the order in which it does it. Start reading at `Rounds.play`.

A turn keeps no plan of its own. It asks the history what is left to do, so the same code serves a
new prompt, an answered wait and a restart. A round goes: check the limits, compact, build the
request, run the `model` hooks and the handler, review, store, and run the calls.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import trio
from attrs import evolve, frozen

from bareloop.compaction.window import Window, window_size
from bareloop.conversation.account import count_repeats
from bareloop.conversation.history import CUT_SHORT, REFUSALS, true_reason
from bareloop.conversation.messages import Message, Role, Source, StopReason, ToolCall, Usage
from bareloop.conversation.records import AnswerRefused, MessageAdded, Record
from bareloop.conversation.rules import storable, user_message
from bareloop.errors import ApiError, ApiErrorKind, ConfigError, LimitExceeded, LimitKind
from bareloop.events import MessageCompleted
from bareloop.loop.calls import is_large, refuse_impossible, run_calls
from bareloop.loop.control import FINISHING
from bareloop.loop.options import Options, TurnTools
from bareloop.loop.turn import Turn
from bareloop.loop.writer import AgentWriter, JournalWriter, Recorded
from bareloop.plugins import Hooks
from bareloop.protocols import ApiClient, Ask, Reply, Request
from bareloop.streaming.round import Draft, get_reply, model_of
from bareloop.support import call_user, require_attribute, require_result, run_in_thread_if_large
from bareloop.tools.answers import answer_schema, parse_answer
from bareloop.tools.context import read_state
from bareloop.tools.definition import Tool

if TYPE_CHECKING:
    from bareloop.loop.core import BareLoop

T = TypeVar("T")

_MAX_OVERFLOWS = 8  # In one round.
_LARGE_ANSWER = 100_000


class Rounds:
    """The work of one call of `turn`. `outer` is that of the agent which called this one."""

    def __init__(
        self,
        loop: "BareLoop",
        writer: JournalWriter,
        window: Window,
        turn: Turn,
        hooks: Hooks,
        options: Options,
        tool_choice: str | Tool | None,
        outer: "Rounds | None",
    ) -> None:
        self.loop = loop
        self.writer = writer
        self.history = writer.history
        self.turn = turn
        self.hooks = hooks
        self.outer = outer
        self.limits = loop.limits
        self.provide: Sequence[object] = (*loop.provide, *(outer.provide if outer else ()))
        self.draft = Draft(turn)
        #: The calls whose agents cannot go on now but may later, with the errors that say why.
        self.stalled: dict[str, Exception] = {}
        self.window = window
        self.options = options
        self._schema = None if turn.output_type is None else answer_schema(turn.output_type)
        self._all_tools = TurnTools(loop.tools, hooks.plugins, options.stored.tools)
        #: The tools of this round, by name.
        self.tools: Mapping[str, Tool] = self._all_tools.checked(self.history.states, self.provide)
        #: This round's latest request, as far in as the `model` hooks have passed it.
        self.request = Request(())
        #: For each tool that the model named in this round, the request that it was answering.
        self.named_in: dict[str, Request] = {}
        if tool_choice is not None:
            choice = self._all_tools.current().choose(tool_choice)
            self.options = options.choosing(choice, turn.round + 1)
        if hooks.keep_the_past:
            writer.keep_past()
        if outer is not None:
            turn.feed.outer = outer.turn.feed
            turn.metadata = outer.turn.metadata
        # An agent whose records are not in its parent's history reports its usage instead.
        is_apart = outer is not None and not isinstance(writer, AgentWriter)
        writer.on_usage = outer.add_usage if outer and is_apart else None

    @property
    def client(self) -> ApiClient:
        return self.options.client or self.loop.client

    async def play(self, opening: Sequence[Recorded]) -> StopReason:
        """Do what the history says, until that is to stop or to wait.

        `opening` is what `BareLoop` recorded as the turn began, such as its prompt.
        """
        turn, writer, history = self.turn, self.writer, self.history
        await writer.save()
        writer.publish(opening)
        has_asked = False
        while True:
            await turn.proceed()
            writer.record_steering()
            if history.calls:
                await run_calls(self)
                if self.stalled:
                    raise next(iter(self.stalled.values()))
                if history.calls:
                    return StopReason.SUSPENDED
            elif history.queued and (history.turn.between_rounds or history.ending):
                await writer.commit(*map(MessageAdded, history.queued))
            elif history.ending is not None:
                if turn.control.end_unless_steered(history.ending.stop_reason):
                    return history.ending.stop_reason
            elif turn.control.state is FINISHING and (has_asked or history.turn.between_rounds):
                return StopReason.STOPPED
            elif turn.backed_up:
                await turn.wait_for_reader()
            else:
                await self._ask_model()
                has_asked = True

    async def _ask_model(self) -> None:
        """The model's half of a round, from the limits to the stored reply."""
        turn, writer = self.turn, self.writer
        await self._check_limits()
        self._next_round()
        reply = await self._reply_within_window()
        calls = len(reply.message.tool_calls)
        self.limits.require(LimitKind.CALLS, calls, f"one reply makes {calls:,} calls")

        large = is_large(reply.message.parts)
        message, stored, not_run = await run_in_thread_if_large(self._examine, reply, large=large)
        reason = message.stop_reason or reply.stop_reason
        is_answer = reason in REFUSALS or not (calls or reason is StopReason.PAUSE)
        if is_answer and (correction := await self._review(message, stored, reason)):
            return await self._refuse_answer(stored, correction)

        self.draft.accept(reply, message)
        changes = writer.record(MessageAdded(stored), *not_run) if stored else []
        writer.record_usage()
        if stored is None and is_answer:  # It was blank, so no message shows that the turn is over.
            writer.record_ending(reason)
        await writer.save()
        # The reader gets the reply as the model gave it, and not only what could be stored.
        position = changes[0].position if changes else None
        turn.feed.publish(MessageCompleted(message, reply.usage, reason), position)
        writer.publish(changes[1:])
        if not self.history.calls and self.history.ending is None:
            await trio.lowlevel.checkpoint()  # A client or a plugin may never block.

    async def settle(self, reason: StopReason) -> None:
        """After any ending, leave the history valid or waiting, and record how the turn ended."""
        turn, writer, history = self.turn, self.writer, self.history
        if self.hooks.reviews:
            self.draft.discard()  # Text that no review has passed is not kept.
        elif reason in (StopReason.CANCELLED, StopReason.LIMIT) and self.draft.live:
            partial = Message(Role.ASSISTANT, turn.live_text, partial=True)
            if stored := storable(self._identified(partial, reason, None)):
                writer.record(MessageAdded(stored))
        writer.record_steering()
        is_over = not turn.control.leaves_unfinished
        waits = reason is StopReason.SUSPENDED or turn.control.ending.error in self.stalled.values()
        if is_over and not waits:
            closing = history.closing(may_quote=not self.hooks.calls, max_chars=self.result_chars())
            changes = writer.record(*closing)
        else:
            changes = writer.record(*history.repairs())
        writer.record_usage()
        if is_over:
            writer.record_ending(reason, turn.control.ending.error)
        try:
            await writer.save()
            writer.publish(changes)
        except Exception:
            if not (isinstance(writer, AgentWriter) and self.outer and self.outer.turn.stopping):
                raise  # Or else the outer turn, which is about to save the same, will tell of it.
        finally:
            turn.pending = history.pending

    # Limits and usage

    async def _check_limits(self) -> None:
        limits, account = self.limits, self.history.turn
        if account.refusals:
            what = f"the answer was not accepted ({account.refusals[-1].record.correction.text})"
            limits.require(LimitKind.OUTPUT_RETRIES, account.corrections, what)
        if limits.repeats is not None:
            repeats = count_repeats(account, self.history.messages)
            limits.require(LimitKind.REPEATS, repeats, "the model keeps making the same call")
        await self._check_tokens()
        limits.require(LimitKind.ROUNDS, self.turn.round + 1, "the model is not done yet")

    async def _check_tokens(self) -> None:
        """This turn's limit, and those of the turns that it runs inside, which then end."""
        rounds: Rounds | None = self
        while rounds is not None:
            used = rounds.turn.usage.input_tokens + rounds.turn.usage.output_tokens
            try:
                rounds.limits.require(
                    LimitKind.TOKENS, used + 1, f"the turn has used {used:,} tokens"
                )
            except LimitExceeded as error:
                rounds.turn.fail(error)
                self.turn.control.end(StopReason.CANCELLED)
            rounds = rounds.outer
        await self.turn.proceed()

    def _next_round(self) -> None:
        turn = self.turn
        turn.round += 1
        turn.value, self.named_in = None, {}
        self.tools = self._all_tools.checked(self.history.states, self.provide)
        if (kept := self.limits.kept_rounds) is not None:
            turn.feed.log.forget(turn.round - kept)
            replies = [n for n, each in enumerate(turn.messages) if each.role is Role.ASSISTANT]
            if len(replies) >= kept:
                del turn.messages[: [*replies, len(turn.messages)][-kept]]

    def add_usage(self, usage: Usage) -> None:
        """Count what a tool, or an agent with a history of its own, has spent."""
        if self.writer.turn is self.turn:  # An abandoned thread may outlive the turn.
            self.turn.usage += usage
            self.writer.record_usage()

    async def save_usage(self) -> None:
        """Make all that was spent so far durable, in every journal that counts it."""
        self.writer.record_usage()
        rounds: Rounds | None = self
        while rounds is not None:
            await rounds.writer.save()
            rounds = rounds.outer if rounds.writer.on_usage else None

    async def before_request(self, request: Request, client: ApiClient) -> None:
        """The last step before each attempt, once the hooks have had their say."""
        await self._check_tokens()
        if not request.aside:
            self.window.count_setup(request)
            self.writer.record_setup(request, model_of(client))

    # The request, and making it fit

    def _request(self) -> Request:
        specs = tuple([tool.spec for tool in self.tools.values()])
        return Request(
            self.history.to_send(),
            system=self.loop.system,
            tools=specs,
            tool_choice=self.options.choice_in(self.turn.round, self.tools),
            output_schema=self._schema,
            stream=self.loop.stream,
        )

    async def _reply_within_window(self) -> Reply:
        """Compact if the window is full, and again for as long as the provider says that it is."""
        window, compactor = self.window, self.loop.compactor
        request, ask = self._request(), _HookedAsk(self, self.hooks.models, self.client)
        self._look_at_window(request)
        if compactor is not None and window.is_full(compactor):
            await self._compact()
            request = self._request()
        overflows = 0
        while True:
            try:
                reply = await ask(request)
            except ApiError as error:
                if compactor is None or error.kind is not ApiErrorKind.CONTEXT_OVERFLOW:
                    raise
                overflows, size = overflows + 1, window.tokens
                if overflows > _MAX_OVERFLOWS or not await self._compact(size):
                    error.args = (
                        f"the history cannot be compacted any further ({error}); rewind and "
                        "send a shorter prompt, or use a model with a larger window",
                    )
                    raise
                window.overflowed_at(size)
                request = self._request()
            else:
                window.after_reply(reply)
                return reply

    def _look_at_window(self, request: Request) -> None:
        self.window.use(self.client)
        if not self.hooks.models:  # Or else a hook may withhold tools, and those last sent count.
            self.window.count_setup(request)

    async def halve(self) -> StopReason:
        """For `BareLoop.compact`."""
        self._look_at_window(self._request())
        if self.history.messages:
            await self._compact(self.window.tokens)
        return StopReason.STOPPED

    async def _compact(self, size: int | None = None) -> bool:
        """Shorten the history, as if the window held `size` tokens at most."""
        window, compactor = self.window, self.loop.compactor
        assert compactor is not None
        ask = _HookedAsk(self, self.hooks.models, self.client, aside=True, stream=self.loop.stream)
        before = window.tokens
        if (shorter := await window.shorter(compactor, ask, size)) is None:
            return False
        self.writer.record_usage()
        sizes = len(self.history.messages), len(shorter), before, window.tokens_with(shorter)
        await self.writer.commit(evolve(self.history.compacted(shorter), sizes=sizes))
        return True

    def result_chars(self, tool: Tool | None = None) -> int | None:
        """The cap on a result. It has no more characters than the window has tokens."""
        compactor = self.loop.compactor
        window = window_size(compactor, self.client) if compactor else None
        caps = self.limits.result_chars, tool.result_chars if tool else None, window
        return min(filter(None, caps), default=None)

    # The reply

    def _identified(self, reply: Message, reason: StopReason, usage: Usage | None) -> Message:
        reply, reason = self.history.identify(reply), true_reason(reply, reason)
        model = reply.model or (self.draft.model if self.draft.attempt else None)
        return evolve(reply, turn_id=self.turn.id, stop_reason=reason, usage=usage, model=model)

    def _examine(self, reply: Reply) -> tuple[Message, Message | None, list[Record]]:
        """The reply for the reader, the one to store, and the answers to calls that cannot run.

        This changes nothing, so it can run in a thread.
        """
        message = self._identified(reply.message, reply.stop_reason, reply.usage)
        if (stored := storable(message)) is None:
            return message, None, []
        return message, stored, refuse_impossible(self, message, stored)

    async def _review(self, message: Message, stored: Message | None, reason: StopReason) -> str:
        """What to tell the model if its answer will not do, and otherwise an empty string."""
        turn, reviews, text = self.turn, self.hooks.reviews, message.text
        if reason in CUT_SHORT and not (reviews and text.strip()):
            return ""  # Its stop reason tells the caller that it has no value.
        value = None
        if turn.output_type is not None:
            try:
                value = await run_in_thread_if_large(
                    parse_answer, text, turn.output_type, large=len(text) > _LARGE_ANSWER
                )
            except ValueError as problem:
                return (
                    f"Your answer is invalid: {problem}\nAnswer again, with only the JSON object."
                )
        for review in reviews:
            await turn.proceed()
            messages = (*turn.messages, *filter(None, [stored]))
            output = evolve(turn.output_so_far(reason), text=text, value=value, messages=messages)
            verdict = await call_user(review, output)
            if verdict is not None and require_result(review, verdict, str).strip():
                return str(verdict)
        turn.value = value
        return ""

    async def _refuse_answer(self, answer: Message | None, correction: str) -> None:
        if answer is not None and answer.tool_calls:  # They will never have results.
            parts = [part for part in answer.parts if not isinstance(part, ToolCall)]
            answer = evolve(answer, parts=parts)
        self.draft.attempt = None  # The record's own event takes its text back.
        note = user_message(correction, self.turn.id, Source.LOOP)
        changes = self.writer.record(AnswerRefused(answer, note))
        await self.save_usage()
        self.writer.publish(changes)
        await trio.lowlevel.checkpoint()  # A client or a plugin may never block.


@frozen
class _HookedAsk:
    """The `ask` that a `model` hook or a compactor gets: the hooks after it, and then the model."""

    _rounds: Rounds
    _hooks: Sequence[Callable[[Request, Ask], Awaitable[Reply]]]
    client: ApiClient
    _aside: bool = False
    _stream: bool = True

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self._rounds.turn.metadata

    @property
    def tools(self) -> Sequence[Tool]:
        return list(self._rounds.tools.values())

    def state(self, cls: type[T], /) -> T:
        return read_state(cls, self._rounds.history.states)

    # Not async, since every wait of the client would resume through one more frame.
    def __call__(self, request: Request, client: ApiClient | None = None) -> Awaitable[Reply]:
        if not isinstance(request, Request):
            raise ConfigError(f"ask takes a Request, not a {type(request).__name__}")
        if client is None:
            client = self.client
        else:
            require_attribute("ask's client", client, "send", "the result of open_client")
        if self._aside:
            request = evolve(request, aside=True, stream=request.stream and self._stream)
        if not request.aside:
            self._rounds.request = request
        if not self._hooks:
            return get_reply(self._rounds, client, request)
        rest = _HookedAsk(self._rounds, self._hooks[1:], client, request.aside)
        return _run_model_hook(self._hooks[0], request, rest)


@trio.lowlevel.enable_ki_protection
async def _run_model_hook(
    hook: Callable[..., Awaitable[Reply]], request: Request, ask: Ask
) -> Reply:
    return require_result(hook, await call_user(hook, request, ask), Reply)

"""`BareLoop`: a conversation with a model and its tools."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypedDict, Unpack

import trio

from bareloop.compaction.window import Window, window_size
from bareloop.conversation.history import Status, last_prompt
from bareloop.conversation.messages import Message, StopReason, ToolCall, ToolResult
from bareloop.conversation.past import turn_start
from bareloop.conversation.records import Snapshot
from bareloop.conversation.rules import Prompt, user_message
from bareloop.conversation.text import valid_unicode
from bareloop.errors import ConfigError
from bareloop.events import Compacted, Event
from bareloop.loop.control import TurnControl
from bareloop.loop.log import Log
from bareloop.loop.play import play, settle
from bareloop.loop.steps import Steps
from bareloop.loop.turn import EventStream, Play, Settle, Turn
from bareloop.output import OutputType, T, TurnOutput
from bareloop.plugins.limits import Limits
from bareloop.plugins.plugin import Plugin, checked, hooks
from bareloop.protocols import ApiClient, Compactor, Journal, RoundHandler
from bareloop.support import Protected, require_attribute, require_trio
from bareloop.tools.context import Approve, Deny
from bareloop.tools.decisions import resolution
from bareloop.tools.definition import Tool
from bareloop.tools.toolset import ToolSet


class Options(TypedDict, total=False):
    timeout: float | None
    tool_choice: str | Tool
    turn_id: str | None
    plugins: Iterable[Plugin]
    client: ApiClient | None
    control: TurnControl | None


class BareLoop:
    """A `Session` that runs in this process. It holds no resources, and one turn at a time.

    `history` seeds the conversation, and a `journal` stores and resumes it. `approve` is asked
    about each call, `on_event` sees every event, and `stream=False` asks for whole replies.
    Assigning `client` or `system`, like changing `tools`, takes effect at the next round, and
    changing the list `plugins` at the next turn.

    A `history` must begin with a user message, have no blank ones, and answer each reply's calls,
    in order, in the one `tool` message after it. Otherwise a `ConfigError` says which is wrong.
    """

    def __init__(
        self,
        client: ApiClient,
        *,
        system: str | None = None,
        tools: Iterable[Tool | Callable[..., Any]] = (),
        stream_handler: RoundHandler | None = None,
        stream: bool = True,
        history: Iterable[Message] = (),
        limits: Limits = Limits(),  # noqa: B008 (immutable)
        approve: Approve | None = None,
        compactor: Compactor | None = None,
        journal: Journal | None = None,
        on_event: Callable[[Event], object] | None = None,
        plugins: Iterable[Plugin] = (),
    ) -> None:
        require_attribute("client", client, "send", "the result of `async with open_client(...)`")
        require_attribute("limits", limits, "rounds", "Limits(...)")
        for value, name, method, example in (
            (stream_handler, "stream_handler", "run", "StreamHandler()"),
            (compactor, "compactor", "compact", "Summarizer(context_window=...)"),
            (journal, "journal", "load", "the result of `async with store.open(...)`"),
            (approve, "approve", "__call__", "an async function"),
            (on_event, "on_event", "__call__", "a function"),
        ):
            if value is not None:
                require_attribute(name, value, method, example)
        if inspect.iscoroutinefunction(on_event):
            raise ConfigError("on_event must be a sync function; to await, read turn_stream()")
        self.client = client
        self.system = system
        self.stream_handler = stream_handler
        self.stream = stream
        self.limits = limits
        self.approve = approve
        self.compactor = compactor
        self.on_event = on_event
        self.plugins = checked(plugins)
        self._tools = ToolSet(tools)
        self._session_id = os.urandom(16).hex() if journal is None else journal.session_id
        self._log = Log(history, journal)
        self._window = Window(self._log.history)

    @property
    def session_id(self) -> str:
        return self._session_id

    @property
    def journal(self) -> Journal | None:
        return self._log.journal

    @property
    def tools(self) -> ToolSet:
        """It can be iterated, and changed with `add(tool)` and `remove(name)`."""
        return self._tools

    @property
    def system(self) -> str | None:
        return self._system

    @system.setter
    def system(self, text: str | None) -> None:
        if not isinstance(text, str | None):
            raise ConfigError(f"system is a string or None, not a {type(text).__name__}")
        self._system = valid_unicode(text) if text and text.strip() else None

    @property
    def history(self) -> tuple[Message, ...]:
        """The conversation, as compacted. While tools run, the last calls have no results yet."""
        return tuple(self._log.history.messages)

    @property
    def status(self) -> Status:
        """Whether the conversation is `idle`, `running`, `suspended` or `unfinished`."""
        return Status.RUNNING if self._log.turn else self._log.history.status

    @property
    def pending(self) -> tuple[ToolCall, ...]:
        """The calls that wait for `resolve`."""
        return self._log.history.pending

    @trio.lowlevel.enable_ki_protection
    async def turn(
        self, prompt: Prompt | None, *, output_type: OutputType[T] = None, **more: Unpack[Options]
    ) -> TurnOutput[T]:
        """Run a turn to its end. A prompt of None goes on with an unfinished or suspended one.

        If the history ends in a reply that was cut short, None first adds a user message that asks
        for the rest, because many models refuse a request that ends in their own text. After a
        whole answer there is nothing to go on with, which is a `ConfigError`.

        `timeout` is in seconds. `tool_choice` is "auto", "none", "required", or a tool or its
        name; the last two force a call in the first round. `turn_id` replaces the random id on the
        events and messages. `plugins` go outside the loop's own, and `client` replaces its client,
        for this turn only. `control` is a `TurnControl` that you made beforehand.
        """
        turn, work, tidy = self._begin(prompt, output_type, **more)
        return await turn.run(work, tidy)

    def turn_stream(
        self, prompt: Prompt | None, *, output_type: OutputType[T] = None, **more: Unpack[Options]
    ) -> AbstractAsyncContextManager[EventStream[T]]:
        """Like `turn`, but in a child task whose events the block reads. Leaving it cancels."""

        def begin() -> AbstractAsyncContextManager[EventStream[T]]:
            turn, work, tidy = self._begin(prompt, output_type, **more)
            return turn.stream(work, tidy)

        return Protected(begin)

    def cancel(self, reason: str | None = None) -> bool:
        """Stop the running turn, which raises `TurnCancelled`. Returns whether this call did.

        Safe from any task, thread or signal handler.
        """
        turn = self._log.turn
        return turn is not None and turn.cancel(reason)

    async def interrupt(self) -> None:
        """Cancel the running turn, if any, and wait until the history is settled."""
        require_trio()
        if turn := self._log.turn:
            await turn.interrupt()
        else:
            await trio.lowlevel.checkpoint()

    def finish_round(self) -> None:
        """Let this round finish, tools included, and then end the turn normally."""
        if turn := self._log.turn:
            turn.control.finish_round()

    def steer(self, text: str) -> bool:
        """Add a user message after this round. False, with nothing stored, if idle or ending."""
        turn = self._log.turn
        return turn is not None and turn.control.steer(text)

    @trio.lowlevel.enable_ki_protection
    async def resolve(self, call_id: str, answer: bool | Deny | ToolCall | ToolResult) -> bool:
        """Answer a pending call, durably, as `approve` would have. `turn(None)` then goes on.

        Returns False, and changes nothing, if the call already has an answer.
        """
        require_trio()
        await trio.lowlevel.checkpoint()
        self._log.check_free(even_in_a_turn=True)
        history, tools, cap = self._log.history, self.tools.by_name, self.limits.result_chars
        return await self._log.decide(lambda: resolution(history, call_id, answer, tools, cap))

    @trio.lowlevel.enable_ki_protection
    async def rewind(self, to: str | None = None) -> None:
        """Drop the last turn, or else the turn with the id `to` and all later ones.

        A turn that has been compacted away can be reached only with a journal from a store.
        """
        require_trio()
        await trio.lowlevel.checkpoint()
        log, messages = self._log, self.history
        log.check_free()
        if to is not None and hasattr(log.journal, "before"):
            await log.save()
            kept = await log.journal.before(to)  # type: ignore[union-attr]
            log.check_free()
        else:
            at = last_prompt(messages) if to is None else turn_start(messages, to)
            if to is not None and at is None:
                raise ConfigError(f"the history has no turn {to!r}; see its messages' turn_id")
            kept = messages[: -1 if at is None and log.history.calls else at]
        log.record(Snapshot("rewound", kept, before=to, waited=log.history.waited))
        await log.save()

    @trio.lowlevel.enable_ki_protection
    async def compact(self, **options: Unpack[Options]) -> Compacted | None:
        """Have the compactor halve the history now. Returns None if nothing could go."""
        if self.compactor is None or self._log.history.calls:
            raise ConfigError("compact() needs a compactor, and a conversation with no open call")
        steps = self._prepare(None, **options)
        steps.turn.control.finish_round()  # So that it takes no steering.

        async def tidy(_: StopReason) -> None:
            self._log.attach(None)

        self._log.attach(steps.turn)
        events = (await steps.turn.run(steps.compact, tidy)).events
        return next((each for each in events if isinstance(each, Compacted)), None)

    def _begin(
        self, prompt: Prompt | None, output_type: object, **options: Unpack[Options]
    ) -> tuple[Turn, Play, Settle]:
        steps, log = self._prepare(output_type, **options), self._log
        turn, client = steps.turn, steps.client
        message = None if prompt is None else user_message(prompt, turn.id)
        if message and hasattr(client, "check"):
            client.check(message)
        records = log.history.opening(message, turn.id)
        if message:
            log.record(*log.history.closing())  # The turn before may have left calls waiting.
        log.attach(turn)
        log.record(*records)

        async def tidy(reason: StopReason) -> None:
            try:
                steps.keep_partial(reason)
                await settle(turn, log)
            finally:
                log.attach(None)

        return turn, functools.partial(play, turn, log, steps.ask_model, steps.run_calls), tidy

    def _prepare(
        self,
        output_type: object,
        *,
        timeout: float | None = None,
        tool_choice: str | Tool = "auto",
        turn_id: str | None = None,
        plugins: Iterable[Plugin] = (),
        client: ApiClient | None = None,
        control: TurnControl | None = None,
    ) -> Steps:
        """It raises with nothing touched."""
        if control is not None and turn_id not in (None, control.turn_id):
            raise ConfigError("give the turn's id to its TurnControl, and leave out turn_id")
        if client is not None:
            require_attribute("client", client, "send", "the result of open_client")
        if self.compactor is not None:
            window_size(self.compactor, client or self.client)
        plugins = [*checked(plugins), *self.plugins]
        listeners = [*hooks(plugins, "event"), *filter(None, [self.on_event])]
        choice = self.tools.choose(tool_choice)
        self._log.check_free()
        turn = Turn(timeout=timeout, on_event=listeners, turn_id=turn_id, control=control)
        turn.output_type = output_type
        return Steps(self, self._log, self._window, turn, plugins, client, choice)

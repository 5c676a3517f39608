"""`BareLoop`: a conversation with a model and its tools."""

import inspect
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import trio

from bareloop.conversation.history import last_prompt
from bareloop.conversation.messages import Message
from bareloop.conversation.records import Snapshot
from bareloop.conversation.rules import Prompt
from bareloop.conversation.text import valid_unicode
from bareloop.errors import ConfigError
from bareloop.events import Event
from bareloop.loop.limits import Limits
from bareloop.loop.recorder import Recorder
from bareloop.loop.rounds import Rounds, ToolChoice
from bareloop.loop.turn import EventStream, Turn
from bareloop.loop.window import Window
from bareloop.output import TurnOutput
from bareloop.protocols import ApiClient, Compactor, Journal, RoundHandler
from bareloop.support import Protected, require_attribute, require_trio
from bareloop.tools.context import Approve
from bareloop.tools.definition import Tool
from bareloop.tools.toolset import ToolSet

T = TypeVar("T")


class BareLoop:
    """A `Session` that runs in this process. It holds no resources, and one turn at a time.

    Assigning `client` or `system`, like changing `tools`, takes effect at the next round.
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
        self._tools = ToolSet(tools)
        self._session_id = os.urandom(16).hex() if journal is None else journal.session_id
        self._recorder = Recorder(history, journal)
        self._window = Window(self._recorder.history)
        self._running: Rounds | None = None

    @property
    def session_id(self) -> str:
        return self._session_id

    @property
    def tools(self) -> ToolSet:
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
        return tuple(self._recorder.history.messages)

    @trio.lowlevel.enable_ki_protection
    async def turn(
        self,
        prompt: Prompt | None,
        *,
        timeout: float | None = None,
        output_type: type[T] | None = None,
        tool_choice: str | Tool = "auto",
        turn_id: str | None = None,
    ) -> TurnOutput[T]:
        """Run a turn to its end. A prompt of None goes on with an unfinished one.

        `tool_choice` is "auto", "none", "required", or a tool or its name; the last three force
        a call in the first round. `turn_id` replaces the random id on the events and messages.
        """
        rounds = self._begin(prompt, timeout, output_type, tool_choice, turn_id)
        return await rounds.turn.run(rounds.play, rounds.settle)

    def turn_stream(
        self,
        prompt: Prompt | None,
        *,
        timeout: float | None = None,
        output_type: type[T] | None = None,
        tool_choice: str | Tool = "auto",
        turn_id: str | None = None,
    ) -> AbstractAsyncContextManager[EventStream[T]]:
        """Like `turn`, but in a child task whose events the block reads. Leaving it cancels."""

        def begin() -> AbstractAsyncContextManager[EventStream[T]]:
            rounds = self._begin(prompt, timeout, output_type, tool_choice, turn_id)
            return rounds.turn.stream(rounds.play, rounds.settle)

        return Protected(begin)

    def cancel(self, reason: str | None = None) -> bool:
        """Stop the running turn, which raises `TurnCancelled`. Returns whether this call did.

        Safe from any task, thread or signal handler.
        """
        running = self._running
        return running is not None and running.turn.cancel(reason)

    async def interrupt(self) -> None:
        """Cancel the running turn, if any, and wait until the history is settled."""
        require_trio()
        if running := self._running:
            await running.turn.interrupt()
        else:
            await trio.lowlevel.checkpoint()

    def finish_round(self) -> None:
        """Let this round finish, tools included, and then end the turn normally."""
        if running := self._running:
            running.finishing = True

    def steer(self, text: str) -> bool:
        """Add a user message after this round. False, with nothing stored, if idle or ending."""
        running = self._running
        return running is not None and running.steer(text)

    @trio.lowlevel.enable_ki_protection
    async def rewind(self) -> None:
        """Drop the last turn, from its prompt on."""
        require_trio()
        await trio.lowlevel.checkpoint()
        recorder = self._recorder
        recorder.claim()
        try:
            recorder.record(Snapshot("rewound", self.history[: last_prompt(self.history)]))
            await recorder.save()
        finally:
            recorder.busy = False

    def _begin(
        self,
        prompt: Prompt | None,
        timeout: float | None,
        output_type: type | None,
        tool_choice: str | Tool,
        turn_id: str | None,
    ) -> Rounds:
        if not isinstance(turn_id, str | None):
            raise ConfigError(f"turn_id is a string, not a {type(turn_id).__name__}")
        turn = Turn(timeout=timeout, on_event=self.on_event, turn_id=turn_id)
        self._running = Rounds(self, turn, prompt, output_type, self._choice(tool_choice))
        return self._running

    def _choice(self, choice: str | Tool | None) -> ToolChoice:
        if choice is None or choice == "auto":
            return "auto"
        if choice == "none":
            return "none"
        if choice == "required" and self.tools:
            return "required"
        name = choice.name if isinstance(choice, Tool) else choice
        for each in self.tools:
            if each.name == name:
                return each.spec
        raise ConfigError(
            f"tool_choice={name!r} cannot be met: give 'auto' or 'none', or 'required' or a name "
            f"for the loop's tools, which are {[each.name for each in self.tools]}"
        )

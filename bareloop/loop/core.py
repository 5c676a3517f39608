"""`BareLoop`: a conversation with a model and its tools.

This file checks what the caller gives, and opens a turn. `rounds.py` has what the turn then does.
"""

import copy
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, TypeVar

import trio
from attrs import evolve

from bareloop.compaction.window import Window, window_size
from bareloop.conversation.history import Located, Status, last_prompt
from bareloop.conversation.messages import Message, Outcome, StopReason
from bareloop.conversation.past import turn_start
from bareloop.conversation.records import (
    CallResolved,
    Record,
    Snapshot,
    TurnAccount,
)
from bareloop.conversation.rules import Prompt, storable_result, user_message
from bareloop.conversation.text import valid_unicode
from bareloop.conversation.waits import PendingCall
from bareloop.conversation.withdrawal import with_edit_noted
from bareloop.errors import ConfigError
from bareloop.events import Compacted, Event
from bareloop.loop.calls import screen
from bareloop.loop.control import TurnControl
from bareloop.loop.decisions import MAX_WHOLE_CHARS, answer_record, check_runnable, find_open_wait
from bareloop.loop.limits import Limits
from bareloop.loop.options import Options, TurnTools
from bareloop.loop.rounds import Rounds
from bareloop.loop.turn import EventStream, Play, Settle, Turn
from bareloop.loop.writer import AgentWriter, JournalWriter
from bareloop.output import OutputType, T, TurnOutput
from bareloop.plugins import Hooks, Plugin, checked, overrides
from bareloop.protocols import ApiClient, Compactor, Journal, RoundHandler, ToolSpec
from bareloop.support import Protected, require_attribute, require_trio
from bareloop.tools.context import Approve, ToolContext, read_state
from bareloop.tools.definition import Tool
from bareloop.tools.execution import CallContext
from bareloop.tools.toolset import ToolSet

S = TypeVar("S")

Observer = Callable[["BareLoop", JournalWriter, list[Plugin]], list[Plugin]]
#: Has the last word on the plugins of every turn in this context, those of inner agents included.
#: That is how `bareloop.testing` sees a whole tree, whatever its agents inherit.
observer: ContextVar[Observer | None] = ContextVar("bareloop observer", default=None)


class AgentControl(TurnControl):
    """The control of a turn that works for another loop's call, which `caller` is the context of.

    If it is `embedded`, the turn's records go into that loop's history, and so it can wait.
    """

    def __init__(self, caller: CallContext, turn_id: str | None, *, embedded: bool) -> None:
        self._outer = caller.rounds.turn.control
        super().__init__(turn_id, may_suspend=embedded and self._outer.may_suspend)
        self.caller = caller
        self.embedded = embedded
        self.acts_on_deadlines = self._outer.acts_on_deadlines
        self.outlasts_outages = embedded and self._outer.outlasts_outages

    @property
    def _is_handed_over(self) -> bool:
        return self.embedded and self._outer.leaves_unfinished


class BareLoop:
    """A `Session` that runs in this process. It holds no resources, and one turn at a time.

    `history` seeds the conversation, and a `journal` stores and resumes it. `approve` is asked
    about each call, `on_event` sees every event, and `stream=False` asks for whole replies.
    `provide` holds the objects that tools take as `Provided[T]`.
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
        provide: Iterable[object] = (),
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
        if isinstance(provide, str | Mapping) or not isinstance(provide, Iterable):
            raise ConfigError(f"provide is a list of objects, not a {type(provide).__name__}")
        self.provide = list(provide)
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
        self._writer = JournalWriter(history, journal)
        self._window = Window(self._writer.history)
        self._options = Options()

    @property
    def session_id(self) -> str:
        return self._session_id

    @property
    def journal(self) -> Journal | None:
        return self._writer.journal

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
        return tuple(self._writer.history.messages)

    @property
    def status(self) -> Status:
        """Whether the conversation is `idle`, `running`, `suspended` or `unfinished`."""
        return Status.RUNNING if self._writer.turn else self._writer.history.status

    @property
    def pending(self) -> tuple[PendingCall, ...]:
        """The calls that wait for `resolve` or for a deadline, those of inner agents included."""
        return self._writer.history.pending

    def state(self, cls: type[S], /) -> S:
        """A copy of the conversation's `State` of this class."""
        return read_state(cls, self._writer.history.states)

    @trio.lowlevel.enable_ki_protection
    async def turn(
        self,
        prompt: Prompt | None,
        *,
        output_type: OutputType[T] = None,
        timeout: float | None = None,
        tool_choice: str | Tool | None = None,
        turn_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        plugins: Iterable[Plugin] = (),
        tools: Iterable[ToolSpec] = (),
        client: ApiClient | None = None,
        control: TurnControl | None = None,
    ) -> TurnOutput[T]:
        """Run a turn until it ends or must wait. With None as its prompt, the last turn goes on.

        `timeout` is in seconds, and leaves out the time that the turn is suspended. `tool_choice`
        is "auto", "none", "required", or a tool or its name; the last two force a call in the first
        round. `turn_id` replaces the random id on the events and messages. `metadata` is up to 1 MB
        of JSON for tools and hooks. `plugins` go outside the loop's own, `tools` are ones that
        someone else runs, and `client` replaces the loop's, for this turn only. `control` is a
        `TurnControl` that you made beforehand.

        A turn that goes on keeps its id, its options and its counts, except for the options that
        you give again. After a restart, give it its `plugins` again, and its `output_type` if you
        want more than JSON data. If the history ends in a reply that was cut short, None asks for
        the rest. After a whole answer there is nothing to go on with, which is a `ConfigError`.
        """
        turn, play, settle = self._begin(
            prompt,
            output_type,
            timeout,
            tool_choice,
            turn_id,
            metadata,
            plugins,
            tools,
            client,
            control,
        )
        return await turn.run(play, settle)

    def turn_stream(
        self,
        prompt: Prompt | None,
        *,
        output_type: OutputType[T] = None,
        timeout: float | None = None,
        tool_choice: str | Tool | None = None,
        turn_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        plugins: Iterable[Plugin] = (),
        tools: Iterable[ToolSpec] = (),
        client: ApiClient | None = None,
        control: TurnControl | None = None,
    ) -> AbstractAsyncContextManager[EventStream[T]]:
        """Like `turn`, but in a child task whose events the block reads. Leaving it cancels."""

        def begin() -> AbstractAsyncContextManager[EventStream[T]]:
            turn, play, settle = self._begin(
                prompt,
                output_type,
                timeout,
                tool_choice,
                turn_id,
                metadata,
                plugins,
                tools,
                client,
                control,
            )
            return turn.stream(play, settle)

        return Protected(begin)

    def cancel(self, reason: str | None = None) -> bool:
        """Stop the running turn, which raises `TurnCancelled`. Returns whether this call did.

        Safe from any task, thread or signal handler.
        """
        turn = self._writer.turn
        return turn is not None and turn.cancel(reason)

    async def interrupt(self) -> None:
        """Cancel the running turn, if any, and wait until the history is settled."""
        require_trio()
        if turn := self._writer.turn:
            await turn.interrupt()
        else:
            await trio.lowlevel.checkpoint()

    def finish_round(self) -> None:
        """Let this round finish, tools included, and then end the turn normally."""
        if turn := self._writer.turn:
            turn.control.finish_round()

    def steer(self, text: str) -> bool:
        """Add a user message after this round. False, with nothing stored, if idle or ending."""
        turn = self._writer.turn
        return turn is not None and turn.control.steer(text)

    @trio.lowlevel.enable_ki_protection
    async def resolve(
        self,
        call_id: str,
        answer: object,
        *,
        by: str | None = None,
        given_at: datetime | None = None,
        plugins: Iterable[Plugin] = (),
    ) -> bool:
        """Answer a call in `pending` by its id, durably. `turn(None)` then goes on.

        An approval takes True, False, a `Deny`, an edited `ToolCall` or a `ToolResult`, as from
        `approve`. A tool that waits takes those or any JSON data, as `context.wake.answer`.
        Returns False, and changes nothing, if the wait already has an answer or its time ran out.

        `by` stores who answered, and `given_at` says when, if that was earlier than now. `plugins`
        are the turn's own, after a restart, so that their `call` hooks see a result at once.
        """
        require_trio()
        await trio.lowlevel.checkpoint()
        writer = self._writer
        writer.check_free(even_in_a_turn=True)
        if (found := find_open_wait(writer.history, call_id, given_at)) is None:
            return False
        record = answer_record(found, call_id, answer, by)
        if isinstance(record, CallResolved):
            record = await self._checked_answer(found, record, checked(plugins))

        def decision() -> list[Record]:
            still = find_open_wait(writer.history, call_id, given_at)
            return [still.wrapped(record)] if still else []

        return await writer.decide(decision)

    async def _checked_answer(
        self, found: Located, record: CallResolved, given: Sequence[Plugin]
    ) -> CallResolved:
        """An approval that a tool can run, or a result that has passed the `call` hooks."""
        history, options = self._writer.history, self._last_options()
        plugins = self._plugins_with(options.plugins_with(given), self._writer)
        tools = TurnTools(self.tools, plugins, options.stored.tools).current().by_name
        wait, approval = found.entry.wait, found.entry.approval
        assert wait is not None
        if record.result is None:
            if not found.inside or wait.external or record.call != wait.call:
                check_runnable(record.call, wait, _tool_of(tools, found))
            return record
        result = record.result
        if approval and approval.call != wait.call and result.outcome is not Outcome.DENIED:
            record = evolve(record, result=(result := with_edit_noted(found.entry, result)))
        hooks = Hooks(plugins, lambda: None).calls
        if found.inside or options.missing_guards(plugins) or not hooks:
            return record  # Its hooks may be elsewhere, so the turn will see to it.
        context = ToolContext(
            record.call,
            self.session_id,
            turn_id=history.turn.turn_id or "",
            round=history.turn.rounds,
            metadata=options.stored.metadata,
        )
        context.tool = tools.get(record.call.name)
        context.stored_states, context.provide = history.states, self.provide
        result = await screen(hooks, context, result)
        return evolve(record, result=storable_result(result, MAX_WHOLE_CHARS), screened=True)

    @trio.lowlevel.enable_ki_protection
    async def rewind(self, to: str | None = None, *, with_next_write: bool = False) -> None:
        """Drop the last turn, or else the turn with the id `to` and all later ones.

        States go back to what they were then. A turn that has been compacted away can be reached
        only with a journal from a store. `with_next_write` stores the rewind together with the
        next prompt, so that a crash cannot leave half of an edit.
        """
        require_trio()
        await trio.lowlevel.checkpoint()
        writer, history = self._writer, self._writer.history
        writer.check_free()
        if to is not None and (before := getattr(writer.journal, "before", None)):
            await writer.save()
            earlier = await before(to)
            writer.check_free()
            snapshot = earlier.rewound(len(earlier.messages), to)
            snapshot = evolve(snapshot, waited=history.waited)
        else:
            messages = history.messages
            at = last_prompt(messages) if to is None else turn_start(messages, to)
            if to is not None and at is None:
                raise ConfigError(f"the history has no turn {to!r}; see its messages' turn_id")
            snapshot = history.rewound(
                len(messages) - bool(history.calls) if at is None else at, to
            )
        writer.record(snapshot)
        writer.repairs, self._options = [], Options()
        if not with_next_write:
            await writer.save()

    @trio.lowlevel.enable_ki_protection
    async def compact(
        self,
        *,
        timeout: float | None = None,
        tool_choice: str | Tool | None = None,
        turn_id: str | None = None,
        plugins: Iterable[Plugin] = (),
        client: ApiClient | None = None,
        control: TurnControl | None = None,
    ) -> Compacted | None:
        """Have the compactor halve the history now. Returns None if nothing could go."""
        writer = self._writer
        if self.compactor is None or writer.history.calls:
            raise ConfigError("compact() needs a compactor, and a conversation with no open call")
        options = Options().updated(TurnAccount(), timeout=timeout, plugins=plugins, client=client)
        writer.check_free()
        rounds = self._prepare(options, writer, _control(turn_id, control, None), None, tool_choice)
        rounds.turn.control.finish_round()  # So that it takes no steering.

        async def settle(_: StopReason) -> None:
            try:
                await rounds.save_usage()
            finally:
                writer.attach(None)

        writer.attach(rounds.turn)
        events = (await rounds.turn.run(rounds.halve, settle)).events
        return next((each for each in events if isinstance(each, Compacted)), None)

    def _begin(
        self,
        prompt: Prompt | None,
        output_type: object,
        timeout: float | None,
        tool_choice: str | Tool | None,
        turn_id: str | None,
        metadata: Mapping[str, Any] | None,
        plugins: Iterable[Plugin],
        tools: Iterable[ToolSpec],
        client: ApiClient | None,
        control: TurnControl | None,
    ) -> tuple[Turn, Play, Settle]:
        """Check everything, and only then record the turn's start."""
        require_trio()
        self._writer.check_free()
        writer = self._writer
        if isinstance(control, AgentControl) and control.embedded:
            writer = self._writer_inside(control.caller, is_new=prompt is not None)
        history = writer.history
        account = history.to_resume() if prompt is None else TurnAccount()
        control = _control(turn_id, control, account.turn_id)
        message = None if prompt is None else user_message(prompt, control.turn_id)
        opening = history.opening(message, control.turn_id)

        is_inner = isinstance(control, AgentControl)  # Its parent gives it its plugins each time.
        options = evolve(Options() if message else self._options, stored=account.options).updated(
            account,
            output_type=output_type,
            timeout=timeout,
            plugins=plugins,
            client=client,
            metadata=metadata,
            tools=tools,
            scheduled=control.scheduled,
            stores_guards=not is_inner,
        )
        if missing := options.missing_guards([*options.plugins, *self.plugins]):
            raise ConfigError(
                f"this turn began with plugins of its own, and cannot go on without "
                f"{', '.join(missing)}; give them again, as in turn(None, plugins=[...])"
            )
        rounds = self._prepare(options, writer, control, account, tool_choice)
        if message and (check := getattr(rounds.client, "check", None)):
            check(message)

        if message and (history.calls or history.queued):  # The turn before left these open.
            may_quote = not self._may_have_call_hooks(rounds.hooks.plugins)
            writer.record(*history.closing(may_quote=may_quote, max_chars=rounds.result_chars()))
        self._writer, self._window = writer, rounds.window
        self._options = Options() if is_inner else rounds.options
        writer.attach(rounds.turn)
        changes = [*([] if message else writer.repairs), *writer.record(*opening)]
        writer.repairs = []
        if rounds.options.stored != history.turn.options:
            writer.record(evolve(rounds.options.stored))

        async def settle(reason: StopReason) -> None:
            try:
                await rounds.settle(reason)
            finally:
                writer.attach(None)
                if isinstance(writer, AgentWriter):
                    self._writer = writer.detached()

        return rounds.turn, functools.partial(rounds.play, changes), settle

    def _prepare(
        self,
        options: Options,
        writer: JournalWriter,
        control: TurnControl,
        account: TurnAccount | None = None,
        tool_choice: str | Tool | None = None,
    ) -> Rounds:
        """The parts of a turn that has used `account` so far. This changes nothing."""
        account = account or TurnAccount()
        plugins = self._plugins_with(options.plugins, writer)
        if observe := observer.get():
            plugins = observe(self, writer, plugins)
        if self.compactor is not None:
            window_size(self.compactor, options.client or self.client)
        hooks = Hooks(plugins, lambda: self.approve)
        listeners = [*hooks.listeners, *filter(None, [self.on_event])]
        turn = Turn(timeout=options.stored.timeout, on_event=listeners, control=control)
        hooks.fail = turn.fail
        turn.round, turn.usage = account.rounds, account.usage
        turn.deadline -= account.elapsed
        turn.output_type = options.type_of_answer
        turn.metadata = copy.deepcopy(options.stored.metadata)
        outer = control.caller.rounds if isinstance(control, AgentControl) else None
        window = self._window if self._window.history is writer.history else Window(writer.history)
        return Rounds(self, writer, window, turn, hooks, options, tool_choice, outer)

    def _plugins_with(self, of_turn: Sequence[Plugin], writer: JournalWriter) -> list[Plugin]:
        plugins = [*of_turn, *self.plugins]
        brought = [tool for plugin in plugins for tool in plugin.extra_tools()]
        if any(tool.defer for tool in [*self.tools, *brought]):
            from bareloop.loop.deferred import DeferredTools

            plugins.append(DeferredTools(writer.record))
        return plugins

    def _writer_inside(self, caller: CallContext, *, is_new: bool) -> AgentWriter:
        """Make this loop the inner agent of a call. A new one starts from its own history."""
        self._session_id = caller.session_id
        writer, own = AgentWriter(caller.rounds.writer, caller.call.id), self._writer.history
        if is_new and (own.messages or writer.history.messages):
            self._writer.record(*own.closing())
            writer.record(Snapshot("seeded", tuple(own.messages), states=dict(own.states)))
        return writer

    def _may_have_call_hooks(self, plugins: Sequence[Plugin]) -> bool:
        """Whether these plugins have one, or the last turn's, which a restart may have lost."""
        last = self._last_options()
        plugins = [*last.plugins, *plugins]
        return bool(last.missing_guards(plugins)) or any(overrides(p, "call") for p in plugins)

    def _last_options(self) -> Options:
        return evolve(self._options, stored=self._writer.history.turn.options)


def _control(turn_id: str | None, given: TurnControl | None, default: str | None) -> TurnControl:
    if given is not None and turn_id not in (None, given.turn_id):
        raise ConfigError("give the turn's id to its TurnControl, and leave out turn_id")
    return given or TurnControl(default if turn_id is None else turn_id)


def _tool_of(tools: Mapping[str, Tool], found: Located) -> Tool | None:
    """The tool of a call at any depth. Only making each agent on the way shows its tools."""
    for call in found.inside:
        make = tools[call.name].make_agent if call.name in tools else None
        agent = make() if make else None
        if not isinstance(agent, BareLoop):
            return None
        tools = TurnTools(agent.tools, agent.plugins, ()).current().by_name
    return tools.get(found.entry.call.name)

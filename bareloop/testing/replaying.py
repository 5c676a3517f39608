"""Running a stored conversation again, to see whether today's loop still does the same.

The records are cut into *runs*, one for each time that `turn` was called. Each run is played on a
new loop that starts from the stored history. So whatever happened between runs needs no replay of
its own: a rewind, a fork, an answer to a wait or a crash.

For each run, a `_Tape` holds what came to one agent from outside: replies, failures, summaries,
steering, results and answers. A `_Player` feeds these to that agent's loop, and compares what the
loop does with what it did then. A run that was cut short is played as far as its tape goes.
"""

import copy
import difflib
import json
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar, cast

import trio
from attrs import Factory, define, evolve

from bareloop import (
    ApiError,
    Ask,
    BareLoop,
    ConfigError,
    Emit,
    Event,
    Message,
    Outcome,
    Plugin,
    Reply,
    Request,
    Role,
    Round,
    Source,
    StopReason,
    Suspend,
    Text,
    Tool,
    ToolCall,
    ToolContext,
    ToolFinished,
    ToolResult,
    ToolSpec,
    TurnOutput,
    Usage,
    clock,
)
from bareloop.conversation import records as stored
from bareloop.conversation.history import History, fingerprint
from bareloop.conversation.records import Record
from bareloop.conversation.rules import is_prompt
from bareloop.loop.writer import JournalWriter
from bareloop.serial import from_dict
from bareloop.support import require_trio
from bareloop.testing.harness import (
    Intercepted,
    MakeLoop,
    MemoryJournal,
    observing,
    setting,
    start_on,
)

F = TypeVar("F", bound=Callable[..., Any])
_CUT_SHORT = (StopReason.CANCELLED, StopReason.ERROR, StopReason.LIMIT, StopReason.STOPPED)
_WITHDRAWN = (Outcome.INTERRUPTED, Outcome.NOT_STARTED)
_LINES_OF_A_DIFF = 40


class ReplayMismatch(AssertionError):
    """The loop did something else than the stored conversation shows. The message has a diff."""


async def replay(
    records: Iterable[Record | Mapping[str, Any]],
    loop: BareLoop | MakeLoop,
    *,
    run_tools: bool | Collection[str] = False,
    output_type: Any = None,
) -> list[TurnOutput[Any]]:
    """Play a stored conversation on today's loop, or raise the first `ReplayMismatch`.

    `records` are those of `Store.export`, or their `to_dict` forms. `loop` is a loop or a function
    from a journal to one. No client is asked, and nothing is written to your journal.

    Calls get their stored results, so that no effect is repeated. `run_tools`, True or some names,
    runs tools for real and compares their results. `output_type` is for the turns that had one.
    Returns the output of each call of `turn` that was not cut short.
    """
    require_trio()
    if not (isinstance(loop, BareLoop) or callable(loop)):
        raise ConfigError(f"replay takes a BareLoop or a function that makes one, not {loop!r}")
    names = [run_tools] if isinstance(run_tools, str) else run_tools
    setups: dict[tuple[str, int], object] = {}
    outputs, is_empty = [], True
    for run in _runs(_checked(records), setups):
        is_empty = False
        if output := await _Playback(run, setups, names).play(loop, output_type):
            outputs.append(output)
    if is_empty:
        raise ConfigError("these records hold no turn; give those of `await store.export(id)`")
    return outputs


def _checked(records: Iterable[Record | Mapping[str, Any]]) -> Iterator[Record]:
    for given in records if isinstance(records, Iterable) else [records]:
        record = from_dict(dict(given)) if isinstance(given, Mapping) else given
        if not isinstance(record, Record):
            kind = type(record).__name__
            raise ConfigError(f"replay takes the records of `await store.export(id)`, not a {kind}")
        yield record


# From records to tapes


@define
class _TapedRound:
    """What the model's half of a round brought. It lacks a `reply` if it never got one."""

    failures: deque[ApiError] = Factory(deque)
    compacted: tuple[Message, ...] | None = None
    reply: Reply | None = None
    #: What was asked: the messages, and the fingerprints of the system prompt and the tools.
    messages: tuple[Message, ...] = ()
    setup: Mapping[str, tuple[str, int]] = Factory(dict)


@define
class _TapedCall:
    """What became of a call in one run."""

    has_started: bool = False
    #: The times that its tool waited, and the answers that came while the run went on.
    waits: deque[stored.CallSuspended] = Factory(deque)
    answers: deque[stored.CallResolved | stored.WaitEnded] = Factory(deque)
    #: The states that it changed, each with its place among the records.
    states: list[tuple[int, stored.StateChanged]] = Factory(list)
    result: ToolResult | None = None
    agent: "_Tape | None" = None
    has_finished_again: bool = False


class _Tape:
    """What came to one agent in one run."""

    def __init__(self) -> None:
        self.rounds: deque[_TapedRound] = deque()
        self.calls = defaultdict[str, _TapedCall](_TapedCall)
        #: Steering, by the number of replies that came before it.
        self.steering = defaultdict[int, list[Message]](list)
        #: Whether the agent came to its answer or to a wait, and was not stopped on the way.
        self.is_whole = False
        self.played = 0
        self._replies = 0
        self._states: list[tuple[int, stored.StateChanged]] = []

    def add(self, position: int, record: Record, history: History) -> None:
        """Take a record that is about to be applied to this agent's `history`."""
        if isinstance(stored.innermost(record), stored.CallResolved | stored.WaitEnded):
            self.is_whole = False  # An agent that was waiting has more to do now.
        match record:
            case stored.AgentRecord(call_id, inner):
                call = self.calls[call_id]
                call.agent = call.agent or _Tape()
                call.agent.add(position, inner, history.agents.get(call_id) or History())
            case stored.MessageAdded(Message(Role.ASSISTANT, partial=False) as reply):
                self._add_reply(reply, history)
                self.is_whole = not reply.tool_calls and reply.stop_reason is not StopReason.PAUSE
            case stored.AnswerRefused(reply):
                self._add_reply(reply, history)
            case stored.MessageAdded(Message(source=Source.STEER) as said):
                self.steering[self._replies].append(said)
                self.is_whole = False
            case stored.AttemptFailed(ApiError() as error):
                self._open_round().failures.append(error)
            case stored.Snapshot("compacted", messages):
                self._open_round().compacted = messages
            case stored.TurnResumed():
                self.is_whole = False
            case stored.TurnClosed(stop_reason=reason):
                self.is_whole = reason not in _CUT_SHORT
                if self.is_whole and not (history.calls or history.ending):
                    self._add_reply(None, history, reason)  # A blank answer is not stored.
            case stored.StateChanged():
                self._states.append((position, record))
            case stored.CallStarted(call_id):
                self.calls[call_id].has_started = True
            case stored.CallSuspended(ToolCall(call_id)) if history.calls[call_id].start:
                self._with_states(call_id).waits.append(record)
            case stored.CallResolved(ToolCall(call_id)) if history.calls[call_id].wait:
                self.calls[call_id].answers.append(record)
            case stored.WaitEnded(call_id):
                self.calls[call_id].answers.append(record)
            case stored.CallFinished(result):
                self._with_states(result.call_id).result = result

    def _open_round(self) -> _TapedRound:
        if not self.rounds or self.rounds[-1].reply:
            self.rounds.append(_TapedRound())
        return self.rounds[-1]

    def _add_reply(
        self, message: Message | None, history: History, reason: StopReason = StopReason.END_TURN
    ) -> None:
        message, taped = message or Message(Role.ASSISTANT, ()), self._open_round()
        taped.reply = Reply(message, message.stop_reason or reason, message.usage or Usage())
        taped.messages, taped.setup = history.to_send(), dict(history.setup)
        self._replies += 1

    def _with_states(self, call_id: str) -> _TapedCall:
        """A call's states are stored right before its result or its wait."""
        self.calls[call_id].states += self._states
        self._states.clear()
        return self.calls[call_id]

    def unplayed(self) -> Iterator[str]:
        """What happened then, and has not happened now."""
        for call_id, call in self.calls.items():
            yield from call.agent.unplayed() if call.agent else ()
            if call.result and call.result.outcome not in _WITHDRAWN:
                yield from () if call.has_finished_again else [f"the result of {call_id}"]
        for taped in self.rounds:
            if taped.reply:
                yield f"the reply {_brief(taped.reply.message)!r:.200}"


@define
class _StoredRun:
    """One call of `turn`: the state that it found, the record that began it, and its tape."""

    number: int
    start: stored.Snapshot
    opening: stored.MessageAdded | stored.TurnResumed
    options: stored.TurnConfigured
    tape: _Tape = Factory(_Tape)


def _runs(records: Iterable[Record], setups: dict[tuple[str, int], object]) -> Iterator[_StoredRun]:
    """It also notes each system prompt and list of tools in `setups`, by its fingerprint."""
    history, run, prompts = History(), None, 0
    for position, record in enumerate(records):
        match record:
            case stored.MessageAdded(message) if is_prompt(message):
                yield from filter(None, [run])
                prompts += 1
                run = _StoredRun(prompts, history.snapshot(), record, stored.TurnConfigured())
            case stored.TurnResumed():
                yield from filter(None, [run])
                run = _StoredRun(prompts, history.snapshot(), record, history.turn.options)
            case stored.Snapshot("seeded" | "rewound") | stored.Forked():
                yield from filter(None, [run])
                run = None
            case stored.TurnConfigured() if run:
                run.options = record
        if isinstance(setup := stored.innermost(record), stored.SetupChanged):
            setups |= {fingerprint(each): each for each in setup.changes.values()}
        try:
            if run:
                run.tape.add(position, record, history)
            history.apply(record)
        except (ValueError, KeyError):
            raise ConfigError(
                f"record {position}, a {type(record).__name__}, does not follow from those before "
                "it; give all the records of one conversation, in order"
            ) from None
        if run and isinstance(record, stored.TurnClosed):
            yield run
            run = None
    yield from filter(None, [run])


# Playing a run


@define
class _Position:
    """Where in the tree a task is: its agent's name and tape, and the scope that stops it."""

    name: str
    tape: _Tape
    scope: trio.CancelScope = Factory(trio.CancelScope)


_position: ContextVar[_Position] = ContextVar("replayed agent")
# What a tool that is not run returns in its place.
_stand_in: ContextVar[Suspend] = ContextVar("replayed wait")


class _Playback:
    """Plays one run, and keeps the first difference that any of its agents finds."""

    def __init__(
        self,
        run: _StoredRun,
        setups: Mapping[tuple[str, int], object],
        run_tools: bool | Collection[str],
    ) -> None:
        self.setups = setups
        self._run = run
        self._run_tools = run_tools
        self._root = _Position("", run.tape)
        self._difference: str | None = None

    def runs(self, tool: Tool) -> bool:
        names = self._run_tools
        return names if isinstance(names, bool) else tool.name in names

    def differs(self, what: str) -> None:
        self._difference = self._difference or what
        self._root.scope.cancel()

    def _with_player(
        self, loop: BareLoop, writer: JournalWriter, plugins: list[Plugin]
    ) -> list[Plugin]:
        """A stored result has passed the user's hooks already, and a stored request too."""
        player = _Player(self, loop, writer)
        return [player, *plugins, _Offline(player)]

    async def play(self, source: BareLoop | MakeLoop, output_type: Any) -> TurnOutput[Any] | None:
        run, output, raised = self._run, None, None
        journal = MemoryJournal([run.start])

        def new_loop() -> BareLoop:
            return start_on(journal, copy.copy(source) if isinstance(source, BareLoop) else source)

        loop = new_loop()
        players = observing(self._with_player)
        now = setting(clock.stopped_at, run.opening.at)
        with self._root.scope, setting(_position, self._root), now, players:
            try:
                options = _options_of(run, output_type)
                output = await loop.turn(**options)
                while answers := list(_answers(History(journal.load()), run.tape)):
                    await journal.append(answers)
                    output = await new_loop().turn(None, output_type=options["output_type"])
            except Exception as error:
                raised = error
        unplayed = next(run.tape.unplayed(), None)
        if raised and (unplayed or run.tape.is_whole):
            self.differs(f"the turn now raises {raised!r}")
        elif unplayed:
            self.differs(f"the turn now stops before {unplayed}")
        if self._difference:
            raise ReplayMismatch(f"in turn {run.number}, {self._difference}") from raised
        return output if run.tape.is_whole else None


def _options_of(run: _StoredRun, output_type: Any) -> dict[str, Any]:
    """The arguments of `turn`. A timeout is left out, since the replay takes another time."""
    options, opening = run.options, run.opening
    message = opening.message if isinstance(opening, stored.MessageAdded) else None
    return {
        "prompt": message and message.parts,
        "turn_id": message and message.turn_id,
        "output_type": options.output_schema and (output_type or options.output_schema),
        "tool_choice": message and options.tool_choice.removeprefix("tool:"),
        "metadata": options.metadata,
        "tools": [ToolSpec(**each) for each in options.tools],
    }


def _answers(history: History, tape: _Tape) -> Iterator[Record]:
    """The answers that waiting calls got before the run had ended."""
    for found in history.waits():
        inner: _Tape | None = tape
        for call in found.inside:
            inner = inner and inner.calls[call.id].agent
        if inner and (answers := inner.calls[found.entry.call.id].answers):
            yield found.wrapped(answers.popleft())


class _Player(Plugin):
    """Stands between one agent's loop and the world, for one call of its `turn`."""

    inheritable = is_guard = False

    def __init__(self, playback: _Playback, loop: BareLoop, writer: JournalWriter) -> None:
        self._playback = playback
        self._writer = writer
        self._history = writer.history
        self._position = _position.get()
        self._tape = self._position.tape
        self._state_positions: dict[str, int] = {}
        # Compactions come from the tape, but the window also caps the size of a result.
        if window := loop.compactor and loop.compactor.context_window:
            cap = min(window, loop.limits.result_chars or window)
            loop.limits = evolve(loop.limits, result_chars=cap)
        loop.compactor, loop.stream_handler = None, self

    def _differs(self, what: str) -> None:
        self._playback.differs(self._position.name + what)

    async def _run_out(self, what: str) -> NoReturn:
        """The tape has ended. That is a difference, unless the agent was stopped here then."""
        if self._tape.is_whole:
            self._differs(what)
        self._position.scope.cancel()
        await trio.sleep_forever()

    # The model

    async def run(self, round: Round, /) -> Reply:
        """As the loop's handler, it retries at once, and as often as was done then."""
        while True:
            try:
                return await round.attempt()
            except ApiError:
                taped = self._tape.rounds[0]
                if not (taped.failures or taped.reply):
                    raise

    async def send(self, request: Request, emit: Emit) -> Reply:
        if request.aside:
            raise ConfigError("a hook asks the model on the side, and no such reply is stored")
        taped = self._tape.rounds[0] if self._tape.rounds else _TapedRound()
        if taped.failures:
            raise taped.failures.popleft()
        if taped.reply is None:
            last = _brief(self._history.to_send()[-1])
            await self._run_out(f"the model is now asked once more, after {last!r:.200}")
        self._tape.rounds.popleft()
        if taped.compacted is not None:
            self._writer.record(self._history.compacted(taped.compacted))
        self._compare(taped, request)
        self._tape.played += 1
        self._steer()
        return taped.reply

    def _compare(self, taped: _TapedRound, request: Request) -> None:
        where = f"the request of round {self._history.turn.rounds + 1} has"
        setup = {"system": request.system, "tools": [spec.as_json() for spec in request.tools]}
        for name, label in ("system", "another system prompt"), ("tools", "other tools"):
            # A journal from before format 3 has no setup.
            if name in taped.setup and fingerprint(setup[name]) != tuple(taped.setup[name]):
                then = self._playback.setups.get(taped.setup[name], "(not among the records)")
                if then != setup[name]:  # The order of a schema's keys does not count.
                    self._differs(f"{where} {label}:\n{_diff(then, setup[name])}")
        if (messages := self._history.to_send()) != taped.messages:
            then, now = ([_brief(m) for m in each] for each in (taped.messages, messages))
            self._differs(f"{where} other messages:\n{_diff(then, now)}")

    def _steer(self) -> None:
        """Queue the steering that came before the next reply, unless it is queued already."""
        said = self._tape.steering.pop(self._tape.played, [])
        self._writer.record(*map(stored.SteerQueued, said[len(self._history.queued) :]))

    # The tools

    async def call(
        self, call: ToolCall, context: ToolContext, run: Callable[[], Awaitable[ToolResult]]
    ) -> ToolResult:
        taped, tool = self._tape.calls[call.id], context.tool
        if taped.result and taped.result.outcome is Outcome.ERROR and not taped.has_started:
            if context.supplied is not None:
                await run()  # Only a hook that has read a refusal may reword it.
            return taped.result  # Its arguments may have been broken, and those are not stored.
        if context.supplied is not None or tool is None:
            return await run()
        was_withdrawn = taped.result is None or taped.result.outcome in _WITHDRAWN
        if not taped.has_started:
            if self._tape.is_whole or not was_withdrawn:
                self._differs(f"{call.name} ({call.id}) is now let run, and then it was not")
        elif tool.make_agent and taped.agent:
            position = _Position(f"{self._position.name}in {call.name}, ", taped.agent)
            with position.scope, setting(_position, position):
                result = await run()
                if taped.agent.is_whole and not was_withdrawn:
                    return result
        elif self._playback.runs(tool) and not tool.make_agent:
            if taped.waits or not was_withdrawn:
                return await self._run_tool(call, taped, run)
        else:
            self._restore_states(taped)
            if taped.waits:
                wait = taped.waits.popleft()
                with setting(_stand_in, Suspend(wait.question, wait.note, wait.until)):
                    return await run()
        return taped.result or ToolResult(call.id, "No result is stored.", Outcome.INTERRUPTED)

    async def _run_tool(
        self, call: ToolCall, taped: _TapedCall, run: Callable[[], Awaitable[ToolResult]]
    ) -> ToolResult:
        waited = bool(taped.waits and taped.waits.popleft())
        # An agent that the tool runs has no records here, and must not reach its provider.
        no_tape = _Position(f"{self._position.name}in {call.name}, ", _Tape())
        no_tape.tape.is_whole = True
        with setting(_position, no_tape):
            result = await run()
        if waited:
            self._differs(f"{call.name} ({call.id}) waited then, and now returns {result.text!r}")
        return result

    def _restore_states(self, taped: _TapedCall) -> None:
        for position, change in taped.states:
            if position > self._state_positions.get(change.name, -1):
                self._state_positions[change.name] = position
                self._writer.record(evolve(change))

    def wrap(self, function: F) -> F:
        if not isinstance(tool := function, Tool) or tool.function is None or tool.make_agent:
            return function

        async def wait(*args: object, **kwargs: object) -> Suspend:
            return _stand_in.get()

        return function if self._playback.runs(tool) else cast(F, evolve(tool, function=wait))

    def event(self, event: Event) -> None:
        self._steer()
        if not isinstance(event, ToolFinished) or trio.current_effective_deadline() < 0:
            return
        now, taped = event.result, self._tape.calls[event.result.call_id]
        taped.has_finished_again = True
        if taped.result is None and self._tape.is_whole:
            self._differs(f"{now.call_id} waited then, and now has the result {now.text!r:.200}")
        elif taped.result and taped.result != now and taped.result.outcome not in _WITHDRAWN:
            change = _diff(_brief(taped.result), _brief(now))
            self._differs(f"the call {now.call_id} has another result:\n{change}")


class _Offline(Plugin):
    """The innermost plugin, which lets the player answer in place of any client."""

    inheritable = is_guard = False

    def __init__(self, player: _Player) -> None:
        self._player = player

    async def model(self, request: Request, ask: Ask) -> Reply:
        return await ask(request, Intercepted(ask.client, self._player.send))


def _brief(item: Message | ToolResult) -> str:
    """A message or a result as lines to compare."""
    lines = []
    for part in item.parts:
        if isinstance(part, ToolResult):
            lines.append(_brief(part))
        else:
            lines.append(part.text if isinstance(part, Text) else repr(part))
    return f"{item.role if isinstance(item, Message) else item.outcome}: " + "\n".join(lines)


def _diff(then: object, now: object) -> str:
    old, new = (
        (each if isinstance(each, str) else json.dumps(each, indent=1)).splitlines()
        for each in (then, now)
    )
    lines = list(difflib.unified_diff(old, new, "stored", "now", lineterm="", n=2))
    return "\n".join([line[:500] for line in lines[:_LINES_OF_A_DIFF]]) or f"{then!r}\n{now!r}"

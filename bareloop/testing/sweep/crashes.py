"""The crash sweep: a scenario is run again and again, and its process dies at a later write.

Nothing is really killed. At the crash the journal stops taking writes and the turn is cancelled,
and then a loop starts on what the journal holds. The first run is left alone, and each later one
must have the same effects.

The model outlives the crash, as a provider does. A request that was cut off runs on, and when the
new loop asks the same again, it gets that reply. So a script needs no steps for the repeats.
"""

import contextlib
import functools
import inspect
import itertools
import typing
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import trio
from attrs import frozen

from bareloop import (
    ApiClient,
    Ask,
    BareLoop,
    ConfigError,
    Delta,
    Emit,
    Event,
    Journal,
    Outcome,
    PendingCall,
    Plugin,
    Prompt,
    Reply,
    Request,
    Role,
    SessionError,
    StopReason,
    ToolResult,
    ToolStarted,
    clock,
)
from bareloop.conversation.history import History
from bareloop.conversation.records import (
    AgentRecord,
    AnswerRefused,
    CallFinished,
    MessageAdded,
    Record,
    innermost,
)
from bareloop.loop.writer import JournalWriter
from bareloop.secrets import get_logger
from bareloop.support import open_plain_nursery, require_number, require_trio
from bareloop.testing.client import ScriptedClient
from bareloop.testing.harness import (
    Intercepted,
    MakeLoop,
    MemoryJournal,
    observing,
    setting,
    start_on,
)
from bareloop.testing.sweep import common
from bareloop.testing.sweep.common import Scenario
from bareloop.testing.sweep.stepper import Stepper

Moment = Literal["before", "after"]
MOMENTS: tuple[Moment, ...] = typing.get_args(Moment)
Effects = list[Any] | dict[Any, Any] | Callable[[], Iterable[Any]]
_MAX_WAITS = 1000


@frozen
class CrashReport:
    """What a `crash_sweep` that passed has tried."""

    #: How often the scenario was run.
    runs: int
    #: For each way, the writes at which it crashed.
    crashes: Mapping[Moment, tuple[int, ...]]
    #: The tools that a crash left `interrupted`, and whose effects may therefore be missing.
    interrupted: frozenset[str]


@frozen(kw_only=True)
class _CrashSweep:
    scenario: Scenario | MakeLoop
    prompt: Prompt | None
    effects: Effects | None
    answer: Callable[[PendingCall], object]
    raises: type[Exception] | None
    timeout: float
    seed: int


async def crash_sweep(
    scenario: Scenario | MakeLoop,
    prompt: Prompt | None,
    *,
    effects: Effects | None = None,
    answer: Callable[[PendingCall], object] | None = None,
    ways: Iterable[Moment] = MOMENTS,
    writes: Iterable[int] | None = None,
    raises: type[Exception] | None = None,
    timeout: float = 60,
    seed: int = 0,
) -> CrashReport:
    """Crash a turn before and after each write, resume it, and raise the first `BrokenPromise`.

    `scenario` is as for `cancel_sweep`. Or it is a function from a journal to a loop, which is
    called again at each restart. `effects` is the list or dict in which your fakes note what they
    did, which is emptied before each run, or a function that returns those and forgets them.

    `answer` is given each pending call, and returns what `resolve` takes, or None to let it wait.
    By default all is approved, and a tool that has a deadline sleeps until then, which takes no
    time. `raises`, `timeout` and `seed` are as for `cancel_sweep`.
    """
    require_trio()
    common.require_scenario(scenario)
    ways, chosen = common.checked_ways(ways, MOMENTS), common.checked_numbers("a write", writes)
    require_number("timeout", timeout, least=0.001)
    if not (effects is None or isinstance(effects, list | dict) or callable(effects)):
        raise ConfigError(f"effects is a list, a dict or a function, not {effects!r:.100}")
    if not (answer is None or callable(answer)):
        raise ConfigError("answer is a function of the pending call, such as `lambda call: True`")
    sweep = _CrashSweep(
        scenario=scenario,
        prompt=prompt,
        effects=effects,
        answer=answer or _agree,
        raises=raises,
        timeout=timeout,
        seed=seed,
    )

    usual = await _CrashRun(sweep, None, 0).check(None)
    runs, interrupted = 1, set[str]()
    crashes: dict[Moment, list[int]] = {way: [] for way in ways}
    for write in itertools.count(1) if chosen is None else chosen:
        for way in ways:
            run = await _CrashRun(sweep, way, write).check(usual)
            runs += 1
            interrupted.update(run.interrupted - usual.interrupted)
            if run.has_crashed:
                crashes[way].append(write)
        if not run.has_crashed and write >= usual.writes:  # With threads, some runs are shorter.
            break
    if not any(crashes.values()):
        raise ConfigError(f"nothing crashed: the turn makes only {usual.writes} writes")
    return CrashReport(runs, {k: tuple(v) for k, v in crashes.items()}, frozenset(interrupted))


def _agree(call: PendingCall) -> object:
    if call.kind == "external":
        return ToolResult(call.id, "Done.")
    return None if call.kind == "tool" and call.until else True


def _take(effects: Effects | None) -> list[Any]:
    if effects is None or callable(effects):
        return list(effects()) if effects else []
    taken = list(effects.values() if isinstance(effects, dict) else effects)
    effects.clear()
    return taken


def _takes_a_journal(scenario: Callable[..., object]) -> bool:
    parameters = inspect.signature(scenario).parameters.values()
    return any(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)


class _CrashRun:
    """One run of the scenario to its end, with at most one crash."""

    def __init__(self, sweep: _CrashSweep, way: Moment | None, write: int) -> None:
        self.writes = 0
        self.has_crashed = False
        self.effects: list[Any] = []
        self.ending: StopReason | None = None
        #: How many calls to each tool were interrupted.
        self.interrupted = Counter[str]()
        self._sweep = sweep
        self._way = way
        self._write = write
        self._stepper = Stepper(None, lambda: None, sweep.seed)
        self._model = _Model()
        self._everything = trio.CancelScope()
        self._has_begun = False
        self._written = ""  # What the write at the crash held.
        self._names: dict[tuple[str, ...], str] = {}  # The tool of each call, by its path.
        self._raised: Exception | None = None
        self._stuck: str | None = None

    async def check(self, usual: "_CrashRun | None") -> "_CrashRun":
        problem = None
        rerun = f"To run just this one, add: ways=[{self._way!r}], writes=[{self._write}]"
        _take(self._sweep.effects)
        # The verdict is raised outside the scenario, whose nurseries would wrap it in a group.
        with self._everything, common.noting(self._way and rerun):
            async with contextlib.AsyncExitStack() as stack:
                await self._play(*await self._open(stack))
                self.effects = self._peek()
                problem = next(self._problems(usual), None) if usual else None
                if problem or (self._raised and not self._sweep.raises):
                    self._everything.cancel()  # The scenario's own assertions would only hide it.
                    await trio.lowlevel.checkpoint()
        if usual is None:
            self._require_usual_run()
        elif problem := ("ends", self._stuck) if self._stuck else problem:
            where = f"by a crash {self._way} write {self._write} ({self._written})"
            where = where if self.has_crashed else "even without a crash"
            text = f"the promise {problem[0]!r} is broken {where}: {problem[1]}\n{rerun}"
            raise common.broken(text, problem[0], self._way, self._write) from self._raised
        return self

    def _peek(self) -> list[Any]:
        """The effects so far. A list or dict keeps them, for the scenario's own assertions."""
        effects = self._sweep.effects
        return _take(effects.copy() if isinstance(effects, list | dict) else effects)

    def _require_usual_run(self) -> None:
        if self._stuck:
            raise ConfigError(f"the scenario must end by itself, but {self._stuck}")
        common.require_usual_ending(self._raised, self._sweep.raises)
        if self._model.retried_tools and self._sweep.effects is None:
            raise ConfigError(
                f"a crash may enter {min(self._model.retried_tools)} again, and the sweep cannot "
                "see what that does; pass effects=, a list in which the tool notes each effect"
            )

    async def _open(self, stack: contextlib.AsyncExitStack) -> tuple[Journal, BareLoop | MakeLoop]:
        """What outlives a crash: the journal, and what a loop is started from."""
        scenario: Any = self._sweep.scenario
        if _takes_a_journal(scenario):
            return MemoryJournal(), scenario
        loop = await stack.enter_async_context(common.open_loop(scenario))
        writer = loop._writer  # noqa: SLF001
        await writer.save()  # A `history=` is stored only with the next write.
        return loop.journal or MemoryJournal([writer.history.snapshot()]), loop

    # Running

    async def _play(self, journal: Journal, source: BareLoop | MakeLoop) -> None:
        with common.alarm(self._sweep.timeout, self._give_up), self._stepper.installed():
            self._stepper.follow_this_task()
            async with open_plain_nursery() as self._model.nursery:
                try:
                    with setting(clock.stopped_at, clock.now()):
                        await self._run_process(journal, source)
                        if self.has_crashed:
                            await self._run_process(journal, source)
                    ending = History(journal.load()).ending
                    self.ending = ending.stop_reason if ending else None
                except Exception as error:
                    self._raised = error
                self._model.nursery.cancel_scope.cancel()

    async def _run_process(self, journal: Journal, source: BareLoop | MakeLoop) -> None:
        """From a start to the end of the turn, or to the crash."""
        mortal = _MortalJournal(journal, self)
        self._model.restart(mortal.process)
        with mortal.process, _silenced_after(mortal.process):
            try:
                await self._finish(start_on(mortal, source), mortal)
            except Exception:
                if not mortal.process.cancel_called:
                    raise

    async def _finish(self, loop: BareLoop, journal: Journal) -> None:
        async def turn(prompt: Prompt | None) -> None:
            with observing(self._model.follow):
                await loop.turn(prompt)

        if not self._has_begun:
            await turn(self._sweep.prompt)
        elif (ending := History(journal.load()).ending) and ending.error:
            raise ending.error  # The turn had failed by itself before the crash.
        elif loop.status != "idle":
            await turn(None)
        for _ in range(_MAX_WAITS):
            if not (pending := loop.pending):
                return
            answers = [(call, self._sweep.answer(call)) for call in pending]
            if given := [(call, answer) for call, answer in answers if answer is not None]:
                for call, answer in given:
                    await loop.resolve(call.id, answer)
            elif deadlines := [call.until for call in pending if call.until]:
                clock.stopped_at.set(min(deadlines))
            else:
                return
            await turn(None)
        raise ConfigError(f"the scenario must end by itself, but it waited {_MAX_WAITS:,} times")

    def _give_up(self) -> None:
        self._stuck = f"after {self._sweep.timeout:g} s it still waits for {self._stepper.waiting}"
        self._everything.cancel()
        self._stepper.break_shields()

    # What the journal tells of its writes

    def crashes(self, way: Moment, records: Sequence[Record]) -> bool:
        if self.has_crashed or (way, self.writes) != (self._way, self._write):
            return False
        self.has_crashed = True
        self._written = ", ".join(dict.fromkeys([type(innermost(r)).__name__ for r in records]))
        return True

    def note_stored(self, records: Sequence[Record]) -> None:
        self._has_begun = True
        for record in records:
            path = _path_of(record)
            match innermost(record):
                case MessageAdded(message) if message.role is Role.ASSISTANT:
                    self._model.note_stored(message.turn_id)
                    self._names |= {(*path, call.id): call.name for call in message.tool_calls}
                case AnswerRefused(correction=correction):
                    self._model.note_stored(correction.turn_id)
                case CallFinished(ToolResult(call_id, outcome=Outcome.INTERRUPTED)):
                    self.interrupted[self._names.get((*path, call_id), call_id)] += 1

    # Judging

    def _problems(self, usual: "_CrashRun") -> Iterator[tuple[str, str]]:
        if self._model.asked_again:
            yield "remembered", f"{self._model.asked_again} was stored, and was asked for again"
        # A model that is told of an interrupted call may rightly leave it, or do something else.
        may_differ = bool(self.interrupted - usual.interrupted)
        for effect in self.effects:
            now, then = self.effects.count(effect), usual.effects.count(effect)
            if now > max(then, 1):
                advice = "a tool that is entered again must act once for each context.key"
                yield "once", f"the effect {effect!r} happened {now} times, not {then}; {advice}"
        if self._raised and not isinstance(self._raised, self._sweep.raises or ()):
            yield "ends", f"the turn raised {self._raised!r}"
        if may_differ:
            return
        new = [effect for effect in self.effects if effect not in usual.effects]
        for effect in usual.effects:
            now, then = self.effects.count(effect), usual.effects.count(effect)
            if now < then:
                text = f"the effect {effect!r} happened {now} times, not {then}"
                yield "kept", text + (f", and {new[0]!r} is new" if new else "")
        if new:
            yield "once", f"the effect {new[0]!r} does not happen without a crash"
        if self.ending != usual.ending:
            yield "ends", f"the turn ended in {self.ending}, not in {usual.ending}"


@contextlib.contextmanager
def _silenced_after(crash: trio.CancelScope) -> Iterator[None]:
    """A dead process logs nothing, and this one would tell of each write that was refused."""

    def is_alive(record: object) -> bool:
        return not crash.cancel_called

    get_logger().addFilter(is_alive)
    try:
        yield
    finally:
        get_logger().removeFilter(is_alive)


def _path_of(record: Record) -> tuple[str, ...]:
    return (record.call_id, *_path_of(record.record)) if isinstance(record, AgentRecord) else ()


class _MortalJournal:
    """One process's hold on the journal. From the crash on, it stores nothing."""

    def __init__(self, real: Journal, run: _CrashRun) -> None:
        self.process = trio.CancelScope()
        self.session_id = real.session_id
        self.load = real.load
        self._real = real
        self._run = run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    async def append(self, records: Sequence[Record], /) -> None:
        self._run.writes += 1
        self._survive("before", records)
        await self._real.append(records)
        self._run.note_stored(records)
        self._survive("after", records)

    def _survive(self, way: Moment, records: Sequence[Record]) -> None:
        if self.process.cancel_called or self._run.crashes(way, records):
            self.process.cancel()
            raise SessionError("the crash sweep has stopped this process", kind="store")


# The model


class _Exchange:
    """One request, which is answered in a task of its own so that it can outlive a crash."""

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self._deltas: list[Delta] = []
        self._outcome: Reply | Exception | None = None
        self._followers = trio.lowlevel.ParkingLot()

    async def run(self, client: ApiClient, request: Request) -> None:
        with self.scope:
            try:
                self._outcome = await client.send(request, self._keep)
            except Exception as error:
                self._outcome = error
            self._followers.unpark_all()

    async def _keep(self, delta: Delta) -> None:
        self._deltas.append(delta)
        self._followers.unpark_all()

    async def follow(self, emit: Emit) -> Reply:
        """Play it from its beginning."""
        shown = 0
        while shown < len(self._deltas) or self._outcome is None:
            if shown < len(self._deltas):
                await emit(self._deltas[shown])
                shown += 1
            else:
                await self._followers.park()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


#: What a request is for: a turn's id, its round, and for one on the side also what it says.
_Purpose = tuple[str | None, int, str]


class _Model:
    """All the requests of one run, of every agent and of both processes."""

    nursery: trio.Nursery

    def __init__(self) -> None:
        self.asked_again: str | None = None
        #: The tools that were entered, may have effects, and allow a retry.
        self.retried_tools: set[str] = set()
        #: The script that each turn began with.
        self.scripts: dict[str | None, ApiClient] = {}
        self._exchanges = defaultdict[_Purpose, list[_Exchange]](list)
        self._latest: dict[str | None, _Purpose] = {}
        self._stored: set[_Purpose | None] = set()

    def follow(self, loop: BareLoop, writer: JournalWriter, plugins: list[Plugin]) -> list[Plugin]:
        return [*plugins, _Asker(self, loop, writer)]

    def restart(self, process: trio.CancelScope) -> None:
        self._process, self._attempts = process, Counter[_Purpose]()

    def note_stored(self, turn_id: str | None) -> None:
        self._stored.add(self._latest.get(turn_id))

    async def send(
        self, history: History, client: ApiClient, request: Request, emit: Emit
    ) -> Reply:
        turn_id, round = history.turn.turn_id, history.turn.rounds + 1
        purpose = turn_id, round, repr(request.messages) if request.aside else ""
        if not request.aside:
            self._latest[turn_id] = purpose
        if purpose in self._stored:
            self.asked_again = f"the reply of round {round}"
        exchanges, attempt = self._exchanges[purpose], self._attempts[purpose]
        self._attempts[purpose] += 1
        if attempt == len(exchanges):
            exchanges.append(_Exchange())
            self.nursery.start_soon(exchanges[-1].run, client, request)
        try:
            return await exchanges[attempt].follow(emit)
        finally:
            if not self._process.cancel_called:  # It has ended, or the handler gave it up.
                exchanges[attempt].scope.cancel()


class _Asker(Plugin):
    """Sends the requests of one agent's turn through the run's `_Model`."""

    inheritable = is_guard = False

    def __init__(self, model: _Model, loop: BareLoop, writer: JournalWriter) -> None:
        self._model = model
        self._loop = loop
        self._history = writer.history

    async def model(self, request: Request, ask: Ask) -> Reply:
        client = ask.client
        if client is self._loop.client and isinstance(client, ScriptedClient):
            # A script that was made anew along with its loop would start again from its first step.
            client = self._model.scripts.setdefault(self._history.turn.turn_id, client)
        send = functools.partial(self._model.send, self._history, client)
        return await ask(request, Intercepted(client, send))

    def event(self, event: Event) -> None:
        if isinstance(event, ToolStarted):
            tool = self._loop.tools.by_name.get(event.call.name)
            if tool and tool.on_crash == "retry" and tool.effect != "read" and not tool.make_agent:
                self._model.retried_tools.add(tool.name)

"""One process's try at one request. Start reading at `Job.run`.

A job may be cut off at any instant, and the next one must reach the same result. So it first asks
the journal what was already done, and then does one of these:

- It gives the ending that the journal already has.
- It holds a prompt that is to wait behind pending calls.
- It closes a turn that was cancelled, or in which too many processes have died.
- It makes a loop and runs the turn, until that ends, must be put aside or is handed over.

No cancel is lost, whenever it comes. Whoever cancels records that first, and then sends it through
the store. A job makes itself reachable through the store first, and then reads its request. So at
least one of them sees the other.

A job leaves `notes` with its engine before it works, and again when it stops early. The first name
its process and the second do not, so a job that finds another process's name knows that it died.
"""

import inspect
import os
import random
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import trio
from attrs import evolve

from bareloop import clock
from bareloop.conversation.history import History
from bareloop.conversation.messages import Message, StopReason, Usage
from bareloop.conversation.records import (
    CallSuspended,
    Record,
    Snapshot,
    UsageSpent,
    innermost,
)
from bareloop.conversation.rules import is_prompt
from bareloop.errors import ApiError, ConfigError, LoopError, SessionError, TurnCancelled
from bareloop.eventlog import EventLog, unwrap
from bareloop.events import Event, ToolFinished, TurnEnded, TurnStarted
from bareloop.loop.control import TurnControl
from bareloop.loop.core import BareLoop
from bareloop.loop.decisions import overdue
from bareloop.output import TurnOutput
from bareloop.plugins import Plugin
from bareloop.protocols import Ask, Journal, Reply, Request, ToolSpec
from bareloop.runner.engine import InLine
from bareloop.runner.regenerate import standing_for, undo_if_unanswered
from bareloop.runner.requests import (
    Cancel,
    Ending,
    Resolution,
    TurnRequest,
    continues,
    decode_answer,
    encode_ending,
    last_event,
    no_longer_waits,
    wake_request,
)
from bareloop.runner.stored import WITHDRAWN, StoredTurn, close_turn, has_run, last_turn
from bareloop.secrets import get_logger
from bareloop.serial import from_dict
from bareloop.stores.rows import Damaged
from bareloop.stores.store import Store
from bareloop.tools.answers import answer_schema, schema_to_store

logger = get_logger("bareloop.runner")

#: Makes the loop for one turn, as `BareLoop(..., journal=journal)`. It may be async.
MakeLoop = Callable[[Journal], BareLoop | Awaitable[BareLoop]]
Notes = dict[str, Any]

_SUSPECT_AFTER, _FAIL_AFTER = 2, 4  # Deaths with no call finished between them.
_LONGEST_APART = 300  # Seconds for which one suspect may hold up the next.
_MAKE_LOOP_TRIES = 16  # For a prompt. With their pauses, they take about two minutes.
_LONGEST_MAKE_LOOP_PAUSE, _LONGEST_API_PAUSE = 30, 300
_FAILED = "the turn %r of %r failed"


class Briefing(NamedTuple):
    """What an engine knows of a request. `notes` are empty until a job has begun it."""

    request: TurnRequest
    cancel: Cancel | None
    notes: Notes
    line: Sequence[InLine]


class Postponed(NamedTuple):
    """A request needs another job: at once, not before `until`, or when it is no longer `held`."""

    notes: Notes
    until: float | None = None
    held: bool = False

    @property
    def begun(self) -> bool:
        return bool(self.notes)


class Job(Plugin):
    """Takes a request from wherever its journal leaves it to its `Ending`, or postpones it.

    A turn whose `ApiError` is retryable is put aside until it has failed for `retry_for` seconds.
    `output_types` gives the type that was given with a turn id, if this process knows it.
    """

    inheritable = is_guard = False

    # These are set as `run` gets to them.
    _journal: "_WatchedJournal"
    _request: TurnRequest
    _line: Sequence[InLine]
    _stored: StoredTurn
    _is_retry: bool
    _failing: Sequence[float] | None  # Since when `make_loop` has failed, and how often.

    def __init__(
        self,
        store: Store,
        make_loop: MakeLoop,
        turn_id: str,
        *,
        retry_for: float = 0,
        output_types: Callable[[str | None], Any] = lambda turn_id: None,
        plugins: Sequence[Plugin] = (),
    ) -> None:
        self.control = _JobControl(turn_id)
        self.control.outlasts_outages = retry_for > 0
        #: The part's events, stored ones first. The engine adds the last, with `announce`.
        self.log = EventLog()
        #: What to leave for the next job.
        self.notes: Notes = {}
        #: The records that the store last refused, and where they belong. If an engine hands them
        #: to the next job, a reply that was paid for is not asked for again.
        self.unsaved: tuple[int, Sequence[Record]] | None = None
        self._store = store
        self._make_loop = make_loop
        self._retry_for = retry_for
        self._output_types = output_types
        self._plugins = plugins
        self._preparing = trio.CancelScope()
        self._leaving = self._asking = False
        self._last: Event | None = None
        self._has_progressed = trio.Event()

    async def run(
        self,
        journal: Journal,
        read: Callable[[], Awaitable[Briefing | None]],
        begin: Callable[[Notes], Awaitable[bool]],
    ) -> Ending | Postponed:
        """A `SessionError` means that the store failed, and to try again with a new job.

        `begin` keeps notes durably. It gives False, and `read` None, if the request must not run.
        """
        self._journal = watched = _WatchedJournal(journal, self)
        watched.attach(self.control)
        try:
            with self._preparing:
                position, unsaved = self.unsaved or (None, ())
                await journal.append(())  # From here on, a cancel can reach the control.
                if (briefing := await read()) is not None:
                    if position == watched.position and briefing.cancel is None:
                        await watched.append(unsaved)
                    self.unsaved = None
                    outcome = await self._decide(briefing, begin)
                    if "rewind_to" in briefing.request and not isinstance(outcome, Postponed):
                        await undo_if_unanswered(self._store.reader, journal, self.control.turn_id)
                    return outcome
            return Postponed(self.notes)
        finally:
            self.control.end(StopReason.STOPPED)  # So that a later cancel knows it came too late.
            self._has_progressed.set()
            watched.attach(None)

    def hand_over(self, *, drop_reply: bool = False, drop_tools: bool = False) -> None:
        """Leave the turn unfinished, by default when this round is done."""
        self._leaving = True
        if not self.control.started:
            self._preparing.cancel()
        elif drop_tools or (drop_reply and self._asking):
            self.control.fail(_HandedOver())

    def announce(self, ending: Ending) -> None:
        """Give the watchers the last event, once the engine has kept the ending."""
        turn_id = self.control.turn_id
        self.event(TurnStarted(turn_id=turn_id))
        assert self._last is not None
        self.log.append(evolve(last_event(ending, turn_id), round=self._last.round))

    # As the turn's outermost plugin

    async def model(self, request: Request, ask: Ask) -> Reply:
        if self._leaving:
            raise _HandedOver
        self._asking = True
        try:
            return await ask(request)
        finally:
            self._asking = False

    def event(self, event: Event) -> None:
        kind = type(event)
        if kind is TurnStarted and self._last is not None:
            return
        self._last = event
        if kind is not TurnEnded:
            self.log.append(event)
        if not self._has_progressed.is_set() and self.notes.get("deaths"):
            inner = unwrap(event)[1]
            if isinstance(inner, ToolFinished) and has_run(inner.result.outcome):
                self._has_progressed.set()

    # What to do

    async def _decide(
        self, briefing: Briefing, begin: Callable[[Notes], Awaitable[bool]]
    ) -> Ending | Postponed:
        request, journal = briefing.request, self._journal
        self._request, self._line, self.notes = request, briefing.line, briefing.notes
        if briefing.cancel is not None:
            self.control.cancel(briefing.cancel["reason"])
        self._stored = stored = StoredTurn(
            self._store, journal.session_id, self.control.turn_id, request.get("position", 0)
        )
        if journal.position != request.get("position"):
            await self._catch_up()
        is_to_withdraw = self.control.stopping and not (stored.is_over or stored.left_behind)
        if stored.ending and self._next_try() is None and not is_to_withdraw:
            return self._with_deadline(stored.as_ending())
        is_new = not (stored.began or self.notes or self.control.stopping)
        if is_new and (postponed := await self._give_way()):
            return postponed

        has_died = self.notes.get("process", _this_process().name) != _this_process().name
        deaths = self.notes.get("deaths", 0) + has_died
        if stored.finished_calls != self.notes.get("calls"):
            deaths = 0
        if deaths >= _FAIL_AFTER:
            self.control.fail(_blame(deaths, last_turn(journal.load())))
        if deaths >= _SUSPECT_AFTER:
            with self.control.waiting():
                await _this_process().wait_to_run_apart(self._has_progressed)
        notes: Notes = {"deaths": deaths, "calls": stored.finished_calls}
        self._failing = self.notes.get("failing")
        with trio.CancelScope(shield=True):  # Or a hand-over could be taken for a death.
            if not await begin(notes | {"process": _this_process().name}):
                return Postponed({})
            self._is_retry, self.notes = bool(self.notes), notes

        outcome = None if self.control.stopping else await self._attempt(has_died)
        # If no loop ran, nothing has acted on a cancel that came meanwhile.
        if self.control.stopping and not self.control.started:
            return await self._close()
        assert outcome is not None
        return outcome if isinstance(outcome, Postponed) else self._with_deadline(outcome)

    async def _give_way(self) -> Postponed | None:
        """Hold a prompt behind pending calls, or withdraw them for the prompts that are held."""
        request, journal = self._request, self._journal
        if request["prompt"] is None and "rewind_to" not in request:
            return None
        if not (history := last_turn(journal.load())).pending:
            return None
        if _waits_behind(request, history, journal.load(), journal.position):
            return Postponed({}, held=True)
        is_reply = "rewind_to" in request or "answers" in request
        if is_reply or not any(each.state == "held" for each in self._line):
            return None
        await close_turn(journal, history.turn.turn_id, TurnCancelled(WITHDRAWN), self._answers())
        return Postponed({})

    async def _close(self) -> Ending:
        """End a turn that was stopped before it had a loop."""
        error, stored = self.control.ending.error, self._stored
        self._journal.load()  # This raises if what stopped it was the loss of the conversation.
        assert isinstance(error, LoopError)
        if not isinstance(error, TurnCancelled):
            logger.error(_FAILED + ": %s", self.control.turn_id, self._journal.session_id, error)
        history = last_turn(self._journal.load())
        if not stored.left_behind and (stored.began or (history.calls and self._is_for(history))):
            await close_turn(self._journal, self.control.turn_id, error, self._answers())
            await self._catch_up()
        return stored.as_ending(error) if stored.began else encode_ending(None, error)

    async def _attempt(self, has_died: bool) -> Ending | Postponed | None:
        """Run the turn, and judge what it raises. None if it was stopped before it had a loop."""
        ids, stored = (self.control.turn_id, self._journal.session_id), self._stored
        if stored.left_behind:
            message = (
                "the turn was left unfinished, and its conversation has gone on without it; "
                "submit the prompt again, with a new turn_id"
            )
            return encode_ending(None, SessionError(message, kind="busy"))
        if has_died and stored.began and (stored.history.agents or not stored.history.calls):
            await self._journal.append([UsageSpent(Usage(complete=False))])  # A reply was lost.
        try:
            is_wake = "wake" in self._request and not stored.began
            if is_wake and (in_vain := await self._end_overdue_waits()):
                return in_vain
            if isinstance(loop := await self._new_loop(), Postponed | None):
                return loop
            return await self._play(loop)
        except _HandedOver:
            return Postponed(self.notes)
        except LoopError as error:
            if isinstance(error, Damaged):
                raise
            if self.unsaved is not None:
                raise SessionError(f"the turn could not be stored: {error}", kind="store") from None
            self._journal.load()  # This raises if the conversation was lost.
            if isinstance(error, SessionError) and (postponed := self._try_later(error)):
                return postponed
            if isinstance(error, ApiError) and self._retry_for and self.control.started:
                await stored.catch_up()
                if (until := self._next_try()) is not None:
                    logger.warning("the turn %r of %r is put aside: %s", *ids, error)
                    return Postponed(self.notes, until)
            if not isinstance(error, TurnCancelled):  # Nobody may be waiting to be told.
                logger.warning(_FAILED + ": %s", *ids, error)
            return encode_ending(error.output and self._with_text(error.output), error)
        except (Exception, SystemExit) as error:
            logger.exception(_FAILED, *ids)  # Its text may hold anything, so it is not stored.
            message = f"the turn's code raised {type(error).__name__}; see the log of its process"
            return encode_ending(None, LoopError(message))

    # Running the turn

    async def _new_loop(self) -> BareLoop | Postponed | None:
        loop = None
        try:
            with self.control.waiting():
                made = self._make_loop(self._journal)
                loop = await made if inspect.isawaitable(made) else made
            if self.control.stopping:
                return None
        except (Exception, SystemExit) as error:
            is_mistake = isinstance(error, ConfigError) and not continues(self._request)
            if is_mistake or (postponed := self._try_later(error)) is None:
                raise
            return postponed
        if not isinstance(loop, BareLoop) or loop.session_id != self._journal.session_id:
            raise ConfigError(
                "make_loop, which a worker's factory must yield, is a function that takes a "
                "journal, and returns BareLoop(..., journal=journal)"
            )
        return loop

    async def _play(self, loop: BareLoop) -> Ending:
        request, stored, prompt = self._request, self._stored, None
        options: dict[str, Any] = {}
        # The journal keeps a turn's options, unless a release that wrote no position began it.
        if not stored.began or "position" not in request:
            options = _options(request)
        if stored.began:
            options.pop("tool_choice", None)
        else:
            await self._store_answers(loop)
            prompt = await self._prompt(loop, options)
        if output_type := self._known_type(options.get("output_type"), is_new=prompt is not None):
            options["output_type"] = output_type
        if "at" in request:
            self.control.scheduled = datetime.fromtimestamp(request["at"], UTC)
        await trio.lowlevel.checkpoint_if_cancelled()  # From here on, `control` stops it.
        output = await loop.turn(
            prompt.parts if prompt else None,  # type: ignore[arg-type]
            plugins=[self, *self._plugins],
            control=self.control,
            **options,
        )
        return encode_ending(self._with_text(output))

    def _known_type(self, schema: object, *, is_new: bool) -> Any:
        """The type behind the turn's schema, whose validators can then send an answer back."""
        turn_ids: list[str | None] = [self.control.turn_id]
        if not is_new:
            turn = last_turn(self._journal.load()).turn
            turn_ids.append(turn.turn_id)
            schema = schema or turn.options.output_schema
        known = (each for each in map(self._output_types, turn_ids) if each is not None)
        return next((t for t in known if schema in (answer_schema(t), schema_to_store(t))), None)

    async def _store_answers(self, loop: BareLoop) -> None:
        async def store(given: Resolution) -> bool:
            if not history.find_wait(given["call_id"]):
                return False
            at = datetime.fromtimestamp(given["given_at"], UTC) if "given_at" in given else None
            answer, by = decode_answer(given), given.get("by")
            return await loop.resolve(
                given["call_id"], answer, by=by, given_at=at, plugins=self._plugins
            )

        if "answers" not in self._request and "resolution" not in self._request:
            return
        history = last_turn(self._journal.load())
        for each in self._request.get("answers", ()):
            await store(each)
        # A request that was ahead in line may have withdrawn the call, or rewound it. But an
        # earlier job of this one may also have stored the answer, and then have been cut off.
        if (own := self._request.get("resolution")) and not (
            history.calls and self._is_for(history) and (await store(own) or self._is_retry)
        ):
            raise no_longer_waits(own["call_id"])

    async def _prompt(self, loop: BareLoop, options: dict[str, Any]) -> Message | None:
        """For an edit, this also rewinds the loop. Nothing is stored until the prompt is.

        A prompt that is asked again keeps its metadata, which this adds to the `options`.
        """
        request = self._request
        prompt: Message | None = from_dict(request["prompt"]) if request["prompt"] else None
        if (to := request.get("rewind_to")) is None:
            return prompt
        if prompt is None:
            past = await self._store.reader.turn(loop.session_id, to)
            if past is None or past.turn_id != to or not is_prompt(prompt := past.prompt):
                raise ConfigError(f"there is no turn {to!r} with a prompt to ask again")
            options["metadata"] = past.options.metadata | (options["metadata"] or {})
        match self._journal.load():
            case [Snapshot("rewound", before=before)] if before == to and "position" not in request:
                pass  # An earlier release stored the rewind apart, and was cut off after it.
            case _:
                to = await standing_for(self._store.reader, loop.session_id, to)
                await loop.rewind(to, with_next_write=True)
        return prompt

    # Trying again later

    def _try_later(self, error: BaseException) -> Postponed | None:
        """For a failure beside the turn, such as that of a service which `make_loop` needs."""
        now = clock.now().timestamp()
        since, tries = self._failing or (now, 0)
        is_spent = tries >= _MAKE_LOOP_TRIES and now - since >= self._retry_for
        if is_spent and not continues(self._request):
            return None
        if not tries:
            message = "the turn %r of %r will be tried again"
            logger.warning(message, self.control.turn_id, self._journal.session_id, exc_info=error)
        pause = min(0.1 * 1.5 ** min(tries, 20), _LONGEST_MAKE_LOOP_PAUSE)
        return Postponed(self.notes | {"failing": [since, tries + 1]}, now + pause)

    def _next_try(self) -> float | None:
        """When to go on after the `ApiError` that the journal ends in, or None for never."""
        ending, failures = self._stored.ending, self._stored.failures
        if not ending or not isinstance(error := ending.error, ApiError) or not error.retryable:
            return None
        limit, failed = failures[0].timestamp() + self._retry_for, failures[-1].timestamp()
        earliest = failed + (error.retry_after or 0)
        if self._stored.left_behind or failed >= limit or earliest > limit:
            return None
        pause = min(2 ** min(len(failures) - 1, 20), _LONGEST_API_PAUSE) * random.uniform(0.5, 1)
        return max(earliest, min(failed + pause, limit))

    async def _end_overdue_waits(self) -> Ending | Postponed | None:
        """What a wake is for. It gives None if the turn is to go on."""
        journal, turn_id = self._journal, self.control.turn_id
        history = last_turn(journal.load())
        if _is_due(history):
            # An answer that is still in line was given in time, so it counts.
            await journal.append(overdue(history, {given["call_id"] for given in self._answers()}))
            return None
        if history.deadline and wake_request("", journal.position)["turn_id"] == turn_id:
            return Postponed(self.notes, history.deadline.timestamp())  # Another clock is ahead.
        if self._is_retry and history.calls:  # An earlier job has ended them.
            return None
        return encode_ending(TurnOutput(text="", stop_reason=StopReason.STOPPED, usage=Usage()))

    # Small things

    async def _catch_up(self) -> None:
        for event in await self._stored.catch_up():
            self.event(event)

    def _is_for(self, history: History) -> bool:
        """Whether this request is a later part of the journal's last turn."""
        if "resolution" in self._request:
            asked_in = self._request["resolution"]["asked_in"]
            return asked_in in (history.turn.turn_id, history.messages[-1].turn_id)
        return "wake" in self._request and (self._is_retry or _is_due(history))

    def _answers(self) -> list[Resolution]:
        requests = [self._request, *[each.outline for each in self._line]]
        return [each["resolution"] for each in requests if "resolution" in each]

    def _with_text(self, output: TurnOutput[Any]) -> TurnOutput[Any]:
        return output if output.text else evolve(output, text=self._stored.text)

    def _with_deadline(self, ending: Ending) -> Ending:
        if ending["stop_reason"] == StopReason.SUSPENDED and (
            deadline := last_turn(self._journal.load()).deadline
        ):
            ending["deadline"], ending["position"] = deadline.timestamp(), self._journal.position
        return ending


def _is_due(history: History) -> bool:
    return history.deadline is not None and history.deadline <= clock.now()


def _waits_behind(
    request: TurnRequest, history: History, live: Sequence[Record], position: int
) -> bool:
    if "behind" in request or "at" in request:
        return request.get("behind", True)
    if "rewind_to" in request or "answers" in request:
        return False
    if any(each.kind == "tool" and each.question is None for each in history.pending):
        return True
    # Nobody means to withdraw a call that began to wait after they had sent their prompt.
    newer = live[max(len(live) - position + request.get("position", 0), 0) :]
    return any(isinstance(innermost(each), CallSuspended | Snapshot) for each in newer)


def _options(request: TurnRequest) -> dict[str, Any]:
    return {
        "output_type": request.get("output_schema"),
        "timeout": request.get("timeout"),
        "tool_choice": request.get("tool_choice"),
        "metadata": request.get("metadata"),
        "tools": [ToolSpec(**spec) for spec in request.get("tools", ())],
    }


def _blame(deaths: int, history: History) -> SessionError:
    running = {each.entry.call.name for each in history.open_calls() if each.entry.start}
    when = f"it ran {', '.join(sorted(running))}" if running else "none of its tools was running"
    return SessionError(
        f"{deaths} processes died in this turn, with no call finished between them, and the last "
        f"while {when}; look for what exits, crashes or runs out of memory there",
        kind="process",
    )


class _WatchedJournal:
    """A store's journal, which leaves with its job the records that it could not store."""

    def __init__(self, journal: Any, job: Job) -> None:
        self._journal = journal
        self._job = job

    def __getattr__(self, name: str) -> Any:
        return getattr(self._journal, name)

    def __repr__(self) -> str:
        return repr(self._journal)

    async def append(self, records: Sequence[Record], /) -> None:
        self._job.unsaved = self._journal.position, records
        await self._journal.append(records)
        self._job.unsaved = None


class _JobControl(TurnControl):
    """It also stops what a job waits for before it has a loop, such as a slow `make_loop`."""

    def __init__(self, turn_id: str) -> None:
        super().__init__(turn_id, hands_over=True)
        self.acts_on_deadlines = False  # A wake does, since it can see the answers in line.
        self._waiting = trio.CancelScope()

    def waiting(self) -> trio.CancelScope:
        self._waiting = trio.CancelScope()
        if self.stopping:
            self._waiting.cancel()
        return self._waiting

    def fail(self, error: Exception) -> bool:
        if not self.started:  # Until then, only the turn's own thread can reach it.
            self._waiting.cancel()
        return super().fail(error)


class _HandedOver(SessionError):
    def __init__(self) -> None:
        super().__init__("the turn was handed over", kind="process")


class _Process:
    """What all the jobs of a process share."""

    def __init__(self) -> None:
        self.name = os.urandom(8).hex()
        self._next_suspect = trio.Lock()
        self._suspect_is_done: trio.Event | None = None

    async def wait_to_run_apart(self, is_done: trio.Event) -> None:
        """A death counts against every turn that runs, so only one suspect runs at a time."""
        async with self._next_suspect:
            if self._suspect_is_done is not None:
                with trio.move_on_after(_LONGEST_APART):
                    await self._suspect_is_done.wait()
            self._suspect_is_done = is_done


_process = trio.lowlevel.RunVar[_Process | None]("bareloop process", default=None)


def _this_process() -> _Process:
    if (process := _process.get()) is None:
        _process.set(process := _Process())
    return process

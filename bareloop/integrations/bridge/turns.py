"""A turn as a job, and what the asyncio and sync wrappers of a session have in common."""

import contextlib
import inspect
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, TypedDict

import trio

from bareloop import (
    ApiClient,
    Approve,
    BareLoop,
    Compactor,
    ConfigError,
    Event,
    EventStream,
    Journal,
    Limits,
    Message,
    PendingCall,
    Plugin,
    RoundHandler,
    Session,
    Status,
    Tool,
    ToolSpec,
    TurnControl,
    TurnOutput,
)
from bareloop.adapters import caller_plugins
from bareloop.integrations.bridge.callers import Caller
from bareloop.integrations.bridge.thread import TrioJob, TrioThread
from bareloop.output import T
from bareloop.tools.toolset import ToolSet

BUFFERED_EVENTS = 256


class CompactKeywords(TypedDict, total=False):
    turn_id: str | None
    plugins: Iterable[Plugin]
    client: ApiClient | None
    control: TurnControl | None


class TurnKeywords(CompactKeywords, total=False):
    """Those of `BareLoop.turn`, which other sessions may lack."""

    tool_choice: str | Tool | None
    metadata: Mapping[str, Any] | None
    tools: Iterable[ToolSpec]


class ResolveKeywords(TypedDict, total=False):
    by: str | None
    given_at: datetime | None
    plugins: Iterable[Plugin]


def with_placement(session: Session, options: dict[str, Any]) -> dict[str, Any]:
    if isinstance(session, BareLoop) and (plugins := caller_plugins.get()):
        return options | {"plugins": [*plugins, *options.get("plugins", ())]}
    return options


class TurnJob(TrioJob):
    """Runs a turn. If it is `streamed`, its events go to a buffer that another thread reads."""

    def __init__(
        self, thread: TrioThread, session: Session, prompt: Any, options: Any, *, streamed: bool
    ) -> None:
        super().__init__(thread, lambda: self._play(session, prompt, options))
        self.events: EventStream[Any] | None = None
        #: The reader has been told how the turn ended.
        self.concluded = False
        self._streamed = streamed
        self._unread = deque[Event]()
        self._reads = 0
        self._capacity: float = BUFFERED_EVENTS
        self._room = trio.lowlevel.ParkingLot()
        self._reading = trio.CancelScope()
        self._on_start = deque[Callable[[EventStream[Any]], object]]()

    # On the trio thread

    async def _play(self, session: Session, prompt: Any, options: Any) -> TurnOutput[Any]:
        async with session.turn_stream(prompt, **with_placement(session, options)) as events:
            self.events = events
            self._catch_up()
            self.notify()
            if not self._streamed:
                return await events.collect()
            with self._reading:
                await self._pump(events)
        return events.output

    async def _pump(self, events: EventStream[Any]) -> None:
        unread = self._unread
        async for event in events:
            unread.append(event)
            if len(unread) == 1:
                self.thread.waker.notify_soon(self)
            while len(unread) >= self._capacity:
                await self._room.park()

    def _unblock(self) -> None:
        self._capacity = math.inf
        self._room.unpark_all()

    def shut_down(self) -> None:
        if self.events is None:
            super().shut_down()
        else:
            self.events.cancel("the bridge was closed")
            self._unblock()

    # On any thread

    def has_started(self) -> bool:
        return self.events is not None

    def once_started(self, action: Callable[[EventStream[Any]], object]) -> None:
        self._on_start.append(action)
        self._catch_up()

    def _catch_up(self) -> None:
        with contextlib.suppress(IndexError):
            while self.events is not None:
                self._on_start.popleft()(self.events)

    def leave(self) -> None:
        self.thread.soon(self._reading.cancel)

    async def read(self, caller: Caller) -> Event | None:
        """The next event, or None after the last."""
        assert self.events is not None
        unread = self._unread
        self._reads += 1
        if not self._reads % BUFFERED_EVENTS:  # With another thread filling it, it may never empty.
            await caller.let_others_run()
        while not (unread or self.done):
            await caller.wait(self, lambda: unread)
        if self.events.cancelled:
            self.thread.soon(self._unblock)
            await caller.wait(self)
            unread.clear()
        if not unread:
            self.concluded = True
            self.result()
            return None
        event = unread.popleft()
        if len(unread) == BUFFERED_EVENTS // 2:
            self.thread.soon(self._room.unpark_all)
        return event


class EventsBase(Generic[T]):
    """What the asyncio and the sync reader of a turn have in common."""

    def __init__(self, job: TurnJob, caller: Caller) -> None:
        assert job.events is not None
        self.job = job
        self.caller = caller
        self._events = job.events

    @property
    def output(self) -> TurnOutput[T]:
        """What the turn produced, once it has ended in any way."""
        return self._events.output

    @property
    def cancelled(self) -> bool:
        return self._events.cancelled

    def cancel(self, reason: str | None = None) -> bool:
        """Cancel this turn, and never a later one. Safe from any task, thread or signal handler."""
        return self._events.cancel(reason)

    def snapshot(self) -> str:
        """The current reply's text so far."""
        return self._events.snapshot()

    def partial(self) -> Any:
        """The current reply's JSON so far."""
        return self._events.partial()


class SessionBase:
    """Attributes that are not defined here are the session's own, to read and to assign."""

    _session: Any
    _run: Callable[..., Any]
    #: Turns that were asked for and are not over, whether or not trio has got to them.
    _turns: set[TurnJob]

    def __init__(self, session: Session, run: Callable[..., Any], turns: set[TurnJob]) -> None:
        if isinstance(session, SessionBase | type) or not isinstance(session, Session):
            raise ConfigError(
                f"wrap() takes a trio Session, like BareLoop(...), not a {type(session).__name__}"
            )
        vars(self).update(_session=session, _run=run, _turns=turns)

    def _forward(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._session, name)
        if name in ("compact", "resolve"):
            return lambda *args, **given: self._run(
                lambda: value(*args, **with_placement(self._session, given))
            )
        if inspect.iscoroutinefunction(getattr(type(self._session), name, None)):
            return lambda *args, **kwargs: self._run(lambda: value(*args, **kwargs))
        return value

    def _assign(self, name: str, value: Any) -> None:
        setattr(self._session, name, value)

    # A type checker is shown what a `BareLoop` has instead, so that it notices a misspelt name.
    if not TYPE_CHECKING:
        __getattr__, __setattr__ = _forward, _assign
    else:
        client: ApiClient
        system: str | None
        stream: bool
        stream_handler: RoundHandler | None
        limits: Limits
        approve: Approve | None
        compactor: Compactor | None
        on_event: Callable[[Event], object] | None
        plugins: list[Plugin]
        provide: list[object]
        journal: Journal | None
        tools: ToolSet
        history: tuple[Message, ...]
        status: Status
        pending: tuple[PendingCall, ...]

        def state(self, cls: type[T], /) -> T:
            """A copy of the conversation's `State` of this class."""
            raise NotImplementedError

        def steer(self, text: str) -> bool:
            """Add a user message after this round."""
            raise NotImplementedError

    @property
    def session_id(self) -> str | None:
        session_id: str | None = self._session.session_id
        return session_id

    def cancel(self, reason: str | None = None) -> bool:
        """Whether this call stopped a turn. Safe from any task, thread or signal handler."""
        stopped = False
        for job in self._turns.copy():
            if job.events is not None:
                stopped |= job.events.cancel(reason)
            elif not job.done:
                job.once_started(lambda events: events.cancel(reason))
                stopped = True
        # The turn may have been started through another wrapper, or on trio.
        return stopped or (isinstance(self._session, BareLoop) and self._session.cancel(reason))

    def finish_round(self) -> None:
        """Let this round finish, tools included, and then end the turn normally."""
        finish = self._session.finish_round
        for job in self._turns.copy():
            if job.events is None:
                job.once_started(lambda _: finish())
        finish()

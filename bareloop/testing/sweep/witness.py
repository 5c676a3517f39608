"""What really happened in a tree of agents, as their clients and tools saw it, not their loops."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import trio
from attrs import define, evolve, field

from bareloop import (
    Ask,
    BareLoop,
    Compacted,
    Emit,
    Event,
    Message,
    Plugin,
    Reply,
    Request,
    Tool,
    ToolStarted,
    TurnEnded,
)
from bareloop.conversation.records import OpenCall
from bareloop.loop.writer import AgentWriter, JournalWriter
from bareloop.plugins import overrides
from bareloop.testing.harness import Intercepted
from bareloop.testing.sweep.stepper import Stepper, describe


@define(eq=False)
class Work:
    """One request, or one run of a tool's function."""

    tool: Tool | None = None
    call_id: str = ""
    state: Literal["running", "returned", "raised", "cancelled"] = "running"
    value: object = None
    ended_at: float | None = None
    was_running_at_cancel: bool = False

    def __str__(self) -> str:
        return f"the tool {self.tool.name} ({self.call_id})" if self.tool else "a request"

    @property
    def abandonable(self) -> bool:
        return self.tool is not None and not self.tool.is_async and self.tool.on_cancel != "wait"


# The call that this task, or the thread that it started, is running.
_running: "ContextVar[tuple[SeenTurn, str] | None]" = ContextVar("swept call", default=None)

# A write starts this task, which belongs to the store and goes on with others' writes.
_STORE_TASK = "bareloop store"

F = TypeVar("F", bound=Callable[..., Any])


class Witness:
    """All the turns of one run. The first is the swept one, and the others are inner agents'."""

    def __init__(self) -> None:
        self.turns: list[SeenTurn] = []
        self.cancelled_at: float | None = None
        self.started_late: list[str] = []
        self.now = trio.lowlevel.current_clock().current_time  # It also works in a thread.

    def follow(self, loop: BareLoop, writer: JournalWriter, plugins: list[Plugin]) -> list[Plugin]:
        return [*plugins, SeenTurn(self, loop, writer, plugins)]

    @property
    def root(self) -> "SeenTurn":
        return self.turns[0]

    @property
    def has_ended(self) -> bool:
        return not self.turns or any(isinstance(each, TurnEnded) for each in self.root.events)

    @property
    def work(self) -> list[Work]:
        return [work for turn in self.turns for work in turn.work]

    def note_cancel(self) -> None:
        self.cancelled_at = self.now()
        for work in self.work:
            work.was_running_at_cancel = work.state == "running"


class SeenTurn(Plugin):
    """One agent's turn. It has no `call` hook, since that would change what a cancel stores."""

    inheritable = is_guard = False

    def __init__(
        self, witness: Witness, loop: BareLoop, writer: JournalWriter, plugins: list[Plugin]
    ) -> None:
        self.loop = loop
        self.history = writer.history
        self.events: list[Event] = []
        self.work: list[Work] = []
        #: The history that the turn builds on: as it began, or as last compacted.
        self.base = tuple(self.history.messages)
        #: What the turn added, and then its history and open calls as it left them.
        self.added: list[Message] = []
        self.messages = self.base
        self.open_calls: dict[str, OpenCall] = {}
        #: A plugin may change a tool's result, withhold it, or run the tool again.
        self.calls_are_hooked = any(overrides(each, "call") for each in plugins)
        #: The calls that an inner agent worked for.
        self.delegated: set[str] = set()
        #: Where it is in the tree, for a message. It is empty for the swept turn.
        self.place = ""
        #: Whether the cancel must stop it at once. It does not reach into a shielded tool.
        self.must_stop = not witness.turns
        self._witness = witness
        self._writer = writer
        if witness.turns and (caller := _running.get()):
            outer, call_id = caller
            outer.delegated.add(call_id)
            tool = next(w.tool for w in outer.work if w.tool and w.call_id == call_id)
            self.place = f"{outer.place}in {tool.name}, "
            is_reached = isinstance(writer, AgentWriter) and tool.on_cancel != "shield"
            self.must_stop = outer.must_stop and is_reached

    async def model(self, request: Request, ask: Ask) -> Reply:
        async def send(request: Request, emit: Emit) -> Any:
            return await self._finish(self._begin(Work()), ask.client.send(request, emit))

        return await ask(request, Intercepted(ask.client, send))

    def wrap(self, function: F) -> F:
        if not isinstance(tool := function, Tool) or (real := tool.function) is None:
            return function

        def watched(*args: Any, **kwargs: Any) -> Any:
            running = _running.get()
            work = self._begin(Work(tool, running[1] if running else ""))
            with self._noting_failure(work):
                value = real(*args, **kwargs)
            if inspect.isawaitable(value):
                return self._finish(work, value)
            return self._returned(work, value)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await watched(*args, **kwargs)

        return cast(F, evolve(tool, function=awaited if tool.is_async else watched))

    def event(self, event: Event) -> None:
        if not self.events:
            self._witness.turns.append(self)
        self.events.append(event)
        if self._writer.turn is not None:
            self.added = self._writer.turn.messages
        if isinstance(event, Compacted):
            self.base = tuple(self.history.messages)
        elif isinstance(event, ToolStarted):
            _running.set((self, event.call.id))
            self._note_start(f"the tool {event.call.name}")
        elif isinstance(event, TurnEnded):
            self.messages, self.open_calls = tuple(self.history.messages), dict(self.history.calls)

    def _note_start(self, what: str) -> None:
        if self._witness.cancelled_at is not None and self.must_stop:
            self._witness.started_late.append(self.place + what)

    def _begin(self, work: Work) -> Work:
        self.work.append(work)
        # A thread races with the cancel, so for a sync tool only `ToolStarted` can tell.
        if trio.lowlevel.in_trio_task():
            self._note_start(str(work))
        return work

    @contextlib.contextmanager
    def _noting_failure(self, work: Work) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            work.state = "raised" if isinstance(error, Exception) else "cancelled"
            work.value, work.ended_at = error, self._witness.now()
            raise

    def _returned(self, work: Work, value: Any) -> Any:
        work.state, work.value, work.ended_at = "returned", value, self._witness.now()
        return value

    async def _finish(self, work: Work, rest: Awaitable[Any]) -> Any:
        with self._noting_failure(work):
            return self._returned(work, await rest)


@define
class Census:
    """Finds the tasks, threads, child processes and async generators that a turn leaves behind."""

    _stepper: Stepper
    _threads: list[threading.Thread] = field(factory=threading.enumerate)
    _children: set[str] = field(factory=lambda: _children())
    _generators: list[Any] = field(factory=list)

    @contextlib.contextmanager
    def noting_generators(self) -> Iterator[None]:
        hooks = sys.get_asyncgen_hooks()

        def first_iteration(generator: Any) -> None:
            if self._stepper.inside:
                self._generators.append(generator)
            if hooks.firstiter is not None:
                hooks.firstiter(generator)

        sys.set_asyncgen_hooks(firstiter=first_iteration)
        try:
            yield
        finally:
            sys.set_asyncgen_hooks(*hooks)

    def survivors(self) -> Iterator[str]:
        for task in self._stepper.tasks:
            if task is not trio.lowlevel.current_task() and task.name != _STORE_TASK:
                yield f"the task {describe(task)}"
        for thread in threading.enumerate():
            if self._is_stray(thread):
                yield f"the thread {thread.name!r}"
        for child in _children() - self._children:
            yield f"the child process {child}"
        for generator in self._generators:
            if generator.ag_frame is not None:
                yield f"the async generator {generator.__qualname__}"

    def _is_stray(self, thread: threading.Thread) -> bool:
        if not str(getattr(getattr(thread, "_target", None), "__module__", "")).startswith("trio."):
            return thread not in self._threads
        # Trio keeps idle threads, and names a busy one after its function and its task.
        function, _, task = thread.name.partition(" from ")
        return task in self._stepper.names - {_STORE_TASK} and function != "getaddrinfo"


def _children() -> set[str]:
    """The ids of this process's children, where the system lists them."""
    found: set[str] = set()
    for listing in Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(OSError):  # Its thread has just ended.
            found.update(listing.read_text().split())
    return found

"""What really happened in a turn, seen from its client and its tools rather than from the loop."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import trio
from attrs import define, evolve, field, frozen

from bareloop import (
    ApiClient,
    Ask,
    BareLoop,
    Compacted,
    Emit,
    Event,
    Plugin,
    Reply,
    Request,
    Tool,
    ToolStarted,
    TurnEnded,
)
from bareloop.adapters import caller_plugins
from bareloop.testing.sweep.stepper import Stepper, describe


@define(eq=False)
class Work:
    """One request, or one run of a tool's function."""

    tool: Tool | None = None
    call_id: str = ""
    state: Literal["running", "returned", "raised", "cancelled"] = "running"
    value: object = None
    ended_at: float | None = None

    def __str__(self) -> str:
        return f"the tool {self.tool.name} ({self.call_id})" if self.tool else "a request"

    @property
    def abandonable(self) -> bool:
        return self.tool is not None and not self.tool.is_async and self.tool.on_cancel != "wait"


# The id of the call that this task, or the thread that it started, is running.
_call_id: ContextVar[str] = ContextVar("swept call")

F = TypeVar("F", bound=Callable[..., Any])


class Witness(Plugin):
    """A plugin inside the loop's own, with no `call` hook to change what a cancel stores."""

    inheritable = False

    def __init__(self, loop: BareLoop) -> None:
        self.loop = loop
        self.events: list[Event] = []
        self.work: list[Work] = []
        #: The history that the turn builds on: as it began, or as last compacted.
        self.base = loop.history
        self.cancelled_at: float | None = None
        self.running_at_cancel: list[Work] = []
        self.started_late: list[str] = []
        #: A plugin may change a tool's result, withhold it, or run the tool again.
        self.calls_are_hooked = any(type(each).call is not Plugin.call for each in loop.plugins)
        self._clock = trio.lowlevel.current_clock()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        own = self.loop.plugins
        self.loop.plugins = [*own, self, *caller_plugins.get()]
        try:
            yield
        finally:
            self.loop.plugins = own

    async def model(self, request: Request, ask: Ask) -> Reply:
        return await ask(request, _Client(ask.client, self))

    def wrap(self, function: F) -> F:
        if not isinstance(tool := function, Tool) or (real := tool.function) is None:
            return function

        def watched(*args: Any, **kwargs: Any) -> Any:
            work = self.begin(Work(tool, _call_id.get()))
            with self.noting_failure(work):
                value = real(*args, **kwargs)
            if inspect.isawaitable(value):
                return self.finish(work, value)
            return self.returned(work, value)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await watched(*args, **kwargs)

        return cast(F, evolve(tool, function=awaited if tool.is_async else watched))

    @property
    def ended(self) -> bool:
        return any(isinstance(event, TurnEnded) for event in self.events)

    def note_cancel(self) -> None:
        self.cancelled_at = self._clock.current_time()
        self.running_at_cancel = [work for work in self.work if work.state == "running"]

    def event(self, event: Event) -> None:
        self.events.append(event)
        if isinstance(event, Compacted):
            self.base = self.loop.history
        if isinstance(event, ToolStarted):
            _call_id.set(event.call.id)
            if self.cancelled_at is not None:
                self.started_late.append(f"the tool {event.call.name}")

    def begin(self, work: Work) -> Work:
        self.work.append(work)
        # A thread races with the cancel, so for a sync tool only `ToolStarted` can tell.
        if self.cancelled_at is not None and trio.lowlevel.in_trio_task():
            self.started_late.append(str(work))
        return work

    @contextlib.contextmanager
    def noting_failure(self, work: Work) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            work.state = "raised" if isinstance(error, Exception) else "cancelled"
            work.value, work.ended_at = error, self._clock.current_time()
            raise

    def returned(self, work: Work, value: Any) -> Any:
        work.state, work.value, work.ended_at = "returned", value, self._clock.current_time()
        return value

    async def finish(self, work: Work, rest: Awaitable[Any]) -> Any:
        with self.noting_failure(work):
            return self.returned(work, await rest)


@frozen
class _Client:
    real: ApiClient
    witness: Witness

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    async def send(self, request: Request, emit: Emit, /) -> Reply:
        work = self.witness.begin(Work())
        reply: Reply = await self.witness.finish(work, self.real.send(request, emit))
        return reply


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
            if task is not trio.lowlevel.current_task():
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
        return task in self._stepper.names and function != "getaddrinfo"


def _children() -> set[str]:
    """The ids of this process's children, where the system lists them."""
    found: set[str] = set()
    for listing in Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(OSError):  # Its thread has just ended.
            found.update(listing.read_text().split())
    return found

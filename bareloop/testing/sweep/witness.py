"""What really happened in a turn, seen from its client and its tools rather than from the loop."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import trio
from attrs import define, evolve, field, fields, frozen

from bareloop import (
    ApiClient,
    BareLoop,
    Compacted,
    Emit,
    Event,
    Reply,
    Request,
    Summarizer,
    Tool,
    ToolContext,
    ToolStarted,
    TurnEnded,
)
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


class Witness:
    """Puts itself between a loop and the loop's client, tools and `on_event`."""

    def __init__(self, loop: BareLoop) -> None:
        self.loop = loop
        self.events: list[Event] = []
        self.work: list[Work] = []
        #: The history that the turn builds on: as it began, or as last compacted.
        self.base = loop.history
        self.cancelled_at: float | None = None
        self.running_at_cancel: list[Work] = []
        self.started_late: list[str] = []
        self._clock = trio.lowlevel.current_clock()
        self._client, self._on_event = loop.client, loop.on_event
        loop.client, loop.on_event = _Client(loop.client, self), self._see
        if isinstance(loop.compactor, Summarizer) and loop.compactor.client is not None:
            loop.compactor = evolve(loop.compactor, client=_Client(loop.compactor.client, self))
        for tool in list(loop.tools):
            same = {str(each.alias): getattr(tool, each.name) for each in fields(Tool)}
            loop.tools.remove(tool.name)
            loop.tools.add(_Tool(**same, real=tool, witness=self))

    def leave(self) -> None:
        """Stop watching the loop's requests and events."""
        if isinstance(self.loop.client, _Client):
            self.loop.client = self._client
        self.loop.on_event = self._on_event

    def watches(self, name: str) -> bool:
        """False for a tool that was added during the turn."""
        return any(isinstance(tool, _Tool) and tool.name == name for tool in self.loop.tools)

    @property
    def ended(self) -> bool:
        return any(isinstance(event, TurnEnded) for event in self.events)

    def note_cancel(self) -> None:
        self.cancelled_at = self._clock.current_time()
        self.running_at_cancel = [work for work in self.work if work.state == "running"]

    def _see(self, event: Event) -> None:
        self.events.append(event)
        if isinstance(event, Compacted):
            self.base = self.loop.history
        if isinstance(event, ToolStarted) and self.cancelled_at is not None:
            self.started_late.append(f"the tool {event.call.name}")
        if self._on_event is not None:
            self._on_event(event)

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
            work.ended_at = self._clock.current_time()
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

    async def send(self, request: Request, emit: Emit, /) -> Reply:
        work = self.witness.begin(Work())
        reply: Reply = await self.witness.finish(work, self.real.send(request, emit))
        return reply


@frozen(kw_only=True, eq=False)
class _Tool(Tool):
    real: Tool
    witness: Witness

    def bind(self, arguments: dict[str, Any], context: ToolContext) -> Callable[[], Any]:
        function, witness = self.real.bind(arguments, context), self.witness

        def watched() -> Any:
            work = witness.begin(Work(self.real, context.call.id))
            with witness.noting_failure(work):
                value = function()
            if inspect.isawaitable(value):
                return witness.finish(work, value)
            return witness.returned(work, value)

        return watched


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

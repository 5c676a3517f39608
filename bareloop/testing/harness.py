"""What the sweeps and the replay need of a loop: to see all its agents, and to start it anew."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import trio
from attrs import frozen

from bareloop import ApiClient, BareLoop, ConfigError, Emit, Journal, Plugin, Request
from bareloop.conversation.records import Record
from bareloop.loop.core import Observer, observer
from bareloop.loop.writer import JournalWriter
from bareloop.plugins import caller_plugins
from bareloop.serial import from_dict, to_dict

T = TypeVar("T")
MakeLoop = Callable[[Journal], BareLoop]


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def observing(add_plugins: Observer) -> Iterator[None]:
    """Add plugins to each turn that begins in this block, at any depth."""
    token, placements, is_first = trio.lowlevel.current_trio_token(), caller_plugins.get(), True

    def observe(loop: BareLoop, writer: JournalWriter, plugins: list[Plugin]) -> list[Plugin]:
        nonlocal is_first
        if trio.lowlevel.current_trio_token() is not token:
            return plugins  # A tool runs an agent in a thread of its own.
        # A bridge moves the user's functions to asyncio, and must see them before we wrap them.
        own = [each for each in plugins if each not in placements]
        last = [each for each in placements if is_first or each in plugins]
        is_first = False
        return [*add_plugins(loop, writer, own), *last]

    with setting(observer, observe):
        yield


@frozen
class Intercepted:
    """A client whose `send` is replaced."""

    real: ApiClient
    send: Callable[[Request, Emit], Any]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


class MemoryJournal:
    """It keeps its records as JSON text, so that nothing else outlives a restart."""

    session_id = "test"

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._lines = [json.dumps(to_dict(record)) for record in records]

    def load(self) -> Sequence[Record]:
        records: list[Any] = [from_dict(json.loads(line)) for line in self._lines]
        return records

    async def append(self, records: Sequence[Record], /) -> None:
        await trio.lowlevel.checkpoint()
        self._lines += [json.dumps(to_dict(record)) for record in records]


def start_on(journal: Journal, source: BareLoop | MakeLoop) -> BareLoop:
    """A loop that knows of its conversation only what the journal holds.

    A ready-made loop is set up again in place, so that whatever refers to it stays valid.
    """
    if not isinstance(source, BareLoop):
        loop = source(journal)
        if not isinstance(loop, BareLoop) or loop.journal is None:
            raise ConfigError(
                "a function that takes a journal must return BareLoop(..., journal=journal)"
            )
        return loop
    BareLoop.__init__(
        source,
        source.client,
        system=source.system,
        tools=source.tools,
        stream_handler=source.stream_handler,
        stream=source.stream,
        limits=source.limits,
        approve=source.approve,
        compactor=source.compactor,
        journal=journal,
        on_event=source.on_event,
        plugins=source.plugins,
        provide=source.provide,
    )
    return source

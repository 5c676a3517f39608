import contextlib
import multiprocessing
import sqlite3

import psycopg
import pytest
import trio
from attrs import evolve

from bareloop import (
    BareLoop,
    LoopError,
    Message,
    MessageAdded,
    SessionError,
    TextDelta,
    open_store,
    to_dict,
)
from bareloop.support import open_plain_nursery
from bareloop.testing import Say, ScriptedClient, Stall
from tests import postgres

# Children are forked from one process that has done the imports, so each costs milliseconds.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["tests.stores.children"])

STALLING = Say("half a", then=Stall())


def said(text):
    return MessageAdded(Message("user", text))


def texts(messages):
    return [message.text for message in messages]


def exactly(records):
    """All of each record, but for the time that the store gave it."""
    return [to_dict(evolve(record, at=None)) for record in records]


def outcomes(messages):
    return [result.outcome for message in messages for result in message.tool_results]


def refused(match, kind="store"):
    return pytest.raises(SessionError, match=match, check=lambda error: error.kind == kind)


def sql(location, statement):
    """Look into a store, or tamper with it, behind its back."""
    if str(location).startswith("postgresql://"):
        return postgres.sql(location, statement)
    with contextlib.closing(sqlite3.connect(location, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


@contextlib.contextmanager
def locked(location):
    """Another program keeps everyone from writing."""
    if str(location).startswith("postgresql://"):
        db, statement = psycopg.connect(location), "LOCK bareloop_records IN EXCLUSIVE MODE"
    else:
        db, statement = sqlite3.connect(location), "BEGIN IMMEDIATE"
    with contextlib.closing(db):
        db.execute(statement)
        yield


@contextlib.asynccontextmanager
async def open_journal(location, session_id="chat", **options):
    async with open_store(location, **options) as store, store.open(session_id) as journal:
        yield journal


async def fill(location, *records):
    async with open_journal(location) as journal:
        await journal.append(records)


async def history_of(location, session_id="chat"):
    async with open_journal(location, session_id) as journal:
        return BareLoop(ScriptedClient(), journal=journal).history


async def until(condition):
    with trio.fail_after(60):
        while not condition():  # noqa: ASYNC110 (the condition is outside this process)
            await trio.sleep(0.01)


class Running:
    """A turn in another task. `ending()` waits for its output or its error."""

    def __init__(self):
        self._ended = trio.Event()

    async def run(self, loop, prompt, turn_id, task_status):
        try:
            async with loop.turn_stream(prompt, turn_id=turn_id) as events:
                async for event in events:
                    if isinstance(event, TextDelta):
                        break
                task_status.started()
                self._result = await events.collect()
        except LoopError as error:
            self._result = error
        self._ended.set()

    async def ending(self):
        with trio.fail_after(60):
            await self._ended.wait()
        return self._result


@contextlib.asynccontextmanager
async def mid_stream(loop, prompt="go", turn_id=None):
    """The block begins at the turn's first text."""
    running = Running()
    async with open_plain_nursery() as nursery:
        await nursery.start(running.run, loop, prompt, turn_id)
        yield running
        nursery.cancel_scope.cancel()


class Network:
    """A relay to the server. A direction waits while `holds` is true of its next bytes.

    The first connection to carry the bytes `breaks_at` is closed instead.
    """

    breaks_at = None

    def __init__(self):
        self.heal()

    def heal(self):
        self.holds = lambda data: False

    async def relay(self, port, client):
        with contextlib.suppress(OSError):
            server = await trio.open_tcp_stream("127.0.0.1", port)
            async with server, trio.open_nursery() as nursery:
                nursery.start_soon(self._pump, client, server, nursery)
                nursery.start_soon(self._pump, server, client, nursery)

    async def _pump(self, source, sink, nursery):
        with contextlib.suppress(trio.BrokenResourceError):
            async for data in source:
                if self.breaks_at and self.breaks_at in data:
                    self.breaks_at = None
                    break
                await until(lambda: not self.holds(data))  # noqa: B023
                await sink.send_all(data)
        await until(lambda: not self.holds(b""))
        nursery.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def open_network(postgres, url):
    network = Network()
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    port = listeners[0].socket.getsockname()[1]
    network.url = url.replace(f":{postgres.port}/", f":{port}/")
    async with open_plain_nursery() as nursery:
        await nursery.start(
            trio.serve_listeners, lambda client: network.relay(postgres.port, client), listeners
        )
        yield network
        nursery.cancel_scope.cancel()


class Child:
    def __init__(self, process, pipe):
        self.process = process
        self.pipe = pipe

    async def hear(self):
        with trio.fail_after(60):
            await trio.lowlevel.wait_readable(self.pipe)
        return self.pipe.recv()

    def kill(self):
        """Returns what it had said that was not yet heard."""
        self.process.kill()
        self.process.join()
        rest = []
        with contextlib.suppress(EOFError, ConnectionError):
            while self.pipe.poll():
                rest.append(self.pipe.recv())
        return rest


@contextlib.contextmanager
def child(main, *arguments):
    """Run `main(pipe, *arguments)` on trio in another process."""
    ours, theirs = _processes.Pipe()
    process = _processes.Process(target=trio.run, args=(main, theirs, *arguments))
    with ours:
        with theirs:
            process.start()
        try:
            yield Child(process, ours)
        finally:
            process.kill()
            process.join()
            process.close()

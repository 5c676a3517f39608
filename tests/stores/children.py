"""What the other processes do. Each reports through its pipe."""

import contextlib
import itertools
import os
import resource
import signal
import sqlite3
import subprocess
import time

import trio

import bareloop.stores.postgres.database
import bareloop.stores.sqlite.database
import bareloop.stores.store
from bareloop import (
    BareLoop,
    LoopError,
    SessionError,
    SlidingWindow,
    TextDelta,
    ToolContext,
    ToolFinished,
    from_dict,
    open_store,
    to_dict,
    tool,
)
from bareloop.stores.committer import Committer
from bareloop.testing import Call, Say, ScriptedClient
from tests.stores import refunds
from tests.stores.helpers import STALLING, open_journal, said
from tests.stores.sample_2 import CONVERSATIONS


async def run_turn(pipe, location, where, takeover_after=30, session_id="chat"):
    """One turn that stays mid-stream or mid-tool, or freezes just before its tool."""

    @tool
    async def quick() -> str:
        return "kept"

    @tool(alone=True)
    async def slow() -> str:
        pipe.send("tool")
        await trio.sleep_forever()

    async def approve(call):
        if where == "approval" and call.name == "slow":
            pipe.send("approval")
            os.kill(os.getpid(), signal.SIGSTOP)
        return True

    def report(event):
        if isinstance(event, TextDelta):
            pipe.send("stream")

    calls = Say(Call("quick", {}), Call("slow", {}), Call("quick", {}))
    client = ScriptedClient(STALLING if where == "stream" else calls)
    async with open_journal(location, session_id, takeover_after=takeover_after) as journal:
        loop = BareLoop(
            client, tools=[quick, slow], approve=approve, journal=journal, on_event=report
        )
        try:
            await loop.turn("go")
        except LoopError as error:
            pipe.send(error)


async def work_for_ever(pipe, location, session_id):
    @tool
    async def work(context: ToolContext) -> str:
        pipe.send(("ran", context.call.id))
        await trio.sleep(0.001)
        return f"did {context.call.id} " + "." * 600

    def reply(request):
        if request.messages[-1].tool_results:
            return "done"
        return Say("on it", *(Call("work", {}, id=os.urandom(8).hex()) for _ in range(3)))

    def report(event):
        if isinstance(event, ToolFinished):
            pipe.send(("reported", event.result))

    pipe.send(("starting", None))
    async with open_journal(location, session_id) as journal:
        pipe.send(("opened", None))
        loop = BareLoop(
            ScriptedClient(default=reply),
            tools=[work],
            journal=journal,
            compactor=SlidingWindow(context_window=3000),
            on_event=report,
        )
        if loop.history and loop.history[-1].role != "assistant":
            await loop.turn(None)
        while True:
            await loop.turn("go")


async def start_together(pipe, location, session_id):
    pipe.send("ready")
    pipe.recv()
    async with open_store(location) as store:
        async with store.open(session_id) as journal:
            for n in range(10):
                await journal.append([said(f"{session_id} {n}")])
        try:
            async with store.open("wanted by all"):
                pipe.send("owner")
                await trio.sleep_forever()
        except SessionError as error:
            pipe.send(error.kind)


async def count_records(pipe, location):
    async with open_store(location) as store:
        pipe.send(len(await store.export("chat")))


async def own_and_spawn(pipe, location, how):
    async with open_journal(location):
        if how == "exec":
            pid = subprocess.Popen(["sleep", "60"], close_fds=False).pid  # noqa: ASYNC220
        elif not (pid := os.fork()):
            time.sleep(60)  # noqa: ASYNC251
            os._exit(0)
        pipe.send(pid)
        await trio.sleep_forever()


async def fill_the_disk(pipe, path):
    _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    async with open_journal(path) as journal:
        client = ScriptedClient(default="ok")
        loop = BareLoop(client, journal=journal)
        await loop.turn("small")
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, hard))
        try:
            await loop.turn("large" * 100_000)
        except SessionError as error:
            pipe.send((error, len(client.requests)))
        pipe.recv()
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
        await loop.turn(None)
    pipe.send("done")


async def share_a_full_disk(pipe, path):
    async def write(n):
        try:
            await journals[n].append([said("large" * 100_000 if n == 3 else "small")])
        except SessionError as error:
            failed[n] = "the disk is full" in str(error)

    failed = {}
    async with open_store(path) as store, contextlib.AsyncExitStack() as stack:
        journals = [await stack.enter_async_context(store.open(str(n))) for n in range(6)]
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
        async with trio.open_nursery() as nursery:
            for n in range(6):
                nursery.start_soon(write, n)
    pipe.send(failed)


async def die_in_the_upgrade(pipe, path, statements):
    def trace(statement):
        if seen or statement == "BEGIN IMMEDIATE":
            seen.append(statement)
        if len(seen) > statements and "COMMIT" not in seen[:-1]:
            pipe.send("dying")
            os.kill(os.getpid(), signal.SIGKILL)

    def connect(*arguments, **options):
        db = real(*arguments, **options)
        db.set_trace_callback(trace)
        return db

    seen, real, sqlite3.connect = [], sqlite3.connect, connect
    async with open_store(path):
        pipe.send("upgraded")


async def die_in_a_fork_or_delete(pipe, location, action, commits):
    async def change(*arguments):
        if next(count) == commits:
            pipe.send("dying")
            os.kill(os.getpid(), signal.SIGKILL)
        return await real(*arguments)

    count, real = itertools.count(), Committer.change
    async with open_store(location) as store:
        Committer.change, bareloop.stores.portions._PORTION = change, 2
        await (store.fork("chat", "copy") if action == "fork" else store.delete("chat"))
    pipe.send("done")


async def serve_refunds(pipe, location, session_id, dies_at):
    def report(*event):
        pipe.send(event)
        if next(points) == dies_at:
            pipe.send("dying")
            os.kill(os.getpid(), signal.SIGKILL)

    points = itertools.count()
    async with open_store(location) as store:
        await refunds.serve(store, session_id, report)
    pipe.send("done")


async def warm_up():
    """What is done once in a process, so that no child has to. It starts no thread."""
    for record in itertools.chain(*CONVERSATIONS.values()):
        from_dict(to_dict(record))
    client = ScriptedClient(Call("idle", {}), "done")
    await BareLoop(client, tools=[idle], compactor=SlidingWindow(context_window=3000)).turn("go")


@tool
async def idle(context: ToolContext) -> None:
    pass


trio.run(warm_up)

"""The sweep finds clients, tools and loops that break a promise, and names the right one."""

import subprocess
import sys
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import trio
from attrs import evolve

from bareloop import BareLoop, Outcome, TurnCancelled, TurnEnded, tool
from bareloop.adapters import History
from bareloop.loop import control, feed, turn, writer
from bareloop.testing import (
    BrokenPromise,
    Call,
    Say,
    ScriptedClient,
    Stall,
    cancel_sweep,
    open_fault_server,
)
from tests.testing.agent import weather


def calling(function, loop=BareLoop):
    steps = Say("Let me ", "see.", Call("work"), Call("weather", {"city": "Lima"})), "Done."
    return lambda: loop(ScriptedClient(*steps), tools=[tool(function, name="work"), weather])


async def harmless() -> str:
    await trio.sleep(1)
    return "worked"


async def caught(scenario, promise, complaint, **options):
    with pytest.raises(BrokenPromise, match=complaint) as caught:
        await cancel_sweep(scenario, "Go", **options)
    assert caught.value.promise == promise
    return caught.value


async def test_the_scenario_of_these_tests_is_sound(autojump_clock):
    assert (await cancel_sweep(calling(harmless), "Go")).runs > 50


# Prompt


async def deaf() -> None:
    with trio.CancelScope(shield=True):
        await trio.sleep(30)


async def test_a_tool_that_shields_itself_and_how_to_rerun_that(autojump_clock):
    error = await caught(calling(deaf), "prompt", "30 s after the cancel.*waited for the tool work")
    rerun = {"ways": [error.way], "checkpoints": [error.checkpoint]}
    assert f"ways=['cancel'], checkpoints=[{error.checkpoint}]" in str(error)
    assert str(await caught(calling(deaf), "prompt", "30 s", **rerun)) == str(error)
    await cancel_sweep(calling(deaf), "Go", checkpoints=[error.checkpoint - 1])


async def test_a_tool_that_never_lets_go_does_not_hang_the_sweep(autojump_clock):
    async def clings() -> None:
        try:
            await trio.sleep(1)
        except trio.Cancelled:
            with trio.CancelScope(shield=True):
                await trio.sleep_forever()

    await caught(calling(clings), "prompt", "still waits for .*'tool work' at .*catches", timeout=2)


async def test_a_client_that_leaves_its_socket_open():
    @asynccontextmanager
    async def scenario():
        async with (
            open_fault_server(Stall()) as server,
            await trio.open_tcp_stream("127.0.0.1", server.port) as stream,
        ):

            class Leaky(ScriptedClient):
                async def send(self, request, emit):
                    body = b'{"model": "m", "messages": [{"role": "user", "content": "Go"}]}'
                    head = (
                        b"POST /chat/completions HTTP/1.1\r\nhost: h\r\ncontent-length: %d\r\n\r\n"
                    )
                    await stream.send_all(head % len(body) + body)
                    await server.wait_until_stalled()
                    return await super().send(request, emit)

            yield BareLoop(Leaky("Hello"))

    await caught(scenario, "prompt", "socket is still open", patience=1)


# Contained


async def test_a_tool_that_leaves_a_task(autojump_clock):
    @asynccontextmanager
    async def scenario():
        async def spawns() -> None:
            helper = await nursery.start(helping)
            await trio.sleep(1)
            helper.cancel()  # Not in a finally.
            await trio.sleep(1)

        async def helping(task_status):
            with trio.CancelScope() as scope:
                task_status.started(scope)
                await trio.sleep_forever()

        async with trio.open_nursery() as nursery:
            yield calling(spawns)()

    assert (await caught(scenario, "contained", "the task .*helping.* outlived")).way == "cancel"


@pytest.mark.parametrize("through_trio", [False, True])
async def test_a_tool_that_leaves_a_thread(through_trio):
    release = threading.Event()

    async def abandons() -> None:
        if through_trio:
            with trio.move_on_after(0.2):
                await trio.to_thread.run_sync(release.wait, abandon_on_cancel=True)
        else:
            threading.Thread(target=release.wait).start()

    try:
        await caught(calling(abandons), "contained", "the thread .*wait.* outlived")
    finally:
        release.set()


@pytest.mark.skipif(not list(Path("/proc/self/task").glob("*/children")), reason="needs Linux")
async def test_a_tool_that_leaves_a_process():
    children = []

    async def launches() -> None:
        children.append(start())
        await trio.lowlevel.checkpoint()
        children.pop().communicate()

    def start():
        return subprocess.Popen([sys.executable, "-Sc", "open(0).read()"], stdin=subprocess.PIPE)

    try:
        await caught(calling(launches), "contained", "the child process .* outlived")
    finally:
        for child in children:
            child.communicate()


async def test_a_tool_that_leaves_a_generator():
    generators = []

    async def lines():
        yield "one"

    async def reads() -> None:
        generators.append(lines())
        async for _ in generators[-1]:
            await trio.lowlevel.checkpoint()

    await caught(calling(reads), "contained", "the async generator .*lines outlived")
    await generators[-1].aclose()


async def test_an_interrupt_that_does_not_wait(autojump_clock):
    class Hasty(BareLoop):
        async def interrupt(self):
            self.cancel()

    assert (await caught(calling(harmless, Hasty), "contained", "interrupt")).way == "interrupt"


# Valid


async def test_a_loop_that_leaves_calls_unanswered(autojump_clock, monkeypatch):
    monkeypatch.setattr(History, "closing", lambda self, **options: [])
    await caught(calling(harmless), "valid", "has 0 results")


async def test_a_client_that_a_cancel_leaves_unusable():
    class Fragile(ScriptedClient):
        busy = False

        async def send(self, request, emit):
            assert not self.busy, "still busy"
            self.busy = True
            reply = await super().send(request, emit)
            self.busy = False
            return reply

    await caught(lambda: BareLoop(Fragile("Hello")), "valid", "next request failed.*still busy")


# True


async def test_a_loop_that_drops_streamed_text(autojump_clock, monkeypatch):
    monkeypatch.setattr(turn.Turn, "live_text", "")
    await caught(calling(harmless), "true", "'Let me ' was streamed, but '' is kept")


@pytest.mark.parametrize(
    ("real", "told", "complaint"),
    [
        (Outcome.INTERRUPTED, Outcome.NOT_STARTED, "cancelled, but is recorded as not_started"),
        (Outcome.OK, Outcome.INTERRUPTED, "returned, but is recorded as interrupted"),
        (Outcome.NOT_STARTED, Outcome.INTERRUPTED, "never began, but is recorded as interrupted"),
    ],
)
async def test_a_loop_that_misreports_a_tool(autojump_clock, monkeypatch, real, told, complaint):
    honest = writer.JournalWriter.record

    def lie(self, *records):
        changes = []
        for record in records:
            if hasattr(record, "result") and record.result.outcome is real:
                record = evolve(record, result=evolve(record.result, outcome=told))
            changes += honest(self, record)
        return changes

    monkeypatch.setattr(writer.JournalWriter, "record", lie)
    await caught(calling(harmless), "true", complaint)


async def test_a_loop_that_starts_work_after_the_cancel(autojump_clock, monkeypatch):
    async def go_on_regardless(self):
        pass

    monkeypatch.setattr(control.TurnControl, "proceed", go_on_regardless)
    await caught(calling(harmless), "true", "a request started after the cancel")


async def test_a_journal_that_loses_records(autojump_clock):
    class Forgetful:
        session_id = "s"

        def load(self):
            return ()

        async def append(self, records):
            pass

    def scenario():
        return BareLoop(ScriptedClient("Hello"), journal=Forgetful())

    assert (await caught(scenario, "true", "even without a cancel: the journal")).way is None


# Plain


async def test_a_loop_that_raises_a_group(autojump_clock):
    class Grouping(BareLoop):
        async def turn(self, prompt):
            async with trio.open_nursery():
                return await super().turn(prompt)

    await caught(calling(harmless, Grouping), "plain", "raised a group", read=False)


async def test_a_loop_that_swallows_the_cancel(autojump_clock):
    class Quiet(BareLoop):
        async def turn(self, prompt):
            try:
                return await super().turn(prompt)
            except TurnCancelled as stopped:
                return stopped.output

    await caught(calling(harmless, Quiet), "plain", "nothing, not TurnCancelled", read=False)


async def test_a_client_that_turns_a_cancel_into_an_error():
    class Wrapping(ScriptedClient):
        async def send(self, request, emit):
            try:
                return await super().send(request, emit)
            except BaseException as error:
                raise OSError("the request failed") from error

    error = await caught(lambda: BareLoop(Wrapping("Hello")), "plain", "ended in error")
    assert error.way == "scope"


async def test_a_loop_that_ends_twice(autojump_clock, monkeypatch):
    publish = feed.Feed.publish

    def stutter(self, event, position=None):
        for _ in range(2 if isinstance(event, TurnEnded) and event.error else 1):
            publish(self, event, position)

    monkeypatch.setattr(feed.Feed, "publish", stutter)
    await caught(calling(harmless), "plain", "TurnEnded came 2 times")

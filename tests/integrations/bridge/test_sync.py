import asyncio
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio
import trio.lowlevel

from bareloop import BareLoop, ConfigError, TextDelta, TurnCancelled
from bareloop.integrations.bridge import open_sync_bridge
from bareloop.testing import Call, Say, ScriptedClient, Stall
from tests.integrations.bridge.helpers import Flood, block_until, bridge_threads, resource

posix = pytest.mark.skipif(os.name != "posix", reason="uses signals or fork")

PRELUDE = """
import asyncio, os, signal, threading, trio
from bareloop import *
from bareloop.integrations.bridge import *
from bareloop.testing import *
signal.signal(signal.SIGINT, signal.default_int_handler)
"""


@pytest.fixture
def bridge():
    with open_sync_bridge() as bridge:
        yield bridge
    assert not bridge_threads()


def python(program):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_turns_streams_and_resources(bridge):
    async def nap() -> str:
        await trio.lowlevel.checkpoint()
        return "on trio"

    log = []
    session = bridge.wrap(BareLoop(ScriptedClient(Call("nap"), "done"), tools=[nap]))
    assert bridge.enter(resource("a", log)) == "a"
    with pytest.raises(ValueError), bridge.open(resource("b", log)):
        raise ValueError("oops")
    assert session.turn("go").tool_results[0].text == bridge.run(nap) == "on trio"
    session.rewind()
    assert not session.history
    session.client = flood = Flood(3000)
    with session.turn_stream("go") as events:
        assert [event.text for event in events if isinstance(event, TextDelta)] == flood.pieces
        assert events.collect() is events.output
    with session.turn_stream("go") as events:
        next(events)
    assert events.output.stop_reason == "cancelled"
    bridge.close()
    assert log == ["open a", "open b", "close b after oops", "close a"]
    with pytest.raises(ConfigError, match="the bridge is closed"):
        session.turn("late")


@pytest.mark.parametrize("stop", ["cancel", "interrupt", "close"])
def test_another_thread_stops_the_turn(bridge, stop):
    client = ScriptedClient(Say("Half", then=Stall()))
    session = bridge.wrap(BareLoop(client))
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(session.turn, "go")
        block_until(lambda: client.requests)
        getattr(bridge if stop == "close" else session, stop)()
        assert isinstance(turn.exception(60), TurnCancelled)


def test_blocking_an_event_loop_is_refused(bridge):
    session = bridge.wrap(BareLoop(ScriptedClient()))

    async def main():
        for call in (lambda: session.turn("go"), session.interrupt, session.rewind):
            with pytest.raises(ConfigError, match="would block a running event loop"):
                call()

    asyncio.run(main())
    bridge.run(main)
    assert not session.history


@posix
def test_ctrl_c_stops_the_turn_and_waits_but_a_second_one_does_not():
    with python("""
        gate = threading.Event()

        async def tidy() -> None:
            try:
                print("running", flush=True)
                await trio.sleep_forever()
            finally:
                with trio.CancelScope(shield=True):
                    await trio.sleep(0.05)
                    if len(session.history) > 3:
                        print("stuck", flush=True)
                        await trio.to_thread.run_sync(gate.wait)

        with open_sync_bridge() as bridge:
            session = bridge.wrap(BareLoop(ScriptedClient(default=Call("tidy")), tools=[tidy]))
            try:
                session.turn("go")
            except KeyboardInterrupt:
                print(session.history[-1].tool_results[0].outcome, flush=True)
            try:
                with session.turn_stream("go") as events:
                    events.collect()
            except KeyboardInterrupt:
                print("left", session.history[-1].role, flush=True)
            gate.set()
    """) as child:
        try:
            for expected in ("running", "interrupted", "running", "stuck", "left assistant"):
                assert child.stdout.readline().strip() == expected
                if expected in ("running", "stuck"):
                    child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60) == ("", "") and child.returncode == 0
        finally:
            child.kill()


@posix
def test_a_forked_child_gets_an_error_and_an_open_bridge_closes_at_exit():
    with python("""
        import contextlib, warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        @contextlib.asynccontextmanager
        async def resource():
            yield
            print("closed after", session.history[-1].text)

        bridge = open_sync_bridge()
        if os.fork() == 0:
            try:
                bridge.run(trio.sleep, 0)
            except ConfigError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        bridge.enter(resource())
        session = bridge.wrap(BareLoop(ScriptedClient(Say("Half", then=Stall()))))

        def abandoned():
            with session.turn_stream("go") as events:
                yield from events

        reader = abandoned()
        next(event for event in reader if isinstance(event, TextDelta))
    """) as child:
        try:
            output, errors = child.communicate(timeout=60)
        finally:
            child.kill()
    assert "does not survive fork" in output and output.endswith("closed after Half\n")
    assert (errors, child.returncode) == ("", 0)

"""Cancelling, sharing, and the life of the engine's process."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import trio

from bareloop import (
    ApiError,
    AttemptDiscarded,
    BareLoop,
    ConfigError,
    StreamHandler,
    TextDelta,
    TurnCancelled,
)
from bareloop.integrations.local import engine, open_local
from tests.integrations.local import tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="watches processes in /proc")

ENDLESS = tiny.WINDOW - 1000


@pytest.fixture(scope="module")
def slow_model(tmp_path_factory):
    """It takes minutes to read a prompt that fills its window, or to write as much."""
    return str(tiny.save(tmp_path_factory.mktemp("slow"), tiny.model_files(30, 128)))


def engines(model):
    pids = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if path.read_bytes().endswith(f".worker\0{model}\0".encode()):
                pids.append(int(path.parent.name))
        except OSError:
            continue
    return pids


def cpu_ticks(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15]))


async def pause(seconds):
    """The engine runs in real time, whichever clock the test has."""
    await trio.to_thread.run_sync(time.sleep, seconds)


async def until(condition):
    while not condition():
        await pause(0.02)


async def first_text(events):
    async for event in events:
        if isinstance(event, TextDelta):
            return event.text


async def test_cancel_stops_generating(slow_model, mock_clock):
    async with open_local(slow_model, max_tokens=ENDLESS, temperature=0) as client:
        [pid] = engines(slow_model)
        threads = set(threading.enumerate())
        loop = BareLoop(client)
        with pytest.raises(TurnCancelled):
            async with loop.turn_stream("Go") as events:
                await first_text(events)
                loop.cancel()
                await events.collect()
        assert loop.history[-1].partial
        assert set(threading.enumerate()) <= threads

        # It goes idle long before it could have finished.
        began, before = cpu_ticks(pid), -1
        while (now := cpu_ticks(pid)) > before:
            assert now - began < 200
            before = now
            await pause(0.3)
        await until(lambda: not client._engine._process._abandoned)  # Or it would be killed later.
        async with loop.turn_stream("Again") as events:
            assert await first_text(events)
        assert engines(slow_model) == [pid]
    assert engines(slow_model) == []


async def test_a_cancelled_prompt_is_not_read_to_its_end(slow_model, monkeypatch):
    monkeypatch.setattr(engine, "_GRACE", 0.1)
    async with open_local(slow_model, max_tokens=2, temperature=0) as client:
        [pid] = engines(slow_model)
        idle = cpu_ticks(pid)
        async with BareLoop(client).turn_stream("x" * ENDLESS):
            await until(lambda: cpu_ticks(pid) > idle + 30)
        assert (await BareLoop(client).turn("Go")).usage.output_tokens == 2
        assert pid not in engines(slow_model)


async def test_loops_share_the_model(slow_model):
    async with (
        open_local(slow_model, max_tokens=ENDLESS, temperature=0) as client,
        BareLoop(client).turn_stream("One") as one,
    ):
        assert await first_text(one)
        async with BareLoop(client).turn_stream("Two") as two:
            assert await first_text(two)
        length = len(one.snapshot())
        while len(one.snapshot()) < length + 20:
            assert await first_text(one)


async def test_a_dead_engine_is_an_error_and_is_replaced(slow_model):
    async with open_local(slow_model, max_tokens=ENDLESS, temperature=0) as client:
        loop = BareLoop(client, stream_handler=StreamHandler(retries=1, backoff=0, fallback=False))
        killed = []
        with pytest.raises(ApiError, match="status -9") as caught:
            async with loop.turn_stream("Go") as events:
                fresh = True
                async for event in events:
                    if isinstance(event, AttemptDiscarded):
                        fresh = True
                    elif fresh and isinstance(event, TextDelta):
                        fresh = False
                        killed += engines(slow_model)
                        os.kill(killed[-1], signal.SIGKILL)
        assert caught.value.kind == "server"
        assert len(set(killed)) == 2


async def test_an_error_in_the_block_passes_bare_and_closes_the_client(tiny_model):
    with pytest.raises(KeyError):
        async with open_local(tiny_model) as client:
            raise KeyError
    assert engines(tiny_model) == []
    with pytest.raises(ConfigError, match="closed"):
        await BareLoop(client).turn("Go")


ORPHAN = """
import os, sys, trio
from bareloop.integrations.local import open_local
async def main():
    async with open_local(sys.argv[1]):
        os._exit(0)
trio.run(main)
"""


async def test_the_engine_does_not_outlive_its_parent(tiny_model):
    await trio.run_process([sys.executable, "-c", ORPHAN, tiny_model], stdin=subprocess.DEVNULL)
    await until(lambda: not engines(tiny_model))

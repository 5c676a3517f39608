"""Three wires against a server that we did not write, running a real model."""

import inspect
import json
import os
import subprocess
import time
import zlib
from pathlib import Path

import httpx
import pytest
import trio

from bareloop import (
    ApiError,
    BareLoop,
    TextDelta,
    ToolCallDelta,
    TurnCancelled,
    open_client,
    tool,
)
from tests.clients.live import gguf_file
from tests.clients.live.examples import CAPITALS, REPORTS
from tests.integrations.local.model import model_folder
from tests.outside import TOOLS, kept_port, program

WINDOW = 4096

pytestmark = pytest.mark.parametrize("wire", ["openai-chat", "openai-responses", "anthropic"])


def converted_model():
    version = zlib.crc32(inspect.getsource(gguf_file).encode())
    path = TOOLS / "models" / f"test-{version:08x}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        gguf_file.convert(model_folder(), draft)
        draft.replace(path)
    return path


@pytest.fixture(scope="module")
def port():
    with kept_port() as port:
        yield port


@pytest.fixture(scope="module")
def server(port, tmp_path_factory):
    command = [program("llama-server"), "--model", converted_model()]
    command += f"--host 127.0.0.1 --port {port} --ctx-size {WINDOW} --parallel 1".split()
    command += [
        "--threads",
        "1",
        "--threads-batch",
        "1",
        "--slots",
        "--jinja",
        "--chat-template-file",
    ]
    command += [Path(__file__).with_name("hermes.jinja")]
    url, log = f"http://127.0.0.1:{port}", tmp_path_factory.mktemp("llama") / "log"
    with log.open("wb") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
        try:
            while not is_up(url):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            yield url
        finally:
            process.kill()


def is_up(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


def connect(server, wire, max_tokens=40, **options):
    base_url = server if wire == "anthropic" else f"{server}/v1"
    return open_client(
        f"{wire}:test",
        base_url=base_url,
        api_key="dummy",
        max_tokens=max_tokens,
        temperature=0,
        **options,
    )


@pytest.mark.parametrize("stream", [True, False])
async def test_text_turn(server, wire, stream):
    events = []
    async with connect(server, wire) as client:
        loop = BareLoop(client, history=CAPITALS, stream=stream, on_event=events.append)
        output = await loop.turn("What is the capital of France?")
    deltas = [event.text for event in events if isinstance(event, TextDelta)]
    assert "Paris" in output.text
    assert "".join(deltas) == output.text
    assert (len(deltas) > 1) == stream
    assert output.stop_reason == "end_turn"
    assert output.usage.complete
    assert output.usage.input_tokens > 10
    assert output.usage.output_tokens > 1


async def test_tool_turn(server, wire):
    asked, events = [], []

    @tool
    async def weather(city: str) -> str:
        """Current weather in a city."""
        asked.append(city)
        return "17 C and foggy"

    async with connect(server, wire) as client:
        loop = BareLoop(client, tools=[weather], history=REPORTS, on_event=events.append)
        output = await loop.turn("What is the weather in Lima?")
    assert asked == ["Lima"]
    pieces = [event.text for event in events if isinstance(event, ToolCallDelta)]
    assert json.loads("".join(pieces)) == {"city": "Lima"}
    assert "17 C" in output.text


async def test_overflow(server, wire):
    async with connect(server, wire) as client:
        with pytest.raises(ApiError) as caught:
            await BareLoop(client).turn("word " * 2 * WINDOW)
    assert (caught.value.kind, caught.value.status) == ("context_overflow", 400)


async def test_cancel_frees_the_slot(server, wire):
    async def slot():
        [only] = (await http.get(f"{server}/slots")).json()
        return only

    # Left alone, this reply would go on to its limit.
    limit, endless = WINDOW - 500, {"ignore_eos": True}
    async with (
        httpx.AsyncClient(timeout=None) as http,
        connect(server, wire, limit, extra_body=endless) as client,
    ):
        loop = BareLoop(client)
        with pytest.raises(TurnCancelled):
            async with loop.turn_stream("Write a very long story about a lighthouse.") as events:
                async for event in events:
                    if isinstance(event, TextDelta):
                        assert (await slot())["is_processing"]
                        loop.cancel()
        # The client is still open, so it is the cancel that has closed the connection.
        while (state := await slot())["is_processing"]:
            assert state["next_token"][0]["n_decoded"] < 200
            await trio.sleep(0.02)
    assert loop.history[-1].partial

    async with connect(server, wire, 4) as client:
        loop.client = client
        assert (await loop.turn("Say hello.")).text


async def test_token_limit(server, wire):
    async with connect(server, wire, 3, extra_body={"ignore_eos": True}) as client:
        output = await BareLoop(client).turn("Write a story.")
    assert (output.stop_reason, output.usage.output_tokens) == ("max_tokens", 3)

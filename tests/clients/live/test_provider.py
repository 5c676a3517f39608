"""Text, tools, reasoning, files, cancelling and resuming, against a provider that you choose.

These tests spend a few thousand tokens, so they run only when you name a model:

    BARELOOP_LIVE_MODEL=anthropic:claude-sonnet-5-5 BARELOOP_LIVE_KEY=... \\
        pytest tests/clients/live/test_provider.py

BARELOOP_LIVE_URL is the `base_url`, if it needs one. The providers' usual variables are not read.
"""

import os

import pytest
import trio

from bareloop import (
    ApiError,
    BareLoop,
    ConfigError,
    File,
    Limits,
    ModelProfile,
    StreamHandler,
    TextDelta,
    TurnCancelled,
    open_client,
    open_store,
    profile_of,
    tool,
)
from tests.clients.live.examples import CAPITALS, REPORTS, pdf

# Read now, before conftest.py clears the environment.
MODEL, KEY, URL = (os.environ.get(f"BARELOOP_LIVE_{name}") for name in ("MODEL", "KEY", "URL"))
QUESTION = "What is the weather in Lima?"
SHIP = "The name of the ship is Heron."

pytestmark = pytest.mark.skipif(not MODEL, reason="set BARELOOP_LIVE_MODEL to try a real provider")


def connect(**settings):
    options = {"base_url": URL or None, "api_key": KEY or "", "max_tokens": 4096, "temperature": 0}
    return open_client(MODEL, **options, **settings)


@pytest.fixture
async def client():
    async with connect() as client:
        yield client


def new_loop(client, **options):
    return BareLoop(client, limits=Limits(rounds=4), stream_handler=StreamHandler(), **options)


@tool
async def weather(city: str) -> str:
    """Current weather in a city."""
    return "17 C and foggy" if "Lima" in city else "no such city"


@pytest.mark.parametrize("stream", [True, False])
async def test_text(client, stream):
    events = []
    loop = new_loop(client, history=CAPITALS, stream=stream, on_event=events.append)
    output = await loop.turn("What is the capital of France?")
    assert "Paris" in output.text and output.stop_reason == "end_turn"
    assert "".join(each.text for each in events if isinstance(each, TextDelta)) == output.text
    assert output.usage.complete and output.usage.input_tokens and output.usage.output_tokens


@pytest.mark.parametrize("stream", [True, False])
async def test_tools(client, stream):
    output = await new_loop(client, tools=[weather], history=REPORTS, stream=stream).turn(QUESTION)
    assert [call.name for each in output.messages for call in each.tool_calls] == ["weather"]
    assert "17" in output.text


# The tests that may skip are not async, since pytest-trio would lose the reason.


def test_reasoning_is_taken_back():
    async def converse():
        async with connect(reasoning="high") as client:
            loop = new_loop(client, tools=[weather], history=REPORTS)
            question = "Is that temperature, times 23, plus 10, a prime number?"
            return await loop.turn(QUESTION), await loop.turn(question)

    first, second = trio.run(converse)
    shown = any(each.reasoning for each in first.messages + second.messages)
    thought = shown or (first.usage + second.usage).reasoning_tokens
    if not (thought or profile_of(MODEL).reasoning):
        pytest.skip("the server took the setting, but its model does not reason")
    assert thought and "17" in first.text and second.text


def ask_about(data):
    async def ask():
        async with connect() as client:
            return await new_loop(client).turn([File(data, "ship"), "What is the ship's name?"])

    return trio.run(ask)


def test_text_file():
    assert "Heron" in ask_about(SHIP.encode()).text


def test_pdf():
    # A server for one of the models in the table must take it, unless its preset says otherwise.
    is_unknown = profile_of(MODEL) == ModelProfile()
    try:
        output = ask_about(pdf(SHIP))
    except ConfigError as error:
        pytest.skip(f"the server takes no PDF: {error}")
    except ApiError as error:
        if is_unknown and error.status == 400:
            pytest.skip(f"the server takes no PDF: {error}")
        raise
    if is_unknown and "Heron" not in output.text and output.usage.input_tokens < 30:
        pytest.skip("the server ignores a PDF: it counted the tokens of the question alone")
    assert "Heron" in output.text


async def test_a_conversation_goes_on_after_a_cancel(client):
    loop = new_loop(client, history=CAPITALS)
    with pytest.raises(TurnCancelled):
        async with loop.turn_stream("Write a very long story about a lighthouse.") as events:
            async for event in events:
                if isinstance(event, TextDelta) and len(events.snapshot()) > 20:
                    loop.cancel()
    assert loop.history[-1].partial
    assert "Paris" in (await loop.turn("What is the capital of France?")).text


async def test_a_turn_cancelled_in_a_tool_is_resumed_from_its_journal(client, tmp_path):
    @tool(name="weather")
    async def stuck(city: str) -> str:
        """Current weather in a city."""
        loop.cancel()
        await trio.sleep_forever()

    async with open_store(tmp_path / "live.db") as store:
        async with store.open("live") as journal:
            loop = new_loop(client, tools=[stuck], history=REPORTS, journal=journal)
            with pytest.raises(TurnCancelled):
                await loop.turn(QUESTION)
        async with store.open("live") as journal:
            loop = new_loop(client, tools=[weather], journal=journal)
            assert loop.history[-1].tool_results[0].outcome == "interrupted"
            assert (await loop.turn(None)).text

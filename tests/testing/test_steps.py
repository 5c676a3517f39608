"""A step means the same to the scripted client as it does on each wire of the fault server."""

from contextlib import asynccontextmanager

import pytest
import trio

from bareloop import (
    ApiError,
    BareLoop,
    ConfigError,
    Message,
    Reasoning,
    Request,
    TextDelta,
    ToolCall,
    ToolResult,
    Usage,
)
from bareloop.testing import (
    Call,
    Cut,
    Pings,
    Raw,
    Reset,
    Say,
    ScriptedClient,
    ScriptError,
    Stall,
    Status,
    StreamError,
    open_fault_server,
)
from tests.testing.agent import WIRES, weather


@pytest.fixture(params=["scripted", *WIRES])
def playing(request):
    @asynccontextmanager
    async def playing(*steps, **options):
        if request.param == "scripted":
            yield ScriptedClient(*steps, **options)
            return
        async with (
            open_fault_server(*steps, split=29, **options) as server,
            server.client(request.param) as client,
        ):
            yield client
        assert server.violations == []

    return playing


@pytest.mark.parametrize("stream", [True, False])
async def test_replies(playing, stream):
    first = Say(
        "Hé", "llo", Call("weather", {"city": "Lima"}), reasoning="Hm.", usage=Usage(9, 2, 4)
    )
    steps = first, Say("Fog", reasoning="So.", stop_reason="max_tokens", usage=Usage(20, 1))
    async with playing(*steps, default=lambda request: request.messages[-1].text) as client:
        loop = BareLoop(client, tools=[weather], stream=stream)
        output = await loop.turn("Weather?")
        assert (await loop.turn("Echo")).text == "Echo"
    assert [message.text for message in output.messages] == ["Weather?", "Héllo", "", "Fog"]
    assert output.tool_results[0].text == "fog in Lima"
    assert (output.reasoning, output.stop_reason) == ("Hm.\n\nSo.", "max_tokens")
    assert output.usage == Usage(29, 3, 4)


@pytest.mark.parametrize("stream", [True, False])
async def test_faults(playing, stream):
    kinds = "auth", "bad_request", "context_overflow", "quota", "rate_limit", "server"
    faults = [
        (Reset(), "network"),
        (Say("Hel", then=Reset()), "network"),
        (Cut(), "truncated"),
        (Say("Hel", Call("weather", '{"ci'), then=Cut()), "truncated"),
        *((Say("Hel", then=StreamError(kind)), kind) for kind in kinds),
        (StreamError(), "server"),
        (Status(401), "auth"),
        (Status(503, body="<html>"), "server"),
        (Status(429, {"Retry-After": "7"}), "rate_limit"),
    ]
    async with playing(*(step for step, _ in faults)) as client:
        for step, kind in faults:
            with pytest.raises(ApiError) as caught:
                await BareLoop(client, stream=stream).turn("Hi")
            # Half of a JSON body that ends cleanly may as well be called malformed.
            also = "malformed" if kind == "truncated" and not stream else kind
            assert caught.value.kind in (kind, also), step
    assert (caught.value.status, caught.value.retry_after) == (429, 7)


@pytest.mark.parametrize("fault", [Stall(), Pings(0.001)])
async def test_what_comes_before_a_stall_is_delivered(playing, fault):
    async with playing(Say("Hel", reasoning="Hm.", then=fault), "Next") as client:
        loop = BareLoop(client)
        async with loop.turn_stream("Hi") as events:
            async for event in events:
                if isinstance(event, TextDelta):
                    break
        assert (loop.history[-1].text, loop.history[-1].partial) == ("Hel", True)
        assert (await loop.turn("Again")).text == "Next"


async def test_an_overflow_takes_no_step(playing):
    async with playing("Fits", context_window=100) as client:
        with pytest.raises(ApiError) as caught:
            await BareLoop(client).turn("word " * 100)
        assert caught.value.kind == "context_overflow"
        assert (await BareLoop(client).turn("word")).text == "Fits"


async def test_the_scripted_client_keeps_time_and_a_record(autojump_clock):
    async def late(request):
        await trio.sleep(10)
        return Say("a", "b", gap=60)

    client = ScriptedClient(late)
    client.add(KeyError("scripted"))
    loop = BareLoop(client, system="Be brief.")
    await loop.turn("Hi")
    assert trio.current_time() == 130
    assert [request.system for request in client.requests] == ["Be brief."]
    with pytest.raises(KeyError):
        await loop.turn("Again")
    with pytest.raises(ScriptError, match="no step for request 3"):
        await loop.turn("And again")
    client.add(Raw(b""))
    with pytest.raises(ScriptError, match="use a fault server"):
        await loop.turn("Once more")


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (Message("assistant", [ToolCall("a", "f")]), "0 results"),
        (Message("tool", [ToolResult("a", "done")]), "no call"),
        (Message("user", [ToolCall("a", "f")]), "only the assistant"),
        (Message("assistant", []), "blank"),
        (Message("assistant", "\ud83d"), "Unicode"),
        (Message("assistant", [Reasoning("Hm"), "Hi"]), "signature"),
    ],
)
async def test_the_scripted_client_is_strict(message, complaint):
    with pytest.raises(ScriptError, match=complaint):
        await ScriptedClient("Fine").send(Request((Message("user", "Hi"), message)), None)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ScriptedClient(Stall),
        lambda: ScriptedClient(["a", "b"]),
        lambda: Say("a", Stall()),
        lambda: Say("a", then=Status(500)),
        lambda: StreamError("timeout"),
    ],
)
def test_a_mistake_in_a_script_is_found_at_once(mistake):
    with pytest.raises(ConfigError):
        mistake()

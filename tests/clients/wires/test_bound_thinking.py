"""From 5.1, Claude refuses its own thinking once anything before it has changed."""

import httpx
import pytest
from attrs import evolve

from bareloop import (
    BareLoop,
    Compacted,
    Message,
    Plugin,
    Reasoning,
    SlidingWindow,
    ToolResult,
    ToolSpec,
)
from bareloop.testing import Call, Say, open_fault_server
from tests.clients.wires.helpers import HI, saved_and_loaded, send, weather

# The ways to reach it in which the server cannot be asked to drop what is stale.
ROUTES = [
    ("anthropic:claude-sonnet-5-5", {"reasoning": False}),
    ("bedrock:claude-sonnet-5-5", {"reasoning": False}),
    ("foundry:claude-opus-5-5", {}),
    ("anthropic:claude-opus-5-5", {"extra_body": {"thinking": {"type": "adaptive"}}}),
    ("openrouter:anthropic/claude-opus-5.5", {}),
]
THINKS = Say(Call("weather"), reasoning="Hm.")
SETUP = {"system": "Be brief.", "tools": (weather.spec,)}


async def go_on(client, history, **setup):
    message = (await send(client, *history, **SETUP | setup))[0].message
    return [*history, message, Message("tool", [ToolResult(message.tool_calls[0].id, "fog")])]


def thoughts(request):
    replies = [message for message in request.messages if message.role == "assistant"]
    return [isinstance(message.parts[0], Reasoning) for message in replies]


def cleared(history):
    result = evolve(history[2].parts[0], parts="[cleared]")
    return [*history[:2], Message("tool", [result]), *history[3:]]


@pytest.mark.parametrize(("model", "settings"), ROUTES)
@pytest.mark.parametrize(
    ("edit", "setup", "kept"),
    [
        (list, {}, [True, True]),
        (cleared, {}, [True, False]),
        (lambda history: [Message("user", "A summary."), *history[3:]], {}, [False]),
        (lambda history: [HI, *history[3:]], {}, [False]),
        (lambda history: history[:3], {}, [True]),
        (list, {"system": "Be kind."}, [False, False]),
        (list, {"tools": (weather.spec, ToolSpec("loaded", "", {}))}, [False, False]),
    ],
    ids=["none", "cleared", "compacted", "dropped", "rewound", "system", "tools"],
)
async def test_thinking_goes_back_only_after_what_it_followed(model, settings, edit, setup, kept):
    async with open_fault_server(default=THINKS) as server:
        async with server.client(model, **settings) as client:
            history = edit(await go_on(client, await go_on(client, [HI])))
            history = await go_on(client, history, **setup)
        async with server.client(model, **settings) as restarted:
            await go_on(restarted, saved_and_loaded(history), **setup)
    assert thoughts(server.requests[2]) == kept
    assert thoughts(server.requests[3]) == [*kept, True]
    assert not any(b"bound_to" in request.body for request in server.requests)


async def test_a_conversation_moves_between_reasoning_on_and_off():
    async with (
        open_fault_server(*[THINKS, "Fog."] * 4) as server,
        server.client(ROUTES[0][0]) as on,
    ):
        loop = BareLoop(on, tools=[weather])
        for client in on, on.using(reasoning=False), on, on.using(reasoning=False):
            loop.client = client
            assert (await loop.turn("hi")).text == "Fog."
    assert not any(b"bound_to" in request.body for request in server.requests)


async def test_the_server_refuses_stale_thinking():
    model, settings = ROUTES[0]
    async with open_fault_server(default=THINKS) as server:
        async with server.client(model, **settings) as client:
            await go_on(client, await go_on(client, [HI]))
        sent = server.requests[1]
        async with httpx.AsyncClient(headers={"anthropic-version": "2023-06-01"}) as http:
            await http.post(server.url + sent.path, json=sent.json | {"system": "Be kind."})
    assert server.violations == ["anthropic: a thinking block is bound to a different conversation"]


class Picky(Plugin):
    async def review(self, output):
        return "Say it in full." if output.text == "Fog." else None


async def test_a_loop_goes_on_after_a_refused_answer_and_a_compaction():
    model, settings = ROUTES[0]
    answers = [Say(text, reasoning="Hm.") for text in ("Fog.", "It is foggy. " * 100)]
    async with (
        open_fault_server(*[THINKS, *answers] * 6) as server,
        server.client(model, **settings) as client,
    ):
        compactor = SlidingWindow(context_window=1500)
        loop = BareLoop(client, tools=[weather], plugins=[Picky()], compactor=compactor)
        outputs = [await loop.turn("hi") for _ in range(6)]
    assert all(output.text.startswith("It is foggy.") for output in outputs)
    assert any(isinstance(event, Compacted) for output in outputs for event in output.events)

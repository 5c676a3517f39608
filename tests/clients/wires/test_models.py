"""Each model is sent only what it takes."""

import json

import pytest

from bareloop import BareLoop, ConfigError, Message, ModelProfile, Opaque, Reasoning, Text
from bareloop.clients.models import LEVELS, profile_of
from bareloop.testing import Call, Raw, open_fault_server
from tests.clients.wires import sdks
from tests.clients.wires.helpers import HI, anthropic, body_for, send, weather

CLAUDES = "haiku-4-5 opus-4-6 opus-4-8 sonnet-5 haiku-5-5 sonnet-5-5 opus-5-5 fable-5-2 sonnet-5-6"
GEMINIS = "gemini-3.5-flash-lite gemini-3.8-flash gemini-4-neon gemma-4-31b-it"
MODELS = [
    *(f"anthropic:claude-{name}" for name in CLAUDES.split()),
    *(f"openai-responses:gpt-{name}" for name in ("5.6", "6.1-terra", "6.1-sol", "6.3-astra")),
    *(f"gemini:{name}" for name in GEMINIS.split()),
    "deepseek:deepseek-flash",
    "openrouter:anthropic/claude-sonnet-5.5",
    "vertex-anthropic:claude-haiku-4-5@20251001",
    "bedrock:global.anthropic.claude-sonnet-5-6",
]
CODE = {"type": "code_execution_20260120", "name": "code_execution"}


@pytest.mark.parametrize("model", MODELS)
async def test_no_setting_gets_a_request_refused(model):
    async with (
        open_fault_server(default="ok") as server,
        server.client(model, temperature=0.3) as client,
    ):
        for reasoning in (None, True, False, 4000, *LEVELS):
            for choice in ("auto", weather.spec):
                other = client.using(reasoning=reasoning)
                await send(other, system="Be brief.", tools=(weather.spec,), tool_choice=choice)
    if model.startswith(("anthropic", "openai", "gemini")):
        for request in server.requests:
            request.json.get("thinking", {}).pop("block_binding", None)  # It is in the beta types.
            sdks.validate(request.wire, request.json)


@pytest.mark.parametrize(
    ("name", "same_as"),
    [
        ("global.anthropic.claude-haiku-4-5-20251001-v1:0", "claude-haiku-4-5"),
        ("anthropic/claude-sonnet-5.5:nitro", "claude-sonnet-5-5"),
        ("claude-opus-5@20260101", "claude-opus-5"),
        ("claude-opus-7", "claude-opus-5-5"),
        ("openai/GPT-6.1-Terra", "gpt-6.1-terra"),
        ("models/gemini-4-neon-preview", "gemini-4-hydrogen"),
    ],
)
def test_a_family_is_found_under_any_prefix_or_date(name, same_as):
    assert profile_of(name) == profile_of(same_as) != ModelProfile()


async def test_an_unknown_model_gets_settings_as_given_unless_it_has_a_profile():
    assert profile_of("notgpt-6") == ModelProfile()
    settings = {"reasoning": "minimal", "temperature": 0.3, "max_tokens": 900}
    fields = "reasoning_effort", "temperature", "max_completion_tokens"
    body = await body_for("openai-chat:mine", settings=settings)
    assert [body.get(name) for name in fields] == ["minimal", 0.3, 900]
    profile = ModelProfile(reasoning=["high", "low"], temperature="never", max_output_tokens=500)
    body = await body_for("openai-chat:mine", settings={**settings, "profile": profile})
    assert [body.get(name) for name in fields] == ["low", None, 500]


def test_a_profile_corrects_only_the_fields_that_it_sets():
    profile = profile_of("claude-sonnet-5-5", ModelProfile(context_window=9000))
    assert (profile.context_window, profile.forced_calls) == (9000, "never")


@pytest.mark.parametrize(
    "field", [{"context_window": 0}, {"reasoning": "low"}, {"temperature": False}, {"wire": "x"}]
)
def test_a_bad_profile(field):
    with pytest.raises(ConfigError, match=next(iter(field))):
        ModelProfile(**field)


@pytest.mark.parametrize(
    ("model", "settings", "wanted"),
    [
        ("anthropic:claude-sonnet-5-5", {"reasoning": False}, '{"type": "between_tools"}'),
        ("anthropic:claude-opus-5-5", {"reasoning": False}, '"effort": "low"'),
        ("anthropic:claude-opus-4-6", {"reasoning": "xhigh"}, '"effort": "max"'),
        ("anthropic:claude-sonnet-5", {}, '{"type": "adaptive", "display": "summarized"}'),
        ("anthropic:claude-opus-5-6", {}, '"display": "summarized"'),
        ("anthropic:claude-haiku-4-5", {"reasoning": True}, '"display": "summarized"'),
        ("anthropic:claude-haiku-4-5", {"temperature": 0}, '"temperature": 0'),
        ("anthropic:claude-haiku-4-5", {}, '"max_tokens": 64000'),
        ("anthropic:claude-sonnet-5-5", {}, '"max_tokens": 128000'),
        ("anthropic:claude-sonnet-5-5", {"max_tokens": 200_000}, '"max_tokens": 128000'),
        ("anthropic:look-alike", {}, '"max_tokens": 16384'),
        ("anthropic", {}, '"eager_input_streaming": true'),
        ("openai-responses:gpt-6.1-sol", {"reasoning": False}, '"effort": "low"'),
        ("openai-responses:gpt-5.6", {"reasoning": False, "temperature": 0}, '"temperature": 0'),
        ("azure:gpt-6.1-terra", {}, '"reasoning_effort": "none"'),
        ("openai-responses:gpt-5.3-chat", {"reasoning": False}, '"effort": "medium"'),
        ("gemini:gemini-flash-latest", {"reasoning": False}, '"LOW"'),
        ("gemini:gemini-3.8-flash", {"reasoning": False}, '"LOW"'),
        ("gemini:gemini-3.8-flash", {"reasoning": "max"}, '"HIGH"'),
        ("gemini:gemini-4-neon", {"reasoning": "max"}, '"XHIGH"'),
        ("gemini:gemma-4-31b-it", {"reasoning": True}, '"HIGH"'),
        ("llamacpp:gemma-4-e2b", {"reasoning": False}, '"enable_thinking": false'),
        ("deepseek:deepseek-v4-pro", {"reasoning": True}, '"reasoning_effort": "high"'),
    ],
)
async def test_what_is_sent(model, settings, wanted):
    assert wanted in json.dumps(await body_for(model, settings=settings, tools=(weather.spec,)))


async def test_thinking_is_not_turned_on_unasked_nor_laid_under_the_user_s():
    assert "thinking" not in await body_for("anthropic:claude-opus-4-8")
    own = {"thinking": {"type": "disabled"}}
    body = await body_for("anthropic:claude-sonnet-5", settings={"extra_body": own})
    assert body["thinking"] == own["thinking"]


@pytest.mark.parametrize("model", ["anthropic:claude-opus-5-5", "openrouter:x/claude-opus-5.5"])
async def test_a_model_that_cannot_be_forced_is_asked_in_words(model):
    async with open_fault_server(Call("weather"), "Fog.") as server, server.client(model) as client:
        loop = BareLoop(client, tools=[weather])
        await loop.turn("hi", tool_choice=weather)
    first, second = server.requests
    assert "tool_choice" not in first.json
    assert "Call the tool weather" in first.messages[-1].text
    assert second.messages[: len(first.messages)] == first.messages
    assert second.body.count(b"Call the tool") == 1
    assert loop.history[0].text == "hi"


async def test_an_order_that_got_no_answer_is_not_repeated():
    again = Message("user", "Never mind.")
    async with (
        open_fault_server(default="ok") as server,
        server.client("anthropic:claude-opus-5-5") as client,
    ):
        await send(client, HI, tools=(weather.spec,), tool_choice="required")
        await send(client, HI, again, tools=(weather.spec,))
        await send(client, HI, tools=(weather.spec,))
    assert [b"Call one of" in each.body for each in server.requests] == [True, False, False]


@pytest.mark.parametrize(
    ("model", "leads"), [("gpt-6.2-sol", True), ("x/gpt-6.3-astra", True), ("gpt-6.1-sol", False)]
)
async def test_where_instructions_are_cached(model, leads):
    body = await body_for(f"openai-responses:{model}", system="Be brief.")
    assert (body["input"][0]["content"] == "Be brief.") == ("instructions" not in body) == leads


@pytest.mark.parametrize(
    ("model", "tools", "flagged"),
    [
        ("gemini:gemini-3.8-flash", (weather.spec,), True),
        ("gemini:gemini-3.8-flash", (), False),
        ("gemini:gemini-2-early", (weather.spec,), False),
        ("gemini:gemma-4-31b-it", (weather.spec,), False),
        ("vertex:gemini-3.8-flash", (weather.spec,), False),
    ],
)
async def test_gemini_s_own_tools_beside_functions(model, tools, flagged):
    settings = {"extra_body": {"tools": [{"googleSearch": {}}]}}
    body = await body_for(model, settings=settings, tools=tools)
    sdks.validate("gemini", body)
    assert ("toolConfig" in body) == flagged


async def test_routed_claude_has_a_cache_marker_at_the_end_of_each_request_only():
    async with (
        open_fault_server(Call("weather"), "Fog.") as server,
        server.client("openrouter:anthropic/claude-sonnet-5.5") as client,
    ):
        await BareLoop(client, tools=[weather]).turn("hi")
    for request in server.requests:
        assert request.json["messages"][-1]["content"][-1]["cache_control"]
        assert request.body.count(b"cache_control") == 1


@pytest.mark.parametrize(
    ("model", "tool", "sent"),
    [
        ("anthropic", CODE, True),
        ("anthropic", {"type": "web_search_20260209", "name": "web_search"}, True),
        ("anthropic", {"type": "web_search_20250305", "name": "web_search"}, False),
        ("vertex-anthropic", CODE, False),
        ("foundry", CODE, False),
    ],
)
async def test_a_container_goes_back_while_a_tool_can_run_code(model, tool, sent):
    async with (
        open_fault_server(default="ok") as server,
        server.client(model, extra_body={"tools": [tool]}) as client,
    ):
        origin = (await send(client))[0].message.origin
        history = [HI]
        for name, place in ("old", origin), ("new", origin), ("foreign", "elsewhere"):
            said = Text("Done.", native={"container": name})
            history += Message("assistant", [said], origin=place), HI
        await send(client, *history)
    assert server.requests[-1].json.get("container") == ("new" if sent else None)


def thought(name):
    return {"type": "thinking", "thinking": name, "signature": name}


@pytest.mark.parametrize(
    ("between", "kept"),
    [
        ({"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}, "ab"),
        ({"type": "text", "text": "\n\n"}, "ab"),
        ({"type": "text", "text": ""}, "ab"),
        ({"type": "text", "text": "So."}, "abcd"),
    ],
)
async def test_a_removal_never_joins_two_runs_of_thinking(between, kept):
    end = {"type": "text", "text": "Done."}
    reply = anthropic(thought("a"), thought("b"), between, thought("c"), thought("d"), end)
    async with open_fault_server(Raw(reply), "ok") as server, server.client("anthropic") as client:
        loop = BareLoop(client)
        await loop.turn("hi")
        await loop.turn("And?")
    assert server.requests[1].messages[1].reasoning == kept
    assert loop.history[1].reasoning == "abcd"


async def test_thinking_is_not_joined_across_a_pause():
    call = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    end = {"type": "text", "text": "Done."}
    script = anthropic(end, thought("a"), call, stop="pause_turn"), anthropic(thought("b"), end)
    async with (
        open_fault_server(*map(Raw, script), "ok") as server,
        server.client("anthropic") as client,
    ):
        loop = BareLoop(client)
        await loop.turn("hi")
        await loop.turn("And?")
    parts = server.requests[2].messages[1].parts
    assert sum(isinstance(part, Reasoning | Opaque) for part in parts) == 1


async def test_mistral_s_signature_goes_back_in_its_chunk():
    async with open_fault_server(default="ok") as server, server.client("mistral") as client:
        origin = (await send(client))[0].message.origin
        parts = Reasoning("Hm.", native={"field": "content", "signature": "s"}), "Yes."
        await send(client, HI, Message("assistant", parts, origin=origin), HI)
    chunk = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}], "signature": "s"}
    content = [chunk, {"type": "text", "text": "Yes."}]
    assert server.requests[1].json["messages"][1] == {"role": "assistant", "content": content}


@pytest.mark.parametrize(
    ("model", "stream", "ending"),
    [
        ("vertex-anthropic:c@1", True, "/publishers/anthropic/models/c@1:streamRawPredict"),
        ("vertex-anthropic:c/?", False, "/publishers/anthropic/models/c%2F%3F:rawPredict"),
        ("vertex:g", True, "/publishers/google/models/g:streamGenerateContent?alt=sse"),
    ],
)
async def test_vertex_s_paths(model, stream, ending):
    async with open_fault_server("ok") as server, server.client(model) as client:
        await send(client, stream=stream)
    assert server.requests[0].path == f"/v1/projects/test/locations/global{ending}"
    assert not server.requests[0].json.keys() & {"model", "cache_control"}

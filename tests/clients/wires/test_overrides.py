"""Requests stay acceptable beside the user's own fields, and on a model's second home."""

import pytest

from bareloop import ApiError, File, Message
from bareloop.testing import open_fault_server
from tests.clients.wires.helpers import body_for, send, weather

SHOWN = {"display": "summarized"}
BUDGET = {"type": "enabled", "budget_tokens": 2000}


@pytest.mark.parametrize(
    ("model", "reasoning", "given", "added"),
    [
        ("claude-opus-5-5", None, {"type": "adaptive"}, SHOWN),
        ("claude-opus-4-6", False, {"type": "adaptive"}, SHOWN),
        ("claude-opus-5-5", None, {"display": "omitted"}, {"type": "adaptive"}),
        ("claude-haiku-4-5", None, BUDGET, SHOWN),
        ("claude-haiku-4-5", 2000, {"type": "enabled"}, BUDGET | SHOWN),
        ("claude-sonnet-5", "low", {"type": "disabled"}, {}),
    ],
)
async def test_the_user_s_own_thinking_is_shown_and_gets_no_temperature(
    model, reasoning, given, added
):
    settings = {"reasoning": reasoning, "temperature": 0.3, "extra_body": {"thinking": given}}
    body = await body_for(f"anthropic:{model}", settings=settings)
    assert body["thinking"] == given | added
    assert "temperature" not in body


async def test_no_citations_are_asked_for_beside_the_user_s_own_format():
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    extra = {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
    prompt = Message("user", [File(b"%PDF-1.4")])
    body = await body_for("anthropic:claude-sonnet-5-5", prompt, settings={"extra_body": extra})
    assert "citations" not in body["messages"][0]["content"][0]


async def test_the_user_s_own_functions_count_beside_gemini_s_tools():
    tools = [{"googleSearch": {}}, {"functionDeclarations": [{"name": "f"}]}]
    body = await body_for("gemini", settings={"extra_body": {"tools": tools}})
    assert body["toolConfig"] == {"includeServerSideToolInvocations": True}


@pytest.mark.parametrize(("provider", "binds"), [("bedrock-mantle", True), ("foundry", False)])
async def test_which_cloud_gets_the_binding_beta(provider, binds):
    async with (
        open_fault_server("ok") as server,
        server.client(f"{provider}:claude-opus-5-5") as client,
    ):
        await send(client)
    [request] = server.requests
    assert ("anthropic-beta" in request.headers) == binds
    assert ("block_binding" in request.json["thinking"]) == binds


async def test_chat_stops_at_xhigh():
    body = await body_for("azure:gpt-6.1-sol", settings={"reasoning": "max"})
    assert body["reasoning_effort"] == "xhigh"


async def test_routed_claude_gets_no_budget_with_a_forced_call():
    model, settings = "openrouter:anthropic/claude-opus-4.6", {"reasoning": 4000}
    for choice, sent in ("auto", {"max_tokens": 4000}), ("required", {"effort": "none"}):
        body = await body_for(model, settings=settings, tools=(weather.spec,), tool_choice=choice)
        assert body["reasoning"] == sent


@pytest.mark.parametrize(
    ("provider", "model", "reasoning"),
    [("openai", "gpt-6.1-sol", None), ("azure", "gpt-5.4", True)],
)
async def test_tools_that_chat_refuses_name_the_way_out(provider, model, reasoning):
    async with (
        open_fault_server() as server,
        server.client(f"{provider}:{model}", reasoning=reasoning) as client,
    ):
        with pytest.raises(ApiError, match=f"open '{provider}-responses:{model}'"):
            await send(client, tools=(weather.spec,))


@pytest.mark.parametrize(
    ("model", "extra", "eager"),
    [
        ("anthropic:claude-sonnet-5-5", {"eager_input_streaming": None}, False),
        ("anthropic:claude-sonnet-5-5", {"eager_input_streaming": False}, False),
        ("bedrock:claude-haiku-4-5", {}, False),
        ("bedrock:claude-haiku-4-5", {"eager_input_streaming": True}, True),
        ("bedrock:claude-sonnet-5-5", {}, True),
    ],
)
async def test_a_host_that_refuses_eager_arguments(model, extra, eager):
    body = await body_for(model, settings={"extra_body": extra}, tools=(weather.spec,))
    assert "eager_input_streaming" not in body
    assert ("eager_input_streaming" in body["tools"][0]) == eager

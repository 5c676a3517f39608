"""The fault server's replies, read and sent back by the vendors' own SDKs."""

import json

import pytest

from bareloop import Usage
from bareloop.testing import Call, Say, StreamError, fault_server_in_thread

REPLY = Say(
    "Hé",
    "llo",
    Call("weather", {"city": "Lima"}),
    Call("clock"),
    reasoning="Let me see.",
    usage=Usage(30, 7, cache_read_tokens=10),
)
CALLS = [("weather", {"city": "Lima"}), ("clock", {})]
HI = {"role": "user", "content": "hi"}


@pytest.fixture
def server():
    # The SDKs are imported in the tests, as that takes seconds which other files need not spend.
    script = REPLY, REPLY, Say("Hel", then=StreamError(message="it broke"))
    with fault_server_in_thread(*script, split=50) as server:
        yield server
    assert server.violations == []
    assert len(server.requests) == 3


@pytest.fixture
def openai_sdk(server):
    import openai

    options = {"max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=server.base_url(), api_key="test-key", **options) as sdk:
        yield sdk


def test_chat_completions(openai_sdk):
    import openai

    chat = openai_sdk.chat.completions
    with chat.stream(model="m", messages=[HI], stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    whole = chat.create(model="m", messages=[HI])
    for reply in (streamed, whole):
        message = reply.choices[0].message
        calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]
        assert (message.content, message.reasoning, calls) == ("Héllo", "Let me see.", CALLS)
        assert reply.choices[0].finish_reason == "tool_calls"
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (30, 7)
    results = [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in message.tool_calls]
    with pytest.raises(openai.APIError, match="it broke"):
        list(chat.create(model="m", messages=[HI, message, *results], stream=True))


def test_responses(openai_sdk):
    import openai

    with openai_sdk.responses.stream(model="m", input=[HI]) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    assert deltas == ["Hé", "llo"]
    for reply in (streamed, openai_sdk.responses.create(model="m", input=[HI])):
        reasoning, _, *calls = reply.output
        assert (reply.output_text, reasoning.summary[0].text) == ("Héllo", "Let me see.")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        assert (reply.usage.input_tokens, reply.usage.output_tokens) == (30, 7)
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "ok"} for c in calls
    ]
    with pytest.raises(openai.APIError, match="it broke"):
        list(
            openai_sdk.responses.create(model="m", input=[HI, *reply.output, *results], stream=True)
        )


def test_anthropic(server):
    import anthropic

    options = {"api_key": "test-key", "max_retries": 0, "_strict_response_validation": True}
    ask = {"model": "m", "max_tokens": 100}
    with anthropic.Anthropic(base_url=server.base_url("anthropic"), **options) as sdk:
        with sdk.messages.stream(messages=[HI], **ask) as stream:
            streamed = stream.get_final_message()
        for reply in (sdk.messages.create(messages=[HI], **ask), streamed):
            thinking, text, *calls = reply.content
            assert (text.text, thinking.thinking) == ("Héllo", "Let me see.")
            assert [(call.name, call.input) for call in calls] == CALLS
            assert reply.stop_reason == "tool_use"
            assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens) == (20, 10)
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": "ok"} for c in calls]
        said = {"role": "assistant", "content": reply.content}
        messages = [HI, said, {"role": "user", "content": results}]
        with pytest.raises(anthropic.APIError, match="it broke"):
            list(sdk.messages.create(messages=messages, stream=True, **ask))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:google")
def test_gemini(server):
    from google import genai

    options = {"base_url": server.base_url("gemini")}
    with genai.Client(api_key="test-key", vertexai=False, http_options=options) as sdk:
        ask = {"model": "gemini-3-test", "contents": "hi"}
        streamed = list(sdk.models.generate_content_stream(**ask))
        whole = sdk.models.generate_content(**ask)
        for chunks in (streamed, [whole]):
            parts = [part for chunk in chunks for part in chunk.candidates[0].content.parts]
            assert "".join(p.text for p in parts if p.thought) == "Let me see."
            assert "".join(p.text or "" for p in parts if not p.thought) == "Héllo"
            calls = [part.function_call for part in parts if part.function_call]
            assert [(call.name, call.args) for call in calls] == CALLS
            assert chunks[-1].candidates[0].finish_reason == "STOP"
            assert chunks[-1].usage_metadata.total_token_count == 37
        results = [
            {"function_response": {"name": n, "response": {"output": "ok"}}} for n, _ in CALLS
        ]
        ask["contents"] = ["hi", whole.candidates[0].content, {"role": "user", "parts": results}]
        with pytest.raises(genai.errors.APIError, match="it broke"):
            list(sdk.models.generate_content_stream(**ask))

"""Real responses, through the public API and real sockets."""

import contextlib
import json
import re
from pathlib import Path

import pytest

from bareloop import ApiError, BareLoop, Message, ToolResult
from bareloop.testing import Raw, open_fault_server
from tests.clients.wires import sdks
from tests.clients.wires.helpers import HI, check_deltas, saved_and_loaded, send
from tests.outside import ROOT

FOLDER = ROOT.parent / "shared" / "recordings"
NAMES = sorted(
    f"{path.parent.name}/{path.name.removesuffix('.expected.json')}"
    for path in FOLDER.glob("*/*.expected.json")
)
pytestmark = pytest.mark.skipif(
    not NAMES, reason="the recordings belong to others, and are not in ../shared/recordings"
)

# What a provider signs or encrypts, and must get back.
SEALED = re.compile(r'"(?:signature|thoughtSignature|thought_signature)":\s*"([^"\\]+)"')
# These get back what their own server wrote, which the strict server, like OpenAI, refuses.
OWN_FORMS = {
    "openai-chat/baseten-call-id-repeat-usage-repeated": '"tool_call_id":"chatcmpl-tool-',
    "openai-chat/mistral-content-list-thinking-part": '"content":[{"type":"thinking"',
    "openai-responses/deepseek-reasoning-text-reasoning-and-call": '"id":"62bf2bb',
}
KINDS = {
    "context-overflow": "context_overflow",
    "auth": "auth",
    "quota": "quota",
    "rate-limit": "rate_limit",
}


def expected_of(name):
    return json.loads(Path(f"{FOLDER / name}.expected.json").read_bytes())


def load(name):
    expected = expected_of(name)
    body = Path(f"{FOLDER / name}{'.sse' if expected['streamed'] else '.body.json'}").read_bytes()
    return name.partition("/")[0], Raw(body, status=expected["status"]), expected


@pytest.mark.parametrize("pieces", [None, 40], ids=["whole", "split"])
@pytest.mark.parametrize("name", NAMES)
async def test_recording(name, pieces):
    wire, raw, expected = load(name)
    split = pieces and max(len(raw.body) // pieces, 2)
    async with open_fault_server(raw, split=split) as server, server.client(wire) as client:
        if "error" in expected:
            with pytest.raises(ApiError) as caught:
                await BareLoop(client, stream=expected["streamed"]).turn("hi")
            error = caught.value
            assert expected["error"]["message_contains"] in str(error)
            assert error.retryable == expected["error"]["retryable"]
            assert error.status == expected["status"]
            assert all(error.kind == kind for word, kind in KINDS.items() if word in name)
            return
        reply, deltas = await send(client, stream=expected["streamed"])

    message, usage = reply.message, reply.usage
    assert (message.text, message.reasoning) == (expected["text"], expected["reasoning"])
    assert reply.stop_reason == expected["stop_reason"]
    for call, wanted in zip(message.tool_calls, expected["tool_calls"], strict=True):
        assert (call.name, json.loads(call.arguments)) == (wanted["name"], wanted["arguments"])
        assert call.id == (wanted["id"] or call.id)
    assert message.model and usage.reasoning_tokens <= usage.output_tokens
    assert usage.complete == (expected["usage"] is not None)
    for field, tokens in (expected["usage"] or {}).items():
        assert getattr(usage, field) == tokens
    if expected["streamed"]:
        check_deltas(reply, deltas)


@pytest.mark.parametrize("name", [name for name in NAMES if "error" not in expected_of(name)])
async def test_recorded_reply_goes_back(name):
    wire, raw, expected = load(name)
    async with open_fault_server(raw, "ok") as server, server.client(f"{wire}:m") as client:
        reply, _ = await send(client, stream=expected["streamed"])
        [message] = saved_and_loaded([reply.message])
        results = [ToolResult(call.id, "done") for call in message.tool_calls]
        after = [Message("tool", results)] if results else [HI] * (reply.stop_reason != "pause")
        with contextlib.suppress(ApiError):
            await send(client, HI, message, *after)

    request = server.requests[1]
    sent = request.body.decode()
    if name in OWN_FORMS:
        assert OWN_FORMS[name] in sent
        return
    assert not server.violations
    assert "".join(m.text for m in request.messages if m.role == "assistant").split() == (
        expected["text"].split()
    )
    assert sum(len(m.tool_calls) for m in request.messages) == len(expected["tool_calls"])
    if expected["text"] or expected["tool_calls"]:
        assert all(sealed in sent for sealed in SEALED.findall(raw.body.decode()))
        assert ("encrypted_content" in sent.partition('"input"')[2]) >= ("encrypted-reas" in name)
    if expected["vendor"] in ("openai", "anthropic", "google", "vertex"):
        chat = wire == "openai-chat" and expected["vendor"] == "google"
        if "block-mcp" not in name and "block-compaction" not in name:  # Only in the beta types.
            sdks.validate(wire, sdks.without_extensions(request.json) if chat else request.json)


@pytest.mark.parametrize(
    ("name", "cited"),
    [
        ("anthropic/anthropic-citations-text", "The Ruby programming language was created"),
        ("gemini/google-cached-grounding", "The latest stable version of Ruby"),
        ("gemini/google-part-tool-call-part-tool-response", "The capital of France is **Paris**."),
        ("openai-chat/openrouter-details-only-details-summary", "([ruby-lang.org]("),
        ("openai-responses/openai-item-web-search-call-citations", "([britannica.com]("),
    ],
)
async def test_recorded_citations(name, cited):
    wire, raw, expected = load(name)
    async with open_fault_server(raw) as server, server.client(wire) as client:
        reply, _ = await send(client, stream=expected["streamed"])
    text = next(part for part in reply.message.parts if getattr(part, "citations", None))
    assert text.text[text.citations[0].start : text.citations[0].end].startswith(cited)

"""One stored conversation is reopened on each provider in turn, and every one accepts it."""

import pytest

from bareloop import BareLoop, File, open_store, tool
from bareloop.testing import Call, Say, open_fault_server
from tests.clients.wires.helpers import PNG

MODELS = [
    "anthropic:claude-sonnet-5-5",
    "openai:gpt-6.1-terra",
    "gemini:gemini-3.5-flash-lite",
    "bedrock:global.anthropic.claude-sonnet-5-6",
    "azure-responses:gpt-6.2-sol",
    "vertex:claude-haiku-4-5@20251001",
    "mistral",
    "vertex:gemini-4-neon",
    "foundry:claude-opus-5-5",
    "deepseek:deepseek-flash",
    "openrouter:anthropic/claude-sonnet-5.5",
    "anthropic:claude-sonnet-5-5",
]
KEY = "dummy-0123456789"


@tool(strict=True)
async def fetch(pages: int = 1):
    """Fetch the report."""
    return ["Here.", File(b"%PDF-1.4", "report.pdf"), PNG]


@pytest.mark.parametrize("stream", [True, False])
async def test_a_conversation_visits_every_provider(stream, tmp_path):
    prompt = ["Compare.", File(b"The launch is on Friday.", "notes.txt")]
    async with open_fault_server() as server, open_store(tmp_path / "chat.db") as store:
        for turns, model in enumerate(MODELS, 1):
            server.add(Say(Call("fetch"), reasoning="Hm."), Say("Same.", reasoning="So."))
            async with (
                server.client(model, api_key=lambda: KEY, temperature=0.3) as client,
                store.open("chat") as journal,
            ):
                loop = BareLoop(client, tools=[fetch], journal=journal, stream=stream)
                assert (await loop.turn(prompt, tool_choice=fetch)).text == "Same."
            sent = server.requests[-1].body
            assert sent.count(b"on Friday") == sent.count(b"Here.") == turns
    assert not server.violations
    assert all(KEY.encode() not in each.read_bytes() for each in tmp_path.glob("*.db*"))

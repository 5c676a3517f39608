"""What a client knows of its model, and clients made from clients."""

import pytest

from bareloop import ConfigError, Failover, File, Message, ModelProfile
from bareloop.testing import open_fault_server
from tests.clients.support import ask

SMALL = ModelProfile(context_window=4096)


async def test_another_model_and_settings_share_the_connection(mock_clock):
    async with open_fault_server(default="Hello") as server:
        async with server.client("groq:big", max_tokens=9, temperature=1) as client:
            other = client.using("small", temperature=None, extra_body={"seed": 1})
            for each in (client, other, client):
                assert await ask(each) == "Hello"
        with pytest.raises(ConfigError, match="closed"):
            await ask(other)
    names = ("model", "max_completion_tokens", "temperature", "seed")
    sent = [tuple(map(request.json.get, names)) for request in server.requests]
    assert sent == [("big", 9, 1, None), ("small", 9, None, 1), ("big", 9, 1, None)]
    assert server.connections_made == 1


async def test_how_the_other_model_is_named():
    async with open_fault_server() as server, server.client("ollama") as client:
        assert client.using("qwen3:8b").model == client.using("ollama:qwen3:8b").model == "qwen3:8b"
        assert client.using("ollama:mistral:7b").model == "mistral:7b"
        assert client.using("mistral").model == "mistral"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": "anthropic:m"}, "use open_client"),
        ({"model": ""}, "names no model"),
        ({"model": 5}, "one line of text"),
        ({"api_key": "a"}, "not api_key"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
async def test_bad_changes(changes, words):
    async with open_fault_server() as server, server.client() as client:
        with pytest.raises(ConfigError, match=words):
            client.using(**changes)


async def test_the_context_window():
    async with open_fault_server() as server, server.client("anthropic", profile=SMALL) as client:
        known, unknown = client.using("claude-haiku-4-5"), client.using("nameless")
        assert client.context_window == client.using(max_tokens=5).context_window == 4096
        assert (known.context_window, unknown.context_window) == (200_000, None)
        assert Failover(known, unknown, client).context_window == 4096
        assert Failover(unknown).context_window is None


async def test_a_prompt_must_suit_every_client_of_a_failover():
    class Plain:
        async def send(self, request, emit):
            raise NotImplementedError

    prompt = Message("user", [File(b"%PDF-1.4")])
    async with (
        open_fault_server() as server,
        server.client("anthropic") as able,
        server.client("azure") as unable,
    ):
        Failover(able, Plain()).check(prompt)
        with pytest.raises(ConfigError, match=r"backup 1 cannot take this prompt: .*PDF"):
            Failover(able, unable).check(prompt)

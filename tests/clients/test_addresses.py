"""Where requests go, on which wire, and how they are signed."""

import httpx
import pytest

from bareloop import BareLoop, ConfigError, Message, ModelProfile, Reasoning, Text, open_client
from bareloop.testing import open_fault_server
from tests.clients.support import ask, failure

KEY = "dummy-0123456789"
CLAUDE, GEMINI, GPT = "claude-sonnet-5-5", "gemini-3.5-flash-lite", "gpt-6.1-sol"


async def intended(model, history=(), using=None, **options):
    """The request that would go out. The transport has no socket."""
    requests = []
    transport = httpx.MockTransport(lambda request: requests.append(request) or httpx.Response(400))
    async with (
        httpx.AsyncClient(transport=transport) as http,
        open_client(model, **{"api_key": KEY, "http_client": http, **options}) as client,
    ):
        await failure(client.using(**using or {}), history=history)
    return requests[0]


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({}, "responses"),
        ({"base_url": "https://eu.api.openai.com/v1"}, "responses"),
        ({"extra_body": {"service_tier": "flex", "tools": [{"type": "web_search"}]}}, "responses"),
        ({"extra_body": {"seed": 1}, "using": {"extra_body": None}}, "responses"),
        ({"base_url": "http://localhost/v1"}, "chat/completions"),
        ({"extra_body": {"seed": 1}}, "chat/completions"),
        ({"extra_body": {"stream_options": {"include_usage": True}}}, "chat/completions"),
        ({"extra_body": {"tools": [{"type": "custom", "custom": {}}]}}, "chat/completions"),
        ({"max_tokens": 15}, "chat/completions"),
        ({"max_tokens": 16}, "responses"),
        ({"profile": ModelProfile(wire="openai-chat")}, "chat/completions"),
        ({"using": {"model": "gpt-audio"}}, "chat/completions"),
    ],
)
async def test_which_wire_openai_gets(options, path):
    assert (await intended(f"openai:{GPT}", **options)).url.path == f"/v1/{path}"


async def test_every_field_that_only_chat_takes_keeps_openai_on_chat():
    from openai.types.chat.completion_create_params import CompletionCreateParamsBase as Chat
    from openai.types.responses.response_create_params import ResponseCreateParamsBase as Responses

    for name in Chat.__annotations__.keys() - Responses.__annotations__.keys() - {"messages"}:
        request = await intended(f"openai:{GPT}", extra_body={name: 1})
        assert request.url.path == "/v1/chat/completions", name


async def test_what_chat_stored_is_not_replayed_as_responses_own():
    parts = [Reasoning("Hm.", native={"field": "only_for_chat"}), Text("Hello")]
    history = [Message("user", "Hi"), Message("assistant", parts, origin=f"openai:{GPT}")]
    request = await intended(f"openai:{GPT}", history)
    assert b"Hello" in request.content and b"only_for_chat" not in request.content


VERTEX = {"GOOGLE_CLOUD_PROJECT": "p"}
GOOGLES = f"publishers/google/models/{GEMINI}:streamGenerateContent?alt=sse"
ANTHROPICS = f"publishers/anthropic/models/{CLAUDE}:streamRawPredict"


@pytest.mark.parametrize(
    ("model", "variables", "url"),
    [
        (f"anthropic:{CLAUDE}", {}, "api.anthropic.com/v1/messages"),
        (f"openai:{GPT}", {"OPENAI_BASE_URL": " "}, "api.openai.com/v1/responses"),
        ("xai:m", {"OPENAI_BASE_URL": "http://localhost"}, "api.x.ai/v1/chat/completions"),
        (
            f"bedrock:global.anthropic.{CLAUDE}",
            {"AWS_REGION": "eu-west-1", "ANTHROPIC_BASE_URL": "http://localhost"},
            "bedrock-runtime.eu-west-1.amazonaws.com/anthropic/v1/messages",
        ),
        (
            f"bedrock-mantle:{CLAUDE}",
            {"AWS_DEFAULT_REGION": "us-east-1"},
            "bedrock-mantle.us-east-1.api.aws/anthropic/v1/messages",
        ),
        (
            f"foundry:{CLAUDE}",
            {"ANTHROPIC_FOUNDRY_RESOURCE": "acme"},
            "acme.services.ai.azure.com/anthropic/v1/messages",
        ),
        (
            f"vertex:{GEMINI}",
            VERTEX,
            f"aiplatform.googleapis.com/v1beta1/projects/p/locations/global/{GOOGLES}",
        ),
        (
            f"vertex:{GEMINI}",
            VERTEX | {"GOOGLE_CLOUD_LOCATION": "eu", "CLOUD_ML_REGION": "us"},
            f"aiplatform.eu.rep.googleapis.com/v1beta1/projects/p/locations/eu/{GOOGLES}",
        ),
        (
            f"vertex:{CLAUDE}",
            VERTEX | {"GOOGLE_CLOUD_LOCATION": "eu", "CLOUD_ML_REGION": "us-east5"},
            f"us-east5-aiplatform.googleapis.com/v1/projects/p/locations/us-east5/{ANTHROPICS}",
        ),
    ],
)
async def test_default_addresses(model, variables, url, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (await intended(model)).url == f"https://{url}"


@pytest.mark.parametrize(
    ("model", "variables", "words"),
    [
        ("bedrock:m", {}, "set AWS_REGION, or pass base_url"),
        ("bedrock:m", {"AWS_REGION": "a.test/"}, "AWS_REGION must be"),
        ("bedrock:m", {"AWS_REGION": "us-east-1"}, "set AWS_BEARER_TOKEN_BEDROCK"),
        ("vertex:m", {}, "set GOOGLE_CLOUD_PROJECT"),
        ("vertex:m", VERTEX, "needs an OAuth token"),
        ("foundry:m", {}, "set ANTHROPIC_FOUNDRY_RESOURCE"),
        ("azure-responses:m", {}, "base_url"),
        ("openai:m", {"OPENAI_BASE_URL": "localhost:1"}, "OPENAI_BASE_URL must be"),
    ],
)
async def test_what_is_missing_is_named(model, variables, words, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=words):
        await intended(model, api_key=None)


@pytest.mark.parametrize(
    ("model", "variable", "key_header", "token_header"),
    [
        (f"azure-responses:{GPT}", "AZURE_OPENAI_API_KEY", "api-key", "authorization"),
        (f"bedrock:{CLAUDE}", "AWS_BEARER_TOKEN_BEDROCK", "x-api-key", "x-api-key"),
        (f"bedrock-mantle:{CLAUDE}", "AWS_BEARER_TOKEN_BEDROCK", "authorization", "authorization"),
        (f"foundry:{CLAUDE}", "ANTHROPIC_FOUNDRY_API_KEY", "x-api-key", "authorization"),
        (f"vertex:{CLAUDE}", None, "authorization", "authorization"),
        (f"vertex:{GEMINI}", None, "authorization", "authorization"),
        (f"anthropic:{CLAUDE}", "ANTHROPIC_AUTH_TOKEN", "authorization", "x-api-key"),
    ],
)
async def test_signing_in(model, variable, key_header, token_header, monkeypatch):
    if variable:
        monkeypatch.setenv(variable, KEY)
    async with open_fault_server(default="Hello") as server:
        for api_key in (None if variable else KEY, lambda: KEY):
            async with server.client(model, api_key=api_key) as client:
                assert await ask(client) == "Hello"
    for request, header in zip(server.requests, (key_header, token_header), strict=True):
        signed = {name: value for name, value in request.headers.items() if KEY in value}
        assert signed == {header: f"Bearer {KEY}" if header == "authorization" else KEY}


@pytest.mark.parametrize(
    ("provider", "vendor", "path"),
    [
        ("anthropic", "ANTHROPIC", "/v1/messages"),
        ("foundry", "ANTHROPIC_FOUNDRY", "/anthropic/v1/messages"),
        ("openai", "OPENAI", "/v1/chat/completions"),
        ("openai-responses", "OPENAI", "/v1/responses"),
    ],
)
async def test_a_gateway_in_the_environment(provider, vendor, path, monkeypatch):
    async with open_fault_server(default="gateway") as gateway, open_fault_server("own") as own:
        monkeypatch.setenv(f"{vendor}_BASE_URL", gateway.base_url(provider))
        async with gateway.client(provider, base_url=None, api_key=None) as client:
            assert (await BareLoop(client).turn("Hi")).text == "gateway"
        monkeypatch.setenv(f"{vendor}_API_KEY", KEY)
        monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "shadowed")
        async with gateway.client(provider, base_url=None, api_key=None) as client:
            await ask(client)
        async with own.client(provider) as client:
            assert await ask(client) == "own"
    assert gateway.requests[1].path == path
    assert KEY in str(gateway.requests[1].headers)
    assert "shadowed" not in str(gateway.requests[1].headers)
    assert KEY not in str(own.requests[0].headers)

import asyncio
import base64
import itertools
import logging
import subprocess
import sys
import traceback
from contextlib import asynccontextmanager

import httpx
import pytest
import trio

from bareloop import ConfigError, ReplyLimits, StreamHandler, open_client
from bareloop.clients.credentials import Credentials
from bareloop.testing import Raw, Say, Status, StreamError, open_fault_server
from tests.clients.support import ask, failure, open_tcp_server, read_request

KEY = "sk-dummy-0123456789abcdefghijklmnopqrstuv"


async def request_of(model, **options):
    async with open_fault_server("Hello") as server:
        url = options.pop("base_url", "{}").format(server.base_url(model))
        async with server.client(model, **{"api_key": None, "base_url": url, **options}) as client:
            await ask(client)
    return server.requests[0]


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("antropic:m", {}, "did you mean 'anthropic'"),
        ("gpt-6.1-sol", {}, "not 'provider:model'"),
        ("openai:", {}, "names no model"),
        ("openai:a\nb", {}, "one line"),
        (None, {}, "provider:model"),
        ("anthropic:m", {"base_url": None}, "set ANTHROPIC_API_KEY"),
        ("gemini:m", {"base_url": None}, "GEMINI_API_KEY or GOOGLE_API_KEY"),
        ("azure:m", {"base_url": None}, "base_url"),
        *[
            ("openai:m", {"base_url": url}, "base_url must be")
            for url in [
                "",
                "localhost:8080",
                "http://",
                "http://a b",
                "http://a..b",
                "http://[::1",
                "http://localhost:99999",
                "http://localhost/\nv1",
                f"ftp://me:{KEY}@localhost",
                f"me:{KEY}@localhost",
                f"localhost?key={KEY}",
            ]
        ],
        ("openai:m", {"api_key": f"{KEY}\r\nx: y"}, "api_key holds"),
        ("openai:m", {"api_key": f"{KEY}…"}, "api_key holds"),
        ("openai:m", {"api_key": KEY.encode()}, "must be a string"),
        ("openai:m", {"headers": {"x-a": f"{KEY}\0"}}, "header x-a holds"),
        ("openai:m", {"headers": {"x-a": 1}}, "must be a string"),
        ("openai:m", {"headers": {f"x-key: {KEY}": ""}}, "header name"),
        ("openai:m", {"headers": {"Content-Length": "1"}}, "leave it out"),
        ("openai:m", {"headers": [("a", "b")]}, "must be a dict"),
        ("openai:m", {"max_tokens": 0}, "max_tokens"),
        ("openai:m", {"profile": {}}, "ModelProfile"),
        ("openai:m", {"limits": 5}, "ReplyLimits"),
        ("openai:m", {"verify": False}, "verify must be"),
        ("openai:m", {"base_url": "https://localhost", "verify": "no.pem"}, "no.pem"),
        ("openai:m", {"http_client": object()}, "httpx.AsyncClient"),
        ("local:m", {"api_key": KEY}, "leave out base_url and api_key"),
    ],
)
async def test_bad_input_is_a_config_error(model, options, words):
    with pytest.raises(ConfigError, match=words) as caught:
        async with open_client(model, **{"base_url": "http://localhost", **options}):
            pass
    assert KEY not in str(caught.value)


def test_bad_limits():
    with pytest.raises(ConfigError, match="event_bytes"):
        ReplyLimits(event_bytes=0)


def test_outside_trio():
    async def main():
        async with open_client("ollama:m"):
            pass

    with pytest.raises(ConfigError, match="runs on trio"):
        asyncio.run(main())


def test_httpx_is_not_imported_until_a_client_is_opened():
    code = "import sys; from bareloop import *; sys.exit('httpx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


async def test_the_local_provider_is_opened_on_demand(monkeypatch):
    @asynccontextmanager
    async def open_local(model, **options):
        yield model, options

    monkeypatch.setattr("bareloop.integrations.local.open_local", open_local)
    async with open_client("local:", max_tokens=5) as opened:
        assert opened == ("default", {"max_tokens": 5, "temperature": None})


async def test_what_a_client_shows():
    url = f"http://me:{KEY}@localhost:9/{KEY}?key={KEY}"
    async with open_client("ollama:qwen3:8b", base_url=url, api_key=KEY) as client:
        assert (client.provider, client.model) == ("ollama", "qwen3:8b")
        assert repr(client) == "<client for ollama:qwen3:8b at http://localhost:9>"
        with pytest.raises(AttributeError):
            client.model = "other"


async def test_options_reach_the_request():
    request = await request_of(
        "groq",
        base_url="{}/?api-version=1",
        headers={"X-Team": "a"},
        max_tokens=7,
        temperature=0.5,
        extra_body={"seed": 1},
    )
    assert request.path == "/v1/chat/completions?api-version=1"
    assert request.headers["x-team"] == "a"
    assert {
        "max_completion_tokens": 7,
        "temperature": 0.5,
        "seed": 1,
    }.items() < request.json.items()


@pytest.mark.parametrize(
    ("provider", "variable", "header", "value"),
    [
        ("openai", "OPENAI_API_KEY", "authorization", f"Bearer {KEY}"),
        ("anthropic", "ANTHROPIC_API_KEY", "x-api-key", KEY),
        ("gemini", "GOOGLE_API_KEY", "x-goog-api-key", KEY),
        ("azure", "AZURE_OPENAI_API_KEY", "api-key", KEY),
    ],
)
async def test_the_key_comes_from_the_environment(provider, variable, header, value, monkeypatch):
    assert header not in (await request_of(provider)).headers
    monkeypatch.setenv(variable, KEY)
    assert (await request_of(provider)).headers[header] == value
    assert header not in (await request_of(provider, api_key="")).headers


@pytest.mark.parametrize("provider", ["groq", "ollama", "anthropic", "openai-chat"])
async def test_one_providers_key_is_not_sent_to_another(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert KEY not in str((await request_of(provider)).headers)


@pytest.mark.parametrize(
    ("provider", "base_url", "used"),
    [
        ("openai-chat", None, True),
        ("openai-responses", "https://eu.api.openai.com/v1", True),
        ("openai", "http://api.openai.com/v1", False),
        ("openai", "https://api.openai.com.example/v1", False),
        ("openai", "https://api.groq.com/openai/v1", False),
        ("vllm", "https://gpu.example/v1", True),
        ("vllm", "https://api.groq.com/openai/v1", False),
    ],
)
async def test_where_a_key_from_the_environment_may_go(provider, base_url, used, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    credentials = Credentials(provider, base_url, None, None, has_auth=False)
    assert await credentials.key() == (KEY if used else "")


async def test_other_ways_to_sign_in():
    assert (await request_of("azure", api_key=lambda: KEY)).headers["authorization"].endswith(KEY)
    headers = (await request_of("gemini", api_key=f"Bearer {KEY}")).headers
    assert headers["authorization"] == f"Bearer {KEY}" and "x-goog-api-key" not in headers
    async with open_fault_server("Hello") as server:
        url = server.base_url().replace("//", "//me:p%40ss@")
        async with server.client(base_url=url) as client:
            await ask(client)
    login = base64.b64encode(b"me:p@ss").decode()
    assert server.requests[0].headers["authorization"] == f"Basic {login}"


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_key_function_is_called_for_each_attempt(is_async):
    numbers = itertools.count()

    def token():
        return f"token-{next(numbers)}"

    async def async_token():
        await trio.lowlevel.checkpoint()
        return token()

    async with (
        open_fault_server(Status(500), "Hello") as server,
        server.client(api_key=async_token if is_async else token) as client,
    ):
        await ask(client, stream_handler=StreamHandler(backoff=0))
    sent = [request.headers["authorization"] for request in server.requests]
    assert sent == ["Bearer token-0", "Bearer token-1"]


@pytest.mark.parametrize("function", [lambda: None, lambda: "", lambda: "a\nb"])
async def test_a_bad_key_function(function):
    async with open_fault_server() as server, server.client(api_key=function) as client:
        with pytest.raises(ConfigError, match="api_key function"):
            await ask(client)
    assert not server.requests


async def test_an_error_in_a_key_function_passes_bare():
    def token():
        raise httpx.ConnectError("no token today")

    async with open_fault_server() as server, server.client(api_key=token) as client:
        with pytest.raises(httpx.ConnectError):
            await ask(client)


def assert_no_key(error, caplog):
    assert error.__cause__ is error.__context__ is None
    shown = "".join(traceback.format_exception(error)) + repr(vars(error)) + caplog.text
    assert not any(KEY[at : at + 12] in shown for at in range(len(KEY) - 11))


@pytest.mark.parametrize("options", [{"api_key": lambda: KEY}, {"headers": {"x-token": KEY}}])
@pytest.mark.parametrize(
    "step",
    [
        Status(401, {"x-request-id": KEY}, {"error": {"message": f"Bad: {KEY}", "code": KEY}}),
        Status(500, body="x" * 1975 + KEY),
        Status(302, {"location": f"http://127.0.0.1/{KEY}"}),
        Say("a", then=StreamError(message=f"Bearer {KEY}")),
        Raw(f"data: {KEY}\n\n"),
    ],
)
async def test_an_echoed_key_is_hidden(step, options, caplog):
    caplog.set_level(logging.INFO)
    async with open_fault_server(default=step) as server, server.client(**options) as client:
        error = await failure(client, stream_handler=StreamHandler(retries=1, backoff=0))
    for each in (error, *error.earlier):
        assert_no_key(each, caplog)


@pytest.mark.parametrize(
    ("query", "headers", "secret"),
    [
        ("?sig=ab%2Bcd%2Fef%2Bgh%3D", {}, "ab%2Bcd"),
        ("?code=abcdefgh", {}, "abcdefgh"),
        ("", {"cookie": "session=abcdefgh; theme=dark"}, "abcdefgh"),
        ("", {"authorization": "Signed id=abcdefgh, at=noon"}, "abcdefgh"),
        ("", {"x-credential": "abcdefgh"}, "abcdefgh"),
    ],
)
async def test_a_credential_is_hidden_as_it_was_sent(query, headers, secret):
    def echo(request):
        said = f"{request.path} {request.headers}"
        assert secret in said
        return Status(404, body=said)

    async with open_fault_server(echo) as server:
        url = server.base_url() + query
        async with server.client(base_url=url, headers=headers) as client:
            assert secret not in str(await failure(client))


async def test_a_key_echoed_in_place_of_a_status_line_is_hidden(caplog):
    async def echo(peer):
        await peer.send_all(
            dict((await read_request(peer)).headers)[b"authorization"] + b"\r\n\r\n"
        )

    async with open_tcp_server(echo) as server, server.client(api_key=KEY) as client:
        error = await failure(client)
    assert "Bearer [hidden]" in str(error)
    assert_no_key(error, caplog)


@pytest.mark.parametrize("status", [307, 308])
async def test_a_redirect_on_the_same_server_is_followed(status):
    moved = Status(status, {"location": "/v2/chat/completions"})
    async with open_fault_server(moved, "Hello") as server, server.client() as client:
        assert await ask(client) == "Hello"
    first, second = server.requests
    assert second.path == "/v2/chat/completions"
    assert (second.headers, second.body) == (first.headers, first.body)


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
async def test_a_redirect_to_another_server_is_refused(status):
    async with (
        open_fault_server("Hello") as other,
        open_fault_server(Status(status, {"location": f"{other.url}/v1/messages"})) as server,
        server.client("anthropic") as client,
    ):
        error = await failure(client)
    assert (error.status, error.retryable, other.connections_made) == (status, False, 0)
    assert other.url in str(error)


@pytest.mark.parametrize("location", ["/v1/chat/completions", "http://[", "mailto:a", None])
async def test_a_redirect_that_leads_nowhere(location):
    step = Status(307, {"location": location} if location else {})
    async with open_fault_server(default=step) as server, server.client() as client:
        assert "redirect" in str(await failure(client))
    assert len(server.requests) <= 6

import itertools

import httpx
import httpx2
import pytest
import trio
import trio.testing

from bareloop import BareLoop, ConfigError
from bareloop.testing import Reset, Say, Stall, Status, open_fault_server
from tests.clients.support import ask, client_tls, failure, server_tls, stream

either = pytest.mark.parametrize("httpx", [httpx, httpx2], ids=["httpx", "httpx2"])


@either
async def test_its_failures_are_api_errors(httpx):
    async with (
        open_fault_server(Reset(), Say("a", then=Reset()), Status(503), "Hello") as server,
        open_fault_server(tls=server_tls()) as stranger,
        httpx.AsyncClient() as http,
        server.client(http_client=http) as client,
    ):
        kinds = [(await failure(client)).kind for _ in range(3)]
        assert kinds == ["network", "network", "server"]
        assert await ask(client, stream=False) == "Hello"
        async with stranger.client(http_client=http) as other:
            assert "is not trusted" in str(await failure(other))


@either
async def test_its_settings_apply_and_it_stays_open(httpx):
    bodies = []

    async def hook(request):
        bodies.append(request.content)

    options = {"headers": {"x-team": "a"}, "params": {"p": "1"}, "event_hooks": {"request": [hook]}}
    async with (
        open_fault_server("Hello", tls=server_tls()) as server,
        httpx.AsyncClient(verify=client_tls(), **options) as http,
    ):
        async with server.client("gemini", http_client=http) as client:
            assert await ask(client) == "Hello"
        assert not http.is_closed
        with pytest.raises(ConfigError, match="closed"):
            await ask(client)
    [request] = server.requests
    assert request.headers["x-team"] == "a" and bodies == [request.body]
    assert set(request.path.split("?")[1].split("&")) == {"p=1", "alt=sse"}


async def test_its_timeout_does_not_cut_a_slow_reply(mock_clock):
    async def slow(request):
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(100)
        await trio.testing.wait_all_tasks_blocked()
        return "Hello"

    async with (
        open_fault_server(slow) as server,
        httpx.AsyncClient() as http,
        server.client(http_client=http) as client,
    ):
        assert await ask(client) == "Hello"


async def test_it_follows_no_redirect_to_another_host():
    async with (
        open_fault_server("Hello") as other,
        open_fault_server(Status(307, {"location": f"{other.url}/v1/messages"})) as server,
        httpx.AsyncClient(follow_redirects=True) as http,
        server.client("anthropic", http_client=http) as client,
    ):
        assert (await failure(client)).status == 307
    assert other.connections_made == 0


@either
async def test_a_hook_may_read_the_body(httpx):
    async with (
        open_fault_server("Hello") as server,
        httpx.AsyncClient(event_hooks={"response": [httpx.Response.aread]}) as http,
        server.client(http_client=http) as client,
    ):
        assert await ask(client) == "Hello"


async def test_a_mock_transport_that_never_ends(collected):
    async def body():
        yield stream()
        while True:
            yield b": ping\n\n"

    class Body(httpx.AsyncByteStream):
        def __aiter__(self):
            self.chunks = body()
            return self.chunks

        async def aclose(self):
            await self.chunks.aclose()

    transport = httpx.MockTransport(lambda request: httpx.Response(200, stream=Body()))
    async with (
        open_fault_server() as server,
        httpx.AsyncClient(transport=transport) as http,
        server.client(http_client=http) as client,
    ):
        assert await ask(client) == "Hello"


@either
async def test_a_cancel_at_any_tick_costs_its_pool_no_slot_and_no_socket(httpx, sockets, collected):
    limits = httpx.Limits(max_connections=1)
    async with (
        open_fault_server(default=Say("a", then=Stall()), tls=server_tls()) as server,
        httpx.AsyncClient(verify=client_tls(), limits=limits) as http,
        server.client(http_client=http) as client,
    ):
        for ticks in itertools.count():
            async with BareLoop(client).turn_stream("Hi") as events:
                for _ in range(ticks):
                    await trio.lowlevel.checkpoint()
            assert all(each.fileno() == -1 for each in sockets)
            if events.output.text:
                break
        assert len(sockets) > 10


@either
async def test_a_cancel_just_as_it_has_connected_costs_its_pool_no_slot(
    httpx, monkeypatch, sockets
):
    do_handshake = trio.SSLStream.do_handshake

    async def then_cancel(stream):
        await do_handshake(stream)
        scope.cancel()

    async with (
        open_fault_server("Hello", tls=server_tls()) as server,
        httpx.AsyncClient(verify=client_tls(), limits=httpx.Limits(max_connections=1)) as http,
        server.client(http_client=http) as client,
    ):
        with monkeypatch.context() as patch, trio.CancelScope() as scope:
            patch.setattr(trio.SSLStream, "do_handshake", then_cancel)
            await ask(client)
        assert scope.cancelled_caught and sockets[0].fileno() == -1
        assert await ask(client) == "Hello"

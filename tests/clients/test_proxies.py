import base64
import socket

import httpx
import pytest
import trio

from bareloop import ConfigError
from bareloop.clients.environment import proxy_for
from bareloop.testing import open_fault_server
from tests.clients.support import (
    ask,
    client_tls,
    failure,
    hang_up_of,
    open_tcp_server,
    read_request,
    response,
    server_tls,
    still_open,
    stream,
)


async def relay(peer, server, greeting):
    async def pump(source, sink, scope):
        try:
            async for data in source:
                await sink.send_all(data)
        except trio.BrokenResourceError:
            pass
        scope.cancel()

    async with await trio.open_tcp_stream("127.0.0.1", server.port) as far:
        await peer.send_all(greeting)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pump, peer, far, nursery.cancel_scope)
            nursery.start_soon(pump, far, peer, nursery.cancel_scope)


def tunnel_to(server, heads):
    async def tunnel(peer):
        heads.append(await read_request(peer))
        await relay(peer, server, b"HTTP/1.1 200 OK\r\n\r\n")

    return tunnel


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [(502, b"<h1>Bad Gateway</h1>", "server"), (407, b"", "auth"), (401, b'{"error": 1}', "auth")],
)
async def test_an_answer_that_may_be_the_proxys_names_it(status, body, kind, monkeypatch):
    async def refuse(peer):
        await read_request(peer)
        await peer.send_all(response(body).replace(b"200", b"%d" % status, 1))

    async with open_fault_server() as server, open_tcp_server(refuse) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//me:hunter2@"))
        async with server.client() as client:
            error = await failure(client)
    assert (error.status, error.kind) == (status, kind)
    assert f"the proxy at 127.0.0.1:{proxy.port}" in str(error)
    assert body.startswith(b"{") or "add 127.0.0.1 to NO_PROXY" in str(error)
    assert "provider's" not in str(error) and "hunter2" not in str(error)


async def test_a_proxy_that_is_down_is_named(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setenv("HTTPS_PROXY", address)
        async with open_fault_server(tls=server_tls()) as server, server.client() as client:
            assert f"the proxy at {address} (" in str(await failure(client))


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
async def test_plain_http_goes_through_the_proxy(variable, monkeypatch):
    async def forward(peer):
        head = await read_request(peer)
        await peer.send_all(response(stream(head.target.decode())))

    async with open_fault_server("direct") as server, open_tcp_server(forward) as proxy:
        monkeypatch.setenv(variable, f"127.0.0.1:{proxy.port}")
        async with server.client() as client:
            assert await ask(client) == f"{server.url}/v1/chat/completions"
        monkeypatch.setenv("NO_PROXY", "fd00::/8,::1,127.0.0.0/8")
        async with server.client() as client:
            assert await ask(client) == "direct"


@pytest.mark.parametrize("tls", [False, True], ids=["http proxy", "https proxy"])
async def test_https_is_tunnelled_and_the_proxy_sees_no_key(tls, monkeypatch, sockets):
    heads = []
    async with (
        open_fault_server(default="Hello", tls=server_tls()) as server,
        open_tcp_server(tunnel_to(server, heads), tls=tls) as proxy,
    ):
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//me:pass@"))
        async with server.client(verify=client_tls()) as client:
            assert await ask(client) == await ask(client) == "Hello"
            mine = [s for s in sockets if s.fileno() != -1 and s.getpeername()[1] == proxy.port]
            assert all(s.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE) for s in mine)
    assert (heads[0].method, heads[0].target) == (b"CONNECT", b"127.0.0.1:%d" % server.port)
    headers = dict(heads[0].headers)
    assert headers[b"proxy-authorization"] == b"Basic " + base64.b64encode(b"me:pass")
    assert b"authorization" not in headers
    assert "proxy-authorization" not in server.requests[0].headers


@pytest.mark.parametrize(
    ("said", "retryable"),
    [(b"200 OK", True), (b"502 Bad Gateway", True), (b"407 Who Are You", False)],
)
async def test_a_proxy_that_answers_connect_and_closes(said, retryable, monkeypatch, collected):
    async def close(peer):
        await read_request(peer)
        await peer.send_all(b"HTTP/1.1 %s\r\n\r\n" % said)

    async with (
        open_fault_server("Hello", tls=server_tls()) as server,
        open_tcp_server(close, tunnel_to(server, [])) as proxy,
    ):
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        async with server.client(verify=client_tls()) as client:
            error = await failure(client)
            assert (error.kind, error.retryable) == ("network", retryable)
            assert f"the proxy at 127.0.0.1:{proxy.port}" in str(error)
            assert await ask(client) == "Hello"


@pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])
async def test_a_socks_proxy(tls, monkeypatch):
    async def socks(peer):
        await peer.receive_some()
        await peer.send_all(b"\x05\x00")  # No login is needed.
        asked.append(await peer.receive_some())
        await relay(peer, server, b"\x05\x00\x00\x01" + bytes(6))

    asked = []
    async with (
        open_fault_server("Hello", tls=server_tls() if tls else None) as server,
        open_tcp_server(socks) as proxy,
    ):
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{proxy.port}")
        async with server.client(verify=client_tls()) as client:
            assert await ask(client) == "Hello"
        await server.wait_until_closed()
    assert asked == [b"\x05\x01\x00\x01\x7f\x00\x00\x01" + server.port.to_bytes(2)]


@pytest.mark.parametrize(
    ("verdict", "code", "outcome"),
    [(0, 0, "Hello"), (1, 0, "password is wrong"), (0, 4, "host unreachable")],
)
async def test_a_socks_proxy_with_a_login_looks_up_the_name(verdict, code, outcome, monkeypatch):
    async def socks(peer):
        for said in b"\x05\x02", bytes([1, verdict]):
            asked.append(await peer.receive_some())
            await peer.send_all(said)
        asked.append(await peer.receive_some())
        await relay(peer, server, bytes([5, code, 0, 1]) + bytes(6))

    asked = []
    async with open_fault_server("Hello") as server, open_tcp_server(socks) as proxy:
        monkeypatch.setenv("ALL_PROXY", f"socks5://me:pass@127.0.0.1:{proxy.port}")
        async with server.client(base_url="http://model.test/v1") as client:
            assert outcome in str(await (failure if verdict or code else ask)(client))
    assert asked[1] == b"\x01\x02me\x04pass"
    assert verdict or asked[2] == b"\x05\x01\x00\x03\x0amodel.test\x00\x50"
    assert not any("proxy-authorization" in each.headers for each in server.requests)


@pytest.mark.parametrize(
    "said", [b"", b"HTTP/1.1 400 No\r\n\r\n", b"\x05\xff"], ids=["closes", "http", "refuses"]
)
async def test_a_socks_proxy_that_fails_is_named(said, monkeypatch, sockets, collected):
    async def fail(peer):
        await peer.receive_some()
        await peer.send_all(said)

    async with open_fault_server() as server, open_tcp_server(fail) as proxy:
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{proxy.port}")
        async with server.client() as client:
            error = await failure(client)
            assert sockets and not still_open(sockets)
    assert error.kind == "network" and f"the proxy at 127.0.0.1:{proxy.port}" in str(error)


@pytest.mark.parametrize("ending", ["cancel", "timeout"])
async def test_a_socks_proxy_that_stalls(ending, monkeypatch, mock_clock, sockets, collected):
    async def stall(peer):
        await peer.receive_some()
        scope.cancel() if ending == "cancel" else mock_clock.jump(31)
        await hang_up_of(peer)

    async with open_fault_server() as server, open_tcp_server(stall) as proxy:
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{proxy.port}")
        async with server.client() as client:
            with trio.CancelScope() as scope:
                assert "took too long" in str(await failure(client))
            assert sockets and not still_open(sockets)


async def test_a_proxys_password_is_hidden_if_it_is_echoed(monkeypatch):
    async def echo(peer):
        login = dict((await read_request(peer)).headers)[b"proxy-authorization"]
        said = b"%s is %s" % (login, base64.b64decode(login.split()[1]))
        await peer.send_all(response(said).replace(b"200", b"407", 1))

    async with open_fault_server() as server, open_tcp_server(echo) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//me:hunter2@"))
        async with server.client() as client:
            assert "Basic [hidden] is me:[hidden]" in str(await failure(client))


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("*", "a.test", None),
        ("a.test", "x.a.test", "aa.test"),
        ("b.test, .A.test", "a.test", "c.test"),
        ("*.a.test", "x.a.test", "a.test.b.test"),
        ("a.test:443", "a.test", "a.test:8443"),
        ("192.0.2.0/25", "192.0.2.7", "192.0.2.200"),
        ("192.0.2.1:8443", "192.0.2.1:8443", "192.0.2.1"),
        ("2001:db8::/48", "[2001:db8::5]", "[2001:db8:1::5]"),
        ("[2001:db8::]/48", "[2001:db8::5]", "192.0.2.1"),
        ("2001:db8::1", "[2001:db8:0::1]:8443", "[2001:db8::2]"),
        ("[2001:db8::1]:8443", "[2001:db8::1]:8443", "[2001:db8::1]"),
        ("/,:,[,::/999,.,a:b,,a.test", "a.test", "b.test"),
    ],
)
def test_no_proxy(no_proxy, direct, proxied, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_for(httpx.URL(f"https://{direct}")) is None
    assert proxied is None or proxy_for(httpx.URL(f"https://{proxied}")).url.port == 3128


@pytest.mark.parametrize(
    "value", ["ftp://me:hunter2@p.test", "http://me:hunter2@p.test:x", "http://"]
)
async def test_a_malformed_proxy_is_a_config_error(value, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", value)
    async with open_fault_server() as server:
        with pytest.raises(ConfigError, match="HTTP_PROXY") as caught:
            async with server.client():
                pass
    assert "hunter2" not in str(caught.value) and caught.value.__context__ is None

"""The fault server's sockets."""

import json
import ssl
import subprocess
import sys

import httpx
import pytest
import trio
import trustme

from bareloop import ApiError, BareLoop
from bareloop.testing import Pings, Raw, Say, Stall, fault_server_in_thread, open_fault_server

ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(params=["plain", "tls"])
def contexts(request):
    if request.param == "plain":
        return None, None
    authority = trustme.CA()
    server, client = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    return server, client


async def test_connections_are_kept_alive(contexts, mock_clock):
    async with open_fault_server(default="Hi", tls=contexts[0]) as server:
        async with server.client(verify=contexts[1]) as client:
            for _ in range(10):
                await BareLoop(client).turn("Hi")
            assert server.open_connections == server.connections_made == 1
        await server.wait_until_closed()
    assert server.requests[0].headers["authorization"] == "Bearer test-key"


@pytest.mark.parametrize("step", [Stall(), Say("Hel", then=Stall()), Pings(every=3600)])
async def test_a_hang_up_is_noticed_during_a_stall(contexts, step):
    async with (
        open_fault_server(step, tls=contexts[0]) as server,
        server.client(verify=contexts[1]) as client,
    ):
        async with BareLoop(client).turn_stream("Hi"):
            await server.wait_until_stalled()
            assert server.open_connections == 1
        await server.wait_until_idle()
        await server.wait_until_closed()


async def test_raw_bodies_and_split_writes():
    raw = Raw(b"\xff0123456", status=418, headers={"Content-Type": "tea/pot"})
    async with (
        open_fault_server(raw, split=3) as server,
        httpx.AsyncClient(verify=False) as http,
        http.stream("POST", f"{server.base_url()}/chat/completions", json=ASK) as response,
    ):
        assert (response.status_code, response.headers["content-type"]) == (418, "tea/pot")
        assert [chunk async for chunk in response.aiter_raw()] == [b"\xff01", b"234", b"56"]


async def test_a_spent_script_is_a_violation():
    async with open_fault_server() as server, server.client() as client:
        with pytest.raises(ApiError, match="no step for request 1"):
            await BareLoop(client).turn("Hi")
    assert len(server.violations) == 1


async def test_a_client_that_is_not_http_does_no_harm():
    async with open_fault_server("Hi") as server, server.client() as client:
        async with await trio.open_tcp_stream("127.0.0.1", server.port) as stream:
            await stream.send_all(b"not http\r\n\r\n")
            assert await stream.receive_some() == b""
        assert (await BareLoop(client).turn("Hi")).text == "Hi"


def test_a_sync_test_with_a_client_in_another_process():
    program = (
        "import sys, urllib.request as r\n"
        "while True: print(r.urlopen(sys.argv[1], sys.argv[2].encode()).read().decode())"
    )
    with fault_server_in_thread("Hello", Stall()) as server:
        url = f"{server.base_url()}/chat/completions"
        command = [sys.executable, "-uc", program, url, json.dumps(ASK)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            trio.run(server.wait_for_requests, 2)
            trio.run(server.wait_until_stalled)
            child.kill()
            assert json.load(child.stdout)["choices"][0]["message"]["content"] == "Hello"
        trio.run(server.wait_until_closed)


def test_an_error_in_a_step_reaches_the_test():
    with pytest.raises(ZeroDivisionError), fault_server_in_thread(lambda _: 1 / 0) as server:
        httpx.post(f"{server.base_url()}/chat/completions", json=ASK, verify=False)


def test_the_kit_does_not_import_pytest():
    program = "import sys, bareloop.testing; assert 'pytest' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)

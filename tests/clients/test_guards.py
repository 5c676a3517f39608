"""A machine that is out of file descriptors, and an httpcore whose insides have changed."""

import json
import subprocess
import sys

import httpx
import pytest
import trio
from httpcore._backends.trio import TrioStream

from bareloop import ConfigError
from bareloop.testing import open_fault_server
from tests.clients.support import (
    answer,
    answer_all,
    ask,
    failure,
    open_tcp_server,
    read_request,
    server_tls,
    still_open,
)

STARVED = """
import json, os, resource, sys, trio
from bareloop import ApiError, BareLoop, open_client

async def main():
    async with open_client("anthropic:m", base_url=sys.argv[1]) as client:
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        held, endings = [], []
        try:
            while True:
                held.append(os.dup(1))
        except OSError:
            pass
        for _ in range(2):
            try:
                endings.append((await BareLoop(client).turn("Hi")).text)
            except ApiError as error:
                endings.append([error.kind, error.retryable, str(error)])
            os.close(held.pop())
    print(json.dumps(endings))

trio.run(main)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sets a POSIX limit")
@pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])
async def test_a_first_request_with_no_descriptor_free_and_a_second_with_one(tls):
    async with open_fault_server("Hello", tls=server_tls() if tls else None) as server:
        command = [sys.executable, "-c", STARVED, server.url]
        done = await trio.run_process(command, capture_stdout=True, stdin=subprocess.DEVNULL)
    (kind, retryable, words), second = json.loads(done.stdout)
    assert (kind, retryable) == ("network", True) and "open files" in words
    assert "is not trusted" in second[2] if tls else second == "Hello"


@pytest.fixture
def without_events(monkeypatch):
    """Hides the trace events that have these words in their names."""
    handle = httpx.AsyncHTTPTransport.handle_async_request

    def hide(words):
        async def changed(transport, request):
            async def trace(event, info, real=request.extensions["trace"]):
                if words not in event:
                    await real(event, info)

            request.extensions["trace"] = trace
            return await handle(transport, request)

        monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", changed)

    return hide


async def test_sockets_are_still_closed_without_the_trace(without_events, sockets):
    without_events("")
    async with open_fault_server("Hello") as server:
        async with server.client() as client:
            with pytest.warns(RuntimeWarning, match="may leave a socket open"):
                assert await ask(client) == "Hello"
        assert sockets and not still_open(sockets)


async def test_a_socket_that_cannot_be_found_is_an_error_and_no_leak(monkeypatch, sockets):
    monkeypatch.setattr(TrioStream, "get_extra_info", lambda stream, name: None)
    async with open_fault_server("Hello") as server, server.client() as client:
        with pytest.raises(ConfigError, match="pip install httpcore"):
            await ask(client)
        assert sockets and not still_open(sockets)


async def test_a_renamed_event_is_noticed(without_events, patient):
    without_events("send_request_headers")
    async with open_fault_server(default="Hello") as server, server.client() as client:
        await ask(client)
        with pytest.warns(RuntimeWarning, match="closing connection"):
            assert await ask(client) == "Hello"


async def test_nothing_is_sent_twice_if_a_read_cannot_be_watched(monkeypatch, patient):
    def frozen(stream, name, value):
        if name == "read":
            raise AttributeError(name)
        object.__setattr__(stream, name, value)

    async def first(peer):
        await answer(peer)
        await answer(peer)
        await read_request(peer)
        await peer.send_all(b"HTTP/1.1 2")

    monkeypatch.setattr(TrioStream, "__setattr__", frozen, raising=False)
    async with open_tcp_server(first, answer_all) as server, server.client() as client:
        await ask(client)
        with pytest.warns(RuntimeWarning, match="closing connection"):
            assert await ask(client) == "Hello"
        assert (await failure(client)).kind == "network"
        assert server.made == 1

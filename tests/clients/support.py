"""Servers that misbehave below the level of HTTP, where the fault server's script cannot go."""

import json
import socket
import ssl
import struct
import time
from contextlib import asynccontextmanager, suppress

import h11
import pytest
import trio
import trustme

from bareloop import ApiError, BareLoop, open_client
from bareloop.support import open_plain_nursery

CA = trustme.CA(organization_name="bareloop", organization_unit_name="tests")
SUBJECT_HASH = "0635d3f1"  # OpenSSL finds a CA in a folder by `openssl x509 -subject_hash`.
DONE = b"data: [DONE]\n\n"


def server_tls():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    CA.issue_cert("127.0.0.1").configure_cert(context)
    return context


def client_tls():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    CA.configure_trust(context)
    return context


def event(text, finish=None):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish}
    return b"data: %s\n\n" % json.dumps({"choices": [choice]}, ensure_ascii=False).encode()


def stream(text="Hello"):
    return event(text) + event("", "stop") + DONE


def whole(text="Hello"):
    message = {"role": "assistant", "content": text}
    return json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode()


def response(body):
    return b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)


async def ask(client, **options):
    return (await BareLoop(client, **options).turn("Hi")).text


async def failure(client, **options):
    with pytest.raises(ApiError) as caught:
        await ask(client, **options)
    return caught.value


async def until(condition):
    while not condition():
        await trio.to_thread.run_sync(time.sleep, 0.002)  # The test's clock may stand still.


async def read_request(peer):
    parser, head = h11.Connection(h11.SERVER), None
    while not isinstance(item := parser.next_event(), h11.EndOfMessage):
        if item is h11.NEED_DATA:
            parser.receive_data(await peer.receive_some())
        elif isinstance(item, h11.Request):
            head = item
        elif isinstance(item, h11.ConnectionClosed):
            raise trio.BrokenResourceError
    return head


async def hang_up_of(peer):
    with suppress(trio.BrokenResourceError):
        async for _ in peer:
            pass


def reset(peer):
    tcp = getattr(peer, "transport_stream", peer)
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    tcp.socket.close()


class TcpServer:
    def __init__(self, port, tls):
        self.port = port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
        self.made = self.open = 0

    def client(self, **options):
        return open_client("openai-chat:m", **{"base_url": self.url, **options})


@asynccontextmanager
async def open_tcp_server(*handlers, tls=False):
    """Each connection gets the next handler, and the last one serves all the rest."""
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    server = TcpServer(listener.socket.getsockname()[1], tls)
    context = server_tls() if tls else None

    async def serve(tcp):
        handler = handlers[min(server.made, len(handlers) - 1)]
        server.made += 1
        server.open += 1
        peer = trio.SSLStream(tcp, context, server_side=True) if tls else tcp
        with suppress(trio.BrokenResourceError):
            await handler(peer)
        server.open -= 1

    async with open_plain_nursery() as nursery:
        await nursery.start(trio.serve_listeners, serve, [listener])
        yield server
        nursery.cancel_scope.cancel()


async def answer(peer):
    await read_request(peer)
    await peer.send_all(response(stream()))


async def answer_all(peer):
    while True:
        await answer(peer)


def still_open(sockets):
    return [each for each in sockets if each.fileno() != -1]

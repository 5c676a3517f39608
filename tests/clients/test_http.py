"""HTTP/1.1 itself: the ways to frame a response, and servers that break its rules."""

import pytest
import trio

from bareloop import BareLoop
from tests.clients.support import (
    answer_all,
    ask,
    client_tls,
    event,
    failure,
    hang_up_of,
    open_tcp_server,
    read_request,
    reset,
    response,
    still_open,
    stream,
    whole,
)

both_schemes = pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])

BODY = whole("Hé")
OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


def chunk(data, extension=b""):
    return b"%x%s\r\n%s\r\n" % (len(data), extension, data)


KEPT = {
    "length": response(BODY),
    "chunks": CHUNKED + chunk(BODY[:9], b";a=b") + chunk(BODY[9:]) + b"0\r\nx-sum: 1\r\n\r\n",
    "events": CHUNKED + chunk(stream("Hé")) + chunk(b""),
    "interim": b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 102 Processing\r\n\r\n"
    b"HTTP/1.1 103 Early Hints\r\ncontent-encoding: br\r\n\r\n" + response(BODY),
    "interim close": b"HTTP/1.1 100 Continue\r\nconnection: close\r\n\r\n" + response(BODY),
    "bare line feeds": response(BODY).replace(b"\r\n", b"\n"),
    "odd headers": response(BODY).replace(
        OK, b"HTTP/1.1 200\r\nx-a:\r\nx-b: \xe9\r\n c\r\nupgrade: h2\r\nconnection: upgrade\r\n"
    ),
    "length and chunks": CHUNKED.replace(OK, OK + b"content-length: 1\r\n")
    + chunk(BODY, b" ")
    + chunk(b""),
}
CLOSED = {
    "to the end": OK + b"\r\n" + BODY,
    "HTTP/1.0": response(BODY).replace(b"1.1", b"1.0"),
    "HTTP/1.2": response(BODY).replace(b"1.1 200 OK", b"1.2 200 OK\r\nconnection: close"),
    "close": response(BODY).replace(OK, OK + b"Connection: close\r\n"),
}


@pytest.mark.parametrize("name", [*KEPT, *CLOSED])
async def test_a_response_that_is_split_at_any_byte(name, mock_clock, monkeypatch):
    data = (KEPT | CLOSED)[name]

    async def serve(peer):
        while True:
            await read_request(peer)
            await peer.send_all(data)
            if name == "to the end":
                return

    async def open_tcp_stream(*args, connect=trio.open_tcp_stream):
        # The kernel would join what a server sent apart, so the client's reads are cut short.
        tcp = await connect(*args)
        recv = tcp.socket.recv
        tcp.socket.recv = lambda most: recv(sizes.pop() if sizes else most)
        return tcp

    monkeypatch.setattr(trio, "open_tcp_stream", open_tcp_stream)
    splits = [[size] for size in range(1, len(data))] + [[1] * len(data)]
    async with open_tcp_server(serve) as server, server.client() as client:
        for sizes in splits:
            assert await ask(client) == "Hé"
            assert not sizes
    assert server.made == (1 if name in KEPT else len(splits))


@pytest.mark.parametrize("name", ["length", "chunks", "interim"])
async def test_a_response_that_is_cut_at_any_byte_is_an_error_to_retry(name):
    async def serve(peer):
        await read_request(peer)
        await peer.send_all(data[:size])

    data = KEPT[name]
    head = data.index(b"\r\n\r\n", data.index(OK)) + 4
    async with open_tcp_server(serve) as server, server.client() as client:
        for size in range(len(data)):
            error = await failure(client)
            assert error.retryable and error.kind == ("network" if size < head else "truncated")


@both_schemes
@pytest.mark.parametrize("extra", [response(whole("Forged")), b"junk"], ids=["response", "junk"])
async def test_what_follows_a_response_never_answers_the_next_request(extra, tls, mock_clock):
    async def first(peer):
        await read_request(peer)
        # Over TLS, the response fills one record exactly, and the next comes in the same read.
        await peer.send_all(
            response(BODY.ljust(2**14 - len(response(bytes(10_000))) + 10_000)) + extra
        )
        await hang_up_of(peer)

    async with (
        open_tcp_server(first, answer_all, tls=tls) as server,
        server.client(verify=client_tls()) as client,
    ):
        assert (await ask(client), await ask(client)) == ("Hé", "Hello")


async def test_what_a_server_says_on_an_idle_connection_is_no_answer(mock_clock, sockets):
    async def first(peer):
        await read_request(peer)
        await peer.send_all(response(BODY))
        await idle.wait()
        await peer.send_all(b"HTTP/1.1 408 Request Timeout\r\n\r\n")
        await hang_up_of(peer)

    idle = trio.Event()
    async with open_tcp_server(first, answer_all) as server, server.client() as client:
        await ask(client)
        idle.set()
        await trio.lowlevel.wait_readable(sockets[0])
        assert await ask(client) == "Hello"


async def test_the_deltas_before_a_broken_chunk_are_shown():
    async def serve(peer):
        await read_request(peer)
        await peer.send_all(CHUNKED + chunk(event("So far")) + b"zz\r\n")
        await hang_up_of(peer)

    seen = []
    async with open_tcp_server(serve) as server, server.client() as client:
        assert (await failure(client, on_event=seen.append)).kind == "truncated"
    assert "So far" in [getattr(each, "text", None) for each in seen]


@pytest.mark.parametrize(
    ("start", "again"),
    [
        (b"HTTP/1.1 200 ", b"O"),
        (OK + b"x: ", b"y"),
        (OK, b"x: y\r\n"),
        (b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
        (b"", b"\r\n"),
        (CHUNKED + b"1;", b"x"),
        (CHUNKED + chunk(BODY) + b"0\r\nx: ", b"y"),
    ],
    ids=["reason", "header", "headers", "interim", "blank lines", "extension", "trailer"],
)
async def test_a_head_that_never_ends(start, again, sockets):
    async def flood(peer):
        await read_request(peer)
        await peer.send_all(start)
        while True:
            await peer.send_all(again * 5000)

    async with open_tcp_server(flood) as server, server.client() as client:
        assert "headers are over 102,400 bytes" in str(await failure(client))
        assert not still_open(sockets)


async def test_a_switch_of_protocols_is_an_error():
    async def serve(peer):
        await read_request(peer)
        await peer.send_all(b"HTTP/1.1 101 Go\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n")
        await hang_up_of(peer)

    async with open_tcp_server(serve) as server, server.client() as client:
        assert (await failure(client)).kind == "network"


@both_schemes
@pytest.mark.parametrize("then", ["stops reading", "resets"])
async def test_an_error_that_comes_before_the_request_is_sent_whole(then, tls, sockets):
    async def refuse(peer):
        await peer.receive_some(100)
        body = b'{"error": "Who are you?"}'
        await peer.send_all(b"HTTP/1.1 401 No\r\ncontent-length: %d\r\n\r\n" % len(body))
        await peer.send_all(body)
        if then == "resets":
            reset(peer)
        await trio.sleep_forever()

    async with (
        open_tcp_server(refuse, answer_all, tls=tls) as server,
        server.client(verify=client_tls()) as client,
    ):
        error = await failure(client, system="x" * 10_000_000)
        assert await ask(client) == "Hello"
        assert sockets[0] not in still_open(sockets)
    assert error.kind == "auth" and "Who are you?" in str(error)


@both_schemes
async def test_a_request_is_sent_whole_although_its_response_has_begun(tls, mock_clock):
    async def serve(peer):
        await peer.send_all(CHUNKED)
        await read_request(peer)
        await peer.send_all(chunk(stream()) + chunk(b""))

    async with (
        open_tcp_server(serve, tls=tls) as server,
        server.client(verify=client_tls()) as client,
    ):
        assert (await BareLoop(client).turn("x" * 3_000_000)).text == "Hello"


async def test_a_request_id_holds_no_control_character():
    async def serve(peer):
        await read_request(peer)
        await peer.send_all(b"HTTP/1.1 500 No\r\nx-request-id: a\x1b[2Jb\r\n\r\n")

    async with open_tcp_server(serve) as server, server.client() as client:
        assert (await failure(client)).request_id == "a[2Jb"

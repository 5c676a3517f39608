import base64
import gzip
import json
import tracemalloc
import zlib
from contextlib import contextmanager

import pytest
import trio
import trio.testing

from bareloop import BareLoop, Message, Progress, ReplyLimits, Request, TextDelta
from bareloop.testing import Raw, Reset, Say, Stall, Status, StreamError, open_fault_server
from tests.clients.support import (
    DONE,
    ask,
    event,
    failure,
    open_tcp_server,
    read_request,
    stream,
    whole,
)

WIRES = ["openai-chat", "openai-responses", "anthropic", "gemini"]
SSE = {"content-type": "text/event-stream"}
JSON = {"content-type": "application/json"}


async def text_of(step, *, split=None, stream=True, wire="openai-chat", **options):
    async with (
        open_fault_server(step, split=split) as server,
        server.client(wire, **options) as client,
    ):
        return await ask(client, stream=stream)


async def error_of(step, *, stream=True, wire="openai-chat", **options):
    async with open_fault_server(step) as server, server.client(wire, **options) as client:
        return await failure(client, stream=stream)


@contextmanager
def memory_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


async def test_progress_comes_with_the_head():
    async with (
        open_fault_server(Raw(b"", headers={"x-request-id": "r1"}, then=Stall())) as server,
        server.client() as client,
    ):
        seen = []

        async def emit(delta):
            seen.append(delta)
            scope.cancel()

        with trio.CancelScope() as scope:
            await client.send(Request((Message("user", "Hi"),)), emit)
    assert seen == [Progress(status=200, request_id="r1")]


@pytest.mark.parametrize("wire", WIRES)
async def test_a_stream_of_single_bytes(wire):
    assert await text_of(Say("a\u2028€", "\x85😀"), split=1, wire=wire) == "a\u2028€\x85😀"


@pytest.mark.parametrize("headers", [SSE, JSON, {"content-type": "text/plain"}])
@pytest.mark.parametrize("body", [stream(), whole()], ids=["events", "json"])
@pytest.mark.parametrize("streamed", [True, False])
async def test_either_kind_of_body_answers_either_kind_of_request(streamed, body, headers):
    step = Raw(b"\xef\xbb\xbf\n\n" + body, headers=headers)
    assert await text_of(step, split=2, stream=streamed) == "Hello"


async def test_a_reply_asked_for_whole_is_shown_whole():
    seen = []
    async with (
        open_fault_server(Raw(event("Hel") + stream("lo"))) as server,
        server.client() as client,
    ):
        await ask(client, stream=False, on_event=seen.append)
    assert [each.text for each in seen if isinstance(each, TextDelta)] == ["Hello"]


@pytest.mark.parametrize("ending", [event("", "stop")[:-2], event("", "stop")[:-1], DONE[:-2]])
async def test_the_last_event_needs_no_blank_line(ending):
    assert await text_of(Raw(event("Hello") + ending)) == "Hello"


async def test_a_stream_cut_at_any_byte_is_truncated():
    body = event("Hé") + event("", "stop")
    async with open_fault_server() as server, server.client() as client:
        for size in range(len(body) - 2):
            server.add(Raw(body[:size]))
            assert (await failure(client)).kind == "truncated", body[:size]


async def test_nothing_after_the_terminal_event_counts():
    assert await text_of(Raw(stream() + event("more") + b"data: {junk")) == "Hello"


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (Raw(event("a"), then=Reset()), "network"),
        (Raw(event("a"), headers={"content-length": "999"}), "truncated"),
        (Raw(whole()[:20], headers={"content-length": "999"}), "truncated"),
        (Raw(event("a") + b"data: {junk\n\n"), "malformed"),
        (Raw("<html>Sign in</html>", headers={"content-type": "text/html"}), "malformed"),
        (Raw(event("a") + b'event: error\ndata: {"message": "no"}\n\n' + DONE), "server"),
        (Raw(event("a") + b'error: {"code": 400, "message": "no"}\n\n' + DONE), "bad_request"),
        (Say("a", then=StreamError("rate_limit")), "rate_limit"),
    ],
)
async def test_a_failure_under_status_200_keeps_the_status_and_request_id(step, kind):
    error = await error_of(step)
    assert (error.kind, error.status, error.request_id) == (kind, 200, "req_1")


@pytest.mark.parametrize("ending", ["", "\n", "\n\n"])
async def test_geminis_bare_error(ending):
    said = {"candidates": [{"content": {"parts": [{"text": "a"}]}, "finishReason": "STOP"}]}
    bare = json.dumps({"error": {"code": 429, "message": "Busy."}}, indent=2)
    error = await error_of(Raw(f"data: {json.dumps(said)}\r\n\r\n{bare}{ending}"), wire="gemini")
    assert error.kind == "rate_limit" and "Busy." in str(error)


@pytest.mark.parametrize("junk", [b"SSH-2.0-x\r\n\r\n", b"HTTP/1.1 200 OK\r\nx: " + b"y" * 200_000])
async def test_a_server_that_does_not_speak_http(junk):
    async def babble(peer):
        await read_request(peer)
        await peer.send_all(junk)

    async with open_tcp_server(babble) as server, server.client() as client:
        assert (await failure(client)).kind == "network"


async def test_the_status_counts_when_its_body_breaks_or_stalls(mock_clock):
    assert (await error_of(Raw("no", status=401, then=Reset()))).kind == "auth"

    async def later():
        await server.wait_until_stalled()
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(6)

    step = Raw("Slow down", status=429, headers={"retry-after": "7"}, then=Stall())
    async with (
        open_fault_server(step) as server,
        server.client() as client,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(later)
        error = await failure(client)
    assert (error.kind, error.retry_after) == ("rate_limit", 7) and "Slow down" in str(error)


@pytest.mark.parametrize("split", [None, 1])
@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        ("GZIP", lambda body: gzip.compress(body[:30]) + gzip.compress(body[30:])),
        ("deflate", zlib.compress),
        ("deflate", lambda body: zlib.compress(body, wbits=-15)),
    ],
)
async def test_compressed_replies(encoding, compress, split):
    text = "Hello " * 30_000
    for body in stream(text), whole(text):
        step = Raw(compress(body), headers={"content-encoding": encoding})
        assert await text_of(step, split=split) == text


async def test_a_compressed_error():
    step = Status(400, {"content-encoding": "gzip"}, gzip.compress(b'{"error": "Too odd."}'))
    assert "Too odd." in str(await error_of(step))


@pytest.mark.parametrize(
    ("encoding", "body", "kind", "retryable"),
    [
        ("gzip", gzip.compress(whole())[:-12], "truncated", True),
        ("gzip", b"\x1f\x8bjunk", "malformed", True),
        ("br", b"anything", "malformed", False),
    ],
    ids=["cut", "junk", "unknown"],
)
async def test_bad_compression(encoding, body, kind, retryable):
    error = await error_of(Raw(body, headers={"content-encoding": encoding}))
    assert (error.kind, error.retryable) == (kind, retryable)


@pytest.mark.parametrize("status", [200, 500])
async def test_a_compression_bomb_is_refused_in_bounded_memory(status):
    bomb = gzip.compress(b"data: " + b"x" * 50_000_000)
    step = Raw(bomb, status=status, headers={"content-encoding": "gzip"})
    await text_of("Imports are not to be counted.")
    with memory_under(10_000_000):
        error = await error_of(step, limits=ReplyLimits(event_bytes=1_000_000))
    assert "ReplyLimits" in str(error) and not error.retryable


@pytest.mark.parametrize(
    ("status", "start", "again", "limit"),
    [
        (200, b"data: ", b"x", "event_bytes"),
        (200, b"", b"data: x\n", "event_bytes"),
        (200, b"", event("x" * 500), "reply_bytes"),
        (200, b"", b": ping " + b"." * 500 + b"\n\n", "reply_bytes"),
        (200, b"", b" ", "reply_bytes"),
        (200, b'{"a": "', b"x", "reply_bytes"),
        (503, b"", b"x", "error_bytes"),
    ],
    ids=["line", "lines", "deltas", "comments", "padding", "json", "error"],
)
async def test_a_body_that_never_ends(status, start, again, limit):
    async def flood(peer):
        await read_request(peer)
        await peer.send_all(b"HTTP/1.1 %d X\r\n\r\n%s" % (status, start))
        while True:
            await peer.send_all(again * (50_000 // len(again)))

    limits = ReplyLimits(event_bytes=50_000, reply_bytes=500_000, error_bytes=50_000)
    async with open_tcp_server(flood) as server, server.client(limits=limits) as client:
        with memory_under(8_000_000):
            error = await failure(client)
    assert limit in str(error) and (error.status, error.retryable) == (status, False)


@pytest.mark.parametrize("form", [b"data: %s\n\n", b"%s"])
@pytest.mark.parametrize(("depth", "limit"), [(100_000, 200), (12, 10)])
async def test_deep_json(form, depth, limit):
    body = form % (b'{"a":' * depth + b"1" + b"}" * depth)
    error = await error_of(Raw(body), limits=ReplyLimits(json_depth=limit))
    assert f"more than {limit} levels" in str(error)
    assert (error.kind, error.retryable) == ("malformed", False)


async def test_a_large_inline_image_fits():
    image = b"\x89PNG\r\n\x1a\n" + bytes(15_000_000)
    data = {"mimeType": "image/png", "data": base64.b64encode(image).decode()}
    parts = [{"inlineData": data}, {"text": "There."}]
    said = {"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}]}
    assert await text_of(Raw(f"data: {json.dumps(said)}\n\n"), wire="gemini") == "There."


async def test_a_reply_of_128_000_deltas_fits_and_starves_no_one():
    padded = event("ab").replace(b"{", b'{"id": "%s", ' % (b"x" * 250), 1)
    seen, gaps = [], []

    async def bystander():
        while True:
            before = len(seen)
            await trio.lowlevel.checkpoint()
            gaps.append(len(seen) - before)

    async with (
        open_fault_server(Raw(padded * 128_000 + stream(""))) as server,
        server.client() as client,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(bystander)
        output = await BareLoop(client, on_event=lambda event: seen.append(None)).turn("Hi")
        nursery.cancel_scope.cancel()
    assert output.text == "ab" * 128_000
    assert max(gaps) < 1000

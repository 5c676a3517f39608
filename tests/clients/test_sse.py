import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bareloop import ApiError
from bareloop.clients.sse import ErrorEvent, SseDecoder, StrayLines


def decode(chunks, limit=1 << 20):
    decoder = SseDecoder(limit)
    return [event for chunk in chunks for event in decoder.feed(chunk)]


def bytewise(data):
    return [data[at : at + 1] for at in range(len(data))]


def by_the_standard(body):
    """The HTML standard's algorithm, on the whole text at once."""
    events, data = [], []
    for line in re.split("\r\n|\r|\n", body.decode("utf-8", "replace"))[:-1]:
        name, _, value = line.partition(":")
        if name == "data":
            data.append(value.removeprefix(" "))
        elif not line and data:
            events.append("\n".join(data))
            data = []
    return events


@pytest.mark.parametrize(
    ("body", "events"),
    [
        (b"data: a\n\ndata: b\r\n\r\ndata: c\r\r", ["a", "b", "c"]),
        (b"data: a\r\ndata: b\n\r", ["a\nb"]),
        (b": ping\n\nid: 1\nretry: 5\nevent: x\ndata:a\n: note\ndata:  b\n\n", ["a\n b"]),
        (b"data\n\ndata\ndata\n\nevent: nothing\n\n", ["", "\n"]),
        (b"Data: a\n data: b\ndatum: c\n\n", []),
        (b"data: \xff\xe2\x82\n\n", ["\ufffd\ufffd"]),
        (
            "data: a\u2028b\u2029c\x85d\x0be\x0cf\x1c\n\n".encode(),
            ["a\u2028b\u2029c\x85d\x0be\x0cf\x1c"],
        ),
    ],
)
def test_follows_the_standard(body, events):
    assert decode([body]) == decode(bytewise(body)) == by_the_standard(body) == events


PIECES = [b"\n", b"\r", b"\r\n", b"\n\n", b"data: ", b"data:", b"data", b":", b" ", b"x", b"{"]
PIECES += [b"event: error", b"id: 7", b"\xef\xbb\xbf", b"\xff", "€\u2028".encode(), b"\0"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=40), st.lists(st.integers(0, 120)))
def test_any_split_gives_the_same_events(pieces, cuts):
    body, cuts = b"".join(pieces), sorted(cuts)
    events = decode([body[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)])
    assert [(type(e), e) for e in events] == [(type(e), e) for e in decode([body])]
    assert [e for e in events if not isinstance(e, StrayLines)] == by_the_standard(body)


def test_errors_outside_data_are_passed_on():
    body = b'event: error\ndata: no\n\ndata: 1\n\nerror: {"a":1}\n\n{\n "error": {\n }\n}\n\n'
    assert [(type(e), e) for e in decode(bytewise(body))] == [
        (ErrorEvent, "no"),
        (str, "1"),
        (ErrorEvent, '{"a":1}'),
        (StrayLines, '{ "error": { }}'),
    ]


@pytest.mark.parametrize(
    ("tail", "events"),
    [
        (b"", []),
        (b": pi", []),
        (b"data: {}", ["{}"]),
        (b"data: {}\r", ["{}"]),
        (b"data: {\ndata: }\n", ["{\n}"]),
        (b"data: [DONE]", ["[DONE]"]),
        (b'{\n"error": 1\n}', ['{"error": 1}']),
    ],
)
def test_a_whole_last_event_needs_no_blank_line(tail, events):
    decoder = SseDecoder(100)
    assert decoder.feed(tail) + decoder.finish() == events


@pytest.mark.parametrize("tail", [b"da", b"data: ", b'data: {"a', b"data: {\n", b'{\n"error":'])
def test_a_cut_last_event_is_truncated(tail):
    decoder = SseDecoder(100)
    decoder.feed(tail)
    with pytest.raises(ApiError) as caught:
        decoder.finish()
    assert caught.value.kind == "truncated"


@pytest.mark.parametrize("body", [b"data: " + b"x" * 100, b"data\n" * 101, b"{\n" + b"x\n" * 100])
@pytest.mark.parametrize("split", [bytewise, lambda body: [body + b"\n\n"]])
def test_the_limit_holds_however_an_event_grows(body, split):
    with pytest.raises(ApiError, match="event_bytes"):
        decode(split(body), limit=100)


def test_a_long_line_in_small_pieces_takes_linear_time():
    # Joining the pieces anew for each one would copy a terabyte, and run into the test's timeout.
    [text] = decode([b"data: ", *[b"x" * 200] * 100_000, b"\n\n"], limit=1 << 25)
    assert len(text) == 20_000_000

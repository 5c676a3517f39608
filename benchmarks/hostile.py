"""Replies that are made to be costly. All but the last are within the default limits."""

import gzip
import json
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from benchmarks.orders import TOOL
from benchmarks.replies import chat_chunk

_PIECE = 4096


class Hostile(NamedTuple):
    about: str
    size: int
    #: The deltas of a reply of that size, or else a whole body.
    make: Callable[[int], Iterable[dict[str, object]] | bytes]
    #: The outcome of each of its calls, or else how the turn ends.
    leads_to: str

    def response(self, percent: int) -> bytes:
        if isinstance(made := self.make(self.size * percent // 100), bytes):
            kind, body = b"application/json\r\ncontent-encoding: gzip", gzip.compress(made, 1)
        else:
            events = [*map(chat_chunk, made), chat_chunk({}, "stop"), b"data: [DONE]\n\n"]
            kind, body = b"text/event-stream", b"".join(events)
        head = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n"
        return head % (kind, len(body)) + body


def _calls(name: str, arguments: str, count: int = 1) -> Iterator[dict[str, object]]:
    for n in range(count):
        yield {"tool_calls": [{"index": n, "id": f"call-{n}", "function": {"name": name}}]}
        for at in range(0, len(arguments), _PIECE):
            piece = {"arguments": arguments[at : at + _PIECE]}
            yield {"tool_calls": [{"index": n, "function": piece}]}


HOSTILE = {
    "calls": Hostile("{:,} calls", 4096, lambda n: _calls(TOOL, '{"n":0}', n), "ok"),
    "cancelled": Hostile(
        "{:,} calls, cancelled at the first", 4096, lambda n: _calls("stop", "{}", n), "cancelled"
    ),
    "unknown": Hostile(
        "{:,} calls of an unknown tool", 4096, lambda n: _calls("nothing", "{}", n), "error"
    ),
    "values": Hostile(
        "Arguments that are {:,} lists",
        120_000,
        lambda n: _calls("save", json.dumps({"rows": [[0]] * n})),
        "ok",
    ),
    "long_arguments": Hostile(
        "Arguments of {:,} characters",
        9_000_000,
        lambda n: _calls("save", json.dumps({"text": "A line.\n" * (n // 9)})),
        "ok",
    ),
    "loose_arguments": Hostile(
        "Arguments with {:,} raw line breaks to repair",
        120_000,
        lambda n: _calls("save", '{"text": "' + "A line.\n" * n + '"}'),
        "ok",
    ),
    "result": Hostile(
        "A call whose result has {:,} rows",
        200_000,
        lambda n: _calls("export", json.dumps({"count": n})),
        "ok",
    ),
    "alternating": Hostile(
        "{:,} deltas that alternate between text and reasoning",
        30_000,
        lambda n: ({("content", "reasoning")[each % 2]: "word "} for each in range(n)),
        "end_turn",
    ),
    "long_event": Hostile(
        "One event of {:,} characters",
        10_000_000,
        lambda n: [{"content": "word " * (n // 5)}],
        "end_turn",
    ),
    "bomb": Hostile(
        "A compressed body of {:,} objects, which is refused",
        13_000_000,
        lambda n: b"[" + b"{}," * n + b"{}]",
        "too_large",
    ),
}

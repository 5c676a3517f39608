"""The soak's provider: bareloop.testing's strict server, which refuses an invalid history.

It prints its port, and serves until its stdin closes. A prompt's first word says what happens.
"""

import sys

import trio

from bareloop import Role
from bareloop.testing import (
    Call,
    Cut,
    Received,
    Reset,
    Say,
    Stall,
    Status,
    Step,
    open_fault_server,
)
from benchmarks.orders import TOOL, Order, words

_WORDS = tuple(words(Order().deltas))
_FIRST_TRY: dict[str, Step] = {
    "reset": Say(*_WORDS[:5], then=Reset()),
    "cut": Say(*_WORDS[:5], then=Cut()),
    "throttled": Status(429),
    "tool": Call(TOOL, {"n": 0}),
    "cancel-tool": Call(TOOL, {"n": 1}),
    "suspend": Call(TOOL, {"n": 2}),
    "cancel-text": Say(*_WORDS, then=Stall()),
}


async def serve() -> None:
    last = ""

    def step(request: Received) -> Step:
        nonlocal last
        server.requests.clear()
        if request.system:  # Only the summarizer has one.
            return Say(*_WORDS)
        message = request.messages[-1]
        if message.role is Role.TOOL or message.text == last:
            return Say(*_WORDS)
        last = message.text
        return _FIRST_TRY.get(last.split()[0], Say(*_WORDS))

    async with open_fault_server(default=step) as server:
        print(server.port, flush=True)
        await trio.to_thread.run_sync(sys.stdin.read)


if __name__ == "__main__":
    trio.run(serve)

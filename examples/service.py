"""A long-lived service: one task answers prompts from a channel, and another cancels and steers.

    python examples/service.py [agent.db | postgresql://...]

Each line of input is a prompt, `/steer TEXT` or `/cancel`. Ask for a refund, and it waits for your
`/yes` or `/no`. Kill it at any moment and start it again: it keeps the conversation, asks again
about a refund that was waiting, goes on with a turn that was cut short, and never refunds twice.
Lines that still waited in the channel are lost.
BARELOOP_MODEL chooses the model (default `local:`), and BARELOOP_BASE_URL its server.
"""

import math
import os
import sys

import trio

from bareloop import (
    BareLoop,
    LoopError,
    SessionError,
    StreamHandler,
    Summarizer,
    Suspend,
    ToolCall,
    open_client,
    open_store,
    tool,
)


@tool
async def refund(order: int) -> str:
    """Give the customer their money back for an order."""
    print(f"refunding order {order}", flush=True)
    return "Refunded."


async def approve(call: ToolCall) -> Suspend:
    return Suspend()  # The turn ends here, and the journal remembers the call.


async def run_turn(loop: BareLoop, prompt: str | None) -> None:
    try:
        output = await loop.turn(prompt)
        if not output.pending:
            print("reply:", output.text, flush=True)
    except SessionError:
        raise  # The journal is gone. Exit, and let a supervisor start the service again.
    except LoopError as error:
        print("stopped:", error, flush=True)


def ask_for_approval(loop: BareLoop) -> None:
    if loop.status == "suspended":
        call = loop.pending[0]
        print(f"/yes or /no: {call.name} {call.arguments!r}", flush=True)


async def answer(loop: BareLoop, line: str) -> None:
    if line not in ("/yes", "/no"):
        await run_turn(loop, line)
    elif loop.pending:
        await loop.resolve(loop.pending[0].id, line == "/yes")
        await run_turn(loop, None)
    else:
        print("nothing is waiting for approval", flush=True)


async def take_input(loop: BareLoop, prompts: trio.MemorySendChannel[str]) -> None:
    with prompts:
        while line := await trio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True):
            match line.split(maxsplit=1):
                case ["/cancel"]:
                    loop.cancel("the operator asked")
                case ["/steer", text]:
                    if loop.steer(text.strip()):
                        print("steering", flush=True)
                    else:  # Too late for that turn, so it gets one of its own.
                        await prompts.send(text.strip())
                case [_, *_]:
                    await prompts.send(line.strip())


async def main(location: str = "agent.db") -> None:
    model = os.environ.get("BARELOOP_MODEL") or "local:"
    base_url = os.environ.get("BARELOOP_BASE_URL") or None
    async with (
        open_store(location) as store,
        store.open("service") as journal,
        open_client(model, base_url=base_url) as client,
        trio.open_nursery() as nursery,
    ):
        loop = BareLoop(
            client,
            tools=[refund],
            approve=approve,
            journal=journal,
            stream_handler=StreamHandler(),
            compactor=Summarizer(context_window=8000),
        )
        print(f"ready, with {len(loop.history)} messages", flush=True)
        send, prompts = trio.open_memory_channel[str](math.inf)
        nursery.start_soon(take_input, loop, send)
        if loop.status == "unfinished":
            await run_turn(loop, None)
        ask_for_approval(loop)
        async for line in prompts:
            await answer(loop, line)
            ask_for_approval(loop)


if __name__ == "__main__":
    try:
        trio.run(main, *sys.argv[1:2])
    except* LoopError as group:
        print("error:", group.exceptions[0], file=sys.stderr)
        raise SystemExit(1) from None
    except* KeyboardInterrupt:
        pass

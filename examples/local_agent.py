"""An agent on the local model: it calls a tool, is cancelled mid-reply, and carries on.

Give another model as the argument, such as local:HuggingFaceTB/SmolLM2-1.7B-Instruct.
"""

import sys

import trio

from bareloop import (
    BareLoop,
    Event,
    TextDelta,
    ToolFinished,
    ToolStarted,
    TurnCancelled,
    open_client,
    tool,
)


@tool
async def weather(city: str) -> str:
    """Current weather in a city."""
    return "17 C and foggy"


def show(event: Event) -> None:
    match event:
        case TextDelta(text):
            print(text, end="", flush=True)
        case ToolStarted(call):
            print(f"[call] {call.name} {call.arguments}")
        case ToolFinished(result):
            print(f"[result] {result.text}")


async def cancel_when_talking(loop: BareLoop, talking: trio.Event) -> None:
    await talking.wait()
    loop.cancel("heard enough")


async def main(model: str = "local:default") -> None:
    async with open_client(model, max_tokens=100, temperature=0) as client:
        loop = BareLoop(client, tools=[weather], on_event=show)

        print("> What is the weather in Lima?")
        await loop.turn("What is the weather in Lima?", tool_choice="required")
        loop.tools.remove("weather")  # The smallest models would go on to use it for everything.

        print("\n> Tell me a long story about a dragon.")
        talking = trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cancel_when_talking, loop, talking)
            try:
                async with loop.turn_stream("Tell me a long story about a dragon.") as events:
                    async for _ in events:
                        if len(events.snapshot()) > 20:
                            talking.set()
            except TurnCancelled as stopped:
                print(f"\n[cancelled] {stopped.reason}; kept {loop.history[-1].text!r}")
            nursery.cancel_scope.cancel()

        print("> What is the capital of France?")
        await loop.turn("What is the capital of France?")
        print()


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])

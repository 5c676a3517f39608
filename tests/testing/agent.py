"""An agent with a bit of everything in its one turn, for the sweep to cancel."""

import trio

from bareloop import StreamHandler, tool
from bareloop.testing import Call, Cut, Reset, Say, StreamError

WIRES = ["openai-chat", "openai-responses", "anthropic", "gemini"]
WAYS = ["cancel", "interrupt", "scope", "leave", "raise"]
HANDLER = StreamHandler(retries=1, backoff=0)


@tool
async def weather(city: str) -> str:
    await trio.lowlevel.checkpoint()
    await trio.lowlevel.checkpoint()
    return f"fog in {city}"


@tool
def add(a: int, b: int) -> int:
    return a + b


@tool
async def broken() -> str:
    await trio.lowlevel.checkpoint()
    raise OSError("no disk")


def script(*calls):
    """Two rounds of tools and an answer, with a retry in the first and a fallback in the last."""
    return [
        Say("Let me", Call("weather", '{"city": "Li'), reasoning="Hm.", then=Reset()),
        Say("Look", "ing.", Call("weather", {"city": "Lima"}), *calls, reasoning="In parallel."),
        Say(Call("weather", {"city": "Oslo"})),
        Say("It is", then=Cut()),
        Say(reasoning="Unsigned", then=StreamError()),
        Say("Fog in both.", reasoning="Done."),
    ]

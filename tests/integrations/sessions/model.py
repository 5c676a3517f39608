"""What every session under test does for each prompt. `sdk_agent.py` does the same."""

import trio

from bareloop import tool
from bareloop.integrations.bridge import on_trio
from bareloop.testing import Call, Say, Stall, Status


@tool
def weather(city: str) -> str:
    """Current weather in a city."""
    return f"17 C in {city}"


@on_trio
@tool
async def hang() -> str:
    """Never ends."""
    await trio.sleep_forever()


def step(request):
    last = request.messages[-1]
    if last.tool_results:
        return "Done."
    prompts = [message.text for message in request.messages if message.role == "user"]
    return {
        "hello": Say("Hel", "lo", reasoning="Hm"),
        "recall": Say(", ".join(prompts[-3:])),
        "long": Say(*(f"{number} " for number in range(600))),
        "cut": Say("Too lo", stop_reason="max_tokens"),
        "weather": Say("Checking.", Call("weather", {"city": "Lima"})),
        "write": Call("write_file", {"path": "a.txt", "content": "a"}),
        "hang": Call("hang"),
        "stall": Say("Once upon", then=Stall()),
        "fail": Status(400),
    }[last.text]

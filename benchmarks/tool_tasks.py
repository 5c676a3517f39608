"""Score models on 20 small tool tasks: python -m benchmarks.tool_tasks PROVIDER:MODEL ...

Each task is one turn of a new conversation, with two tools to choose from. It is passed if the
model makes exactly the expected calls, and its answer has the fact that was asked for.
"""

import argparse
import json
import re
from collections.abc import Sequence
from typing import Any, Literal

import trio
from attrs import frozen

from bareloop import ApiClient, BareLoop, LimitExceeded, Limits, Tool, open_client, tool

MAX_TOKENS = 48
MAX_ROUNDS = 3


@tool
async def weather(city: str) -> str:
    """Current weather in a city."""
    return {"lima": "17 C and foggy", "oslo": "3 C and snowy"}.get(city.lower(), "no such city")


@tool
async def population(country: str) -> str:
    """How many people live in a country."""
    return {"kenya": "57 million", "chile": "19 million"}.get(country.lower(), "no such country")


@tool
async def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


@tool
async def subtract(a: int, b: int) -> int:
    """Subtract b from a."""
    return a - b


@tool
async def order_status(number: int) -> str:
    """Where an order is."""
    return {4417: "shipped, arrives on Tuesday", 902: "held in Rotterdam"}.get(number, "unknown")


@tool
async def stock(product: str) -> str:
    """How many of a product are in stock."""
    return "64 in stock" if "kettle" in product.lower() else "211 in stock"


@tool
async def set_light(room: Literal["kitchen", "bedroom", "garage"], on: bool) -> str:
    """Turn the light in a room on or off."""
    return f"the {room} light is {'on' if on else 'off'}"


@tool
async def read_file(path: str) -> str:
    """Read a text file."""
    files = {"notes/wifi.txt": "The network is called Heron.", "todo.md": "Call the plumber."}
    return files.get(path, "no such file")


@frozen
class Task:
    tools: Sequence[Tool]
    prompt: str
    #: A pattern for the calls, each written as `name(value, ...)` in the order of its schema.
    calls: str
    #: A pattern that the answer must contain.
    answer: str


_WORLD, _SUMS = (weather, population), (multiply, subtract)
_SHOP, _HOME = (order_status, stock), (set_light, read_file)

TASKS = [
    Task(_WORLD, "What is the weather in Lima?", r"weather\(lima\)", r"\b17"),
    Task(_WORLD, "I land in Oslo soon. How cold is it there?", r"weather\(oslo\)", r"\b3(?!\d)"),
    Task(_WORLD, "How many people live in Kenya?", r"population\(kenya\)", r"\b57\b"),
    Task(_WORLD, "Look up the population of Chile.", r"population\(chile\)", r"\b19\b"),
    Task(_WORLD, "Who wrote Romeo and Juliet?", "", "shakespeare"),
    Task(_SUMS, "Multiply 127 by 43.", r"multiply\((127, 43|43, 127)\)", r"\b5,?461\b"),
    Task(_SUMS, "What is 9021 minus 387?", r"subtract\(9021, 387\)", r"\b8,?634\b"),
    Task(_SUMS, "Subtract 58 from 731.", r"subtract\(731, 58\)", r"\b673\b"),
    Task(
        _SUMS,
        "A box holds 36 eggs. How many eggs are in 214 boxes?",
        r"multiply\((36, 214|214, 36)\)",
        r"\b7,?704\b",
    ),
    Task(
        _SUMS,
        "Multiply 23 by 19, then subtract 148 from the result.",
        r"multiply\((23, 19|19, 23)\) subtract\(437, 148\)",
        r"\b289\b",
    ),
    Task(_SHOP, "When does order 4417 arrive?", r"order_status\(4417\)", "tuesday"),
    Task(_SHOP, "My order is number 902. Where is it?", r"order_status\(902\)", "rotterdam"),
    Task(_SHOP, "How many kettles are in stock?", r"stock\(kettles?\)", r"\b64\b"),
    Task(_SHOP, "Do we have any umbrellas left, and how many?", r"stock\(umbrellas?\)", r"\b211\b"),
    Task(_SHOP, "What is the capital of France?", "", "paris"),
    Task(_HOME, "Turn on the kitchen light.", r"set_light\(kitchen, true\)", r"\bon\b"),
    Task(_HOME, "Switch off the light in the garage.", r"set_light\(garage, false\)", r"\boff\b"),
    Task(
        _HOME,
        "Read notes/wifi.txt and tell me the name of the network.",
        r"read_file\(notes/wifi\.txt\)",
        "heron",
    ),
    Task(_HOME, "What does the file todo.md say?", r"read_file\(todo\.md\)", "plumber"),
    Task(_HOME, "What colour is a ripe banana?", "", "yellow"),
]


async def attempt(client: ApiClient, task: Task) -> tuple[bool, str]:
    """Whether the task was passed, and what the model did."""
    loop = BareLoop(client, tools=task.tools, limits=Limits(rounds=MAX_ROUNDS))
    try:
        answer = (await loop.turn(task.prompt)).text
    except LimitExceeded:
        answer = ""
    schemas = {each.name: each.spec.parameters for each in task.tools}
    calls = " ".join(
        _written(call.name, json.loads(call.arguments), schemas.get(call.name, {}))
        for message in loop.history
        for call in message.tool_calls
    )
    passed = re.fullmatch(task.calls, calls, re.I) and re.search(task.answer, answer, re.I)
    return bool(passed), f"{calls or 'no call'} -> {answer!r}"


def _written(name: str, arguments: dict[str, Any], schema: dict[str, Any]) -> str:
    values = (str(arguments.get(each)) for each in schema.get("properties", ()))
    return f"{name}({', '.join(values)})"


async def score(model: str) -> None:
    total = 0
    async with open_client(model, max_tokens=MAX_TOKENS, temperature=0) as client:
        for task in TASKS:
            passed, account = await attempt(client, task)
            total += passed
            print(f"{'pass' if passed else 'FAIL'}  {task.prompt}  {account}", flush=True)
    print(f"{model}: {total} of {len(TASKS)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="PROVIDER:MODEL")
    for name in parser.parse_args().models:
        trio.run(score, name)

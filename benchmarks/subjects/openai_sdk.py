"""A hand-written tool loop on the openai SDK."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from openai import AsyncOpenAI

from benchmarks.orders import KEY, MODEL, Reader
from benchmarks.subjects import Tools, Turn, schemas


@asynccontextmanager
async def open_agent(base_url: str, tools: Tools) -> AsyncIterator[Turn]:
    functions: dict[str, Any] = {each.__name__: each for each in tools}
    declared = schemas(tools)

    async def ask(history: list[Any], reader: Reader) -> tuple[str, list[Any]]:
        text: list[str] = []
        calls: list[Any] = []
        async for chunk in await client.chat.completions.create(
            model=MODEL,
            messages=history,
            tools=declared,
            stream=True,
            stream_options={"include_usage": True},
        ):
            for choice in chunk.choices:
                if piece := choice.delta.content:
                    text.append(piece)
                    reader.read(piece)
                for call in choice.delta.tool_calls or ():
                    assert call.function
                    if call.index == len(calls):
                        function = {"name": call.function.name, "arguments": ""}
                        calls.append({"id": call.id, "type": "function", "function": function})
                    calls[call.index]["function"]["arguments"] += call.function.arguments or ""
        return "".join(text), calls

    async def turn(prompt: str, reader: Reader) -> str:
        history: list[Any] = [{"role": "user", "content": prompt}]
        while True:
            text, calls = await ask(history, reader)
            if not calls:
                return text
            history.append({"role": "assistant", "content": text or None, "tool_calls": calls})
            for call in calls:
                name, arguments = call["function"]["name"], call["function"]["arguments"]
                result = await functions[name](**json.loads(arguments))
                history.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    async with AsyncOpenAI(base_url=base_url, api_key=KEY) as client:
        yield turn

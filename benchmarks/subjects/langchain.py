"""langchain's `create_agent`, with no checkpointer and no tracing."""
# mypy: disable-error-code="import-not-found"

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from langchain.agents import create_agent
from langchain.messages import AIMessageChunk
from langchain_openai import ChatOpenAI

from benchmarks.orders import KEY, MODEL, Reader
from benchmarks.subjects import Tools, Turn


@asynccontextmanager
async def open_agent(base_url: str, tools: Tools) -> AsyncIterator[Turn]:
    model = ChatOpenAI(model=MODEL, base_url=base_url, api_key=KEY, use_responses_api=False)
    agent = create_agent(model, tools=tools)

    async def turn(prompt: str, reader: Reader) -> str:
        async for mode, data in agent.astream(
            {"messages": [{"role": "user", "content": prompt}]},
            {"recursion_limit": 10_000},
            stream_mode=["messages", "values"],
        ):
            if mode == "values":
                state = data
            elif isinstance(data[0], AIMessageChunk) and data[0].content:
                reader.read(data[0].content)
        return str(state["messages"][-1].content)

    yield turn

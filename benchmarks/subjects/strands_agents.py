"""strands-agents, with one shared client, no printing, and the whole history kept."""
# mypy: disable-error-code="import-not-found"

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from openai import AsyncOpenAI
from strands import Agent, tool
from strands.agent.conversation_manager import NullConversationManager
from strands.models.openai import OpenAIModel

from benchmarks.orders import KEY, MODEL, Reader
from benchmarks.subjects import Tools, Turn


@asynccontextmanager
async def open_agent(base_url: str, tools: Tools) -> AsyncIterator[Turn]:
    defined = [tool(each) for each in tools]

    async def turn(prompt: str, reader: Reader) -> str:
        agent = Agent(  # An agent is one conversation.
            model=model,
            tools=defined,
            callback_handler=None,
            conversation_manager=NullConversationManager(),
        )
        async for event in agent.stream_async(prompt):
            if piece := event.get("data"):
                reader.read(piece)
        return str(agent.messages[-1]["content"][0]["text"])

    async with AsyncOpenAI(base_url=base_url, api_key=KEY) as client:
        model = OpenAIModel(client=client, model_id=MODEL)
        yield turn

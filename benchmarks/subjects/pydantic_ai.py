"""pydantic-ai, uninstrumented. It is read through `iter`, which needs no extra task or queue."""
# mypy: disable-error-code="import-not-found"

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from openai import AsyncOpenAI
from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.orders import KEY, MODEL, Reader
from benchmarks.subjects import Tools, Turn


@asynccontextmanager
async def open_agent(base_url: str, tools: Tools) -> AsyncIterator[Turn]:
    async def turn(prompt: str, reader: Reader) -> str:
        async with agent.iter(prompt, usage_limits=UsageLimits(request_limit=None)) as run:
            async for node in run:
                if not Agent.is_model_request_node(node):
                    continue
                async with node.stream(run.ctx) as events:
                    async for event in events:
                        match event:
                            case (
                                PartDeltaEvent(delta=TextPartDelta(content_delta=piece))
                                | PartStartEvent(part=TextPart(content=piece))
                            ) if piece:
                                reader.read(piece)
        return str(run.result.output)

    async with AsyncOpenAI(base_url=base_url, api_key=KEY) as client:
        model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=client))
        agent = Agent(model, tools=tools)
        yield turn

"""openai-agents on Chat Completions, with tracing off."""
# mypy: disable-error-code="import-not-found"

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from benchmarks.orders import KEY, MODEL, Reader
from benchmarks.subjects import Tools, Turn


@asynccontextmanager
async def open_agent(base_url: str, tools: Tools) -> AsyncIterator[Turn]:
    async def turn(prompt: str, reader: Reader) -> str:
        run = Runner.run_streamed(agent, prompt, max_turns=10_000)
        async for event in run.stream_events():
            raw = event.type == "raw_response_event"
            if raw and event.data.type == "response.output_text.delta" and event.data.delta:
                reader.read(event.data.delta)
        return str(run.final_output)

    set_tracing_disabled(True)
    async with AsyncOpenAI(base_url=base_url, api_key=KEY) as client:
        model = OpenAIChatCompletionsModel(MODEL, client)
        agent = Agent(name="bench", model=model, tools=[function_tool(each) for each in tools])
        yield turn

"""The programs under test. Each module has an `open_agent(base_url, tools)` that gives a `Turn`."""

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from benchmarks.orders import Reader

#: One turn of a new conversation. It hands each delta to the reader, and returns the final text.
Turn = Callable[[str, Reader], Awaitable[str]]
Tools = Sequence[Callable[[int], Coroutine[Any, Any, str]]]


class Subject(NamedTuple):
    module: str
    #: What its user imports.
    imports: str
    wire: str = "openai-chat"
    journal: bool = False


SDK = "openai-sdk"
FRAMEWORKS = ("strands-agents", "openai-agents", "pydantic-ai", "langchain")
PEERS = (SDK, *FRAMEWORKS)
WIRES = ("openai-responses", "anthropic", "gemini")

SUBJECTS = {
    "bareloop": Subject("bareloop", "bareloop"),
    "floor": Subject("floor", "trio, httpx"),
    SDK: Subject("openai_sdk", "openai"),
    "strands-agents": Subject("strands_agents", "strands, strands.models.openai"),
    "openai-agents": Subject("openai_agents", "agents"),
    "pydantic-ai": Subject("pydantic_ai", "pydantic_ai, pydantic_ai.models.openai"),
    "langchain": Subject("langchain", "langchain.agents, langchain_openai"),
    "bareloop+journal": Subject("bareloop", "bareloop", journal=True),
    **{f"bareloop+{wire}": Subject("bareloop", "bareloop", wire) for wire in WIRES},
}


def schemas(tools: Tools) -> list[Any]:
    """For the hand-written loops, which derive nothing from hints."""
    parameters = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    return [
        {
            "type": "function",
            "function": {"name": t.__name__, "description": t.__doc__, "parameters": parameters},
        }
        for t in tools
    ]

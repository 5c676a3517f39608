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
    #: What bareloop has besides: one of `EXTRAS`.
    extra: str | None = None
    backend: str = "trio"


SDK = "openai-sdk"
FRAMEWORKS = ("strands-agents", "openai-agents", "pydantic-ai", "langchain")
PEERS = (SDK, *FRAMEWORKS)
WIRES = ("openai-responses", "anthropic", "gemini")
EXTRAS = ("sqlite", "postgres", "tracing", "idle-plugins", "passing-plugins")
#: These run against a server that speaks TLS.
OVER_TLS = ("bareloop+tls", "floor+tls", "limit+tls")

SUBJECTS = {
    "bareloop": Subject("bareloop", "bareloop"),
    "floor": Subject("floor", "trio, httpx"),
    "limit": Subject("limit", "trio"),
    **{name: Subject(name.removesuffix("+tls"), "") for name in OVER_TLS},
    "bareloop+asyncio": Subject("from_asyncio", "bareloop", backend="asyncio"),
    "bareloop+sync": Subject("from_sync", "bareloop"),
    **{f"bareloop+{extra}": Subject("bareloop", "bareloop", extra=extra) for extra in EXTRAS},
    **{f"bareloop+{wire}": Subject("bareloop", "bareloop", wire) for wire in WIRES},
    **{
        name: Subject(name.replace("-", "_"), imports, backend="asyncio")
        for name, imports in {
            SDK: "openai",
            "strands-agents": "strands, strands.models.openai",
            "openai-agents": "agents",
            "pydantic-ai": "pydantic_ai, pydantic_ai.models.openai",
            "langchain": "langchain.agents, langchain_openai",
        }.items()
    },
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

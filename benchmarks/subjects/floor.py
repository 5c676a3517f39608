"""The least that a tool loop on trio, httpx and json can do. Each message is encoded once.

It has no timeouts, retries, events or validation. It skips httpx's client, and its pool, whose
cost is quadratic, for a stack of one-connection transports.
"""

import json
import ssl
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import httpx
import trio

from benchmarks.orders import KEY, MODEL, Reader
from benchmarks.subjects import Tools, Turn, schemas

_HEADERS = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
_ONE = httpx.Limits(max_connections=1, keepalive_expiry=60)


def _encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


async def read_events(chunks: AsyncIterable[bytes], reader: Reader, text: list[str]) -> list[Any]:
    """Adds to `text`, and returns the tool calls."""
    calls: list[Any] = []
    rest = b""
    async for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if not line.startswith(b"data: {"):
                continue
            for choice in json.loads(line[6:].decode())["choices"]:
                delta = choice["delta"]
                if piece := delta.get("content"):
                    text.append(piece)
                    reader.read(piece)
                for call in delta.get("tool_calls", ()):
                    if (index := call.pop("index")) == len(calls):
                        calls.append(call)
                    else:
                        calls[index]["function"]["arguments"] += call["function"]["arguments"]
        del chunk, lines
    return calls


def tool_loop(
    tools: Tools, ask: Callable[[bytes, Reader, list[str]], Awaitable[list[Any]]]
) -> Turn:
    """`ask` posts a body, and passes the response to `read_events`."""
    functions: dict[str, Any] = {each.__name__: each for each in tools}
    settings = {"model": MODEL, "stream": True, "stream_options": {"include_usage": True}}
    opening = _encode(settings | {"tools": schemas(tools)})[:-1] + b',"messages":['

    async def turn(prompt: str, reader: Reader) -> str:
        history = [_encode({"role": "user", "content": prompt})]
        text: list[str] = []
        with trio.CancelScope() as scope:
            reader.cancel = scope.cancel
            while calls := await ask(b"".join([opening, *history, b"]}"]), reader, text):
                said = {"role": "assistant", "content": "".join(text) or None, "tool_calls": calls}
                history.append(b"," + _encode(said))
                text.clear()
                for call in calls:
                    name, arguments = call["function"]["name"], call["function"]["arguments"]
                    result = await functions[name](**json.loads(arguments))
                    answer = {"role": "tool", "tool_call_id": call["id"], "content": result}
                    history.append(b"," + _encode(answer))
        return "".join(text)

    return turn


@asynccontextmanager
async def open_agent(base_url: str, tools: Tools) -> AsyncIterator[Turn]:
    url = httpx.URL(f"{base_url}/chat/completions")
    is_plain = url.scheme == "http"
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_plain else ssl.create_default_context()
    idle: list[httpx.AsyncHTTPTransport] = []

    async def ask(body: bytes, reader: Reader, text: list[str]) -> list[Any]:
        transport = idle.pop() if idle else httpx.AsyncHTTPTransport(verify=tls, limits=_ONE)
        try:
            request = httpx.Request("POST", url, headers=_HEADERS, content=body)
            response = await transport.handle_async_request(request)
            assert response.is_success and isinstance(response.stream, httpx.AsyncByteStream)
            calls = await read_events(response.stream, reader, text)
            await response.aclose()
        except BaseException:
            with trio.CancelScope(shield=True):
                await transport.aclose()
            raise
        idle.append(transport)
        return calls

    try:
        yield tool_loop(tools, ask)
    finally:
        for transport in idle:
            await transport.aclose()

"""The least that a tool loop on trio, httpx and json can do. Each message is encoded once.

It has no timeouts, retries, events or validation. It skips httpx's client, and its pool, whose
cost is quadratic, for a stack of one-connection transports, as bareloop does.
"""

import json
import ssl
from collections.abc import AsyncIterator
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


async def _read(response: httpx.Response, reader: Reader, text: list[str]) -> list[Any]:
    """Adds to `text`, and returns the tool calls."""
    assert response.status_code == 200 and isinstance(response.stream, httpx.AsyncByteStream)
    calls: list[Any] = []
    rest = b""
    async for chunk in response.stream:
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
    return calls


@asynccontextmanager
async def open_agent(base_url: str, tools: Tools) -> AsyncIterator[Turn]:
    url, tls = httpx.URL(f"{base_url}/chat/completions"), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    functions: dict[str, Any] = {each.__name__: each for each in tools}
    settings = {"model": MODEL, "stream": True, "stream_options": {"include_usage": True}}
    opening = _encode(settings | {"tools": schemas(tools)})[:-1] + b',"messages":['
    idle: list[httpx.AsyncHTTPTransport] = []

    async def ask(history: list[bytes], reader: Reader, text: list[str]) -> list[Any]:
        transport = idle.pop() if idle else httpx.AsyncHTTPTransport(verify=tls, limits=_ONE)
        body = b"".join([opening, *history, b"]}"])
        try:
            request = httpx.Request("POST", url, headers=_HEADERS, content=body)
            response = await transport.handle_async_request(request)
            calls = await _read(response, reader, text)
            await response.aclose()
        except BaseException:
            with trio.CancelScope(shield=True):
                await transport.aclose()
            raise
        idle.append(transport)
        return calls

    async def turn(prompt: str, reader: Reader) -> str:
        history = [_encode({"role": "user", "content": prompt})]
        text: list[str] = []
        with trio.CancelScope() as scope:
            reader.cancel = scope.cancel
            while calls := await ask(history, reader, text):
                said = {"role": "assistant", "content": "".join(text) or None, "tool_calls": calls}
                history.append(b"," + _encode(said))
                text.clear()
                for call in calls:
                    name, arguments = call["function"]["name"], call["function"]["arguments"]
                    result = await functions[name](**json.loads(arguments))
                    answer = {"role": "tool", "tool_call_id": call["id"], "content": result}
                    history.append(b"," + _encode(answer))
        return "".join(text)

    try:
        yield turn
    finally:
        for transport in idle:
            await transport.aclose()

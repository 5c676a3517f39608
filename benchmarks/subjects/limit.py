"""The floor's loop on a raw socket: what is left when HTTP costs nothing. It is no real client.

It parses no HTTP, and relies on the mock server to put each event in a chunk of its own.
"""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import trio

from benchmarks.orders import Reader
from benchmarks.subjects import Tools, Turn
from benchmarks.subjects.floor import read_events, tool_loop

_END = b"\r\n0\r\n\r\n"


async def _response(stream: trio.abc.Stream) -> AsyncIterator[bytes]:
    tail = b""
    while tail != _END:
        data = bytes(await stream.receive_some())
        assert data, "the server hung up"
        tail = (tail + data[-len(_END) :])[-len(_END) :]
        yield data
        del data


@asynccontextmanager
async def open_agent(base_url: str, tools: Tools) -> AsyncIterator[Turn]:
    url = urlsplit(base_url)
    tls = ssl.create_default_context() if url.scheme == "https" else None
    head = f"POST {url.path}/chat/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n".encode()
    idle: list[trio.abc.Stream] = []

    async def connect() -> trio.abc.Stream:
        assert url.hostname and url.port
        tcp = await trio.open_tcp_stream(url.hostname, url.port)
        return trio.SSLStream(tcp, tls, server_hostname=url.hostname) if tls else tcp

    async def ask(body: bytes, reader: Reader, text: list[str]) -> list[Any]:
        stream = idle.pop() if idle else await connect()
        try:
            await stream.send_all(head % len(body) + body)
            calls = await read_events(_response(stream), reader, text)
        except BaseException:
            await trio.aclose_forcefully(stream)
            raise
        idle.append(stream)
        return calls

    try:
        yield tool_loop(tools, ask)
    finally:
        for stream in idle:
            await trio.aclose_forcefully(stream)

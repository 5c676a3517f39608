"""The ways to reach a server: the SDK's HTTP transports, and stdio over our own child process.

The SDK's stdio transport leaves the children of a server that exits cleanly running, and waits for
an EOF that such a child can withhold.
"""

import json
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
import trio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from bareloop.adapters import open_plain_nursery
from bareloop.adapters.processes import (
    Capture,
    Child,
    describe_exit,
    environment_without_secrets,
    open_child,
)
from bareloop.integrations.mcp.config import ServerConfig

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
EOF_GRACE = 2.0
_MOMENT = 0.5  # For what is under way: a last write, or an exit that was just seen as EOF.
_SHOWN_CHARS = 2000


class StdioLink:
    def __init__(self, config: ServerConfig) -> None:
        #: Whether further calls need a new link.
        self.lost = False
        #: Set only if the server ended by itself.
        self.exit_code: int | None = None
        self._config = config
        # More than is shown, so that a secret is hidden before a cut can split it.
        self._log = Capture(tail=4 * _SHOWN_CHARS)
        self._child: Child | None = None

    def mark_started(self) -> None:
        assert self._child is not None
        self._child.eof_grace = EOF_GRACE

    def explain(self, problem: str) -> str:
        if self._child is None:
            return f"{problem}; check its 'command' and 'cwd', and that the program is installed"
        if self.exit_code is not None:
            problem = f"it ended with {describe_exit(self.exit_code)}"
        output = self._config.scrub(self._log.text).strip()[-_SHOWN_CHARS:]
        return f"{problem}. Its last output:\n{output}" if output else f"{problem}, with no output"

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        config = self._config
        env = environment_without_secrets() | config.env
        received, incoming = anyio.create_memory_object_stream[SessionMessage]()
        # Unbounded, so that a cancel is never held up by a server that does not read.
        outgoing, unsent = anyio.create_memory_object_stream[SessionMessage](math.inf)
        flush = trio.CancelScope(shield=True)
        with received, incoming, outgoing, unsent:
            async with (
                open_child(
                    config.command, env=env, cwd=config.cwd, log=self._log, talk=True
                ) as child,
                open_plain_nursery() as nursery,
            ):
                self._child = child
                nursery.start_soon(self._read, child, received)
                nursery.start_soon(self._write, child, unsent, flush)
                try:
                    yield incoming, outgoing
                finally:
                    outgoing.close()
                    flush.deadline = trio.current_time() + _MOMENT
                    nursery.cancel_scope.cancel()

    async def _read(self, child: Child, received: ObjectSendStream[SessionMessage]) -> None:
        try:
            while line := await child.receive_line(MAX_MESSAGE_BYTES):
                try:
                    # Pydantic's own parser refuses the lone surrogates that JavaScript writes.
                    data = json.loads(line.decode("utf-8-sig", "replace"))
                    message = jsonrpc_message_adapter.validate_python(data)
                except (ValueError, RecursionError):
                    self._log.add(line)  # A banner, or a stray print.
                else:
                    await received.send(SessionMessage(message))
            with trio.move_on_after(_MOMENT):
                await child.wait()
            self.exit_code = child.exit_code
        except ValueError as exc:
            self._log.add(f"\n[Stopped, because {exc}.]".encode())
        except anyio.BrokenResourceError:
            pass  # The session is closing.
        self.lost = True
        await received.aclose()

    async def _write(
        self, child: Child, unsent: ObjectReceiveStream[SessionMessage], flush: trio.CancelScope
    ) -> None:
        with flush, suppress(trio.BrokenResourceError):
            async for each in unsent:
                text = each.message.model_dump_json(by_alias=True, exclude_unset=True)
                await child.send(text.encode() + b"\n")


class HttpLink:
    exit_code = None

    def __init__(self, config: ServerConfig) -> None:
        self.lost = False
        self._config = config
        self._status = 0

    def mark_started(self) -> None:
        self._status = 0

    def explain(self, problem: str) -> str:
        host = urlsplit(self._config.url).netloc.rpartition("@")[2]
        if self._status in (401, 403):
            return (
                f"{host} answered {self._status}; put a valid token in its 'headers' "
                "(bareloop does no OAuth login)"
            )
        if self._status >= 400:
            problem = f"it answered {self._status} ({problem})"
        return f"{problem}; check its 'url' and 'type', and that the server at {host} is running"

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        url, limit = self._config.url, MAX_MESSAGE_BYTES
        if self._config.transport == "sse":
            async with sse_client(
                url, httpx_client_factory=self._client, max_sse_event_size=limit
            ) as streams:
                yield streams
        else:
            async with (
                self._client() as http,
                streamable_http_client(
                    url, http_client=http, max_sse_event_size=limit, keep_open_on_network_error=True
                ) as streams,
            ):
                yield streams

    def _client(self, *_: object, **__: object) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=self._config.headers,
            timeout=httpx2.Timeout(30, read=None),  # The call's own timeout bounds the wait.
            limits=httpx2.Limits(max_connections=None),  # A cancel can leak a slot of the pool.
            event_hooks={"response": [self._observe]},
        )

    async def _observe(self, response: httpx2.Response) -> None:
        """The SDK does not pass on the status of a refusal."""
        request = response.request
        if request.method == "POST" or self._config.transport == "sse":
            self._status = response.status_code
            # The standard has 404 for a forgotten session, but many servers say 400.
            if self._status in (400, 404) and "mcp-session-id" in request.headers:
                self.lost = True

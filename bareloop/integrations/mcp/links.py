"""The ways to reach a server: the SDK's HTTP transports, and stdio over our own child process.

The SDK's stdio transport leaves the children of a server that exits cleanly running, and waits for
an EOF that such a child can withhold.
"""

import json
import math
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any, Self
from urllib.parse import urlsplit

import anyio
import httpx2
import trio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from bareloop.adapters.processes import (
    Capture,
    Child,
    describe_exit,
    environment_without_secrets,
    open_child,
)
from bareloop.integrations.mcp.config import ServerConfig
from bareloop.integrations.mcp.oauth import stored_login
from bareloop.support import open_plain_nursery

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
EOF_GRACE = 2.0
_CLOSING_SECONDS = 0.5  # For a last write to go out, or for the exit that follows an EOF.
_SHOWN_CHARS = 2000
# Matches an escaped backslash, a whole surrogate pair, or, as its group, half of one.
_ESCAPE = re.compile(rb"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)")

#: Set by a call, to learn the status if its own request is refused. The SDK sends each request in
#: the context of its caller.
refusals = ContextVar[list[int]]("bareloop MCP refusals")


def _well_formed(data: bytes) -> bytes:
    """JSON as the SDK can parse it. JavaScript writes half an emoji when it cuts a string."""
    data = data.decode(errors="replace").encode()
    return _ESCAPE.sub(lambda found: rb"\ufffd" if found[1] else found[0], data)


class StdioLink:
    """A server as a child process. `open` gives the pair of streams that the SDK talks over."""

    status = None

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

    def explain(self, problem: str, status: int | None = None) -> str:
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
                    flush.deadline = trio.current_time() + _CLOSING_SECONDS
                    nursery.cancel_scope.cancel()

    async def _read(self, child: Child, received: ObjectSendStream[SessionMessage]) -> None:
        try:
            while line := await child.receive_line(MAX_MESSAGE_BYTES):
                try:
                    data = json.loads(_well_formed(line))
                    message = jsonrpc_message_adapter.validate_python(data)
                except (ValueError, RecursionError):
                    self._log.add(line)  # A banner, or a stray print.
                else:
                    await received.send(SessionMessage(message))
            with trio.move_on_after(_CLOSING_SECONDS):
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
    """A server at a URL. It notes the HTTP status of each refusal, which the SDK hides."""

    exit_code = None

    def __init__(self, config: ServerConfig, *, sse: bool) -> None:
        self.lost = False
        #: The status of the last answer, if that was a refusal.
        self.status: int | None = None
        self._config = config
        self._sse = sse

    def mark_started(self) -> None:
        self.status = None

    def explain(self, problem: str, status: int | None = None) -> str:
        host = urlsplit(self._config.url).netloc.rpartition("@")[2]
        if status in (401, 403):
            log_in = f"log in with `{self._config.login_command}`, or " * self._config.can_log_in
            return f"{host} answered {status}; {log_in}put a valid token in its 'headers'"
        if status:
            problem = f"it answered {status} ({problem})"
        return f"{problem}; check its 'url' and 'type', and that the server at {host} is running"

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        url, limit = self._config.url, MAX_MESSAGE_BYTES
        auth = await stored_login(self._config)

        def make_client(*_: object, **__: object) -> httpx2.AsyncClient:
            return httpx2.AsyncClient(
                headers={"Accept-Encoding": "identity", **self._config.headers},
                auth=auth,
                timeout=httpx2.Timeout(30, read=None),  # The call's own timeout bounds the wait.
                limits=httpx2.Limits(max_connections=None),  # A cancel can leak a slot of the pool.
                event_hooks={"response": [self._observe]},
            )

        if self._sse:
            async with sse_client(
                url, httpx_client_factory=make_client, max_sse_event_size=limit
            ) as streams:
                yield streams
        else:
            async with (
                make_client() as http,
                streamable_http_client(
                    url, http_client=http, max_sse_event_size=limit, keep_open_on_network_error=True
                ) as streams,
            ):
                yield streams

    async def _observe(self, response: httpx2.Response) -> None:
        request = response.request
        is_plain = response.headers.get("content-encoding", "identity") == "identity"
        if is_plain and isinstance(response.stream, httpx2.AsyncByteStream):
            response.stream = _WellFormedStream(response.stream)
        if request.method == "POST" or self._sse:
            self.status = response.status_code if response.is_error else None
            if (statuses := refusals.get(None)) is not None:
                statuses[:] = filter(None, [self.status])
            # The standard has 404 for a forgotten session, but many servers say 400.
            if self.status in (400, 404) and "mcp-session-id" in request.headers:
                self.lost = True


class _WellFormedStream(httpx2.AsyncByteStream):
    """A body whose lines pass through `_well_formed`, and may be no longer than a message."""

    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream
        self._chunks = aiter(stream)
        self._unfinished = bytearray()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        async for chunk in self._chunks:
            end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
            if end:
                lines, self._unfinished = self._unfinished + chunk[:end], bytearray(chunk[end:])
                return _well_formed(bytes(lines))
            self._unfinished += chunk
            if len(self._unfinished) > MAX_MESSAGE_BYTES:
                raise httpx2.StreamError(f"it sent a line of more than {MAX_MESSAGE_BYTES:,} bytes")
        if not self._unfinished:
            raise StopAsyncIteration
        rest, self._unfinished = self._unfinished, bytearray()
        return _well_formed(bytes(rest))

    async def aclose(self) -> None:
        await self._stream.aclose()

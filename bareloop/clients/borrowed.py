"""Sending through the user's own client, of httpx or of its fork httpx2.

httpx's own transport does not clean up after every cancel, so this module does what it can:

- Its generators do not close one another. So a request's body is a plain iterator, and a
  response's body is run to its end in a cancelled scope.
- A cancel just after it has connected costs its pool a slot, and one during the TLS handshake
  leaves the socket open. Its `trace` extension tells us of both moments.
"""

import sys
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from typing import Any

import httpx
import trio

from bareloop.errors import ConfigError

# More than one read can hold. A mock transport may never end, and never notice a cancel either.
_MOST_BUFFERED_CHUNKS = 1 << 14


class Borrowed:
    """The user's client, with its own pool, proxy, certificates, headers, auth and hooks."""

    proxy = None  # If it has one, httpx does not tell.

    def __init__(self, client: Any) -> None:
        # Whoever has a client of httpx2 has imported it.
        libraries = filter(None, (httpx, sys.modules.get("httpx2")))
        library = next((each for each in libraries if isinstance(client, each.AsyncClient)), None)
        if library is None or client.is_closed:
            raise ConfigError(
                f"http_client must be an open httpx.AsyncClient, or one of httpx2, not {client!r}"
            )
        self.library = library
        self._client = client
        self._request_body = type("OnePiece", (_OnePiece, library.AsyncByteStream), {})
        self._returned = False

    @property
    def closed(self) -> bool:
        return self._returned or self._client.is_closed

    def close(self) -> None:
        self._returned = True

    async def post(self, url: httpx.URL, headers: Mapping[str, str], body: bytes) -> httpx.Response:
        client, scope, sockets = self._client, trio.CancelScope(), []

        async def trace(event: str, info: dict[str, Any]) -> None:
            scope.shield = event.endswith(("connect_tcp.complete", "start_tls.complete"))
            if event.endswith("connect_tcp.complete"):
                sockets.append(info["return_value"].get_extra_info("socket"))
            elif event.endswith("start_tls.failed") and any(sockets):
                sockets.pop().close()

        request = client.build_request(
            "POST",
            str(url),
            # Or the client's parameters would replace ours.
            params=url.params.multi_items() if client.params else None,
            headers=headers,
            content=body,
            # How long a model may take is the turn's business.
            timeout=self.library.Timeout(None, connect=client.timeout.connect),
            extensions={"trace": trace},
        )
        request.stream = self._request_body(body)
        with scope:
            response = await client.send(request, stream=True, follow_redirects=False)
        fields = httpx.Headers(response.headers.raw)
        if response.is_stream_consumed:  # A hook or a mock transport has read and decoded it.
            fields.pop("content-encoding", None)
        return httpx.Response(response.status_code, headers=fields, stream=_Body(response))


class _OnePiece(httpx.AsyncByteStream):
    """A body that needs no closing, and that an `auth` can send again."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def __aiter__(self) -> "_OnePiece":
        self._sent = False
        return self

    async def __anext__(self) -> bytes:
        if self._sent:
            raise StopAsyncIteration
        self._sent = True
        return self._content


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: Any) -> None:
        self._response = response
        stream = _OnePiece(response.content) if response.is_stream_consumed else response.stream
        self._chunks = aiter(stream)

    def __aiter__(self) -> "_Body":
        return self

    async def __anext__(self) -> bytes:
        await trio.lowlevel.checkpoint()  # httpx has none among the chunks of one read.
        return await anext(self._chunks)

    async def aclose(self) -> None:
        with trio.CancelScope(relative_deadline=0, shield=True), suppress(Exception):
            for _ in range(_MOST_BUFFERED_CHUNKS):
                await anext(self._chunks)
        with trio.CancelScope(shield=True), suppress(Exception):
            if isinstance(self._chunks, AsyncGenerator):
                await self._chunks.aclose()
            await self._response.aclose()

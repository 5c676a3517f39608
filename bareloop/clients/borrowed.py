"""Sending through the user's own client, of httpx or of its fork httpx2."""

import sys
from collections.abc import Mapping
from typing import Any

import httpx
import trio

from bareloop.clients.connections import Once, Response, socket_of
from bareloop.errors import ConfigError


class Borrowed:
    """The user's client, with its own pool, proxy, certificates, headers, auth and hooks."""

    proxy = None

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
        self._body = type("Once", (Once, library.AsyncByteStream), {})
        self._returned = False

    @property
    def closed(self) -> bool:
        return self._returned or self._client.is_closed

    def close(self) -> None:
        self._returned = True

    async def post(self, url: httpx.URL, headers: Mapping[str, str], body: bytes) -> Response:
        client, scope, sockets = self._client, trio.CancelScope(), []

        async def trace(event: str, info: dict[str, Any]) -> None:
            # A cancel between connecting and sending would cost the pool a slot for good.
            scope.shield = event.endswith(("connect_tcp.complete", "start_tls.complete"))
            if event.endswith("connect_tcp.complete"):
                if sock := socket_of(info.get("return_value")):
                    sockets.append(sock)
            elif event.endswith("start_tls.failed") and sockets:
                sockets.pop().close()

        request = client.build_request(
            "POST",
            str(url),
            # Or the client's would replace ours.
            params=url.params.multi_items() if client.params else None,
            headers=headers,
            content=body,
            # How long a model may take is the turn's business.
            timeout=self.library.Timeout(None, connect=client.timeout.connect),
            extensions={"trace": trace},
        )
        request.stream = self._body(body)
        with scope:
            return Response(await client.send(request, stream=True, follow_redirects=False))
        raise AssertionError("nothing cancels this scope")

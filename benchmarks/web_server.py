"""One server for `benchmarks.web` to measure. It prints its port, and says at /gauges what it uses.

The relay is the least that passes a model's stream on to a browser: it stores and checks nothing.
"""

import asyncio
import json
import socket
import ssl
import sys
import time
from typing import Any

import httpx
import hypercorn
import hypercorn.trio
import trio
import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from bareloop import BareLoop, StreamHandler, open_client, open_runner, open_store
from bareloop.integrations.bridge import open_bridge
from bareloop.integrations.web import create_app
from benchmarks.gauges import resident_kib
from benchmarks.orders import KEY, MODEL

_BACKLOG = 4096


def _relay(base_url: str) -> ASGIApp:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        asked = await Request(scope, receive).json()
        request = httpx.Request("POST", f"{base_url}/chat/completions", json=asked)
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async with httpx.AsyncHTTPTransport(verify=tls) as transport:
            response, rest = await transport.handle_async_request(request), b""
            assert isinstance(response.stream, httpx.AsyncByteStream)
            async for chunk in response.stream:
                *lines, rest = (rest + chunk).split(b"\n")
                for line in (each for each in lines if each.startswith(b"data: {")):
                    for choice in json.loads(line[6:])["choices"]:
                        if text := choice["delta"].get("content"):
                            event = json.dumps({"type": "text-delta", "id": "1", "delta": text})
                            body = f"data: {event}\n\n".encode()
                            await send(
                                {"type": "http.response.body", "body": body, "more_body": True}
                            )
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    return app


def _gauged(app: ASGIApp) -> Any:
    async def gauged(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            raise NotImplementedError
        if scope["path"] != "/gauges":
            return await app(scope, receive, send)
        gauges = {"cpu_before": time.process_time(), "kib": resident_kib()}
        await JSONResponse({**gauges, "cpu_after": time.process_time()})(scope, receive, send)

    return gauged


def _client(base_url: str) -> Any:
    return open_client(f"openai-chat:{MODEL}", base_url=base_url, api_key=KEY)


def _runner(store: Any, client: Any) -> Any:
    handler = StreamHandler()
    return open_runner(store, lambda it: BareLoop(client, stream_handler=handler, journal=it))


async def on_hypercorn(listener: socket.socket, subject: str, base_url: str, path: str) -> None:
    config = hypercorn.Config()
    config.bind, config.backlog, config.errorlog = [f"fd://{listener.detach()}"], _BACKLOG, None
    async with (
        _client(base_url) as client,
        open_store(path) as store,
        _runner(store, client) as runner,
    ):
        app = _relay(base_url) if subject == "relay" else create_app(runner)
        await hypercorn.trio.serve(_gauged(app), config)


async def on_uvicorn(listener: socket.socket, subject: str, base_url: str, path: str) -> None:
    async with open_bridge() as bridge:
        client, store = await bridge.enter(_client(base_url)), await bridge.enter(open_store(path))
        runner = await bridge.enter(_runner(store, client))
        app = _relay(base_url) if subject == "relay" else create_app(runner, bridge=bridge)
        config = uvicorn.Config(_gauged(app), lifespan="off", log_level="error", backlog=_BACKLOG)
        await uvicorn.Server(config).serve([listener])


if __name__ == "__main__":
    server, subject, base_url, path = sys.argv[1:]
    listener = socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)
    print(listener.getsockname()[1], flush=True)
    if server == "hypercorn":
        trio.run(on_hypercorn, listener, subject, base_url, path)
    else:
        asyncio.run(on_uvicorn(listener, subject, base_url, path))

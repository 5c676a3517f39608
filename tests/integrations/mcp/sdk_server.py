"""A server written with the SDK: `sdk_server.py FOLDER [modern|sessions|sse SOCKET_FD]`."""

import os
import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.responses import Response

folder = Path(sys.argv[1])
server = MCPServer("test", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def picture(padding: int) -> Image:
    return Image(data=(folder / "dot.png").read_bytes() + bytes(padding), format="png")


@server.tool()
def fail() -> str:
    raise ToolError("out of cheese")


@server.tool()
async def wait() -> str:
    try:
        (folder / "waiting").touch()
        await anyio.sleep_forever()
    finally:
        (folder / "cancelled").touch()


@server.tool()
def die() -> str:
    os._exit(7)


def serve(kind, descriptor):
    inner = server.sse_app() if kind == "sse" else server.streamable_http_app()

    async def app(scope, receive, send):
        headers, respond = dict(scope.get("headers", ())), inner
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer dummy-token":
            respond = Response(status_code=401)
        elif kind == "sessions" and headers.get(b"mcp-protocol-version", b"") >= b"2026":
            respond = Response(status_code=400)  # As a server from before that version does.
        await respond(scope, receive, send)

    sockets = [socket.socket(fileno=int(descriptor))]
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run(sockets)


if sys.argv[2:]:
    serve(*sys.argv[2:])
else:
    server.run()

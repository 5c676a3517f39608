"""A server written with the SDK: `sdk_server.py FOLDER [modern|sessions|sse SOCKET_FD]`."""

import os
import socket
import sys
from pathlib import Path
from typing import Annotated

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Elicit, Image, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.request_state import RequestStateSecurity
from pydantic import BaseModel, Field
from starlette.responses import Response

folder = Path(sys.argv[1])
server = MCPServer(
    "test", log_level="CRITICAL", request_state_security=RequestStateSecurity(keys=["dummy" * 8])
)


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


@server.tool()
async def grow(context: Context) -> str:
    await context.report_progress(1, 2, "Growing")
    server.tool(name="new")(lambda: "here")
    server.remove_tool("fail")
    await context.notify_tools_changed()
    if context.protocol_version < "2026":
        await context.session.send_tool_list_changed()
    return "grown"


class Seats(BaseModel):
    count: int = Field(ge=1)


class Guest(BaseModel):
    name: str
    vegan: bool = False


def ask_seats() -> Elicit[Seats]:
    return Elicit("How many?", Seats)


def ask_guest() -> Elicit[Guest]:
    return Elicit("For whom?", Guest)


@server.tool()
def book(
    seats: Annotated[Seats, Resolve(ask_seats)], guest: Annotated[Guest, Resolve(ask_guest)]
) -> str:
    return f"{seats.count} for {guest.name}"


def serve(kind, descriptor):
    inner = server.sse_app(sse_path="/mcp") if kind == "sse" else server.streamable_http_app()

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

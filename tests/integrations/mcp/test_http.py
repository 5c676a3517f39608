"""HTTP servers that say what the SDK's would not."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bareloop.integrations.mcp import open_mcp
from tests.integrations.mcp.helpers import SDK_LEAVES_GENERATORS
from tests.integrations.workspace.helpers import call

pytestmark = SDK_LEAVES_GENERATORS

ABOUT = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, result = 200, None
        match request["method"]:
            case "initialize":
                assert "elicitation" not in request["params"]["capabilities"]
                result = ABOUT | {"serverInfo": {"name": "odd", "version": "1"}}
            case "tools/list":
                result = {"tools": [{"name": "reply", "description": "half \ud83d"}]}
            case "tools/call":
                status = request["params"]["arguments"].get("status", 200)
                result = {"content": [{"type": "text", "text": "\\ud83d 😀 \ud83d"}]}
            case _:
                status = 400 if "id" in request else 202
        body = json.dumps({"jsonrpc": "2.0", "id": request.get("id"), "result": result})
        streams = self.path == "/events"
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
        self.end_headers()
        if status == 200:
            self.wfile.write((f"data: {body}\n\n" if streams else body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def origin():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("path", ["/json", "/events", "/sse"])
async def test_half_an_emoji_costs_only_itself(origin, path):
    async with open_mcp({"s": {"url": origin + path}}) as tools:
        assert tools[0].spec.description == "half \ufffd"
        assert (await call(tools, "s__reply")).text == "\\ud83d 😀 \ufffd"


async def test_a_refused_call_names_its_status(origin):
    async with open_mcp({"s": {"url": origin}}) as tools:
        for status, words in (401, "401; log in"), (429, "status 429"), (503, "status 503"):
            result = await call(tools, "s__reply", status=status)
            assert (result.outcome, words in result.text) == ("error", True), result.text
        assert (await call(tools, "s__reply")).outcome == "ok"

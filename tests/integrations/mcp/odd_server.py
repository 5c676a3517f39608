"""A stdio server that does what the SDK would not: `odd_server.py FOLDER [HABIT...]`."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

folder, habits = Path(sys.argv[1]), sys.argv[2:]
names = json.loads(os.environ.get("NAMES", '["reply", "env", "die", "flood", "late", "endless"]'))


def answer(request, **body):
    sys.stdout.write(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}) + "\n")
    sys.stdout.flush()


def say(request, text):
    answer(request, result={"content": [{"type": "text", "text": text}]})


def list_tools(request):
    if pages := json.loads(os.environ.get("PAGES", "{}")):
        return answer(request, result=pages[request.get("params", {}).get("cursor", "first")])
    at = int(request.get("params", {}).get("cursor", 0))
    schema = {"type": "object", "required": None}
    if names[at % len(names)] == "broken":
        schema["properties"] = {"n": {"maximum": float("inf")}}
    page = {"tools": [{"name": names[at % len(names)], "inputSchema": schema}]}
    more = at + 1 < len(names) or "circular" in habits
    answer(request, result=page | ({"nextCursor": str(at + 1)} if more else {}))


def note(request, name):
    with (folder / "order").open("a") as order:
        order.write(f"{name} ")
    say(request, name)


def call_tool(request):
    match request["params"]["name"]:
        case "reply" if raw := request["params"]["arguments"].get("raw"):
            answer(request, result=json.loads(raw))
        case "reply":
            answer(request, **request["params"]["arguments"])
        case "env":
            seen = {name: value for name, value in os.environ.items() if "dummy" in value}
            say(request, json.dumps({"env": seen, "cwd": os.getcwd()}))
        case "add" | "commit" | "look" as name:
            time_taken = request["params"]["arguments"].get("seconds", 0)
            threading.Timer(time_taken, note, (request, name)).start()
        case "args":
            say(request, json.dumps([*habits, os.environ["GIVEN"]]))
        case "die":
            sys.exit("my last words")
        case "flood":
            sys.stderr.write("noise\n" * 3_000_000)
            say(request, "still here")
        case "endless":
            while True:
                sys.stdout.write("x" * 100_000)
        case "late":
            (folder / "waiting").touch()
            if json.loads(input())["params"]["requestId"] == request["id"]:
                (folder / "cancelled").touch()
            say(request, "too late")
        case name:
            say(request, name)


if "stubborn" in habits:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
helper = subprocess.Popen(["sleep", "300"], stdin=subprocess.DEVNULL)  # It holds our pipes.
(folder / "pids").write_text(f"{os.getpid()} {helper.pid}\n")
if "crash" in habits:
    sys.exit("filler\n" * 50_000 + f"cannot log in with {os.environ['LOGIN']} or {habits[-1]}")
print("Welcome! This is not JSON.", flush=True)
if "mute" in habits:
    time.sleep(300)
for line in sys.stdin:
    match request := json.loads(line):
        case {"method": "initialize"}:
            about = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "odd", "version": "1"}}
            about |= {"instructions": "Call login first."} if "instructs" in habits else {}
            answer(request, result=about | {"capabilities": {} if not names else {"tools": {}}})
        case {"method": "tools/list"}:
            list_tools(request)
        case {"method": "tools/call"}:
            call_tool(request)
        case {"id": _} if "fragile" in habits:
            sys.exit("an unknown request")
        case {"id": _}:
            answer(request, error={"code": -32601, "message": "no such method"})
print("goodbye\n" * 100_000, flush=True)
(folder / "eof").touch()
if "stubborn" in habits:
    time.sleep(300)

"""An agent that plays the steps in each prompt, a JSON list: `odd_agent.py FOLDER [HABIT...]`.

A dict is an update and a string a chunk of text. A list names a function here, with its arguments.
"""

import json
import os
import signal
import subprocess
import sys
import time

folder, habits = sys.argv[1], sys.argv[2:]
heard = os.open(f"{folder}/to_agent", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
asked = os.open(f"{folder}/from_agent", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)


def send(**message):
    line = json.dumps({"jsonrpc": "2.0", **message}) + "\n"
    if "id" in message and "method" in message:
        os.write(asked, line.encode())
    sys.stdout.write(line)


def receive():
    sys.stdout.flush()  # So all up to here goes in one write.
    if not (line := sys.stdin.buffer.readline()):
        if "stubborn" in habits:
            hang()
        sys.exit()
    os.write(heard, line)
    return json.loads(line)


def update(fields, session="s"):
    if isinstance(fields, str):
        fields = {
            "sessionUpdate": "agent_message_chunk",
            "content": {"type": "text", "text": fields},
        }
    send(method="session/update", params={"sessionId": session, "update": fields})


def end(reason="end_turn", usage=None):
    send(id=request["id"], result={"stopReason": reason, "usage": usage})


def repeat():
    for block in request["params"]["prompt"][1:]:
        update({"sessionUpdate": "agent_message_chunk", "content": block})


def fail(code, message, data=None):
    send(id=request["id"], error={"code": code, "message": message, "data": data})


def ask(call, kinds=("allow_always", "allow_once", "reject_always", "reject_once"), number="q"):
    options = [{"optionId": f"{kind}!", "name": kind, "kind": kind} for kind in kinds]
    params = {"sessionId": "s", "toolCall": call, "options": options}
    send(id=number, method="session/request_permission", params=params)


def raw(text, times=1):
    sys.stdout.write(text * times)


def message(fields):
    send(**fields)


def mark(name, text=""):
    with open(f"{folder}/{name}", "w") as file:
        file.write(str(text))


def flush():
    sys.stdout.flush()


def wait_for(name):
    while not os.path.exists(f"{folder}/{name}"):
        time.sleep(0.01)


def flood(count):
    for number in range(count):
        update(f"{number:<1000}")
    sys.stdout.flush()
    mark("flooded")


def environment():
    update(json.dumps([os.getcwd(), {k: v for k, v in os.environ.items() if "dummy" in v}]))


def die(code, last_words=""):
    sys.stdout.flush()
    print("noise\n" * 50_000 + last_words, end="", file=sys.stderr, flush=True)
    sys.exit(code) if code >= 0 else os.kill(os.getpid(), -code)


def close(number):
    sys.stdout.flush()
    os.close(number)


def hang():
    sys.stdout.flush()
    time.sleep(600)


mark("pid", os.getpid())
if "stubborn" in habits:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    mark("child", subprocess.Popen(["sleep", "600"]).pid)
if "crash" in habits:
    die(7, "no such flag")
if "mute" in habits:
    print("usage: not an agent", file=sys.stderr, flush=True)
    mark("mute")
    hang()
while request := receive():
    match request.get("method"):
        case "initialize":
            version = 2 if "future" in habits else 1
            can = {"loadSession": "loads" in habits}
            can["promptCapabilities"] = {"embeddedContext": "embeds" in habits}
            send(id=request["id"], result={"protocolVersion": version, "agentCapabilities": can})
        case "session/new" if "locked" in habits:
            fail(-32000, "Authentication required")
        case "session/new":
            send(id=request["id"], result={"sessionId": "s"})
        case "session/load":
            update("replayed")
            send(id=request["id"], result=None)
        case "session/prompt":
            for step in json.loads(request["params"]["prompt"][0]["text"]):
                globals()[step[0]](*step[1:]) if isinstance(step, list) else update(step)

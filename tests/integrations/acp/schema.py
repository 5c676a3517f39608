"""Checks messages against the strict schema that npm's @agentclientprotocol/sdk ships."""

import functools
import json

import jsonschema

from tests.outside import TOOLS, missing

SCHEMA = TOOLS / "npm/node_modules/@agentclientprotocol/sdk/schema/v1/schema.json"


@functools.cache
def definitions():
    if not SCHEMA.exists():
        missing("@agentclientprotocol/sdk is not installed; .ci/run installs it")
    return json.loads(SCHEMA.read_text("utf-8"))["$defs"]


@functools.cache
def validator(name):
    # Stricter than the schema, which would let a misspelt optional field through.
    closed = {"$ref": f"#/$defs/{name}", "unevaluatedProperties": False, "$defs": definitions()}
    return jsonschema.Draft202012Validator(closed)


@functools.cache
def definition_for(method, *, response):
    (name,) = [
        name
        for name, each in definitions().items()
        if each.get("x-method") == method and name.endswith("Response") == response
    ]
    return name


def check(line, asked):
    """Gives the message. `asked` maps the ids of the other side's requests to their methods."""
    message = json.loads(line.decode())
    assert message["jsonrpc"] == "2.0"
    if "method" in message:
        assert message.keys() - {"id"} == {"jsonrpc", "method", "params"}
        name = definition_for(message["method"], response=False)
        assert ("id" in message) == name.endswith("Request")
        validator(name).validate(message["params"])
    elif "error" in message:
        assert message.keys() == {"jsonrpc", "id", "error"}
        validator("Error").validate(message["error"])
        asked.pop(message["id"], None)
    else:
        assert message.keys() == {"jsonrpc", "id", "result"}
        name = definition_for(asked.pop(message["id"]), response=True)  # So only one answer.
        validator(name).validate(message["result"])
    return message


def tapped(command, folder):
    """The command, with both directions copied to files."""
    script = 'd=$1; shift; tee "$d/to_agent" | "$@" | tee "$d/from_agent"'
    return ["sh", "-c", script, "sh", str(folder), *map(str, command)]


def check_tap(folder, sender):
    """Checks all that `sender`, "agent" or "client", wrote through `tapped`."""
    files = [folder / "to_agent", folder / "from_agent"]
    sent, heard = files if sender == "client" else files[::-1]
    others = map(json.loads, heard.read_bytes().splitlines())
    asked = {each["id"]: each["method"] for each in others if {"id", "method"} <= each.keys()}
    messages = [check(line, asked) for line in sent.read_bytes().splitlines()]
    assert messages
    return messages

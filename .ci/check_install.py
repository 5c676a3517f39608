"""Run by a fresh install of the core, outside the checkout: does it stand on its own?"""

import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import trio

import bareloop
from bareloop.testing import Call, Say, fault_server_in_thread


def needs(name):
    """The distributions that `name` requires without extras, on any platform."""
    required = [each for each in importlib.metadata.requires(name) or () if "extra ==" not in each]
    return {normal(re.match(r"[\w.-]+", each)[0]) for each in required}


def normal(name):
    return name.lower().replace("_", "-")


package = Path(bareloop.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()

installed = {normal(each.name) for each in importlib.metadata.distributions()}
# The core may bring only these, and what they need. Anything else belongs in an extra.
explained, waiting = {"pip", "setuptools", "bareloop"}, {"trio", "httpx", "attrs", "cattrs"}
waiting |= {"httptools", "jsonschema", "regex", "partial-json-parser"}
waiting |= {"charset-normalizer", "platformdirs"}
while waiting:
    explained |= waiting
    waiting = set().union(*map(needs, waiting & installed)) - explained
assert installed <= explained, installed - explained


@bareloop.tool
def add(a: int, b: int) -> int:
    return a + b


async def turn(url):
    async with (
        bareloop.open_client("openai-chat:m", base_url=url, api_key="dummy") as client,
        bareloop.open_store(Path(sys.prefix, "check.db")) as store,
        store.open("check") as journal,
    ):
        return await bareloop.BareLoop(client, tools=[add], journal=journal).turn("1 + 2?")


def command(*arguments):
    program = Path(sys.executable).with_name("bareloop")
    return subprocess.run(
        [program, *arguments], env={}, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


with fault_server_in_thread(Say(Call("add", {"a": 1, "b": 2})), "Three.", "Hello.") as server:
    url = server.base_url("openai-chat")
    output = trio.run(turn, url)
    assert (output.tool_results[0].text, output.text) == ("3", "Three."), output
    model = ["--model", "openai-chat:m", "--base-url", url]
    assert (done := command(*model, "Hi")).stdout == "Hello.\n", done

Path("mcp.json").write_text('{"mcpServers": {"one": {"command": "true"}}}')
for extra, arguments in {
    "local": ["Hi"],
    "mcp": [*model, "--mcp", "mcp.json", "Hi"],
    "postgres": ["sessions", "list", "--store", "postgresql://127.0.0.1:1/none"],
    "web": ["serve", *model],
    "temporal": ["worker", "module:factory", "--store", "postgresql://127.0.0.1:1/none"],
}.items():
    done = command(*arguments)
    assert done.returncode and f"pip install '.[{extra}]'" in done.stderr, done

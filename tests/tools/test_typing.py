"""What a user's type checker makes of tools, bridges and runners."""

import json
import subprocess
import sys

import pytest

from tests.outside import ROOT, program

PROGRAM = """
from typing import assert_type
from bareloop import ApiClient, BareLoop, Message, Provided, Runner, State, Tool, TurnOutput, tool
from bareloop.integrations.bridge import Bridge, SyncBridge

@tool
def add(a: int, b: int = 0) -> int:
    return a + b

@tool(timeout=1)
async def greet(name: str) -> str:
    return name

class Shop:
    @tool
    def price(self, item: str) -> float:
        return 1

@tool
def count(seen: State[Shop], shop: Provided[Shop]) -> int:
    assert_type(shop, Shop)
    assert_type(seen, Shop)
    return 1

count(Shop(), Shop())
plain: Tool = add
both = [add, greet]

async def main(client: ApiClient) -> None:
    BareLoop(client, tools=both)
    BareLoop(client, tools=[plain, greet, Shop().price])
    plain(1, any=2)
    assert_type(add(1, b=2), int)
    assert_type(await greet("a"), str)
    assert_type(Shop().price("a"), float)
    # Strict mode reports an ignore that is not needed.
    add("1")  # type: ignore[arg-type]
    await greet()  # type: ignore[call-arg]
    Shop().price(1)  # type: ignore[arg-type]

async def bridged(loop: BareLoop, bridge: Bridge, blocking: SyncBridge) -> None:
    wrapped, sync = bridge.wrap(loop), blocking.wrap(loop)
    assert_type(await wrapped.turn("Go", output_type=Shop), TurnOutput[Shop])
    assert_type(sync.turn("Go", output_type=Shop), TurnOutput[Shop])
    async with wrapped.turn_stream("Go", output_type=Shop) as events:
        assert_type(await events.collect(), TurnOutput[Shop])
    assert_type(wrapped.history, tuple[Message, ...])
    assert_type(await wrapped.resolve("id", True, by="ann"), bool)
    assert_type(sync.resolve("id", True), bool)
    assert_type(sync.state(Shop), Shop)
    wrapped.histroy  # type: ignore[attr-defined]
    sync.sytsem = "Be brief."  # type: ignore[attr-defined]
    sync.turn("Go", timout=1)  # type: ignore[call-arg]

async def submitted(runner: Runner) -> None:
    turn = await runner.submit("chat", "Go", output_type=Shop)
    assert_type(await turn.output(), TurnOutput[Shop])
"""


def test_under_mypy(tmp_path):
    pytest.importorskip("mypy", reason="mypy comes with the 'lint' extra")
    # The project's own settings, which are strict, so that the cache of its type check is used.
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "program.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_under_pyright(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    settings = {"extraPaths": [str(ROOT)], "reportUnnecessaryTypeIgnoreComment": "error"}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    command = [program("pyright"), "--pythonpath", sys.executable]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

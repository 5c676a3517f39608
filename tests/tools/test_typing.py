"""What a user's type checker makes of `@tool`."""

import subprocess
import sys

import pytest

from tests.outside import ROOT

PROGRAM = """
from typing import assert_type
from bareloop import ApiClient, BareLoop, Provided, State, Tool, tool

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
"""


def test_a_tool_keeps_its_signature(tmp_path):
    pytest.importorskip("mypy", reason="mypy comes with the 'lint' extra")
    # The project's own settings, which are strict, so that the cache of its type check is used.
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "program.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

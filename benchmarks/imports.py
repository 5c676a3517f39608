"""Import time, each in an interpreter that has loaded nothing else."""

import sys

import anyio

from benchmarks.bench import Bench, Figures
from benchmarks.orders import KEY, MODEL
from benchmarks.sizes import SMOKE

# httpx loads its own command line if click and rich are there. They are not in a plain install
# of bareloop, and would flatter it by adding to both sides of the ratio.
_PLAIN = "import sys; sys.modules['click'] = sys.modules['rich'] = None"
_OPEN_CLIENT = """
import bareloop, trio
async def main():
    async with bareloop.open_client("openai-chat:{model}", base_url="{url}", api_key="{key}"):
        pass
trio.run(main)
"""


async def _milliseconds(code: str, setup: str) -> float:
    lines = (setup, "from time import process_time as _t; _0 = _t()", code, "print(_t() - _0)")
    done = await anyio.run_process([sys.executable, "-c", "\n".join(lines)], stderr=None)
    return float(done.stdout) * 1e3


async def _measure(bench: Bench, codes: dict[str, str], setup: str) -> Figures:
    if bench.sizes is not SMOKE:
        await _milliseconds("\n".join(codes.values()), setup)  # Fills the bytecode cache.
    return {name: await _milliseconds(code, setup) for name, code in codes.items()}


async def imports(bench: Bench) -> Figures:
    code = f"import {bench.subject.imports}"
    if bench.subject.module not in ("bareloop", "floor"):
        return await _measure(bench, {"ms": code}, setup="")
    codes = {"ms": code}
    if bench.subject.module == "bareloop":
        codes["ms with open_client"] = _OPEN_CLIENT.format(model=MODEL, url=bench.url, key=KEY)
        codes["ms with every export"] = "from bareloop import *" + codes["ms with open_client"]
        codes["ms for its dependencies"] = "import trio, httpx, attrs, cattrs"
    return await _measure(bench, codes, _PLAIN)

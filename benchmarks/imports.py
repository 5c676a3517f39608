"""Import time, each in an interpreter that has loaded nothing else."""

import sys

import anyio

from benchmarks.bench import Bench, Figures
from benchmarks.orders import KEY, MODEL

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


async def _milliseconds(code: str, setup: str = "") -> float:
    lines = (setup, "from time import process_time as _t; _0 = _t()", code, "print(_t() - _0)")
    done = await anyio.run_process([sys.executable, "-c", "\n".join(lines)], stderr=None)
    return float(done.stdout) * 1e3


async def imports(bench: Bench) -> Figures:
    code = f"import {bench.subject.imports}"
    if bench.subject.module not in ("bareloop", "floor"):
        return {"ms": await _milliseconds(code)}
    figures = {"ms": await _milliseconds(code, _PLAIN)}
    if bench.subject.module == "bareloop":
        opening = _OPEN_CLIENT.format(model=MODEL, url=bench.url, key=KEY)
        figures["ms with open_client"] = await _milliseconds(opening, _PLAIN)
        figures["ms for its dependencies"] = await _milliseconds(
            "import trio, httpx, attrs, cattrs", _PLAIN
        )
    return figures

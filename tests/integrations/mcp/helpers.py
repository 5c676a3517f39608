import sys
from pathlib import Path

import pytest

from bareloop import TurnCancelled
from bareloop.testing import Call
from tests.integrations.workspace.helpers import loop_for, until

HERE = Path(__file__).parent
SDK_LEAVES_GENERATORS = pytest.mark.filterwarnings(
    "ignore:Async generator 'http(x|core)2:ResourceWarning"
)


def odd(folder, *habits, **entry):
    args = ["-S", HERE / "odd_server.py", folder, *habits]
    return {"command": sys.executable, "args": args, **entry}


async def cancel_a_call(tools, name, folder):
    loop = loop_for(tools, Call(name))
    async with loop.turn_stream("Go.") as events:
        await until((folder / "waiting").exists)
        loop.cancel()
        with pytest.raises(TurnCancelled):
            await events.collect()
    assert [result.outcome for result in events.output.tool_results] == ["interrupted"]
    await until((folder / "cancelled").exists)

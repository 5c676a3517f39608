"""A strict script does not pass when its tool fails."""

import pytest

from bareloop import BareLoop, agent_tool
from bareloop.testing import Call, ScriptedClient, ScriptError


def divide(by: int) -> float:
    return 1 / by


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (Call("divide", {"by": 0}), "ZeroDivisionError"),
        (Call("devide", {"by": 1}), "Unknown tool"),
        (Call("divide", {"bye": 1}), "Invalid arguments"),
    ],
)
async def test_a_failed_call_fails_a_strict_script(call, cause):
    def make(strict=True):
        return BareLoop(ScriptedClient(call, "Done.", strict=strict), tools=[divide])

    helper = agent_tool(make, name="helper", description="")
    outer = BareLoop(ScriptedClient(Call("helper", {"prompt": "Go"}), "Done."), tools=[helper])
    for loop in make(), outer:
        with pytest.raises(ScriptError, match=cause):
            await loop.turn("Go")
    assert (await make(strict=False).turn("Go")).text == "Done."

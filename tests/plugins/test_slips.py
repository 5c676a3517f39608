"""What a programmer is told when a hook is written wrongly."""

import pytest

from bareloop import BareLoop, Outcome
from bareloop.testing import Call, Say, ScriptedClient
from tests.loop.helpers import plugin


@pytest.mark.parametrize("answer", [None, False])
async def test_only_a_forgotten_answer_is_logged(answer, caplog):
    async def ping() -> str:
        return "pong"

    async def admit(call, context):
        return answer

    client = ScriptedClient(Say(Call("ping", {})), default="Done.")
    output = await BareLoop(client, tools=[ping], plugins=[plugin(admit=admit)]).turn("Go")
    assert [each.outcome for each in output.tool_results] == [Outcome.DENIED]
    assert ("return True" in caplog.text) == (answer is None)

"""A user's own JSON journal of format 2 goes on, wherever a crash cut it off.

Release 7ee2c03 wrote journal_2.jsonl, a line for each write, so never make it again. Its reply
pays 0 to 3 and calls an agent. Payments 1 to 3 wait, and are then edited to 9, denied and supplied.
"""

import json
from pathlib import Path

import pytest

from bareloop import BareLoop, Suspend, agent_tool
from bareloop.testing import ScriptedClient
from tests.loop.helpers import JsonJournal, outcomes

WRITES = Path(__file__).with_name("journal_2.jsonl").read_text("utf-8").splitlines()


@pytest.mark.parametrize(
    ("writes", "status", "paid_now", "failed"),
    [
        (2, "unfinished", [0, 1, 2, 3], []),
        (4, "suspended", [1, 2, 3], ["interrupted"]),
        (5, "suspended", [1, 2, 3], []),
        (6, "suspended", [1, 2, 3], ["interrupted"]),
        (9, "suspended", [2, 3, 9], []),
        (10, "suspended", [3, 9], ["denied"]),
        (11, "unfinished", [9], ["denied"]),
        (14, "unfinished", [], ["interrupted", "denied"]),
        (15, "unfinished", [], ["denied"]),
        (16, "idle", [], ["denied"]),
    ],
)
async def test_nothing_is_lost_or_done_twice(writes, status, paid_now, failed):
    paid = []

    async def pay(n: int) -> None:
        paid.append(n)

    async def approve(call):
        return Suspend() if call.name == "pay" and "0" not in call.arguments else True

    helper = agent_tool(lambda: BareLoop(ScriptedClient("Hi.")), name="h", description="")
    journal = JsonJournal(json.dumps(each) for line in WRITES[:writes] for each in json.loads(line))
    loop = BareLoop(ScriptedClient("Done."), tools=[pay, helper], approve=approve, journal=journal)
    assert loop.status == status
    while loop.status != "idle":
        for call in loop.pending:
            await loop.resolve(call.id, True)
        await loop.turn(None)
    assert sorted(paid) == paid_now
    assert [each for each in outcomes(loop.history) if each != "ok"] == failed

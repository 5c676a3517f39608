"""The checks that score a model on the tool tasks."""

import pytest

from bareloop.testing import Call, Say, open_fault_server
from benchmarks.tool_tasks import TASKS, attempt

[TASK] = [task for task in TASKS if task.prompt == "Subtract 58 from 731."]
RIGHT, SWAPPED = (Say(Call("subtract", {"b": b, "a": a})) for a, b in [(731, 58), (58, 731)])


@pytest.mark.parametrize(
    ("script", "passed"),
    [
        ([RIGHT, "It is 673."], True),
        ([RIGHT, "It is 6730."], False),
        ([SWAPPED, "It is 673."], False),
        (["It is 673."], False),
        ([RIGHT, RIGHT, "It is 673."], False),
        ([RIGHT] * 3, False),
        ([Say(Call("subtract", '{"a": ')), "It is 673."], False),
    ],
)
async def test_only_the_right_calls_and_the_right_answer_pass(script, passed):
    async with open_fault_server(*script) as server, server.client() as client:
        assert (await attempt(client, TASK))[0] == passed

"""A trained model, for what random weights cannot show."""

import os
import re
import subprocess
import sys

from bareloop import BareLoop, TextDelta, open_client, tool
from tests.local.model import model_folder
from tests.outside import ROOT


@tool
async def weather(city: str) -> str:
    """Current weather in a city."""
    return "17 C and foggy"


async def test_the_model_chooses_between_a_call_and_text():
    async with open_client(f"local:{model_folder()}", max_tokens=30, temperature=0) as client:
        output = await BareLoop(client, tools=[weather]).turn("What is the weather in Lima?")
        assert {call.arguments for call in output.tool_calls} == {'{"city": "Lima"}'}
        assert "17" in output.text

        events = []
        loop = BareLoop(client, tools=[weather], on_event=events.append)
        output = await loop.turn("Why is the sky blue?")
        assert not output.tool_calls
        assert sum(isinstance(event, TextDelta) for event in events) > 5


def test_the_example():
    model_folder()
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "local_agent.py"],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},  # So that it never fetches the large default.
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    steps = [
        r'\[call\] weather {"city": "Lima"}\n\[result\] 17 C and foggy\n',
        r"17 ?°?C",
        r"\[cancelled\] heard enough; kept .{20}",
        r"capital of France\?\n.*Paris",
    ]
    assert re.search(".*".join(steps), done.stdout, re.S), done.stdout

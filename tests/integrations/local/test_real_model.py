"""A trained model, for what random weights cannot show."""

import re
import subprocess
import sys

from bareloop import BareLoop, TextDelta, ToolStarted, open_client, tool
from tests.integrations.local.model import model_folder
from tests.outside import ROOT


@tool
async def weather(city: str) -> str:
    """Current weather in a city."""
    return "17 C and foggy"


async def test_the_model_chooses_between_a_call_and_text():
    async with open_client(f"local:{model_folder()}", temperature=0) as client:

        async def choice(prompt):
            async with BareLoop(client, tools=[weather]).turn_stream(prompt) as events:
                async for event in events:
                    if isinstance(event, TextDelta | ToolStarted):
                        return event

        assert (await choice("What is the weather in Lima?")).call.arguments == '{"city": "Lima"}'
        assert isinstance(await choice("Why is the sky blue?"), TextDelta)


def test_the_example():
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "local_agent.py", f"local:{model_folder()}"],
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

"""A trained model, for what random weights cannot show."""

import re
import subprocess
import sys

from pydantic import BaseModel, Field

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


class City(BaseModel):
    name: str = Field(max_length=20)


class Trip(BaseModel):
    to: City


class Forecast(BaseModel):
    city: City
    degrees_celsius: int = Field(ge=-90, le=60)


async def test_a_pydantic_parameter_and_a_pydantic_answer():
    trips = []

    @tool
    async def weather(trip: Trip) -> str:
        """The weather at the end of a trip."""
        trips.append(trip)
        return "17 C"

    async with open_client(f"local:{model_folder()}", temperature=0) as client:
        output = await BareLoop(client, tools=[weather]).turn(
            "What is the weather in Lima?", tool_choice="required", output_type=Forecast
        )
    assert trips[0] == Trip(to=City(name="Lima"))
    # A model this small may get the degrees wrong. The grammar keeps them within their bounds.
    assert isinstance(output.value, Forecast) and output.value.city == City(name="Lima")

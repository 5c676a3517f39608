"""The real `@copilotkit/core` package against the app."""

import pytest

from bareloop import ToolResult
from bareloop.testing import Call
from tests.integrations.web.node import node_with
from tests.integrations.web.site import open_site


@pytest.fixture(scope="module")
def js():
    with node_with("@copilotkit/core") as run:
        yield run


async def test_the_page_gets_the_real_result_of_a_call_that_it_approved(js):
    async with open_site() as site:
        site.model.add(Call("refund", {"order": 7}), "Over.")
        messages = await js(
            site,
            """const {core, agent: it, say} = await copilot();
            await say("1", "hi");
            // As its useInterrupt hook does.
            const {resume, toolResults} = lib.\u0275getAgentInterruptState(it)
              .resolve({approved: true}, undefined, it.messages);
            for (const each of toolResults) it.addMessage({id: "made-up", role: "tool", ...each});
            await core.runAgent({agent: it, resume});
            return [toolResults.length, ...it.messages.slice(2).map((each) => each.content)]""",
        )
        assert messages == [1, "Refunded order 7", "Over."]


async def test_a_result_without_a_follow_up_is_stored_before_the_next_prompt(js):
    async with open_site() as site:
        site.model.add(Call("paint", id="p"), "Noted.")
        await js(
            site,
            """const jsonSchema = {input: () => ({type: "object"})};
            const parameters = {"~standard": {version: 1, jsonSchema}};
            const tools = [{name: "paint", parameters, followUp: false, handler: () => "Painted"}];
            const {core, say} = await copilot({tools});
            core.addContext({description: "The theme", value: "dark"});
            await say("1", "hi");
            await say("2", "And?")""",
        )
        first, second = site.model.requests
        assert "The theme: dark" in first.messages[0].text
        assert second.messages[-2].tool_results == (ToolResult("p", "Painted"),)

"""The real `@ag-ui/client` package against the app."""

import base64
import json

import pytest

from bareloop import File, Image, Suspend, Text, ToolResult
from bareloop.testing import Call, Cut, Say, Stall, Status
from tests.integrations.web.node import node_with
from tests.integrations.web.site import DEADLINE, PNG, open_site


@pytest.fixture(scope="module")
def js():
    with node_with("@ag-ui/client") as run:
        yield run


async def run(js, site, *said, before="", agent="a", **parameters):
    """One run of a kept agent. Gives its last event and the agent's messages."""
    return await js(
        site,
        f"""if (!kept.{agent}?.url.startsWith(url)) kept.{agent} = agent();
        const a = kept.{agent};
        {before};
        a.addMessages({json.dumps(said)});
        let last;
        await a.runAgent({json.dumps(parameters)}, {{onEvent({{event}}) {{ last = event; }}}});
        return [last, a.messages]""",
    )


def user(id, content):
    return {"id": id, "role": "user", "content": content}


def gist(messages):
    return [(each["role"], each.get("content") or "") for each in messages]


def resume(last, **payload):
    interrupts = last["outcome"]["interrupts"]
    return [{"interruptId": i["id"], "status": "resolved", "payload": payload} for i in interrupts]


async def test_a_run_with_a_tool_and_retries_leaves_what_is_stored(js):
    async with open_site() as site:
        site.model.add(
            Say("Wrong", Call("add"), reasoning="Bad.", then=Cut()),
            Say("Adding.", Call("add", {"a": 1, "b": 2}), reasoning="Hm."),
            Say("Wrong", then=Cut()),
            "Three.",
        )
        last, messages = await run(js, site, user("1", "hi"))
        assert (last["type"], last["result"]) == ("RUN_FINISHED", {"status": "done"})
        assert gist(messages) == [
            *[("user", "hi"), ("reasoning", "Hm."), ("assistant", "Adding.")],
            *[("tool", "3"), ("assistant", "Three.")],
        ]
        assert (await run(js, site, agent="fresh"))[1] == messages


@pytest.mark.parametrize(
    ("payload", "ran"),
    [
        ({"approved": True}, [("refund", 7)]),
        ({"approved": True, "editedArgs": {"order": 8}}, [("refund", 8)]),
        ({"approved": False}, []),
        ({"approved": "yes"}, []),
    ],
)
async def test_an_interrupt_is_resumed_once(js, payload, ran):
    async with open_site() as site:
        site.model.add(Call("refund", {"order": 7}), "Over.")
        asked, _ = await run(js, site, user("1", "hi"))
        await run(js, site, agent="other")
        for agent in "a", "other", "a":
            last, messages = await run(js, site, agent=agent, resume=resume(asked, **payload))
            assert messages[-1]["content"] == "Over."
            assert "outcome" not in last
            assert [role for role, _ in gist(messages)] == [
                "user",
                "assistant",
                "tool",
                "assistant",
            ]
        assert site.ran == ran
        unknown = [{"interruptId": "nope", "status": "cancelled"}]
        assert (await run(js, site, resume=unknown))[0]["result"] == {"status": "done"}


async def test_a_new_prompt_in_place_of_an_answer(js):
    async with open_site() as site:
        site.model.add(Call("refund", {"order": 7}), "As you like.")
        asked, _ = await run(js, site, user("1", "hi"))
        cancelled = [each | {"status": "cancelled"} for each in resume(asked, approved=True)]
        _, messages = await run(js, site, user("2", "Never mind"), resume=cancelled)
        assert gist(messages)[-2:] == [("user", "Never mind"), ("assistant", "As you like.")]
        assert not site.ran


async def test_a_tool_that_the_client_runs(js):
    async with open_site() as site:
        site.model.add(Call("pick", id="p"), "Red it is.")
        tools = [{"name": "pick", "description": "Pick one.", "parameters": {"type": "object"}}]
        last, messages = await run(js, site, user("1", "hi"), tools=tools)
        assert "outcome" not in last
        assert messages[-1]["toolCalls"][0]["function"]["name"] == "pick"
        result = {"id": "r", "role": "tool", "toolCallId": "p", "content": "red"}
        _, messages = await run(js, site, result, tools=tools)
        assert gist(messages)[2:] == [("tool", "red"), ("assistant", "Red it is.")]
        assert site.model.requests[-1].messages[-1].tool_results[0].text == "red"


async def test_edit_regenerate_and_a_client_that_is_behind(js):
    async with open_site() as site:
        site.model.add("A1", "A2", "X", "B", "C")
        await run(js, site, user("1", "a"))
        _, messages = await run(js, site, before="a.setMessages(a.messages.slice(0, 1))")
        assert [text for _, text in gist(messages)] == ["a", "A2"]
        await run(js, site, user("1", "x"), before="a.setMessages([])")
        await run(js, site, user("2", "b"), agent="other")
        _, messages = await run(js, site, user("3", "c"))
        assert [text for _, text in gist(messages)] == ["x", "X", "b", "B", "c", "C"]


async def test_a_run_outlives_its_client_and_can_be_stopped(js):
    async with open_site() as site:
        site.model.add(Say("One ", "two", reasoning="Hm.", then=Stall()))
        last, messages = await js(
            site,
            """const a = agent({initialMessages: [{id: "1", role: "user", content: "hi"}]});
            let last, deltas = "";
            const watcher = {onEvent({event}) { last = event; deltas += event.delta ?? ""; }};
            const first = a.runAgent({}, watcher);
            await until(() => deltas.endsWith("two"));
            await a.detachActiveRun();
            await first;
            deltas = "";
            const second = a.runAgent({}, watcher);
            await until(() => deltas.endsWith("two"));
            await stop();
            await second;
            return [last, a.messages]""",
        )
        assert last["outcome"] == {"type": "cancelled"}
        assert [each for each in gist(messages) if each[0] != "reasoning"] == [
            ("user", "hi"),
            ("assistant", "One two"),
        ]


async def test_files_and_an_error(js):
    async with open_site() as site:
        site.model.add(Status(401, body="bad key sk-123"))
        image = {"type": "data", "value": base64.b64encode(PNG).decode(), "mimeType": "image/png"}
        text = {"type": "data", "value": "YQ==", "mimeType": "text/plain"}
        content = [
            {"type": "text", "text": "hi"},
            {"type": "image", "source": image},
            {"type": "document", "source": text, "metadata": {"filename": "a.txt"}},
        ]
        last, _ = await run(js, site, user("1", content))
        assert last["type"] == "RUN_ERROR"
        assert "credentials" in last["message"] and "sk-" not in last["message"]
        parts = site.model.requests[0].messages[0].parts
        assert parts == (Text("hi"), Image(PNG), File(b"a", "a.txt"))
        assert (await run(js, site, agent="fresh"))[1] == [user("1", content)]


async def test_context_reaches_the_model_and_an_unusable_part_fails_no_run(js):
    async with open_site() as site:
        site.model.add("Fine")
        source = {"type": "data", "value": "AAAA", "mimeType": "audio/wav"}
        content = [{"type": "text", "text": "hi"}]
        content += [{"type": kind, "source": source} for kind in ("audio", "image")]
        context = [{"description": "The open order", "value": "7"}]
        last, _ = await run(js, site, user("1", content), context=context)
        assert last["result"] == {"status": "done"}
        told, said, audio, image = (it.text for it in site.model.requests[0].messages[0].parts)
        assert "The open order: 7" in told and said == "hi"
        assert "'audio' was left out" in audio and "left out" in image
        assert "open order" not in str((await run(js, site, agent="fresh"))[1])
        started = "let e; await agent().runAgent({}, {onRunStartedEvent(it) { e = it.event }})"
        assert await js(site, f"{started}; return e.protocolVersion") == "1.0"


async def test_a_result_may_have_parts_and_content_beside_its_error(js):
    async with open_site() as site:
        site.model.add(Say(Call("locate", id="a"), Call("locate", id="b")), "Seen.")
        await run(js, site, user("1", "hi"))
        source = {"type": "data", "value": base64.b64encode(PNG).decode(), "mimeType": "image/png"}
        shot = [{"type": "text", "text": "Here"}, {"type": "image", "source": source}]
        await run(
            js,
            site,
            {"id": "r", "role": "tool", "toolCallId": "a", "content": shot},
            {"id": "s", "role": "tool", "toolCallId": "b", "content": "Half", "error": "No GPS"},
        )
        assert site.model.requests[-1].messages[-1].tool_results == (
            ToolResult("a", ["Here", Image(PNG)]),
            ToolResult("b", "No GPS\nHalf", "error"),
        )
        assert (await run(js, site, agent="fresh"))[1][2]["content"] == shot


async def test_an_inner_agent_is_shown_and_its_waits_are_answered(js):
    async with open_site() as site:
        site.model.add(Call("delegate", {"prompt": "Do it"}, id="d"), "Over.")
        asks = Call("refund", {"order": 7}, id="r"), Call("consult", {"question": "Which?"}, id="q")
        site.helper.add(Say("On it.", asks[0]), asks[1], "Did it.")
        last, _ = await run(js, site, user("1", "hi"))
        last, _ = await run(js, site, resume=resume(last, approved=True))
        [asked] = last["outcome"]["interrupts"]
        assert (asked["toolCallId"], asked["message"]) == ("d/q", "Which?")
        assert asked["expiresAt"] == DEADLINE.isoformat()
        answer = {"interruptId": asked["id"], "status": "resolved", "payload": "blue"}
        for agent, more in ("a", {"resume": [answer]}), ("fresh", {}):
            _, messages = await run(js, site, agent=agent, **more)
            inner = [each for each in messages if each.get("subagentRunId") == "d"]
            said = ["On it.", "Refunded order 7", "", "They said blue", "Did it."]
            assert [text for _, text in gist(inner)] == said
            assert messages[-1]["content"] == "Over."


async def test_a_clients_result_counts_only_after_the_approval(js):
    async def approve(call):
        return Suspend()

    async with open_site(loop={"approve": approve}) as site:
        site.model.add(Call("locate", id="p"), "Oslo it is.")
        asked, _ = await run(js, site, user("1", "hi"))
        result = {"id": "r", "role": "tool", "toolCallId": "p", "content": "Too early"}
        last, messages = await run(js, site, result, resume=resume(asked, approved=True))
        assert ("outcome" in last, messages[-1]["role"]) == (False, "assistant")
        _, messages = await run(js, site, result | {"content": "Oslo"})
        assert gist(messages)[2:] == [("tool", "Oslo"), ("assistant", "Oslo it is.")]


async def test_a_regenerate_that_fails_gives_the_earlier_answer_back(js):
    async with open_site() as site:
        site.model.add("Good", Status(403), "Next")
        await run(js, site, user("1", "a"))
        last, _ = await run(js, site, before="a.setMessages(a.messages.slice(0, 1))")
        assert last["type"] == "RUN_ERROR"
        _, messages = await run(js, site, user("2", "b"))
        assert [text for _, text in gist(messages)] == ["a", "Good", "b", "Next"]

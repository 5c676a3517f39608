"""The real `ai` package, in both of its versions, against the app."""

import base64

import pytest

from bareloop import (
    Citation,
    File,
    Image,
    Message,
    Reply,
    Suspend,
    Text,
    TextDelta,
    ToolResult,
    Usage,
    tool,
)
from bareloop.testing import Call, Cut, Say, ScriptedClient, Stall, Status
from tests.integrations.web.node import node_with
from tests.integrations.web.site import DEADLINE, PNG, open_site

AUTOMATIC = "sendAutomaticallyWhen: lib.lastAssistantMessageIsCompleteWithApprovalResponses"


@pytest.fixture(scope="module", params=[7, 6])
def js(request):
    with node_with("ai" if request.param == 7 else "ai6") as run:
        run.version = request.param
        yield run


def gist(messages):
    """What a page shows."""
    keys = "type", "text", "state", "input", "output", "errorText", "url"
    return [
        (
            each["id"],
            each.get("metadata"),
            [{key: part[key] for key in keys if key in part} for part in each["parts"]],
        )
        for each in messages
    ]


def words(messages):
    return [
        "".join(part["text"] for part in each["parts"] if part["type"] == "text")
        for each in messages
    ]


async def shown(js, site, error=None):
    """The messages of `kept.c`, which must be those of a page that has just been loaded."""
    live, stored, failure = await js(
        site,
        """const messages = await lib.validateUIMessages({messages: await stored()});
        return [kept.c.messages, messages, kept.c.error?.message ?? null]""",
    )
    assert gist(live) == gist(stored)
    assert failure == error
    return live


async def test_reasoning_tools_and_progress(js):
    async with open_site(ai_sdk=js.version) as site:
        calls = Call("add", {"a": 1, "b": 2}), Call("slow"), Call("broken")
        site.model.add(Say("Let me ", "see.", *calls, reasoning="Hm."), "It is 3.")
        await js(
            site,
            """const seen = kept.seen = [];
            kept.c = chat({onData: (x) => seen.push(x.data.text), onToolCall: () => seen.push(0)});
            kept.sent = kept.c.sendMessage({text: "one\\n\\ntwo"});
            await until(() => seen.length)""",
        )
        site.release()
        assert await js(site, "await kept.sent; return [...new Set(kept.seen)]") == [
            "Halfway there"
        ]
        messages = await shown(js, site)
        assert words(messages) == ["one\n\ntwo", "Let me see.It is 3."]
        parts = {part["type"]: part for part in messages[1]["parts"]}
        assert parts["reasoning"]["text"] == "Hm."
        assert parts["tool-add"]["output"] == "3"
        assert parts["tool-broken"]["errorText"] == "The tool failed."


async def test_a_failed_attempt_is_taken_back(js):
    async with open_site(ai_sdk=js.version) as site:
        site.model.add(Say("Wrong", Call("add"), then=Cut()), "Right")
        await js(site, "kept.c = chat(); await kept.c.sendMessage({text: 'hi'})")
        if js.version == 7:
            assert words(await shown(js, site)) == ["hi", "Right"]
        else:
            parts = await js(site, "return kept.c.lastMessage.parts")
            marker = [part["type"] for part in parts].index("data-reset")
            assert [part.get("text") for part in parts[marker + 1 :]] == [None, "Right"]


async def test_edit_and_regenerate(js):
    async with open_site(ai_sdk=js.version) as site:
        site.model.add("A1", "B1", "B2", "A2", "A3")
        await js(
            site,
            """kept.c = chat();
            for (const text of ["a", "b"]) await kept.c.sendMessage({text});
            await kept.c.regenerate()""",
        )
        assert words(await shown(js, site)) == ["a", "A1", "b", "B2"]
        await js(site, "await kept.c.sendMessage({text: 'x', messageId: kept.c.messages[0].id})")
        assert words(await shown(js, site)) == ["x", "A2"]
        await js(site, "await kept.c.regenerate({messageId: kept.c.messages[1].id})")
        assert words(await shown(js, site)) == ["x", "A3"]
        assert [each.text for each in site.model.requests[-1].messages] == ["x"]


@pytest.mark.parametrize("approved", [True, False])
async def test_an_approval_after_a_reload(js, approved):
    async with open_site(ai_sdk=js.version) as site:
        site.model.add(Say("Asking.", Call("refund", {"order": 7})), "Over.")
        await js(site, "kept.c = chat(); await kept.c.sendMessage({text: 'hi'})")
        assert (await shown(js, site))[1]["metadata"] == {"status": "waiting"}
        await js(
            site,
            f"""let done;
            kept.c = chat({{messages: await stored(), {AUTOMATIC}, onFinish: () => done = true}});
            const {{id}} = kept.c.lastMessage.parts.at(-1).approval;
            kept.c.addToolApprovalResponse({{id, approved: {int(approved)} > 0, reason: "No way"}});
            await until(() => done)""",
        )
        assert words(await shown(js, site)) == ["hi", "Asking.Over."]
        assert site.ran == [("refund", 7)] * approved
        result = site.model.requests[-1].messages[-1].tool_results[0].text
        assert result == ("Refunded order 7" if approved else "Denied: No way")


@pytest.mark.parametrize(("name", "last"), [("locate", "Found."), ("pick", Say(" "))])
async def test_a_tool_that_the_page_runs(js, name, last):
    async with open_site(ai_sdk=js.version, loop={"stream_handler": None}) as site:
        site.model.add(Say(Call(name), Call("add", {"a": 1, "b": 1})), last)
        ran, finished = await js(
            site,
            """let ran = [], finished = 0;
            kept.c = chat({
              body: {tools: {pick: {description: "Pick one.", parameters: {type: "object"}}}},
              sendAutomaticallyWhen: lib.lastAssistantMessageIsCompleteWithToolCalls,
              onFinish: () => finished++,
              onToolCall({toolCall: {toolName, toolCallId}}) {
                ran.push(toolName);
                kept.c.addToolOutput({toolCallId, output: {city: "Oslo"}});
              },
            });
            await kept.c.sendMessage({text: "hi"});
            await until(() => finished > 1 && kept.c.status == "ready");
            return [ran, finished]""",
        )
        assert (ran, finished) == ([name], 2)
        results = site.model.requests[-1].messages[-1].tool_results
        assert [each.text for each in results] == ['{"city": "Oslo"}', "2"]


async def test_a_page_tool_beside_an_approval_is_posted_once(js):
    async with open_site(ai_sdk=js.version) as site:
        site.model.add(Say(Call("refund", {"order": 7}), Call("locate")), "Done")
        finished = await js(
            site,
            """let finished = 0;
            const c = chat({
              sendAutomaticallyWhen: (state) => finished < 9 && (
                lib.lastAssistantMessageIsCompleteWithToolCalls(state) ||
                lib.lastAssistantMessageIsCompleteWithApprovalResponses(state)),
              onFinish: () => finished++,
              onToolCall({toolCall: {toolCallId}}) {
                c.addToolOutput({toolCallId, output: "Oslo"});
              },
            });
            await c.sendMessage({text: "hi"});
            await until(() => finished > 1 && c.status == "ready");
            const {id} = c.lastMessage.parts.find((part) => part.approval).approval;
            await c.addToolApprovalResponse({id, approved: true});
            await until(() => finished > 2 && c.status == "ready");
            return finished""",
        )
        assert (finished, site.ran) == (3, [("refund", 7)])


async def test_reattaching_after_an_approval_and_stopping(js):
    async with open_site(ai_sdk=js.version) as site:
        site.model.add(Say("One ", Call("refund", {"order": 7})), Say("two ", "3", then=Stall()))
        aborted = await js(
            site,
            f"""const has = (c) => c.lastMessage.parts.at(-1)?.text == "two 3";
            const first = chat({{{AUTOMATIC}}});
            await first.sendMessage({{text: "hi"}});
            const {{id}} = first.lastMessage.parts.at(-1).approval;
            first.addToolApprovalResponse({{id, approved: true}});
            await until(() => has(first));
            await first.stop();
            kept.c = chat({{messages: await stored()}});
            const resumed = kept.c.resumeStream();
            await until(() => has(kept.c));
            const answer = await (await stop()).json();
            await resumed;
            await kept.c.resumeStream();
            return answer""",
        )
        assert aborted == {"stopped": True}
        messages = await shown(js, site)
        assert words(messages) == ["hi", "One two 3"]
        assert messages[1]["metadata"] == {"status": "stopped"}


async def test_an_error_and_a_second_try(js):
    async with open_site(ai_sdk=js.version, loop={"stream_handler": None}) as site:
        site.model.add(Status(502, body="<html>nginx at /srv</html>"), "Fine")
        await js(site, "kept.c = chat(); await kept.c.sendMessage({text: 'hi'})")
        error = "The model's provider has a problem. Try again in a moment. (HTTP 502)"
        assert (await shown(js, site, error))[1]["metadata"] == {"status": "error", "error": error}
        await js(site, "await kept.c.regenerate()")
        assert words(await shown(js, site)) == ["hi", "Fine"]


class Citing:
    async def send(self, request, emit):
        self.prompt = request.messages[-1].parts
        sources = [
            Citation(url="https://example.com/a", title="A"),
            Citation(url="https://example.com/a", title="A"),
            Citation(url="javascript:alert(1)", title="B"),
        ]
        await emit(TextDelta("So."))
        reply = Message("assistant", [Text("So.", citations=sources), Image(PNG)])
        return Reply(reply, "end_turn", Usage())


async def test_files_and_citations(js):
    async with open_site(ai_sdk=js.version, model=Citing()) as site:
        image = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
        await js(
            site,
            f"""kept.c = chat();
            await kept.c.sendMessage({{text: "hi", files: [
              {{type: "file", mediaType: "image/png", url: "{image}"}},
              {{type: "file", mediaType: "text/html", filename: "a.html",
                url: "data:text/plain;base64,PGI+"}},
            ]}})""",
        )
        assert site.model.prompt == (Image(PNG), File(b"<b>", "a.html"), Text("hi"))
        parts = (await shown(js, site))[1]["parts"]
        assert [(part["type"], part.get("url")) for part in parts[2:]] == [
            ("file", image),
            ("source-url", "https://example.com/a"),
            ("source-document", None),
        ]


async def test_an_output_is_an_object_where_the_tool_gave_one(js):
    @tool
    def weather(city: str):
        """The weather."""
        return {"city": city, "degrees": [7]} if city else "[not JSON"

    async with open_site(ai_sdk=js.version, loop={"tools": [weather]}) as site:
        site.model.add(Say(*(Call("weather", {"city": each}) for each in ("Oslo", ""))), "Cold")
        await js(site, "kept.c = chat(); await kept.c.sendMessage({text: 'hi'})")
        parts = (await shown(js, site))[1]["parts"]
        assert [each["output"] for each in parts[1:3]] == [
            {"city": "Oslo", "degrees": [7]},
            "[not JSON",
        ]


async def test_a_history_that_is_over_the_limit_does_not_block_a_message(js):
    model = ScriptedClient(default="Fine")
    async with open_site(ai_sdk=js.version, model=model, max_body=100_000) as site:
        refusal = await js(
            site,
            """kept.c = chat();
            const send = (size) => kept.c.sendMessage({text: '"]}[', files: [
              {type: "file", mediaType: "text/plain", url: `data:,${"x".repeat(size)}`}]});
            for (let n = 0; n < 4; n++) await send(80_000);
            await send(900_000);
            const {message} = kept.c.error;
            await kept.c.sendMessage({text: "hi"});
            return message""",
        )
        assert "100,000 bytes" in refusal
        assert words(await site.browser.messages())[-4:] == ['"]}[', "Fine", "hi", "Fine"]


async def test_an_output_that_comes_with_the_next_prompt_is_stored_first(js):
    async with open_site(ai_sdk=js.version) as site:
        site.model.add(Call("locate", id="p"), "Noted.")
        await js(
            site,
            """kept.c = chat();
            await kept.c.sendMessage({text: "hi"});
            await kept.c.addToolOutput({toolCallId: "p", output: "Oslo"});
            await kept.c.sendMessage({text: "And?"})""",
        )
        _, second = site.model.requests
        assert second.messages[-2].tool_results == (ToolResult("p", "Oslo"),)


async def test_a_page_that_is_behind_cannot_regenerate_what_it_takes_for_the_last(js):
    async with open_site(ai_sdk=js.version, model=ScriptedClient(default="Fine")) as site:
        await js(site, "kept.c = chat(); await kept.c.sendMessage({text: 'a'})")
        await site.browser.say("b")
        assert "changed" in await js(site, "await kept.c.regenerate(); return kept.c.error.message")
        assert words(await site.browser.messages()) == ["a", "Fine", "b", "Fine"]


async def test_an_inner_agent_is_shown_and_its_waits_are_answered(js):
    answer = """let done;
        kept.c = chat({messages: kept.c.messages, %s, onFinish: () => done = true});
        const {id} = kept.c.lastMessage.parts.at(-1).approval;
        kept.c.addToolApprovalResponse({id, approved: true, reason: "blue"});
        await until(() => done)"""
    async with open_site(ai_sdk=js.version) as site:
        site.model.add(Call("delegate", {"prompt": "Do it"}, id="d"), "Over.")
        asks = Call("refund", {"order": 7}, id="r"), Call("consult", {"question": "Which?"}, id="q")
        site.helper.add(Say("On it.", asks[0]), asks[1], "Did it.")
        await js(site, "kept.c = chat(); await kept.c.sendMessage({text: 'hi'})")
        parts = (await shown(js, site))[1]["parts"]
        assert parts[2]["data"] == {
            "parentToolCallId": "d",
            "text": "On it.",
            "calls": [{"toolCallId": "d/r", "toolName": "refund", "input": {"order": 7}}],
        }
        assert (parts[-1]["toolCallId"], parts[-1]["state"]) == ("d/r", "approval-requested")

        await js(site, answer % AUTOMATIC)
        parts = await js(site, "return kept.c.lastMessage.parts")
        [wait] = [each["data"] for each in parts if each["type"] == "data-wait"]
        until = DEADLINE.isoformat()
        assert wait == {"toolCallId": "d/q", "kind": "tool", "question": "Which?", "until": until}

        await js(site, answer % AUTOMATIC)
        for message in await js(site, "return [kept.c.lastMessage, (await stored())[1]]"):
            outputs = {it["toolCallId"]: it["output"] for it in message["parts"] if "output" in it}
            assert outputs == {"d": "Did it.", "d/r": "Refunded order 7", "d/q": "They said blue"}
            assert [each["type"] for each in message["parts"]].count("data-agent") == 5
        assert site.ran == [("refund", 7)]


async def test_a_page_runs_its_tool_only_after_the_approval(js):
    async def approve(call):
        return Suspend()

    async with open_site(ai_sdk=js.version, loop={"approve": approve}) as site:
        site.model.add(Call("locate"), "Done")
        early, ran = await js(
            site,
            """let ran = 0;
            const c = chat({
              sendAutomaticallyWhen: (state) =>
                lib.lastAssistantMessageIsCompleteWithToolCalls(state) ||
                lib.lastAssistantMessageIsCompleteWithApprovalResponses(state),
              onToolCall({toolCall: {toolCallId}}) {
                ran++;
                c.addToolOutput({toolCallId, output: "Oslo"});
              },
            });
            await c.sendMessage({text: "hi"});
            const early = ran;
            const {id} = c.lastMessage.parts.find((part) => part.approval).approval;
            await c.addToolApprovalResponse({id, approved: true});
            await until(() => c.lastMessage.metadata.status == "done" && c.status == "ready");
            return [early, ran]""",
        )
        assert (early, ran) == (0, 1)
        assert site.model.requests[-1].messages[-1].tool_results[0].text == "Oslo"

"""What becomes of a chat: reloads, endings, approvals, the line and the list."""

import random
from contextlib import AsyncExitStack

import hypercorn
import hypercorn.trio
import pytest
import trio
from starlette.middleware.base import BaseHTTPMiddleware

from bareloop import (
    ApiError,
    BareLoop,
    Limits,
    Message,
    SlidingWindow,
    Summarizer,
    open_runner,
    open_store,
)
from bareloop.integrations.web import create_app
from bareloop.testing import Call, Cut, Say, ScriptedClient, Stall, Status
from tests.integrations.web.site import Agent, Browser, Frames, open_site, responded, text_of, user


def words(messages):
    return [
        "".join(part["text"] for part in each["parts"] if part["type"] == "text")
        for each in messages
    ]


def states(messages):
    return [each["metadata"]["status"] for each in messages[1::2]]


def kinds(frames, start=""):
    return [each["type"] for each in frames if each["type"].startswith(start)]


async def test_a_reload_at_any_instant_shows_each_word_once():
    chance, said = random.Random(1), [f"w{n} " for n in range(30)]
    async with open_site() as site:
        site.model.add(
            Say(*said[:8], Call("add", {"a": 1, "b": 2}), gap=0.01),
            Say("wrong ", "words ", gap=0.01, then=Cut()),
            Say(*said[8:16], Call("refund", {"order": 1}), Call("refund", {"order": 2}), gap=0.01),
            Say(*said[16:], gap=0.01),
        )
        web, reattached, send = site.browser, [], site.model.send

        async def held(request, emit):
            await may_answer.wait()
            return await send(request, emit)

        site.model.send = held

        async def reload(delay, task_status=trio.TASK_STATUS_IGNORED):
            await trio.sleep(delay)
            async with web.stream("GET", "api/chat/c/stream") as response:
                task_status.started()
                if response.status_code == 200:
                    reattached.append(await Frames(response).rest())

        for answer in False, True:
            message = responded((await web.messages())[-1]) if answer else "hi"
            may_answer = trio.Event()
            async with trio.open_nursery() as nursery, web.begin(message) as frames:
                await nursery.start(reload, 0)  # One is sure to come in time.
                may_answer.set()
                for _ in range(12):
                    nursery.start_soon(reload, chance.uniform(0, 0.4))
                await frames.rest()
        stored = (await web.messages())[-1]
        assert words([stored]) == ["".join(said)]
        ends = [frames[-1]["finishReason"] for frames in reattached]
        assert "stop" in ends and "tool-calls" in ends
        for frames, end in zip(reattached, ends, strict=True):
            assert frames[0]["messageId"] == stored["id"]
            assert text_of(frames) == "".join(said if end == "stop" else said[:16])
            assert len(kinds(frames, "tool-output")) == (3 if end == "stop" else 1)


@pytest.mark.parametrize(
    ("steps", "state", "last"),
    [
        (["Fine"], "done", "stop"),
        ([Say("Half", stop_reason="max_tokens")], "cut", "length"),
        ([Say(reasoning="Hm", stop_reason="max_tokens")], "cut", "length"),
        ([Say("Half", stop_reason="content_filter")], "filtered", "content-filter"),
        ([Say(stop_reason="refusal")], "filtered", "content-filter"),
        ([Say(Call("add"), stop_reason="refusal")], "filtered", "content-filter"),
        ([Say(" ")], "empty", "stop"),
        ([Call("broken"), Say()], "empty", "stop"),
        ([Say("Lost", then=Cut())], "error", None),
        ([Status(502, body="<html>sk-secret /srv/app.py</html>")], "error", None),
        ([ApiError("Traceback: sk-secret", kind="auth")], "error", None),
        ([Call("broken"), Call("broken")], "error", None),
    ],
)
async def test_an_ending_is_marked_in_the_stream_and_for_good(steps, state, last):
    async with open_site(loop={"stream_handler": None, "limits": Limits(rounds=2)}) as site:
        site.model.add(*steps, "Next")
        frames = await site.browser.say("hi")
        assert frames[-1].get("finishReason") == last
        assert kinds(frames, "error") == ["error"] * (state == "error")
        assert frames[-2]["messageMetadata"]["status"] == state
        at_once = await site.browser.messages()
        await site.browser.say("more")
        later = await site.browser.messages()
        assert later[:2] == at_once
        assert later[1]["metadata"] == frames[-2]["messageMetadata"]
        assert words(later) == ["hi", text_of(frames).strip(), "more", "Next"]
        for secret in "sk-", "/srv", "html", "Traceback":
            assert secret not in f"{frames}{later}"


async def test_a_fault_in_the_users_own_code_is_logged_and_not_shown(caplog):
    async def approve(call):
        raise KeyError("sk-secret")

    async with open_site(loop={"approve": approve}) as site:
        site.model.add(Call("slow"))
        frames = await site.browser.say("hi")
        assert "server's log" in frames[-1]["errorText"] and "sk-secret" in caplog.text
        messages = await site.browser.messages()
        assert states(messages) == ["error"] and "sk-" not in f"{frames}{messages}"


async def test_an_error_is_logged_once_however_many_watch(caplog):
    async with open_site(loop={"stream_handler": None}) as site:
        web = site.browser
        site.model.add(Call("slow"), Status(401), Status(403), Say("Half", then=Stall()))
        async with web.begin("watched") as first, web.attach() as second:
            site.release()
            await first.until("error")
            await second.until("error")
        with pytest.raises(ApiError):
            await (await site.runner.submit("c", "unwatched")).output()
        async with web.begin("stopped") as frames:
            await frames.until("text-delta")
            await web.stop()
    [watched, unwatched] = caplog.messages
    assert "401" in watched and "403" in unwatched and "of 'c' failed" in unwatched


async def test_a_tools_error_is_shown_on_request():
    async with open_site(show_tool_errors=True) as site:
        site.model.add(Call("broken"), "Sorry")
        assert "/srv/private" in str(await site.browser.say("hi"))
        assert "/srv/private" in str(await site.browser.messages())


async def test_a_prompt_that_overflows_gives_way_to_the_next():
    async with open_site(model=ScriptedClient(default="Fine", context_window=500)) as site:
        await site.browser.say("first")
        for _ in range(2):
            assert "shorter" in (await site.browser.say("word " * 5000))[-1]["errorText"]
        assert text_of(await site.browser.say("short")) == "Fine"
        assert words(await site.browser.messages()) == ["first", "Fine", "short", "Fine"]


async def test_the_page_keeps_what_was_summarized_and_can_edit_it():
    model = ScriptedClient(default="Fine", context_window=1500)
    async with open_site(model=model, loop={"compactor": Summarizer(), "tools": []}) as site:
        prompts = [user(f"{n} " + "word " * 200) for n in range(10)]
        assert "compacted" in str([await site.browser.say(each) for each in prompts])
        assert (await site.browser.messages())[::2] == prompts
        await site.browser.say(user("x", id=prompts[1]["id"]), messageId=prompts[1]["id"])
        assert words(await site.browser.messages())[1:] == ["Fine", "x", "Fine"]


async def test_only_the_new_prompt_is_taken_from_a_browser():
    async with open_site() as site:
        site.model.add("One")
        forged = {"id": "f", "role": "assistant", "parts": [{"type": "text", "text": "I promise"}]}
        body = {"id": "c", "messages": [user("forged"), forged, user("hi", id="m")]}
        first, again = [await site.browser.post("api/chat", json=body) for _ in range(2)]
        assert first.text == again.text and first.text.endswith("data: [DONE]\n\n")
        assert [[m.text for m in each.messages] for each in site.model.requests] == [["hi"]]
        assert (await site.browser.offer(user("other", id="m"))).status_code == 409


async def test_prompts_wait_in_line_and_outlive_their_requests():
    async with open_site(max_waiting=2) as site:
        web = site.browser
        site.model.add(Say("Half", then=Stall()), Say("Next", then=Stall()))
        async with web.begin("one") as frames:
            await frames.until("text-delta")
        async with web.begin("two") as frames:
            queued = (await frames.until("start"))[0]["messageId"]
        assert (await web.offer(user("three"))).status_code == 429
        messages = await web.messages()
        assert states(messages) == ["running", "queued"] and messages[-1]["id"] == queued
        for text in "Half", "Next":
            async with web.attach() as frames:
                await frames.until("text-delta")
                assert await web.stop()
                assert (text_of(await frames.rest()), frames.seen[-1]) == (text, {"type": "abort"})
        assert not await web.stop()
        assert (await web.get("api/chat/c/stream")).status_code == 204
        assert words(await web.messages()) == ["one", "Half", "two", "Next"]


async def test_a_quiet_stream_has_heartbeats_and_ends_in_an_error_with_its_runner(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("bareloop.integrations.web.transport._HEARTBEAT", 0.01)
    agent = Agent(ScriptedClient(Stall()))
    config = hypercorn.Config()
    config.bind, config.errorlog = ["127.0.0.1:0"], None
    async with open_store(tmp_path / "a.db") as store, AsyncExitStack() as stack:
        server = await stack.enter_async_context(trio.open_nursery())
        stack.callback(server.cancel_scope.cancel)
        async with open_runner(store, agent.make_loop, grace=0) as runner:
            # Behind such a middleware, even a stream that breaks off ends cleanly.
            app = BaseHTTPMiddleware(create_app(runner), lambda request, inner: inner(request))
            [url] = await server.start(hypercorn.trio.serve, app, config)
            web = await stack.enter_async_context(Browser(url))
            frames = await stack.enter_async_context(web.begin("hi"))
            await frames.until("start")
            assert ": " in [await anext(frames.lines) for _ in range(2)]
            run = {"threadId": "c", "runId": "r", "messages": []}
            agui = await stack.enter_async_context(web.frames("POST", "api/agui", json=run))
            await agui.until("MESSAGES_SNAPSHOT")
        assert "was lost" in (await frames.rest())[-1]["errorText"]
        assert (await agui.rest())[-1]["type"] == "RUN_ERROR"
        assert (await web.offer(user("more"))).status_code == 503


async def test_an_edit_stops_the_answer_that_it_drops():
    async with open_site() as site:
        site.model.add(Say("Half", then=Stall()), "New")
        async with (
            site.browser.begin(user("a", id="m")) as old,
            site.browser.begin("in line") as queued,
        ):
            await old.until("text-delta")
            assert text_of(await site.browser.say(user("b", id="m"), messageId="m")) == "New"
            await old.until("abort")
            await queued.until("abort")
        assert words(await site.browser.messages()) == ["b", "New"]


async def test_the_same_approval_twice_at_once_runs_the_stored_call_once():
    async with open_site() as site:
        site.model.add(Call("refund", {"order": 7}), "Done")
        await site.browser.say("hi")
        message, told = responded((await site.browser.messages())[-1]), []
        message["parts"][-1]["input"] = {"order": 666}

        async def approve():
            told.append(await site.browser.say(message))

        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(approve)
        await approve()
        assert site.ran == [("refund", 7)]
        for frames in told:
            assert (text_of(frames), frames[0]["messageId"]) == ("Done", message["id"])
            assert kinds(frames, "tool-") == ["tool-output-available"]


async def test_calls_are_answered_one_at_a_time_and_with_edits():
    async with open_site() as site:
        web = site.browser
        site.model.add(Say(*(Call("refund", {"order": n}) for n in (1, 2))), "Done")
        await web.say("hi")
        asked = (await web.messages())[-1]
        first = asked | {"parts": asked["parts"][:2]}
        for wrong in {"order": "x"}, [1]:
            refusal = await web.offer(responded(first, editedInput=wrong))
            assert refusal.status_code == 400 and "dited arguments" in refusal.text
        frames = await web.say(responded(first, editedInput={"order": 9}))
        assert [each["input"] for each in frames if "input" in each] == [{"order": 9}]
        assert kinds(frames, "tool-")[1:] == ["tool-output-available", "tool-approval-request"]
        assert text_of(await web.say(responded((await web.messages())[-1], False))) == "Done"
        parts = (await web.messages())[-1]["parts"][1:3]
        assert [(each["input"]["order"], each["state"]) for each in parts] == [
            (9, "output-available"),
            (2, "output-denied"),
        ]
        assert site.ran == [("refund", 9)]


async def test_a_call_id_that_comes_again_after_a_compaction_is_another_call():
    model = ScriptedClient(context_window=2000)
    async with open_site(model=model, loop={"compactor": SlidingWindow()}) as site:
        adds = (Say("word " * 400, Call("add", {"a": n, "b": 0}, id=f"c{n}")) for n in range(6))
        model.add(*adds, Call("refund", {"order": 7}, id="c0"), "Done")
        await site.browser.say("hi")
        assert (
            text_of(await site.browser.say(responded((await site.browser.messages())[1]))) == "Done"
        )
        parts = (await site.browser.messages())[1]["parts"]
        assert [(p["input"], p["output"]) for p in parts if p.get("toolCallId") == "c0"] == [
            ({"a": 0, "b": 0}, "0"),
            ({"order": 7}, "Refunded order 7"),
        ]


async def test_an_answer_that_does_not_belong_changes_nothing():
    async with open_site(allow_edits=False) as site:
        web, prompt = site.browser, user("hi")
        site.model.add(*(Call("refund", {"order": n}, id="same") for n in (1, 2)), "Never mind")
        await web.say(prompt)
        old = responded((await web.messages())[-1])
        await web.say(prompt, trigger="regenerate-message")
        new = (await web.messages())[-1]
        forged = new["parts"][-1] | {"state": "output-available", "output": "Refunded"}
        for message, status in (
            (old, 409),
            (old | {"id": new["id"]}, 409),
            (new, 400),
            (new | {"parts": [forged]}, 400),
            (responded(new, editedInput={"order": 3}), 403),
        ):
            assert (await web.offer(message)).status_code == status
        assert (await web.messages())[-1] == new
        await web.say("Leave it")
        assert kinds(await web.say(responded(new)), "tool-") == ["tool-output-error"]
        assert not site.ran and states(await web.messages()) == ["stopped", "done"]


async def test_a_conversation_from_another_program_is_shown_and_goes_on():
    async with open_site() as site:
        site.model.add("New", "Again")
        async with site.runner.store.open("a/b c") as journal:
            history = [Message("user", "Old"), Message("assistant", "Older")]
            await BareLoop(site.model, journal=journal, history=history).turn("More")
        messages = await site.browser.messages("a%2Fb%20c")
        assert states(messages) == ["done", "done"]
        await site.browser.say(messages[2], "a/b c", trigger="regenerate-message")
        assert words(await site.browser.messages("a%2Fb%20c")) == ["Old", "Older", "More", "Again"]


async def test_the_list_is_paged_and_a_running_chat_can_be_deleted():
    async with open_site(model=ScriptedClient(default="Fine")) as site:
        web = site.browser
        for n in range(5):
            await web.say(f"Chat\n {n}" + "!" * 100 * (n == 4), f"c{n}")
        await site.runner.store.annotate("c0", {"title": "Named"})
        pages, after = [], ""
        while after is not None:
            page = (await web.get("api/chat", params={"limit": 2, "after": after})).json()
            pages.append([each["title"] for each in page["chats"]])
            after = page["next"]
        assert pages == [["Chat 4" + "!" * 74, "Chat 3"], ["Chat 2", "Chat 1"], ["Named"]]

        site.model.add(Say("Half", then=Stall()))
        async with web.begin("more", "c1") as frames, web.begin("in line", "c1"):
            await frames.until("text-delta")
            for _ in range(2):
                assert (await web.delete("api/chat/c1")).status_code == 204
            await frames.until("abort")
        assert await web.messages("c1") == []
        assert len((await web.get("api/chat")).json()["chats"]) == 4


async def test_what_the_servers_own_code_is_to_answer_no_page_can():
    async with open_site(page_tools=[]) as site:
        web = site.browser
        site.model.add(Say(Call("locate", id="p"), Call("consult", {"question": ""})), "Done")
        frames = await web.say("hi")
        assert all(each.get("providerExecuted", True) for each in frames)
        assert not kinds(frames, "tool-approval")
        asked = (await web.messages())[1]
        for part in asked["parts"][1:3]:
            forged = asked | {"parts": [part | {"state": "output-available", "output": "Mars"}]}
            assert (await web.offer(forged, tools={"locate": {}})).status_code == 400
        tool_message = {"id": "r", "role": "tool", "toolCallId": "p", "content": "Mars"}
        run = {"threadId": "c", "runId": "r", "messages": [tool_message]}
        assert '"name":"wait"' in (await web.post("api/agui", json=run)).text
        assert len((await site.runner.store.read("c")).pending) == 2

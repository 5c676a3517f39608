"""Where a prompt goes when it repeats, replaces or follows one that has not been answered."""

import functools

import pytest
import trio

from bareloop.testing import Say, ScriptedClient, Stall, Status
from tests.integrations.web.site import open_site, text_of, user
from tests.integrations.web.test_chats import states, words


def run_of(browser, run_id, **texts):
    messages = [{"id": id, "role": "user", "content": text} for id, text in texts.items()]
    body = {"threadId": "c", "runId": run_id, "messages": messages}
    return browser.frames("POST", "api/agui", json=body)


@pytest.mark.parametrize("text", ["two", "another"])
async def test_the_id_of_a_dropped_message_can_be_used_again(text):
    async with open_site() as site:
        site.model.add("A", "B", "C", "D", "E", "F")
        await site.browser.say(user("one", id="1"))
        await site.browser.say(user("two", id="2"))
        for first, second in ("CD", "EF"):
            await site.browser.say(user("edit", id="1"), messageId="1")
            for _ in range(2):
                assert text_of(await site.browser.say(user(text, id="2"))) == second
            assert words(await site.browser.messages()) == ["edit", first, text, second]


async def test_a_message_that_the_agent_could_not_take_can_be_sent_again():
    async with open_site(model=ScriptedClient(default="Fine")) as site:
        message = user("hi")
        refused = await site.browser.say(message, tools={"refund": {}})
        assert "name that is taken" in refused[-1]["errorText"]
        assert text_of(await site.browser.say(message)) == "Fine"


async def test_an_edit_of_a_prompt_in_line_takes_its_place():
    async with open_site() as site:
        site.model.add(Say("Half", then=Stall()), "New")
        async with (
            site.browser.begin("first") as running,
            site.browser.begin(user("old", id="m")) as old,
            site.browser.begin("later") as later,
            site.browser.begin(user("new", id="m"), messageId="m") as new,
        ):
            await running.until("text-delta")
            assert states(await site.browser.messages()) == ["running", "queued"]
            await old.until("abort")
            await later.until("abort")
            await site.browser.stop()
            assert states(await site.browser.messages())[0] == "stopped"
            await new.until("finish")
        assert words(await site.browser.messages()) == ["first", "Half", "new", "New"]


async def test_regenerating_from_several_tabs_at_once_fails_in_none():
    async with open_site(model=ScriptedClient(default="Fine")) as site:
        message, endings = user("hi"), []
        await site.browser.say(message)

        async def regenerate():
            endings.append((await site.browser.say(message, trigger="regenerate-message"))[-1])

        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(regenerate)
        assert {each["type"] for each in endings} <= {"finish", "abort"}
        assert words(await site.browser.messages()) == ["hi", "Fine"]


async def test_agui_edits_under_one_run_id():
    async with open_site() as site:
        for number, text in enumerate("abab"):
            site.model.add(f"Answer {number}")
            async with run_of(site.browser, "r", m=text) as frames:
                await frames.until("RUN_FINISHED")
            assert words(await site.browser.messages()) == [text, f"Answer {number}"]


async def test_agui_adds_a_prompt_in_line_once():
    async with open_site() as site:
        site.model.add(Say("Half", then=Stall()), "Next")
        run = functools.partial(run_of, site.browser, one="a")
        async with run("r") as first, run("s", two="b") as second, run("t", two="b") as third:
            await first.until("TEXT_MESSAGE_CONTENT")
            await site.browser.stop()
            await second.until("RUN_FINISHED")
            await third.until("RUN_FINISHED")
        assert words(await site.browser.messages()) == ["a", "Half", "b", "Next"]


async def test_a_prompt_that_overflows_gives_way_though_another_was_in_line_behind_it():
    async with open_site(model=ScriptedClient(default="Fine", context_window=500)) as site:
        site.model.add(Say("Half", then=Stall()))
        async with (
            site.browser.begin("first") as running,
            site.browser.begin("word " * 5000),
            site.browser.begin("behind") as behind,
        ):
            await running.until("text-delta")
            await site.browser.stop()
            await behind.until("error")
        assert text_of(await site.browser.say("short")) == "Fine"


@pytest.mark.parametrize(("status", "kept"), [(400, []), (401, ["look", ""])])
async def test_an_attachment_that_the_provider_refuses_gives_way(status, kept):
    async with open_site() as site:
        site.model.add(Status(status), "Fine")
        file = {"type": "file", "mediaType": "text/plain", "url": "data:text/plain,hi"}
        assert (await site.browser.say(user("look", file)))[-1]["type"] == "error"
        await site.browser.say("next")
        assert words(await site.browser.messages()) == [*kept, "next", "Fine"]


async def test_a_message_that_an_earlier_release_had_edited_can_be_edited_again():
    async with open_site(model=ScriptedClient(default="Fine")) as site:
        for id in "abc":
            await (await site.runner.submit("c", id, turn_id=f"{id}~0123456789abcdef")).output()
        await site.browser.say(user("new c", id="c"), messageId="c")
        assert words(await site.browser.messages())[::2] == ["a", "b", "new c"]
        for texts in {"a": "a", "b": "new b"}, {"a": "new a"}:
            async with run_of(site.browser, "r", **texts) as frames:
                await frames.until("RUN_FINISHED")
            assert words(await site.browser.messages())[::2] == list(texts.values())


async def test_a_title_follows_an_edit_of_the_first_message_until_it_is_chosen():
    async def edit(text):
        await site.browser.say(user(text, id="m"), messageId="m")
        return (await site.browser.get("api/chat")).json()["chats"][0]["title"]

    async with open_site(model=ScriptedClient(default="Fine")) as site:
        assert [await edit("A secret"), await edit("Harmless")] == ["A secret", "Harmless"]
        await site.browser.patch("api/chat/c", json={"title": "Mine"})
        assert await edit("Other") == "Mine"

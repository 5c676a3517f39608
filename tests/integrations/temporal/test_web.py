"""What the web app needs to know of a line that Temporal keeps."""

import contextlib
import functools

from bareloop.integrations.web import serve
from bareloop.support import open_plain_nursery
from bareloop.testing import Say, Stall
from tests.integrations.web.site import Browser, text_of, user


@contextlib.asynccontextmanager
async def open_browser(runner):
    async with open_plain_nursery() as nursery:
        async with Browser(await nursery.start(functools.partial(serve, runner, port=0))) as web:
            yield web
        nursery.cancel_scope.cancel()


async def test_an_edit_of_any_prompt_in_line_takes_its_place(chats, runner):
    chat = chats(Say("Half", then=Stall()))
    async with (
        open_browser(runner) as web,
        web.begin("first", chat.name) as running,
        web.begin("ahead", chat.name),
        web.begin(user("old", id="m é"), chat.name) as old,
        web.begin("later", chat.name) as later,
        web.begin(user("new", id="m é"), chat.name, messageId="m é") as new,
    ):
        await running.until("text-delta")
        await old.until("abort")
        await later.until("abort")
        await web.stop(chat.name)
        await new.until("finish")
    assert await chat.history() == ["first", "Half...", "ahead", "Re: ahead", "new", "Re: new"]


async def test_an_edit_needs_no_worker(chats, open_another):
    name = chats().name
    async with (
        open_another(task_queue="unserved") as runner,
        open_browser(runner) as web,
        web.begin(user("old", id="m"), name),
        web.begin(user("new", id="m"), name, messageId="m"),
    ):
        assert [each.turn_id[:2] for each in await runner.line(name)] == ["m~"]
        prompt, reply = await web.messages(name)
        assert (prompt["parts"][0]["text"], reply["metadata"]["status"]) == ("new", "queued")


async def test_the_id_of_a_dropped_message_can_be_used_again(chats, runner):
    chat = chats()
    async with open_browser(runner) as web:
        await web.say(user("one", id="1"), chat.name)
        await web.say(user("two", id="2"), chat.name)
        await web.say(user("edit", id="1"), chat.name, messageId="1")
        for _ in range(2):
            assert text_of(await web.say(user("other", id="2"), chat.name)) == "Re: other"
    assert await chat.history() == ["edit", "Re: edit", "other", "Re: other"]

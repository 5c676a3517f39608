"""Two web processes and two Temporal workers, on one PostgreSQL."""

import pytest
import trio

from bareloop.testing import Call, Say, Stall, Status, open_fault_server
from tests.integrations.temporal.servers import Workers, run_temporal
from tests.integrations.web.process import FACTORY, open_serve
from tests.integrations.web.site import responded, text_of, user
from tests.outside import ROOT
from tests.postgres import run_postgres


@pytest.fixture
async def cluster(tmp_path):
    with run_postgres(fsync="off") as postgres, run_temporal() as temporal:
        store = postgres.new_database()
        flags = "--temporal", "--address", temporal.address, "--store", store
        async with open_fault_server() as model:
            url = model.base_url("openai-chat")
            workers = Workers(tmp_path, address=temporal.address, store=store, model_url=url)
            workers.env["MODEL_URL"] = url
            try:
                for _ in range(2):
                    workers.start(factory=FACTORY, cwd=ROOT)
                async with (
                    open_serve(*flags, home=tmp_path) as first,
                    open_serve(*flags, home=tmp_path) as second,
                ):
                    workers.keep(2)
                    yield model, first.browser, second.browser
            finally:
                workers.close()


async def test_a_chat_is_the_same_on_every_machine(cluster):
    model, first, second = cluster
    model.add(Say("One ", "two", then=Stall()), Call("refund", {"order": 7}), "Done.", "Again.")
    async with first.begin("hi") as started:
        await started.until("text-delta")
        async with second.attach() as watched:
            while text_of(watched.seen) != "One two":
                await watched.until("text-delta")
            assert await first.stop()
            for frames in started, watched:
                assert text_of(await frames.until("abort")) == "One two"

    assert (await second.say(prompt := user("Refund")))[-1]["finishReason"] == "tool-calls"
    answer, told = responded((await first.messages())[-1]), []

    async def approve(browser):
        told.append(await browser.say(answer))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(approve, first)
        nursery.start_soon(approve, second)
    assert [text_of(frames) for frames in told] == ["Done."] * 2
    assert len(model.requests) == 3

    assert (await first.offer(user("word " * 1_000_000))).status_code == 413
    assert text_of(await first.say(prompt, trigger="regenerate-message")) == "Again."
    model.add(Status(403))  # A regenerate that fails leaves the answer as it was.
    assert (await first.say(prompt, trigger="regenerate-message"))[-1]["type"] == "error"
    while (messages := await second.messages())[-1]["metadata"]["status"] != "done":  # noqa: ASYNC110
        await trio.sleep(0.05)
    assert messages[-1]["parts"][-1]["text"] == "Again."
    assert [each["metadata"]["status"] for each in messages[1::2]] == ["stopped", "done"]
    assert [each["title"] for each in (await second.get("api/chat")).json()["chats"]] == ["hi"]
    assert (await first.delete("api/chat/c")).status_code == 204
    assert await second.messages() == []

"""A regenerate that gets no reply costs nothing."""

import contextlib

import attrs
import pytest
import trio

from bareloop import ApiError, BareLoop, State, TurnCancelled, agent_tool, open_runner, open_store
from bareloop.testing import Call, ScriptedClient, Stall, Status


@attrs.define
class Notes:
    items: list[str] = attrs.Factory(list)


async def note(item: str, notes: State[Notes]) -> None:
    """Note an item."""
    notes.items.append(item)


@contextlib.asynccontextmanager
async def answered_chat(folder, *earlier):
    """Its turn "m" has a call that changes a state, and an inner agent."""
    model = ScriptedClient()
    helper = agent_tool(lambda: BareLoop(model), name="helper", description="Helps.")
    async with (
        open_store(folder / "chats.db") as store,
        open_runner(store, lambda j: BareLoop(model, tools=[note, helper], journal=j)) as runner,
    ):
        for prompt in earlier:
            model.add("Fine")
            await (await runner.submit("c", prompt)).output()
        model.add(Call("note", {"item": "a"}), Call("helper", {"prompt": "Help"}), "Helped", "Good")
        await (await runner.submit("c", "Go", turn_id="m")).output()
        yield model, runner


@pytest.mark.parametrize("earlier", [(), ("Hello",)])
@pytest.mark.parametrize("prompt", [None, "Go"])
async def test_the_earlier_answer_comes_back_and_is_not_paid_twice(tmp_path, earlier, prompt):
    async with answered_chat(tmp_path, *earlier) as (model, runner):
        before, target = await runner.store.read("c"), "m"
        spent = (await runner.store.reader.head("c")).usage
        for _ in range(2):  # The second time names the turn that was undone.
            model.add(Status(403))
            again = await runner.submit("c", prompt, rewind_to=target)
            with pytest.raises(ApiError):
                await again.output()
            after, target = await runner.store.read("c"), again.turn_id
            assert [each.parts for each in after.messages] == [it.parts for it in before.messages]
            assert after.state(Notes) == Notes(["a"])
        usage = (await runner.store.reader.head("c")).usage
        assert usage.output_tokens == spent.output_tokens > 0
        model.add("Better")
        assert (await (await runner.submit("c", prompt, rewind_to="m")).output()).text == "Better"
        assert [each.text for each in (await runner.store.read("c")).messages[-2:]] == [
            "Go",
            "Better",
        ]


async def test_a_prompt_in_line_behind_a_stopped_regenerate_follows_the_earlier_answer(tmp_path):
    async with answered_chat(tmp_path) as (model, runner):
        asked = len(model.requests)
        model.add(Stall(), "Next")
        again = await runner.submit("c", None, rewind_to="m")
        following = await runner.submit("c", "More")
        while len(model.requests) == asked:  # noqa: ASYNC110
            await trio.sleep(0.01)
        await again.cancel()
        with pytest.raises(TurnCancelled):
            await again.output()
        await following.output()
        assert [each.text for each in model.requests[-1].messages[-2:]] == ["Good", "More"]


async def test_an_edit_that_fails_stays(tmp_path):
    async with answered_chat(tmp_path) as (model, runner):
        model.add(Status(403))
        with pytest.raises(ApiError):
            await (await runner.submit("c", "Other", rewind_to="m")).output()
        assert [each.text for each in (await runner.store.read("c")).messages] == ["Other"]

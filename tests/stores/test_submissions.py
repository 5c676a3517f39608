import pytest
import trio

from bareloop import ConfigError, open_store
from tests.stores.helpers import refused, said, sql


async def states(turns, session_id, now):
    return [f"{each.turn_id} {each.state}" for each in await turns.line(session_id, now)]


async def test_a_turn_waits_in_line_until_it_has_an_ending(location):
    odd = "é\0\ud800 ? %s" * 1000
    async with open_store(location) as owner, owner.open("b"), open_store(location) as store:
        turns = store.submissions
        for session_id, turn_id in [("b", "2"), (odd, odd), ("b", "1"), ("c", "1")]:
            assert await turns.add(session_id, turn_id, {"prompt": turn_id})
        assert not await turns.add("b", "2", {"prompt": "other"})
        assert not await turns.add("b", "3", {}, most=2)
        assert [each.outline["prompt"] for each in await turns.line("b", 0)] == ["2", "1"]
        assert await turns.ready(0) == [odd, "c"]

        assert await turns.finish("b", "2", {})
        assert not await turns.finish("b", "2", {"late": True})
        assert not await turns.finish("b", "3", {})
        assert not await turns.add("b", "2", {})
        assert await turns.status("b", "2") == ("ended", {})
        for misuse in (
            turns.add("b", "", {}),
            turns.add("b", "x", []),
            turns.add("b", "x", {"": 1j}),
        ):
            with pytest.raises(ConfigError):
                await misuse
    with refused("store was closed"):
        await turns.add("b", "x", {})
    async with open_store(location) as store:
        assert (await store.submissions.get(odd, odd)).data == {"prompt": odd}
        assert await store.list() == []
        for session_id in ("b", "c", odd):
            await store.delete(session_id)
    assert not sql(location, "SELECT 1 FROM bareloop_submissions")


async def test_timers_held_turns_and_turns_put_aside_wait_for_their_time(location):
    async with open_store(location) as store:
        turns = store.submissions
        for turn_id, due in ("late", 20), ("soon", 10), ("plain", 0):
            await turns.add("a", turn_id, {}, due=due)
        await turns.hold("a", "plain", 0)
        assert await states(turns, "a", 5) == ["plain held", "soon scheduled", "late scheduled"]
        assert (await turns.ready(5), await turns.released()) == ([], [])
        async with store.open("a") as journal:
            await journal.append([said("a")])
        assert await turns.released() == ["a"]
        assert await states(turns, "a", 25) == ["soon ready", "late ready", "plain ready"]

        assert await turns.begin("a", "plain", {"n": 1})
        await turns.postpone("a", "plain", notes={"n": 2}, until=30)
        assert (await states(turns, "a", 25))[0] == "plain begun"
        assert (await turns.ready(25), await turns.ready(30)) == ([], ["a"])
        assert await turns.request_cancel("a", "plain", {"reason": "first"})
        assert await turns.request_cancel("a", "plain", {"reason": "second"})
        found = await turns.get("a", "plain")
        assert (found.cancel, found.notes) == ({"reason": "first"}, {"n": 2})
        assert await turns.ready(5) == ["a"]


async def test_of_a_start_and_a_cancel_exactly_one_wins(location):
    won = []

    async def race(name, call):
        if await call:
            won.append(name)

    async with open_store(location) as one, open_store(location) as other:
        names = [str(n) for n in range(20)]
        for name in names:
            await one.submissions.add("a", name, {})
            cancel = other.submissions.finish("a", name, {"cancelled": 1}, unless_begun=True)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(race, name, one.submissions.begin("a", name, {}))
                nursery.start_soon(race, name, cancel)
    assert won == names


async def test_each_id_is_taken_once_among_stores_and_beside_records(location):
    taken = []

    async def add(store, n):
        if await store.submissions.add(f"chat {n % 5}", str(n), {}):
            taken.append(n)

    async def write(store, n):
        async with store.open(f"chat {n}") as journal:
            await journal.append([said("a")])

    async with open_store(location) as one, open_store(location) as other:
        async with trio.open_nursery() as nursery:
            for n in range(50):
                nursery.start_soon(add, one, n)
                nursery.start_soon(add, other, n)
                nursery.start_soon(write, one, n)
        assert sorted(taken) == list(range(50))
        assert [each.records for each in await one.list()] == [1] * 50

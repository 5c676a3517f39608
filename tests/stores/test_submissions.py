import pytest
import trio

from bareloop import ConfigError, open_store
from tests.stores.helpers import refused, said, sql


async def test_a_turn_waits_in_line_until_it_has_an_ending(location):
    odd = "é\0\ud800 ? %s" * 1000
    async with open_store(location) as owner, owner.open("b"), open_store(location) as store:
        turns = store.submissions
        for session_id, turn_id in [("b", "2"), (odd, odd), ("b", "1"), ("c", "1")]:
            assert await turns.add(session_id, turn_id, {"prompt": turn_id})
        assert not await turns.add("b", "2", {"prompt": "other"})
        assert [each.data["prompt"] for each in await turns.waiting("b")] == ["2", "1"]
        assert [each.turn_id for each in await turns.waiting("b", limit=1)] == ["2"]
        assert await turns.sessions() == ["b", odd, "c"]

        assert await turns.finish("b", "2", {})
        assert not await turns.finish("b", "2", {"late": True})
        assert not await turns.finish("b", "3", {})
        assert not await turns.add("b", "2", {})
        assert (await turns.get("b", "2")).ending == {}
        assert await turns.count("b") == 1
        assert await turns.forget("c", "1") and not await turns.forget("c", "1")
        assert await turns.get("c", "1") is None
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
        assert await store.submissions.sessions() == [odd, "b"]
        assert (await store.submissions.get(odd, odd)).data == {"prompt": odd}
        assert await store.list() == []
        for session_id in ("b", odd):
            await store.delete(session_id)
    assert not sql(location, "SELECT 1 FROM bareloop_submissions")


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

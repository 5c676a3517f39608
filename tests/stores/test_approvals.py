"""An approved call runs at most once, with the approved arguments, and an unapproved one never."""

import itertools
from collections import Counter

from bareloop import open_store
from tests.stores import children, refunds
from tests.stores.helpers import child


async def test_sigkill_around_every_write_and_in_every_tool(location):
    seen = Counter()
    async with open_store(location) as store:
        for point in itertools.count():
            with child(children.serve_refunds, location, str(point), point) as service:
                heard = []
                while (event := await service.hear()) not in ("dying", "done"):
                    heard.append(event)
            if event == "done":
                break
            async with store.open(str(point)) as journal:
                if journal.load():
                    loop, stored = refunds.make_loop(journal, None), await store.read(str(point))
                    assert (stored.status, stored.pending) == (loop.status, loop.pending)
                    seen[stored.status] += 1
            history = await refunds.serve(store, str(point), lambda *e: heard.append(e))  # noqa: B023

            ran = [event[1:] for event in heard if event[0] == "ran"]
            answered = [event for event in heard if event[0] == "answered"]
            assert len(set(ran)) == len(ran) and len(set(answered)) == len(answered)
            assert set(ran) <= {("look", None), *refunds.APPROVED.items()}
            assert history[-1].text == "done"
            outcomes = {result.call_id: result.outcome for result in history[2].tool_results}
            for call_id, outcome in outcomes.items():
                if outcome != "interrupted":
                    assert (outcome == "ok") == (call_id in dict(ran))
            if answered:  # Then no approval was lost.
                assert {outcomes["plain"], outcomes["edited"]} <= {"ok", "interrupted"}
                assert outcomes["denied"] == "denied"
            seen.update(outcomes.items())
    expected = ["suspended", "unfinished", "idle", ("edited", "interrupted"), ("edited", "ok")]
    assert point > 30 and all(seen[each] for each in expected), "the kills missed the point"


async def test_two_processes_that_answer_at_once_get_one_true(location):
    ran = []
    async with open_store(location) as store:
        with (
            child(refunds.answer_at_once, location, 100) as one,
            child(refunds.answer_at_once, location, 200) as other,
        ):
            assert [await one.hear(), await other.hear()] == ["ready"] * 2
            for session_id in "abcde":
                async with store.open(session_id) as journal:
                    await refunds.make_loop(journal, lambda *event: None).turn("go")
                for each in (one, other):
                    each.pipe.send(session_id)
                won = {await one.hear(): 100, await other.hear(): 200}
                assert set(won) == {True, False}
                async with store.open(session_id) as journal:
                    await refunds.make_loop(journal, lambda *event: ran.append(event)).turn(None)
                assert ran.pop() == ("ran", "plain", won[True]) and not ran

"""Live events from the worker's machine, and what a watcher sees when that goes wrong."""

import trio

from bareloop import TextDelta
from bareloop.testing import Call, Say, Stall, Status
from tests.integrations.temporal.conftest import until
from tests.integrations.temporal.test_client import with_sdk
from tests.runner.chats import milestones, read_until, shown, watched


async def test_a_retry_is_not_an_ending(chats):
    events = await watched(await chats(Say("A", Call("charge")), Status(500), "B").submit("Pay"))
    assert (shown(events), events[-1].error) == ("A|B|", None)


async def test_lost_or_garbled_mail_is_made_up_for(chats, store, monkeypatch):
    def lossy(box, deliver):
        def sometimes(sender, text):
            got.append(text)
            deliver(sender, "[junk" if len(got) == 3 else text)

        return receive(box, sometimes)

    got, receive, words = [], store.mail.receive, [f"{n} " for n in range(30)]
    monkeypatch.setattr(store.mail, "receive", lossy)
    turn = await chats(Say(*words, gap=0.03, then=Stall())).submit("Count")
    async with turn.watch() as events:
        seen = await read_until(events, "".join(words))
    assert milestones(seen) == ["TurnStarted", "AttemptDiscarded"]
    await turn.cancel()


async def test_mail_stops_when_the_watcher_leaves(chats, store, monkeypatch):
    boxes, got, receive = [], [], store.mail.receive
    monkeypatch.setattr(store.mail, "receive", lambda *a: boxes.append(a[0]) or receive(*a))
    turn = await chats(Say(*["a"] * 1000, gap=0.02)).submit("Talk")

    async def hear(events, times):
        for _ in range(times):
            while not isinstance(await anext(events), TextDelta):
                pass

    async with turn.watch() as events:
        await hear(events, 1)
    async with turn.watch() as events:  # The worker gets this request after the other's farewell.
        await hear(events, 3)
        with receive(boxes[0], lambda sender, text: got.append(text)):
            await hear(events, 10)
    assert not got
    assert await turn.cancel()


async def test_a_streaming_turn_beats_only_to_stay_alive(cluster, chats, open_another):
    chat = chats(Say("Let me", *["a"] * 1000, gap=0.02))
    async with open_another(takeover_after=60) as patient:
        turn = await patient.submit(chat.name, "Talk")
        await until(lambda: chat.requests)

        async def last_beat(sdk):
            handle = sdk.get_workflow_handle(f"bareloop/{chat.name}/{turn.turn_id}")
            [pending] = (await handle.describe()).raw_description.pending_activities
            return pending.last_heartbeat_time

        before = await with_sdk(cluster, last_beat)
        await trio.sleep(0.5)
        assert await with_sdk(cluster, last_beat) == before
        await turn.cancel()

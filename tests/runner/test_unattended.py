"""A runner that nobody watches: long sleeps, outages, backlogs and turns that kill it."""

import signal
import sys
from datetime import UTC, datetime, timedelta

import pytest
import trio
import trio.testing

from bareloop import (
    ApiError,
    BareLoop,
    ConfigError,
    LoopError,
    SessionError,
    Suspend,
    ToolContext,
    TurnCancelled,
    open_runner,
    open_store,
    tool,
)
from bareloop.clock import now
from bareloop.testing import Call, Say, ScriptedClient, Stall, Status
from tests.outside import ROOT
from tests.postgres import run_postgres
from tests.runner.chats import read_until, shown, until, watched
from tests.runner.test_in_process import sql


@pytest.fixture
def clock():
    """It runs like a real one, and can also jump."""
    return trio.testing.MockClock(rate=1)


def maker(client, **options):
    return lambda journal: BareLoop(client, journal=journal, **options)


async def until_put_aside(store, session_id):
    """Gives the seconds until its next try. Nothing is being written then, so a jump is safe."""
    while not (line := await store.submissions.line(session_id, 0)) or not line[0].due:  # noqa: ASYNC110
        await trio.sleep(0.005)
    return line[0].due - now().timestamp()


async def skip_pauses(clock, store, turn):
    """Move the clock to each next try of a turn, until it ends."""
    while line := await store.submissions.line(turn.session_id, 0):
        if line[0].due > now().timestamp() + 0.3:
            clock.jump(line[0].due - now().timestamp())
        await trio.sleep(0.005)


@tool
async def rest(context: ToolContext) -> str | Suspend:
    """Rest for a month."""
    return "rested" if context.wake else Suspend(until=timedelta(days=30))


async def test_timers_and_deadlines_outlast_their_runner_or_loop(store, clock):
    async def approve(call):
        return call.id == "rest" or Suspend(until=timedelta(days=1))

    def reply(request):
        last = request.messages[-1]
        return last.tool_results[0].text if last.tool_results else Call("rest", id=last.text)

    make_loop = maker(ScriptedClient(default=reply), tools=[rest], approve=approve)
    async with store.open("plain") as journal:
        await make_loop(journal).turn("rest", turn_id="1")
    async with open_runner(store, make_loop) as runner:
        await (await runner.submit("asks", "ask", turn_id="1")).output()
        await runner.submit("timer", "rest", turn_id="1", at=now() + timedelta(days=7))
    clock.jump(8 * 86400)
    async with open_runner(store, make_loop) as runner:
        with pytest.raises(ConfigError, match="does not wait"):
            await runner.resolve("asks", "ask", True)
        assert "in time" in (await runner.find("asks", "1").final_output()).text
        assert (await runner.find("timer", "1").output()).stop_reason == "suspended"
        assert (await store.read("plain")).status == "suspended"
        clock.jump(31 * 86400)
        for name in "plain", "timer":
            assert (await runner.find(name, "1").final_output()).text == "rested"


async def test_an_answer_given_in_time_counts_however_late_it_is_run(store, clock):
    async def approve(call):
        return Suspend(until=timedelta(hours=1))

    @tool
    async def pay() -> str:
        """Pay."""
        return "paid"

    client = ScriptedClient(Say(*(Call("pay", id=id) for id in "abc")), "Done.")
    async with open_runner(store, maker(client, tools=[pay], approve=approve)) as runner:
        await (await runner.submit("chat", "Pay", turn_id="1")).output()
    async with open_runner(store, None) as clerk:
        for id in "ab":
            await clerk.resolve("chat", id, True)
    clock.jump(7200)
    async with open_runner(store, maker(client, tools=[pay], approve=approve)) as runner:
        await runner.find("chat", "1").final_output()
    results = (await store.read("chat")).messages[2].tool_results
    assert [each.outcome for each in results] == ["ok", "ok", "denied"]


async def test_timers_leave_room_in_the_line_whatever_their_time(store):
    async with open_runner(store, None, max_waiting=1) as runner:
        for at in datetime.min, datetime(2020, 1, 1), datetime.max:
            await runner.submit("chat", "Timer", at=at.replace(tzinfo=UTC))
        await runner.submit("chat", "Hello")
        with pytest.raises(SessionError, match="max_waiting"):
            await runner.submit("chat", "One too many")
        years = [each.at and each.at.year for each in await runner.queued("chat")]
        assert years == [1970, 2020, None, 9999]


async def test_a_cancel_that_comes_just_before_its_submit_says_that_it_missed(store, monkeypatch):
    get = store.submissions.get

    async def get_and_be_overtaken(*args, **options):
        monkeypatch.undo()
        found = await get(*args, **options)
        await runner.submit("chat", "Pay", turn_id="1")
        return found

    async with open_runner(store, None) as runner:
        monkeypatch.setattr(store.submissions, "get", get_and_be_overtaken)
        with pytest.raises(ConfigError, match="never submitted"):
            await runner.find("chat", "1").cancel()


async def test_final_output_does_not_wait_for_a_turn_that_nobody_will_run(store):
    client = ScriptedClient(Call("rest"), "Done.")
    async with open_runner(store, maker(client, tools=[rest])) as runner:
        await (await runner.submit("chat", "Rest", turn_id="1")).output()
        await store.fork("chat", "fork")
        with pytest.raises(SessionError, match="submit None"):
            await runner.find("fork", "1").final_output()
        await runner.submit("fork", None)
        assert (await runner.find("fork", "1").final_output()).text == "Done."


async def test_a_turn_is_put_aside_during_an_outage(store, clock):
    busy = Status(429, headers={"retry-after": "600"})
    client = ScriptedClient(busy, Status(503), Status(503), "At last.", "Next.")
    options = {"retry_for": timedelta(hours=1), "max_running": 1}
    async with open_runner(store, maker(client), **options) as runner:
        await runner.submit("chat", "One", turn_id="1")
        await runner.submit("chat", "Two", turn_id="2")
        assert 500 < await until_put_aside(store, "chat") <= 600
        assert not await runner.find("chat", "1").steer("It is not running")
    async with open_runner(store, maker(client), **options) as runner:
        async with (turn := runner.find("chat", "1")).watch() as events:
            assert len(client.requests) == 1 and not await turn.has_ended()
            await skip_pauses(clock, store, turn)
            assert shown([event async for event in events]) == "At last.|"
        assert (await turn.final_output()).text == "At last."
        assert (await runner.find("chat", "2").output()).text == "Next."


async def test_retries_end_with_their_time_a_fatal_error_or_a_cancel(store, clock):
    client = ScriptedClient(default=Status(503, headers={"retry-after": "1000"}))
    async with open_runner(store, maker(client), retry_for=timedelta(seconds=2500)) as runner:
        await skip_pauses(clock, store, turn := await runner.submit("spent", "Hello"))
        with pytest.raises(ApiError):
            await turn.output()
        assert len(client.requests) == 3

        client.add(Status(401))
        with pytest.raises(ApiError, match="401"):
            await (await runner.submit("fatal", "Hello")).output()

        turn = await runner.submit("cancelled", "Hello")
        await until_put_aside(store, "cancelled")
        assert await turn.cancel("enough")
        with pytest.raises(TurnCancelled, match="enough"):
            await turn.output()
        assert ((await store.read("cancelled")).status, len(client.requests)) == ("idle", 5)


async def test_a_make_loop_that_always_fails_ends_a_prompt_in_the_end(store, clock, caplog):
    def make_loop(journal):
        raise (ConfigError if journal.session_id == "mistake" else KeyError)("tenant 7")

    async with open_runner(store, make_loop) as runner:
        with pytest.raises(ConfigError, match="tenant 7"):
            await (await runner.submit("mistake", "Hello")).output()
        await skip_pauses(clock, store, turn := await runner.submit("chat", "Hello"))
        with pytest.raises(LoopError, match="raised KeyError;"):
            await turn.output()
    assert trio.current_time() > 100 and "KeyError: 'tenant 7'" in caplog.text


async def test_at_most_max_running_turns_run_at_once(store):
    running, release = [], trio.Event()

    async def reply(request):
        running.append(request)
        await release.wait()
        return "Done."

    async with open_runner(store, maker(ScriptedClient(default=reply)), max_running=3) as runner:
        turns = [await runner.submit(str(n), "Hello") for n in range(20)]
        await until(lambda: len(running) >= 3)
        assert not await turns[-1].cancel()
        assert len(running) == 3
        release.set()
        assert {(await turn.output()).text for turn in turns[:-1]} == {"Done."}
    assert len(running) == 19


async def test_a_runner_that_only_gives_orders_reaches_another_process(tmp_path):
    program = """if True:
        import sys, trio
        from bareloop import BareLoop, Suspend, open_runner, open_store
        from bareloop.testing import Call, Say, ScriptedClient, Stall

        async def pay() -> str:
            return "paid"

        async def approve(call):
            return Suspend()

        async def main():
            client = ScriptedClient(Say("Sure?", Call("pay", id="a")), Stall())
            def make_loop(journal):
                return BareLoop(client, journal=journal, tools=[pay], approve=approve)
            async with open_store(sys.argv[1]) as store, open_runner(store, make_loop):
                await trio.sleep_forever()

        trio.run(main)
    """
    async with (
        open_store(tmp_path / "a.db") as store,
        open_runner(store, None) as clerk,
        trio.open_nursery() as nursery,
    ):
        turn = await clerk.submit("chat", "Pay")
        nursery.start_soon(trio.run_process, [sys.executable, "-c", program, tmp_path / "a.db"])
        assert shown(await watched(turn)) == "Sure?|"
        assert [each.session_id for each in await store.list(waiting=True)] == ["chat"]
        assert await (await clerk.resolve("chat", "a", True)).steer("By card")
        assert await turn.cancel("enough")
        with pytest.raises(TurnCancelled, match="enough"):
            await turn.final_output()
        assert (await store.read("chat")).messages[-1].text == "By card"
        nursery.cancel_scope.cancel()


async def test_a_turn_that_kills_its_process_fails_and_its_neighbours_finish(tmp_path):
    program = """if True:
        import os, sys, trio
        from bareloop import BareLoop, open_runner, open_store
        from bareloop.testing import Call, ScriptedClient

        async def crash() -> str:
            await trio.sleep(0.1)
            os._exit(70)

        async def reply(request):
            if request.messages[0].text == "poison":
                return Call("crash")
            await trio.sleep(0.3)
            return "Fine."

        def make_loop(journal):
            return BareLoop(ScriptedClient(default=reply), journal=journal, tools=[crash])

        async def main():
            async with open_store(sys.argv[1]) as store, open_runner(store, make_loop) as runner:
                for name in "before", "poison", "after":
                    while await runner.current(name):
                        await trio.sleep(0.02)

        trio.run(main)
    """
    async with open_store(tmp_path / "a.db") as store, open_runner(store, None) as clerk:
        turns = [await clerk.submit(name, name) for name in ("before", "poison", "after")]
        command = [sys.executable, "-c", program, tmp_path / "a.db"]
        codes = [
            (await trio.run_process(command, cwd=ROOT, check=False)).returncode for _ in "12345"
        ]
        assert codes == [70, 70, 70, 70, 0]
        with pytest.raises(SessionError, match=r"4 processes died .* while it ran crash"):
            await turns.pop(1).output()
        assert [(await turn.output()).text for turn in turns] == ["Fine."] * 2
        assert (await store.read("poison")).status == "idle"


def test_ctrl_c_inside_a_turn_hands_it_over_however_often(tmp_path):
    async def reply(request):
        if presses:
            signal.raise_signal(presses.pop())
        return "Done."

    async def main():
        make_loop = maker(ScriptedClient(default=reply))
        async with open_store(tmp_path / "a.db") as store, open_runner(store, make_loop) as runner:
            return await (await runner.submit("chat", "Hello", turn_id="1")).output()

    presses = [signal.SIGINT] * 5
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        while presses:
            with pytest.raises(KeyboardInterrupt):
                trio.run(main)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert trio.run(main).text == "Done."


async def test_a_reply_is_kept_while_the_disk_is_full(store, tmp_path, caplog):
    sql(
        tmp_path,
        "CREATE TRIGGER no_room BEFORE INSERT ON bareloop_records WHEN new.data LIKE '%Costly%' "
        "BEGIN SELECT zeroblob(2e9); END",
    )
    client = ScriptedClient("Costly.")
    async with open_runner(store, maker(client)) as runner:
        turn = await runner.submit("chat", "Hello")
        await until(lambda: "must wait" in caplog.text)
        await trio.sleep(0.1)
        await trio.to_thread.run_sync(sql, tmp_path, "DROP TRIGGER no_room")
        assert (await turn.output()).text == "Costly."
    assert (len(client.requests), len((await store.read("chat")).messages)) == (1, 2)


async def test_callers_wait_while_postgresql_is_down():
    async def expect_answer():
        assert (await turn.output()).text == "Whole."

    client = ScriptedClient(Say("Half", then=Stall()), "Whole.")
    with run_postgres(fsync="off") as server:
        async with (
            open_store(server.new_database()) as store,
            open_runner(store, maker(client)) as runner,
            (turn := await runner.submit("chat", "Hello")).watch() as events,
            trio.open_nursery() as nursery,
        ):
            seen = await read_until(events, "Half")
            await trio.to_thread.run_sync(lambda: server.stop(crash=True))
            nursery.start_soon(expect_answer)
            seen += await read_until(events, "")
            await trio.to_thread.run_sync(server.start)
            assert shown(seen + [event async for event in events]) == "Whole.|"


async def test_an_edit_is_one_write(store):
    class Spy:
        def __init__(self, journal):
            self._journal = journal

        def __getattr__(self, name):
            return getattr(self._journal, name)

        async def append(self, records):
            writes.append([type(each).__name__ for each in records])
            await self._journal.append(records)

    client, writes = ScriptedClient(default="Fine."), []
    async with open_runner(store, lambda j: BareLoop(client, journal=Spy(j))) as runner:
        await runner.submit("chat", "One", turn_id="1")
        await (await runner.submit("chat", "Two", rewind_to="1")).output()
    assert ["Snapshot", "MessageAdded"] in writes

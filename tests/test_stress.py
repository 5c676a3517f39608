"""One conversation never stalls or disables another, and cost grows no faster than the work.

Nothing is timed. Work is counted in calls of functions, and caps are set far above what is used.
"""

import json
import subprocess
import sys
import threading
import tracemalloc
from contextlib import contextmanager

import pytest
import trio

from bareloop import (
    ApiError,
    BareLoop,
    ConfigError,
    LimitExceeded,
    Limits,
    Message,
    ReasoningDelta,
    Reply,
    Role,
    SlidingWindow,
    StopReason,
    StreamHandler,
    TextDelta,
    ToolCall,
    TurnCancelled,
    Usage,
    agent_tool,
    tool,
)
from bareloop.testing import Call, Say, ScriptedClient, fault_server_in_thread
from bareloop.tools import threads
from tests.outside import ROOT


class Model:
    """A client that never blocks and checks nothing. After its replies, it is done."""

    def __init__(self, *replies, deltas=()):
        self._replies, self._deltas = iter(replies), deltas

    async def send(self, request, emit):
        for delta in self._deltas:
            await emit(delta)
        if isinstance(parts := next(self._replies, "Done."), Exception):
            raise parts
        return Reply(Message(Role.ASSISTANT, parts), StopReason.END_TURN, Usage())


def calls(name, count=1, **arguments):
    return [ToolCall(f"c{n}", name, json.dumps(arguments)) for n in range(count)]


async def outcomes(loop):
    return [(each.outcome, each.text) for each in (await loop.turn("Go")).tool_results]


# Threads


@pytest.fixture
def hang():
    def hang() -> None:
        """Never return."""
        released.wait()

    released = threading.Event()
    hang.release = released.set
    yield hang
    released.set()


@tool(timeout=60)
def quick() -> str:
    """Return at once."""
    return "fine"


@pytest.mark.parametrize("on_cancel", ["abandon", "wait"])
async def test_hung_sync_tools_leave_threads_for_other_conversations(hang, on_cancel):
    def counted() -> None:
        """Say so, and hang."""
        trio.from_thread.run_sync(begun.release)
        hang()

    begun, limits = trio.Semaphore(0), Limits(parallel_tools=None)
    stuck = tool(counted, on_cancel=on_cancel)
    loop = BareLoop(Model(calls("counted", 300)), tools=[stuck], limits=limits)

    async def hostile():
        with pytest.raises(TurnCancelled):
            await loop.turn("Go")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(hostile)
        for _ in range(256):
            await begun.acquire()
        loop.cancel()
        other = await outcomes(BareLoop(Model(calls("quick")), tools=[quick]))
        hang.release()
    assert other == [("ok", "fine")]
    assert [each.outcome for each in loop.history[-1].parts].count("not_started") == 44


def hanging(hang, *replies):
    return BareLoop(Model(*replies), tools=[tool(hang, on_cancel="abandon", timeout=0.05), quick])


async def test_a_conversation_that_abandons_its_share_is_told_why(hang, monkeypatch):
    monkeypatch.setattr(threads, "SHARE", 2)
    loop = hanging(hang, *[calls("hang")] * 20, calls("quick"))
    *_, (outcome, text) = await outcomes(loop)
    assert outcome == "error"
    assert "no thread" in text and "2 earlier calls of this conversation were abandoned" in text
    assert await outcomes(hanging(hang, calls("quick"))) == [("ok", "fine")]

    hang.release()
    while outcome != "ok":  # Until the threads have returned.
        await trio.sleep(0.01)
        loop.client = Model(calls("quick"))
        [(outcome, _)] = await outcomes(loop)


async def test_inner_agents_take_their_threads_from_the_outer_share(hang, monkeypatch):
    monkeypatch.setattr(threads, "SHARE", 2)
    monkeypatch.setattr(threads, "MAX_THREADS", 5)
    helper = agent_tool(lambda: hanging(hang, calls("hang")), name="helper", description="")
    await BareLoop(Model(calls("helper", 8, prompt="Go")), tools=[helper]).turn("Go")
    assert await outcomes(hanging(hang, calls("quick"))) == [("ok", "fine")]


async def test_with_every_thread_taken_a_call_is_told_why(hang, monkeypatch):
    monkeypatch.setattr(threads, "MAX_THREADS", 2)
    monkeypatch.setattr(threads, "PATIENCE", 0.01)
    await outcomes(hanging(hang, *[calls("hang")] * 20))
    [(outcome, text)] = await outcomes(hanging(hang, calls("quick")))
    assert outcome == "error" and "no thread for it, because all 2 are held" in text


async def test_calls_beyond_the_share_wait_their_turn(monkeypatch):
    monkeypatch.setattr(threads, "SHARE", 2)
    monkeypatch.setattr(threads, "PATIENCE", 0)
    assert await outcomes(BareLoop(Model(calls("quick", 9)), tools=[quick])) == [("ok", "fine")] * 9


# Work, and how it is shared out


class Work(trio.abc.Instrument):
    """Counts calls on trio's thread: in all, and the most in one step of a task."""

    total = longest = _before = 0

    def count(self, frame, event, argument):
        self.total += event in ("call", "c_call")

    def after_task_step(self, task):
        self.longest, self._before = max(self.longest, self.total - self._before), self.total


@contextmanager
def counting():
    trio.lowlevel.add_instrument(work := Work())
    sys.setprofile(work.count)
    try:
        yield work
    finally:
        sys.setprofile(None)
        trio.lowlevel.remove_instrument(work)


async def noop(rows: list[list[int]] | None = None) -> None:
    """Do nothing."""


async def cancelled_calls(size):
    async def stop() -> None:
        """Cancel the turn."""
        loop.cancel()

    loop = BareLoop(Model(calls("stop", size)), tools=[stop])
    with pytest.raises(TurnCancelled):
        await loop.turn("Go")
    assert len(loop.history[-1].tool_results) == size


async def unknown_calls(size):
    assert len(await outcomes(BareLoop(Model(calls("nothing", size))))) == size


async def calls_with_one_id(size):
    loop = BareLoop(Model([ToolCall("same", "noop")] * size), tools=[noop])
    assert len(await outcomes(loop)) == size


async def retries(size):
    faults = (ApiError("reset", kind="network") for _ in range(size * 2))
    handler = StreamHandler(retries=size * 2, backoff=0)
    assert (await BareLoop(Model(*faults), stream_handler=handler).turn("Go")).text == "Done."


async def alternating_deltas(size):
    model = Model(deltas=[ReasoningDelta("hm"), TextDelta("so")] * size)
    assert (await BareLoop(model).turn("Go")).reasoning == "hm" * size


async def steers(size):
    async def chatter() -> None:
        """Steer again and again."""
        for n in range(size):
            loop.steer(str(n))

    loop = BareLoop(Model(calls("chatter")), tools=[chatter])
    await loop.turn("Go")
    assert len(loop.history) == size + 4


async def partials(size):
    pieces = ['{"rows":[', *[f'"{"a" * 500}",'] * size, "0]}"]
    client = ScriptedClient(Say(*pieces))
    async with BareLoop(client).turn_stream("Go") as events:
        async for event in events:
            if isinstance(event, TextDelta):
                last = events.partial()
    assert last == json.loads("".join(pieces))


@pytest.mark.parametrize(
    "scenario",
    [
        cancelled_calls,
        unknown_calls,
        calls_with_one_id,
        retries,
        alternating_deltas,
        steers,
        partials,
    ],
)
async def test_work_is_linear(scenario, caplog):
    caplog.set_level("ERROR", "bareloop")
    await scenario(1)
    with counting() as small:
        await scenario(100)
    with counting() as large:
        await scenario(400)
    assert large.total < 6 * small.total  # It would be 16 times, if it were quadratic.


async def many_deltas():
    await BareLoop(Model(deltas=[ReasoningDelta("hm"), TextDelta("so")] * 10_000)).turn("Go")


async def large_arguments():
    loop = BareLoop(Model(calls("noop", rows=[[0]] * 30_000)), tools=[noop])
    assert await outcomes(loop) == [("ok", "(no output)")]


async def large_result():
    async def export() -> object:
        """Give many rows."""
        return data

    data = {"rows": [{"id": n, "name": "é"} for n in range(10_000)]}
    loop = BareLoop(Model(calls("export")), tools=[export], limits=Limits(result_chars=None))
    [(_, text)] = await outcomes(loop)
    assert text == json.dumps(data, ensure_ascii=False)


async def endless_rounds():
    loop = BareLoop(Model(*[calls("nothing")] * 500), limits=Limits(rounds=None))
    assert len(await outcomes(loop)) == 500


@pytest.mark.parametrize("scenario", [many_deltas, large_arguments, large_result, endless_rounds])
async def test_other_tasks_get_their_turns(scenario):
    with counting() as work:
        await scenario()
    assert work.longest < 100_000


async def test_a_long_history_is_encoded_in_steps():
    history = [Message(role, f"Text {n}") for n in range(4000) for role in ("user", "assistant")]
    with fault_server_in_thread(default="Done.") as server:
        async with server.client() as client:
            await BareLoop(client).turn("Load what a first request needs.")
            loop = BareLoop(client, history=history)
            with counting() as work:
                await loop.turn("Go")
    assert len(server.requests[-1].messages) == 8001
    assert work.longest < work.total / 2


async def test_a_cancel_does_not_lose_a_large_result():
    async def export() -> list[int]:
        """Give many numbers."""
        loop.cancel()
        return [7] * 20_000

    loop = BareLoop(Model(calls("export")), tools=[export])
    with pytest.raises(TurnCancelled):
        await loop.turn("Go")
    assert json.loads(loop.history[-1].tool_results[0].text) == [7] * 20_000


async def test_the_partial_answer_of_a_long_reply_is_never_that_of_the_one_before():
    texts = [json.dumps({key: "a" * 10_000}) for key in ("first", "other")]
    client = ScriptedClient(Say(texts[0], Call("noop")), texts[1])
    async with BareLoop(client, tools=[noop]).turn_stream("Go") as events:
        seen = [events.partial() async for event in events if isinstance(event, TextDelta)]
    assert seen == list(map(json.loads, texts))


# Limits, and flat memory


async def test_a_reply_with_too_many_calls_is_refused_and_none_runs():
    loop = BareLoop(Model(calls("quick", 100_000)), tools=[quick])
    with pytest.raises(LimitExceeded, match=r"100,000 calls, and Limits\.calls is 4096"):
        await loop.turn("Go")
    assert [message.role for message in loop.history] == ["user"]


async def test_an_endless_turn_can_run_in_flat_memory():
    async def read() -> str:
        """Give a new page."""
        sizes.append(tracemalloc.get_traced_memory()[0])
        return f"{len(sizes):50000}."

    sizes, limits = [], Limits(rounds=None, kept_rounds=2)
    model, compactor = Model(*[calls("read")] * 200), SlidingWindow(context_window=100_000)
    tracemalloc.start()
    try:
        await BareLoop(model, tools=[read], limits=limits, compactor=compactor).turn("Go")
    finally:
        tracemalloc.stop()
    assert max(sizes[150:]) - max(sizes[:50]) < 1_000_000  # The results between them are 7.5 MB.


async def test_agents_that_ask_each_other_in_a_long_circle_get_an_error(autojump_clock):
    names = ["a", "b", "c", "d"]
    loops = [BareLoop(Model(calls(name, prompt="Go"))) for name in [*names[1:], "a"]]
    tools = [agent_tool(x, name=name, description="") for x, name in zip(loops, names, strict=True)]
    for loop, following in zip(loops, [*tools[1:], tools[0]], strict=True):
        loop.tools.add(following)
    await BareLoop(Model(calls("a", prompt="Go")), tools=tools).turn("Go", timeout=60)
    assert loops[-1].history[2].tool_results[0].text.endswith("a -> b -> c -> d -> a")


async def test_a_handler_that_returns_nothing_is_named():
    class Forgetful:
        async def run(self, round):
            await round.attempt()

    with pytest.raises(ConfigError, match=r"Forgetful\.run must return a Reply"):
        await BareLoop(Model(), stream_handler=Forgetful()).turn("Go")


CAPPED = """
import resource, sys, trio
from benchmarks.hostile_turns import HOSTILE, hostile_loop, suffer
from benchmarks.subjects.bareloop import connect

async def main():
    async with connect(sys.argv[1] + "/openai-chat/v1") as client:
        for name in HOSTILE:
            await suffer(hostile_loop(client), name, 100)
            print(name)

resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
trio.run(main)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's limits")
def test_every_hostile_reply_ends_as_it_should_under_a_cap_on_memory_and_cpu():
    from benchmarks.hostile import HOSTILE
    from benchmarks.runner import open_server

    with open_server() as url:
        command = [sys.executable, "-c", CAPPED, url]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split() == list(HOSTILE), done.stderr

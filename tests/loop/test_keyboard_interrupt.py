"""A real SIGINT before each line of bareloop that a turn runs."""

import gc
import itertools
import signal
import sys

import pytest
import trio

from bareloop import BareLoop, TextDelta, TurnEnded, tool
from bareloop.testing import Call, Say, ScriptedClient


@tool
async def act():
    return "done"


async def interrupt_at(line, streamed):
    """Whether the turn had that many lines. Each place counts once, to keep this quick."""
    places, seen, raised = set(), [], False
    client = ScriptedClient(Say("Look", Call("act"), Call("act")), default="Fine.")
    loop = BareLoop(client, tools=[act], on_event=seen.append)

    def trace(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("bareloop.", "contextlib")) or ".testing" in module:
            return None
        if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in places:
            places.add(place)
            if len(places) == line:
                sys.settrace(None)
                signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        return trace

    before = sys.gettrace()
    try:
        sys.settrace(trace)
        if streamed:
            async with loop.turn_stream("Go") as events:
                await events.collect()
        else:
            await loop.turn("Go")
        sys.settrace(None)
        await trio.lowlevel.checkpoint()
    except KeyboardInterrupt:
        raised = True
    finally:
        sys.settrace(before)

    assert raised == (len(places) >= line)
    assert sum(isinstance(event, TurnEnded) for event in seen) == bool(seen)
    shown = "".join(event.text for event in seen if isinstance(event, TextDelta))
    assert "".join(m.text for m in loop.history if m.role == "assistant") == shown
    loop.client = ScriptedClient("Next.")  # It is strict, so this checks the history.
    assert (await loop.turn("And now?")).text == "Next."
    return raised


# As anywhere in Python, the signal can land between making a coroutine and awaiting it.
@pytest.mark.filterwarnings("ignore:coroutine '(act|ScriptedClient.send)' was never awaited")
@pytest.mark.parametrize("streamed", [False, True])
def test_it_passes_bare_and_the_next_turn_works(streamed):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        lines = next(n for n in itertools.count(1) if not trio.run(interrupt_at, n, streamed))
    finally:
        signal.signal(signal.SIGINT, previous)
    gc.collect()
    assert lines > 300


async def test_users_code_can_be_interrupted_while_it_blocks():
    protected = {}

    def note(name):
        protected[name] = trio.lowlevel.currently_ki_protected()
        return True

    class Client(ScriptedClient):
        async def send(self, request, emit):
            note("send")
            return await super().send(request, emit)

    async def look():
        note("tool")

    async def approve(call):
        return note("approve")

    client = Client(Say(Call("look")), "Fine.")
    loop = BareLoop(client, tools=[look], approve=approve, on_event=lambda _: note("on_event"))
    await loop.turn("Go")
    assert protected == dict.fromkeys(["send", "approve", "tool", "on_event"], False)

"""A real SIGINT before each line of bareloop that a turn runs."""

import gc
import signal
import sys

import pytest
import trio

from bareloop import BareLoop, TextDelta, TurnEnded, tool
from bareloop.testing import Call, Say, ScriptedClient


@tool
async def act():
    return "done"


async def interrupt_at(place, streamed):
    """Whether the turn came to that place. With None, it gives all the places that it came to."""
    places, seen, raised = {}, [], False
    client = ScriptedClient(Say("Look", Call("act"), Call("act")), default="Fine.")
    loop = BareLoop(client, tools=[act], on_event=seen.append)

    def trace(frame, event, _):
        if place is None:
            module = frame.f_globals.get("__name__", "")
            if not module.startswith(("bareloop.", "contextlib")) or ".testing" in module:
                return None
        elif frame.f_code is not place[0]:
            return None
        if event == "line":
            places[frame.f_code, frame.f_lineno] = None
            if place in places:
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

    assert raised == (place in places)
    assert sum(isinstance(event, TurnEnded) for event in seen) == bool(seen)
    shown = "".join(event.text for event in seen if isinstance(event, TextDelta))
    assert "".join(m.text for m in loop.history if m.role == "assistant") == shown
    loop.client = ScriptedClient("Next.")  # It is strict, so this checks the history.
    assert (await loop.turn("And now?")).text == "Next."
    return raised if place else places


# As anywhere in Python, the signal can land between making a coroutine and awaiting it.
@pytest.mark.filterwarnings("ignore:coroutine '(act|ScriptedClient.send)' was never awaited")
@pytest.mark.parametrize("streamed", [False, True])
def test_it_passes_bare_and_the_next_turn_works(streamed):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        trio.run(interrupt_at, None, streamed)  # Only a first turn imports and fills caches.
        places = trio.run(interrupt_at, None, streamed)
        lines = sum(trio.run(interrupt_at, place, streamed) for place in places)
    finally:
        signal.signal(signal.SIGINT, previous)
    gc.collect()
    assert lines > 0.9 * len(places) > 300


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

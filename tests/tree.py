"""A tree of agents with one of everything that must survive: a retry, waits, and state.

    root ─┬─ note (state) ─ nap (sleeps to a deadline)
          ├─ sibling ─ mail
          └─ child ─ grandchild ─ pay (waits for an approval)

Its models go by what they are sent, so they need no memory and suit any number of processes.
"""

import json
import os
from datetime import timedelta
from pathlib import Path

import attrs
import trio

from bareloop import BareLoop, SlidingWindow, State, Suspend, ToolContext, Usage, agent_tool, tool
from bareloop.testing import Call, Say, ScriptedClient

PROMPT = "Settle the invoice."
ANSWER = "Got: 1 | Got: mailed | Got: Got: paid 5 | woke"
EFFECTS = ["mail", "nap", "pay 5"]
#: The replies of the turn: two from each of the four agents.
REPLIES = 8
USAGE = Usage(90 * REPLIES, REPLIES)


@attrs.define
class Todo:
    items: list[str] = attrs.Factory(list)


class Ledger:
    """The world outside, in a file that processes can share. It notes effects and requests."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def add(self, kind, key, what):
        line = json.dumps([kind, key, what]) + "\n"
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        os.write(descriptor, line.encode())
        os.close(descriptor)

    def entries(self, kind):
        lines = map(json.loads, self.path.read_text().splitlines())
        return [(key, what) for each, key, what in lines if each == kind]

    def effects(self):
        """What was done, once for each key, as a service with idempotency keys would have it."""
        return sorted(dict(self.entries("effect")).values())


def make_loop(journal, add, *, nap=timedelta(hours=2), **options):
    """The root. `add(kind, key, what)` is told of each effect and request, as `Ledger.add` is."""

    def model(name, *calls):
        def reply(request):
            last = request.messages[-1]
            if last.role == "user" and last.text.startswith("Chat"):
                return Say("Let us talk at length. " * 40, usage=Usage(500, 200))
            add("request", last.turn_id, f"{name} after {last.role}")
            said = " | ".join(result.text for result in last.tool_results)
            return Say(*(calls if last.role == "user" else [f"Got: {said}"]), usage=Usage(90, 1))

        return ScriptedClient(default=reply)

    def agent(name, call, its_tool):
        def make():
            return BareLoop(model(name, call), tools=[its_tool])

        return agent_tool(make, name=name, description="")

    async def act(context, what):
        await trio.lowlevel.checkpoint()
        add("effect", context.key, what)
        await trio.lowlevel.checkpoint()

    @tool(on_crash="retry")
    async def pay(amount: int, context: ToolContext) -> str:
        await act(context, f"pay {amount}")
        return f"paid {amount}"

    @tool(on_crash="retry")
    async def mail(context: ToolContext) -> str:
        await act(context, "mail")
        return "mailed"

    @tool(on_crash="retry", name="nap")
    async def sleep(context: ToolContext):
        if context.wake:
            return context.wake.note
        await act(context, "nap")
        return Suspend(note="woke", until=nap)

    @tool(on_crash="retry", name="note")
    async def remember(item: str, todo: State[Todo]) -> int:
        todo.items.append(item)
        return len(todo.items)

    async def approve(call):
        return call.name != "pay" or Suspend("Pay?")

    grandchild = agent("grandchild", Call("pay", {"amount": 5}), pay)
    child = agent("child", Call("grandchild", {"prompt": "Pay."}), grandchild)
    root = model(
        "root",
        Call("note", {"item": "invoice"}),
        Call("sibling", {"prompt": "Mail."}),
        Call("child", {"prompt": "Pay."}),
        Call("nap"),
    )
    tools = [remember, agent("sibling", Call("mail"), mail), child, sleep]
    return BareLoop(root, tools=tools, approve=approve, journal=journal, **options)


def compactor():
    """After two turns that begin with "Chat", it compacts in the turn of `PROMPT`."""
    return SlidingWindow(context_window=600)

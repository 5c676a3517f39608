"""A process for test_random.py. It runs turns, and carries out the orders on its stdin."""

import json
import os
import sys
from datetime import UTC, datetime, timedelta

import trio

from bareloop import (
    BareLoop,
    LoopError,
    Suspend,
    ToolContext,
    agent_tool,
    open_runner,
    open_store,
    tool,
)
from bareloop.testing import Call, Say, ScriptedClient

PLANS = {
    "chat": [],
    "pay": [Call("pay"), Call("pay")],
    "refund": [Call("refund"), Call("pay"), Call("refund")],
    "nap": [Call("nap"), Call("pay")],
    "delegate": [Call("helper", {"prompt": "refund"}), Call("pay")],
}


def write(ledger, *entry):
    """One write to a file opened for appending, so the ledger has one order for all processes."""
    with open(ledger, "ab", buffering=0) as file:
        file.write(json.dumps(entry).encode() + b"\n")


def reply(request):
    """Steering leaves no plan, and so gets a plain answer."""
    last = request.messages[-1]
    calls = PLANS.get(last.text.split()[0], []) if last.role == "user" else []
    # Each id is new, so the ledger can tell the calls apart.
    calls = [Call(each.name, each.arguments, os.urandom(6).hex()) for each in calls]
    return Say("One ", "moment.", *calls, gap=0.003)


async def serve(location, ledger):
    async def act(context):
        entry = context.session_id, context.metadata["turn"], context.call.name, context.call.id
        write(ledger, "effect", *entry)
        await trio.sleep(0.01)
        return "done"

    @tool
    async def pay(context: ToolContext) -> str:
        """Pay."""
        return await act(context)

    @tool
    async def refund(context: ToolContext) -> str:
        """Refund, if approved."""
        return await act(context)

    @tool
    async def nap(context: ToolContext) -> str | Suspend:
        """Act after a while."""
        return await act(context) if context.wake else Suspend(until=timedelta(seconds=0.05))

    async def approve(call):
        return call.name != "refund" or Suspend()

    def make_loop(journal):
        client = ScriptedClient(default=reply)
        helper = agent_tool(
            lambda: BareLoop(client, tools=[pay, refund]), name="helper", description="Help."
        )
        return BareLoop(client, journal=journal, tools=[pay, refund, nap, helper], approve=approve)

    async def obey(number, action, chat, subject, more):
        try:
            match action:
                case "submit":
                    if "at" in more:
                        more["at"] = datetime.fromtimestamp(more["at"], UTC)
                    await runner.submit(chat, turn_id=subject, metadata={"turn": subject}, **more)
                    result = True
                case "resolve":
                    result = (await runner.resolve(chat, subject, more)).is_new
                case "cancel":
                    result = await runner.find(chat, subject).cancel()
                case "steer":
                    result = await runner.find(chat, subject).steer(more)
                case "fork":
                    result = await store.fork(chat, subject) is None
        except LoopError as error:
            write(ledger, "refused", number, type(error).__name__, str(error))
        else:
            write(ledger, "done", number, result)

    async with (
        open_store(location) as store,
        open_runner(store, make_loop) as runner,
        trio.open_nursery() as nursery,
    ):
        print("ready", flush=True)
        while line := await trio.to_thread.run_sync(sys.stdin.readline):
            nursery.start_soon(obey, *json.loads(line))


if __name__ == "__main__":
    trio.run(serve, *sys.argv[1:])

"""An on-call agent for many tenants, which can be killed at any moment and left alone for weeks.

    python examples/on_call.py run                        # The worker. Leave it running.
    python examples/on_call.py alert acme A-1 "db is slow"
    python examples/on_call.py inbox
    python examples/on_call.py approve acme WAIT_ID

An alert wakes a tenant's conversation. The agent notes it, has one agent read the logs and another
restart the service if you approve, and then sleeps until it is time to check. A scripted model
stands in unless BARELOOP_MODEL names one.
"""

import contextlib
import os
import sys
from datetime import timedelta

import attrs
import trio

import bareloop
from bareloop import BareLoop, State, Suspend, ToolContext, tool
from bareloop.testing import Call, Say, ScriptedClient

TOKENS_PER_TENANT = int(os.environ.get("ON_CALL_TOKENS", 1_000_000))
CHECK_AFTER = timedelta(seconds=float(os.environ.get("ON_CALL_CHECK_AFTER", 10)))


@attrs.define
class Todo:
    items: list[str] = attrs.Factory(list)


@tool(on_crash="retry")
async def track(item: str, done: bool, todo: State[Todo]) -> list[str]:
    """Put an item on the to-do list, or take it off. Gives the list."""
    todo.items = [each for each in todo.items if each != item] + [item] * (not done)
    return todo.items


@tool(on_crash="retry")
async def read_logs(service: str) -> str:
    """The latest errors of a service."""
    return f"{service}: too many connections"


@tool  # It declares no retry, so it never runs twice.
async def restart(service: str, context: ToolContext) -> str:
    """Restart a service."""
    print(f"restarting {service} for {context.metadata['alert']}", flush=True)
    return "Restarted."


@tool(on_crash="retry")
async def check_later(service: str, context: ToolContext) -> str | Suspend:
    """Wait a while, and then see whether a service is healthy."""
    return f"{service} is healthy." if context.wake else Suspend(until=CHECK_AFTER)


async def approve(call: bareloop.ToolCall) -> bool | Suspend:
    return call.name != "restart" or Suspend("Restart it?", until=timedelta(hours=8))


@attrs.define
class SpendingCap(bareloop.Plugin):
    store: bareloop.Store
    session_id: str

    async def model(self, request: bareloop.Request, ask: bareloop.Ask) -> bareloop.Reply:
        tenant = self.session_id.partition("/")[0]
        spent = [each.usage for each in await self.store.list(prefix=f"{tenant}/") if each.usage]
        if sum(each.input_tokens + each.output_tokens for each in spent) >= TOKENS_PER_TENANT:
            raise bareloop.LimitExceeded(f"{tenant} has reached its cap", limit="tokens")
        return await ask(request)


def scripted(request: bareloop.Request) -> Call | Say:
    """What a model might do: each of these steps in turn, and then report."""
    start = max(at for at, each in enumerate(request.messages) if each.role == "user")
    prompt, db = request.messages[start].text, {"service": "db"}
    steps = [
        Call("track", {"item": prompt, "done": False}),
        *(Call(name, {"prompt": prompt}) for name in ("logs", "fixer")),
        Call("check_later", db),
        Call("track", {"item": prompt, "done": True}),
    ]
    if len(request.tools) == 1:  # It is one of the inner agents.
        steps = [Call(request.tools[0].name, db)]
    done = (len(request.messages) - start) // 2
    return steps[done] if done < len(steps) else Say(f"Handled: {prompt}")


async def run(store: bareloop.Store) -> None:
    model = os.environ.get("BARELOOP_MODEL")
    stand_in = contextlib.nullcontext(ScriptedClient(default=scripted))
    async with bareloop.open_client(model) if model else stand_in as client:

        def helper(name: str, does: bareloop.Tool) -> bareloop.Tool:
            return bareloop.agent_tool(
                lambda: BareLoop(client, system="Do it, and report briefly.", tools=[does]),
                name=name,
                description=f"Ask an agent that can use {does.name}.",
                inherit=True,  # So that it is under the spending cap too.
            )

        def make_loop(journal: bareloop.Journal) -> BareLoop:
            return BareLoop(
                client,
                journal=journal,
                system="You are on call. Track each alert, find its cause, mend it and check.",
                tools=[track, check_later, helper("logs", read_logs), helper("fixer", restart)],
                approve=approve,
                plugins=[SpendingCap(store, journal.session_id)],
                compactor=bareloop.Summarizer(context_window=50_000, pin=[Todo]) if model else None,
            )

        async with bareloop.open_runner(store, make_loop, retry_for=timedelta(hours=6)):
            print("on call", flush=True)
            await trio.sleep_forever()


async def main(*command: str) -> None:
    async with (
        bareloop.open_store("on_call.db") as store,
        bareloop.open_runner(store, None) as desk,
    ):
        match command:
            case ["run"]:
                await run(store)
            case ["alert", tenant, alert, text]:
                facts = {"alert": alert}
                await desk.submit(f"{tenant}/ops", text, turn_id=alert, metadata=facts, behind=True)
            case ["inbox"]:
                for each in await store.list(waiting=True):
                    for call in (await store.read(each.session_id)).pending:
                        print(each.session_id.partition("/")[0], call.id, call.question, call.name)
            case ["approve" | "deny" as verdict, tenant, wait_id]:
                await desk.resolve(f"{tenant}/ops", wait_id, verdict == "approve", by="operator")
            case _:
                print(__doc__)


if __name__ == "__main__":
    try:
        trio.run(main, *sys.argv[1:])
    except bareloop.LoopError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        pass

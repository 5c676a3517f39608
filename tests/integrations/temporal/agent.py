"""What the workers, and the runner in this process, run. Words in an id switch on oddities."""

import contextlib
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import trio

from bareloop import (
    BareLoop,
    Message,
    Plugin,
    Source,
    Suspend,
    TextDelta,
    ToolContext,
    TurnEnded,
    agent_tool,
    open_client,
    tool,
)
from tests.integrations.temporal import tree_agent


def folder():
    return Path(os.environ["AGENT_FOLDER"])


def note(session_id, what):
    with (folder() / f"{session_id}.notes").open("a") as file:
        print(what, file=file)


def is_released(session_id):
    return (folder() / f"{session_id}.released").exists()


async def hold(session_id):
    while not is_released(session_id):  # noqa: ASYNC110 (another process ends it)
        await trio.sleep(0.02)


@tool
async def charge(context: ToolContext, wait: bool = False) -> str:
    """Take a payment."""
    note(context.session_id, "charge")
    if wait:
        await hold(context.session_id)
    return "charged"


@tool
async def refund(context: ToolContext, amount: int) -> str:
    """Pay back, if someone approves."""
    note(context.session_id, f"refund:{amount}")
    context.report("Refunding")
    return "refunded"


@tool
async def sleep(
    context: ToolContext,
    seconds: float | None = None,
    question: str | None = None,
    wait: bool = False,
) -> str | Suspend:
    """Wait for an answer, or for some time."""
    if context.wake is not None:
        return f"woke to {context.wake.answer!r} for {context.metadata.get('tenant')}"
    note(context.session_id, context.wait_id)
    if wait:
        await hold(context.session_id)
    return Suspend(question, until=None if seconds is None else timedelta(seconds=seconds))


async def approve(call):
    if call.id == "urgent":
        return Suspend(until=timedelta(seconds=2))
    return Suspend() if call.name == "refund" else True


@tool
def stubborn(context: ToolContext) -> str:
    """Work in a thread, which no cancel can stop."""
    note(context.session_id, "stubborn")
    while not is_released(context.session_id):
        time.sleep(0.02)
    return "done"


@tool
async def crash() -> str:
    """End the process."""
    os._exit(70)


class Buggy(Plugin):
    async def model(self, request, ask):
        raise KeyError("no such tenant")


class Forgetful:
    """Leaves neither a prompt nor a turn id."""

    context_window = 100_000

    async def compact(self, messages, budget, ask):
        return [Message("user", "Summary.", source=Source.SUMMARY)]


@contextlib.asynccontextmanager
async def factory():
    url = os.environ["AGENT_MODEL_URL"]
    async with open_client("openai-chat:model", base_url=url, api_key="dummy") as client:

        async def make_loop(journal):
            name = journal.session_id
            if name.startswith("tree_"):
                return tree_agent.make_loop(journal, folder())

            def on_event(event):
                if "unreported" in name and isinstance(event, TurnEnded):
                    os.kill(os.getpid(), signal.SIGKILL)
                if name.startswith("timed") and isinstance(event, TextDelta):
                    note(name, time.monotonic())

            if "slow_to_make" in name:
                note(name, "making")
                await hold(name)
            if ("flaky" in name and not is_released(name)) or (
                folder() / f"{name}.failing"
            ).exists():
                note(name, "failed")
                raise ConnectionError("the settings service is down")
            system = f"{os.getpid()} {name!a}"
            helper = agent_tool(
                lambda: BareLoop(client, system=system, tools=[refund, sleep]),
                name="helper",
                description="Ask a helper.",
            )
            extra = [sleep, helper] * ("sleepy" in name) + [crash] * ("poison" in name)
            return BareLoop(
                client,
                journal=None if "no_journal" in name else journal,
                system=system,
                tools=[charge, stubborn, refund, *extra],
                approve=approve,
                compactor=Forgetful() if "compacted" in name else None,
                on_event=on_event,
                plugins=[Buggy()] if "buggy" in name else [],
            )

        yield make_loop

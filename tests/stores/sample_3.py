"""Format 3: what version_3.db holds. version_3.sql has the same tables for PostgreSQL.

Those files must never be written again. Beside `CONVERSATIONS`, they hold "on call", which a runner
left with `make_loop`: a state, an inner agent that waits for approval, a tool that sleeps, a timer
that is due, and one that is not.
"""

from datetime import UTC, datetime
from pathlib import Path

import attrs

from bareloop import (
    AgentRecord,
    AnswerRefused,
    ApiError,
    AttemptFailed,
    BareLoop,
    CallFinished,
    CallResolved,
    CallStarted,
    CallSuspended,
    Deny,
    File,
    Forked,
    Message,
    MessageAdded,
    SetupChanged,
    Snapshot,
    State,
    StateChanged,
    Suspend,
    ToolCall,
    ToolContext,
    ToolResult,
    TurnConfigured,
    Usage,
    UsageSpent,
    WaitEnded,
    agent_tool,
    tool,
)
from bareloop.conversation.records import EarlierState, OpenCall, TurnAccount
from bareloop.testing import Call, Say, ScriptedClient
from tests.stores import sample_2

SAMPLE = Path(__file__).with_name("version_3.db")

PAST, FUTURE = datetime(2020, 1, 2, 3, 4, 5, 6, UTC), datetime(2200, 1, 1, tzinfo=UTC)
PROMPT = Message("user", ["é" * 1000, File(b"%PDF-" + bytes(range(256)) * 4)], turn_id="t1")
HELPER, SLEEP, PAY = ToolCall("a", "helper"), ToolCall("b", "sleep"), ToolCall("a", "pay")
REPLY = Message("assistant", [HELPER, SLEEP], turn_id="t1", usage=Usage(7, 3))
RESULTS = ToolResult("a", "Paid."), ToolResult("b", "Awake.")
KEPT = (PROMPT, REPLY, Message("tool", RESULTS, turn_id="t1"))
INNER = Message("user", "Pay.", turn_id="i1"), Message("assistant", [PAY], turn_id="i1")
OPTIONS = TurnConfigured(timeout=60.0, metadata={"user": "ann"}, guards=("Guard",))
STARTS = CallStarted("a", key="k1", retry=True), CallStarted("b", key="k2")
SLEEPS = CallSuspended(SLEEP, wait_id="w1", note={"job": 1}, until=FUTURE)
STATES = {"states": {"Todo": {"items": ["x"]}}, "earlier_states": (EarlierState(1, "Todo", None),)}

RECORDS = [
    MessageAdded(PROMPT, at=PAST),
    OPTIONS,
    SetupChanged({"model": "m", "system": None, "tools": []}),
    AttemptFailed(ApiError("overloaded", kind="server", status=529), Usage(1)),
    AnswerRefused(Message("assistant", "No."), Message("user", "Try again.", source="loop")),
    UsageSpent(Usage(2)),
    MessageAdded(REPLY),
    *STARTS,
    *(AgentRecord("a", MessageAdded(message)) for message in INNER),
    StateChanged("Todo", {"items": ["x"]}),
    SLEEPS,
    Snapshot(
        "checkpoint",
        KEPT[:2],
        waited={"w1": False},
        setup={"model": ("0123456789abcdef", 3)},
        turn=TurnAccount("t1", OPTIONS, rounds=2, usage=Usage(10, 3), counted_to=PAST),
        calls=(
            OpenCall(HELPER, HELPER, STARTS[0], STARTS[0]),
            OpenCall(SLEEP, SLEEP, SLEEPS, STARTS[1], SLEEPS, sleeps=1),
        ),
        agents={"a": Snapshot("checkpoint", INNER, calls=(OpenCall(PAY, PAY),))},
        **STATES,
    ),
    AgentRecord("a", CallSuspended(PAY, wait_id="w2", question="Pay?")),
    AgentRecord("a", CallResolved(PAY, by="ann")),
    WaitEnded("b", "w1", Deny("Not now."), by="bob"),
    Forked(),
    *map(CallFinished, RESULTS),
    MessageAdded(Message("user", "Never mind.", turn_id="t2")),
    Snapshot("compacted", KEPT, sizes=(4, 3, 900, 800), **STATES),
    Snapshot("rewound", KEPT, before="t2", **STATES),  # Stored as counts.
]

CONVERSATIONS = {**sample_2.CONVERSATIONS, "tree": RECORDS}


@attrs.define
class Todo:
    items: list[str] = attrs.Factory(list)


@tool
async def remember(item: str, todo: State[Todo]) -> None:
    todo.items.append(item)


@tool
async def sleep(context: ToolContext):
    if context.wake is None:
        return Suspend(note="job 7", until=FUTURE)
    return f"{context.wake.note}: {context.wake.answer}"


@tool
async def pay() -> str:
    return "Paid."


def make_loop(journal):
    async def approve(call):
        return Suspend(question="Pay?") if call.name == "pay" else True

    def reply(request):
        last = request.messages[-1]
        if last.text == "Begin.":
            calls = {"remember": {"item": "x"}, "helper": {"prompt": "Pay."}, "sleep": {}}
            return Say(*(Call(name, arguments) for name, arguments in calls.items()))
        if last.text == "Pay.":
            return Call("pay", {})
        return last.text or " ".join(result.text for result in last.tool_results[-2:])

    def make_helper():
        return BareLoop(ScriptedClient(default=reply), tools=[pay])

    tools = [remember, sleep, agent_tool(make_helper, name="helper", description="Helps.")]
    return BareLoop(ScriptedClient(default=reply), tools=tools, approve=approve, journal=journal)

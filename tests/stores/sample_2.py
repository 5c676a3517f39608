"""Format 2: what version_2.db holds. version_2.sql has the same tables for PostgreSQL.

Those files must never be written again.
"""

from pathlib import Path

from bareloop import (
    ApiError,
    CallFinished,
    CallResolved,
    CallStarted,
    CallSuspended,
    Citation,
    File,
    Message,
    MessageAdded,
    Snapshot,
    Text,
    ToolCall,
    ToolResult,
    TurnCancelled,
    TurnClosed,
    TurnResumed,
    Usage,
)
from tests.stores import sample

SAMPLE = Path(__file__).with_name("version_2.db")

NOTES = File("Refunds take 3 days. é".encode(), "notes.txt")
PDF = File(url="https://example.com/terms.pdf")
USAGE = Usage(10, 5, 4, 3, True, 2)
CITED = Text(
    "Three days.",
    citations=[
        Citation(start=0, end=10, document=0, quote="3 days"),
        Citation(url="https://example.com/", title="Terms"),
    ],
)
FIRST = (
    Message("user", ["How long?", NOTES, PDF], turn_id="t1"),
    Message("assistant", [CITED], turn_id="t1", stop_reason="end_turn", usage=USAGE, model="m"),
    Message("user", "And then?", turn_id="t2"),
    Message("assistant", "Then", partial=True, turn_id="t2", stop_reason="cancelled"),
)
DONE, DENIED, APPROVED, PENDING, HELD = (ToolCall(name, "refund") for name in "abcde")
EDITED = ToolCall("c", "refund", '{"amount": 5}')

RECORDS = [
    *map(MessageAdded, FIRST),
    TurnClosed("t2", "cancelled", TurnCancelled("enough"), Usage(1, complete=False)),
    MessageAdded(Message("user", "Never mind.", turn_id="t3")),
    Snapshot("rewound", FIRST, before="t3"),  # Stored as a count.
    MessageAdded(Message("user", "Nor this.", turn_id="t4")),
    Snapshot("compacted", (sample.SUMMARY,)),
    Snapshot("rewound", FIRST, before="t4"),
    MessageAdded(Message("user", "Refund them.", turn_id="t5")),
    TurnClosed("t5", "error", ApiError("overloaded", kind="server", status=529)),
    TurnResumed("t6"),
    MessageAdded(Message("assistant", [DONE, DENIED, APPROVED, PENDING, HELD], turn_id="t6")),
    CallStarted("a"),
    CallFinished(ToolResult("a", ["Refunded.", NOTES])),
    CallSuspended(DENIED),
    CallSuspended(APPROVED),
    CallSuspended(PENDING),
    TurnClosed("t6", "suspended"),
    CallResolved(DENIED, ToolResult("b", "No.", "denied")),
    CallResolved(EDITED),
]

CONVERSATIONS = {**sample.CONVERSATIONS, "waiting": RECORDS}
METADATA = {"title": "Refunds, é", "tags": [1, None]}
SUBMISSIONS = {"t5": ({"prompt": "Refund them."}, {"text": ""}), "t7": ({"prompt": "é"}, None)}

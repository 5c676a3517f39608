"""Format 1: what version_1.db holds. version_1.sql has the same tables for PostgreSQL.

Those files must never be written again.
"""

from pathlib import Path

from bareloop import (
    CallFinished,
    CallStarted,
    Image,
    Message,
    MessageAdded,
    Opaque,
    Reasoning,
    Snapshot,
    SteerQueued,
    Text,
    ToolCall,
    ToolResult,
)

SAMPLE = Path(__file__).with_name("version_1.db")

GIF = Image(b"GIF89a\x01\0\x01\0\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;")
STEER = Message("user", "in Celsius", source="steer", turn_id="t1")
REPLY = Message(
    "assistant",
    [
        Reasoning("", native={"signature": "c2ln"}),
        Text("Looking…", native={"citations": [1, None]}),
        Opaque({"type": "server_tool_use"}),
        ToolCall("a", "weather", '{"city": "Lima"}', native={"id": "fc_1"}),
        ToolCall("b", "weather"),
        ToolCall("c", "weather"),
    ],
    origin="sample",
    turn_id="t1",
    stop_reason="tool_call",
)
SUMMARY = Message("user", "They asked about the weather.", source="summary")
EARLIER = (
    Message("assistant", [ToolCall("z", "weather")]),
    Message("tool", [ToolResult("z", "Denied.", "denied")]),
)

RECORDS = [
    Snapshot("seeded", (Message("user", "Hello"),)),
    MessageAdded(Message("assistant", "Hel", partial=True, stop_reason="cancelled")),
    Snapshot("rewound", ()),
    MessageAdded(Message("user", ["Where? 🌧", GIF, Image(url="https://example.com/a.png")])),
    SteerQueued(STEER),
    Snapshot("compacted", (SUMMARY, *EARLIER), (STEER,)),
    MessageAdded(REPLY),
    CallStarted("a"),
    CallStarted("b"),
    CallFinished(ToolResult("a", ["17 C", GIF])),
]

# A second conversation: an id that is escaped, each enum member, and a rewind stored as a count.
ODD_ID = "é 日本 😀 \\ \0 \ud800"
OUTCOMES = ["ok", "error", "denied", "not_started", "interrupted"]
REASONS = ["end_turn", "tool_call", "max_tokens", "stop_sequence", "refusal", "content_filter"]
REASONS += ["pause", "other", "cancelled", "stopped", "limit", "error"]
KEPT = (
    Message("user", "Again, as JSON.", source="loop"),
    Message("assistant", [ToolCall(each, "weather") for each in OUTCOMES]),
    Message("tool", [ToolResult(each, "…", each) for each in OUTCOMES]),
    Message("assistant", [Image(GIF.data, native={"signature": "c2ln"})], origin="sample"),
    *(Message("assistant", "…", stop_reason=each) for each in REASONS),
)
ODD_RECORDS = [Snapshot("seeded", KEPT), MessageAdded(STEER), Snapshot("rewound", KEPT)]

CONVERSATIONS = {"sample": RECORDS, ODD_ID: ODD_RECORDS}

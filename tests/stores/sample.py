"""What version_1.db holds. That file was written once, and must never be written again."""

from bareloop import Image, Message, Opaque, Reasoning, Snapshot, Text, ToolCall, ToolResult
from bareloop.records import CallFinished, CallStarted, MessageAdded, SteerQueued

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

"""An LLM agent loop on trio that cancels cleanly and survives broken streams."""

import logging

from bareloop.clients.failover import Failover
from bareloop.clients.limits import ReplyLimits
from bareloop.clients.opening import open_client
from bareloop.compaction.compactors import SlidingWindow, Summarizer
from bareloop.compaction.estimate import estimate_tokens
from bareloop.errors import (
    ApiError,
    ApiErrorKind,
    ConfigError,
    LimitExceeded,
    LimitKind,
    LoopError,
    Phase,
    SessionError,
    SessionErrorKind,
    TurnCancelled,
)
from bareloop.events import (
    AttemptDiscarded,
    Compacted,
    Event,
    MessageCompleted,
    ReasoningDelta,
    Steered,
    TextDelta,
    ToolCallDelta,
    ToolCallStarted,
    ToolFinished,
    ToolStarted,
    TurnEnded,
    TurnStarted,
)
from bareloop.history import Prompt
from bareloop.loop.core import BareLoop
from bareloop.loop.limits import Limits
from bareloop.loop.nested import agent_tool
from bareloop.loop.session import Session
from bareloop.loop.turn import EventStream, Turn
from bareloop.messages import (
    Image,
    Message,
    Opaque,
    Outcome,
    Reasoning,
    Role,
    Source,
    StopReason,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from bareloop.output import TurnOutput
from bareloop.protocols import (
    ApiClient,
    Ask,
    Compactor,
    Delta,
    Emit,
    Journal,
    Progress,
    Reply,
    Request,
    Round,
    RoundHandler,
    ToolSpec,
)
from bareloop.records import CallFinished, CallStarted, MessageAdded, Record, Snapshot, SteerQueued
from bareloop.serial import from_dict, to_dict
from bareloop.stores.opening import open_store
from bareloop.stores.store import Conversation, Store
from bareloop.streaming.handler import StreamHandler
from bareloop.tools.context import Approve, Deny, ToolContext
from bareloop.tools.definition import Tool, tool

__all__ = [
    "ApiClient",
    "ApiError",
    "ApiErrorKind",
    "Approve",
    "Ask",
    "AttemptDiscarded",
    "BareLoop",
    "CallFinished",
    "CallStarted",
    "Compacted",
    "Compactor",
    "ConfigError",
    "Conversation",
    "Delta",
    "Deny",
    "Emit",
    "Event",
    "EventStream",
    "Failover",
    "Image",
    "Journal",
    "LimitExceeded",
    "LimitKind",
    "Limits",
    "LoopError",
    "Message",
    "MessageAdded",
    "MessageCompleted",
    "Opaque",
    "Outcome",
    "Phase",
    "Progress",
    "Prompt",
    "Reasoning",
    "ReasoningDelta",
    "Record",
    "Reply",
    "ReplyLimits",
    "Request",
    "Role",
    "Round",
    "RoundHandler",
    "Session",
    "SessionError",
    "SessionErrorKind",
    "SlidingWindow",
    "Snapshot",
    "Source",
    "SteerQueued",
    "Steered",
    "StopReason",
    "Store",
    "StreamHandler",
    "Summarizer",
    "Text",
    "TextDelta",
    "Tool",
    "ToolCall",
    "ToolCallDelta",
    "ToolCallStarted",
    "ToolContext",
    "ToolFinished",
    "ToolResult",
    "ToolSpec",
    "ToolStarted",
    "Turn",
    "TurnCancelled",
    "TurnEnded",
    "TurnOutput",
    "TurnStarted",
    "Usage",
    "agent_tool",
    "estimate_tokens",
    "from_dict",
    "open_client",
    "open_store",
    "to_dict",
    "tool",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())

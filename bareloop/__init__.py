"""An LLM agent loop on trio that cancels cleanly and survives broken streams."""

import importlib
from typing import TYPE_CHECKING

from bareloop.clients.limits import ReplyLimits
from bareloop.clients.models import ModelProfile, profile_of
from bareloop.clients.opening import ModelClient, open_client
from bareloop.compaction.estimate import estimate_tokens
from bareloop.conversation.history import Status
from bareloop.conversation.messages import (
    Citation,
    File,
    Image,
    Message,
    Opaque,
    Outcome,
    Part,
    Reasoning,
    Role,
    Source,
    StopReason,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from bareloop.conversation.records import (
    AgentRecord,
    AnswerRefused,
    AttemptFailed,
    CallFinished,
    CallResolved,
    CallStarted,
    CallSuspended,
    Forked,
    MessageAdded,
    Record,
    SetupChanged,
    Snapshot,
    StateChanged,
    SteerQueued,
    TurnClosed,
    TurnConfigured,
    TurnResumed,
    UsageSpent,
    WaitEnded,
)
from bareloop.conversation.rules import Prompt
from bareloop.conversation.waits import Deny, PendingCall, Suspend, Wake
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
    AgentEvent,
    AttemptDiscarded,
    Cited,
    Compacted,
    Event,
    MessageCompleted,
    ReasoningDelta,
    ServerToolFinished,
    ServerToolStarted,
    Steered,
    TextDelta,
    ToolCallDelta,
    ToolCallStarted,
    ToolFinished,
    ToolProgress,
    ToolStarted,
    ToolSuspended,
    TurnEnded,
    TurnStarted,
)
from bareloop.loop.control import TurnControl
from bareloop.loop.core import BareLoop
from bareloop.loop.limits import Limits
from bareloop.loop.session import Session
from bareloop.loop.turn import EventStream, Turn
from bareloop.output import TurnOutput
from bareloop.plugins import Plugin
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
from bareloop.streaming.handler import StreamHandler
from bareloop.tools.context import Approve, Decision, ToolContext
from bareloop.tools.definition import Tool, tool
from bareloop.tools.state import Provided, State

# Many programs use none of these, so each is imported when it is first asked for.
if TYPE_CHECKING:
    from bareloop.agents import agent_tool
    from bareloop.clients.failover import Failover
    from bareloop.compaction.compactors import SlidingWindow, Summarizer
    from bareloop.recall import Recall
    from bareloop.runner.core import QueuedTurn, Runner
    from bareloop.runner.local import open_runner
    from bareloop.runner.turns import SubmittedTurn
    from bareloop.serial import from_dict, to_dict
    from bareloop.stores.catalog import Conversation
    from bareloop.stores.opening import open_store
    from bareloop.stores.reader import Transcript
    from bareloop.stores.store import Store
else:
    _ON_DEMAND = {
        "agent_tool": "agents",
        "Failover": "clients.failover",
        "SlidingWindow": "compaction.compactors",
        "Summarizer": "compaction.compactors",
        "Recall": "recall",
        "QueuedTurn": "runner.core",
        "Runner": "runner.core",
        "open_runner": "runner.local",
        "SubmittedTurn": "runner.turns",
        "from_dict": "serial",
        "to_dict": "serial",
        "open_store": "stores.opening",
        "Conversation": "stores.catalog",
        "Store": "stores.store",
        "Transcript": "stores.reader",
    }

    def __getattr__(name):
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_ON_DEMAND[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__():
        return sorted({*globals(), *_ON_DEMAND})


__all__ = [
    "AgentEvent",
    "AgentRecord",
    "AnswerRefused",
    "ApiClient",
    "ApiError",
    "ApiErrorKind",
    "Approve",
    "Ask",
    "AttemptDiscarded",
    "AttemptFailed",
    "BareLoop",
    "CallFinished",
    "CallResolved",
    "CallStarted",
    "CallSuspended",
    "Citation",
    "Cited",
    "Compacted",
    "Compactor",
    "ConfigError",
    "Conversation",
    "Decision",
    "Delta",
    "Deny",
    "Emit",
    "Event",
    "EventStream",
    "Failover",
    "File",
    "Forked",
    "Image",
    "Journal",
    "LimitExceeded",
    "LimitKind",
    "Limits",
    "LoopError",
    "Message",
    "MessageAdded",
    "MessageCompleted",
    "ModelClient",
    "ModelProfile",
    "Opaque",
    "Outcome",
    "Part",
    "PendingCall",
    "Phase",
    "Plugin",
    "Progress",
    "Prompt",
    "Provided",
    "QueuedTurn",
    "Reasoning",
    "ReasoningDelta",
    "Recall",
    "Record",
    "Reply",
    "ReplyLimits",
    "Request",
    "Role",
    "Round",
    "RoundHandler",
    "Runner",
    "ServerToolFinished",
    "ServerToolStarted",
    "Session",
    "SessionError",
    "SessionErrorKind",
    "SetupChanged",
    "SlidingWindow",
    "Snapshot",
    "Source",
    "State",
    "StateChanged",
    "Status",
    "SteerQueued",
    "Steered",
    "StopReason",
    "Store",
    "StreamHandler",
    "SubmittedTurn",
    "Summarizer",
    "Suspend",
    "Text",
    "TextDelta",
    "Tool",
    "ToolCall",
    "ToolCallDelta",
    "ToolCallStarted",
    "ToolContext",
    "ToolFinished",
    "ToolProgress",
    "ToolResult",
    "ToolSpec",
    "ToolStarted",
    "ToolSuspended",
    "Transcript",
    "Turn",
    "TurnCancelled",
    "TurnClosed",
    "TurnConfigured",
    "TurnControl",
    "TurnEnded",
    "TurnOutput",
    "TurnResumed",
    "TurnStarted",
    "Usage",
    "UsageSpent",
    "WaitEnded",
    "Wake",
    "agent_tool",
    "estimate_tokens",
    "from_dict",
    "open_client",
    "open_runner",
    "open_store",
    "profile_of",
    "to_dict",
    "tool",
]

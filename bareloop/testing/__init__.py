"""Test an agent without a provider: scripted replies, broken streams, and cancels everywhere."""

from bareloop.testing.client import ScriptedClient
from bareloop.testing.script import ScriptError
from bareloop.testing.steps import (
    Call,
    Cut,
    Pings,
    Raw,
    Reset,
    Say,
    Stall,
    Status,
    Step,
    StreamError,
)

__all__ = [
    "Call",
    "Cut",
    "Pings",
    "Raw",
    "Reset",
    "Say",
    "ScriptError",
    "ScriptedClient",
    "Stall",
    "Status",
    "Step",
    "StreamError",
]

"""Test an agent without a provider: scripted replies, broken streams, and cancels everywhere."""

from bareloop.testing.client import ScriptedClient
from bareloop.testing.dialects.base import Received
from bareloop.testing.script import ScriptError
from bareloop.testing.server import FaultServer, fault_server_in_thread, open_fault_server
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
from bareloop.testing.sweep.runs import BrokenPromise, SweepReport, cancel_sweep

__all__ = [
    "BrokenPromise",
    "Call",
    "Cut",
    "FaultServer",
    "Pings",
    "Raw",
    "Received",
    "Reset",
    "Say",
    "ScriptError",
    "ScriptedClient",
    "Stall",
    "Status",
    "Step",
    "StreamError",
    "SweepReport",
    "cancel_sweep",
    "fault_server_in_thread",
    "open_fault_server",
]

"""Test an agent without a provider: scripted replies, broken streams, cancels and crashes."""

from bareloop.testing.client import ScriptedClient
from bareloop.testing.dialects.base import Received
from bareloop.testing.replaying import ReplayMismatch, replay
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
from bareloop.testing.sweep.cancels import SweepReport, cancel_sweep
from bareloop.testing.sweep.common import BrokenPromise
from bareloop.testing.sweep.crashes import CrashReport, crash_sweep

__all__ = [
    "BrokenPromise",
    "Call",
    "CrashReport",
    "Cut",
    "FaultServer",
    "Pings",
    "Raw",
    "Received",
    "ReplayMismatch",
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
    "crash_sweep",
    "fault_server_in_thread",
    "open_fault_server",
    "replay",
]

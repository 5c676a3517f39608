"""bareloop for asyncio and sync programs, over one background trio thread."""

from bareloop.integrations.bridge.aio import AsyncEvents, AsyncSession, Bridge, open_bridge
from bareloop.integrations.bridge.placement import on_asyncio, on_trio
from bareloop.integrations.bridge.sync import SyncBridge, SyncEvents, SyncSession, open_sync_bridge

__all__ = [
    "AsyncEvents",
    "AsyncSession",
    "Bridge",
    "SyncBridge",
    "SyncEvents",
    "SyncSession",
    "on_asyncio",
    "on_trio",
    "open_bridge",
    "open_sync_bridge",
]

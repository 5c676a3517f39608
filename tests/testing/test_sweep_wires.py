"""The five promises hold over real sockets, on every wire."""

import os
from contextlib import asynccontextmanager

import pytest

from bareloop import BareLoop
from bareloop.testing import Call, cancel_sweep, open_fault_server
from tests.testing.agent import HANDLER, WAYS, WIRES, add, script, weather

# A run costs a server and several connections, so by default the tests share out the checkpoints.
STRIDE = 1 if os.environ.get("FULL_SWEEP") else 10


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("wire", WIRES)
async def test_sweep(wire, way):
    @asynccontextmanager
    async def scenario():
        steps = script(Call("add", {"a": 1, "b": 2}))
        async with open_fault_server(*steps) as server, server.client(wire) as client:
            yield BareLoop(client, tools=[weather, add], stream_handler=HANDLER)

    first = 1 + (2 * WAYS.index(way) + WIRES.index(wire)) % STRIDE
    checkpoints = range(first, 9999, STRIDE)
    report = await cancel_sweep(scenario, "Weather?", ways=[way], checkpoints=checkpoints)
    assert len(report.cancels[way]) > 75 / STRIDE

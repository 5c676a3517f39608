import asyncio
import functools
import inspect
import threading
import time
from contextlib import asynccontextmanager

import trio

from bareloop import Message, Reply, TextDelta
from bareloop.integrations.bridge import open_bridge


def with_bridge(test):
    """Run an async test on asyncio, with a bridge as its first argument."""

    async def main(**fixtures):
        async with asyncio.timeout(60), open_bridge() as bridge:
            await test(bridge, **fixtures)

    def run(**fixtures):
        asyncio.run(main(**fixtures))

    # pytest reads the fixtures from the signature, which should not have `bridge`.
    run.__signature__ = inspect.signature(functools.partial(test, None))
    return run


async def until(condition):
    while not condition():  # noqa: ASYNC110 (another thread changes it)
        await asyncio.sleep(0.002)


def block_until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return value


def bridge_threads():
    return [thread for thread in threading.enumerate() if thread.name == "bareloop bridge"]


def outcomes(session):
    return [result.outcome for message in session.history for result in message.tool_results]


@asynccontextmanager
async def resource(name, log, closing_error=None):
    """Like a real one, it has a nursery, so one task must enter and leave it."""
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.sleep_forever)
        log.append(f"open {name}")
        failure = None
        try:
            yield name
        except Exception as error:
            failure = error
        finally:
            log.append(f"close {name}" + (f" after {failure}" if failure else ""))
            nursery.cancel_scope.cancel()
    if failure or closing_error:
        raise failure or closing_error


class Flood:
    """A client with a backlog: unlike a scripted one, it never pauses between deltas."""

    def __init__(self, count):
        self.pieces = [f"{number} " for number in range(count)]
        self.sent = 0

    async def send(self, request, emit):
        for piece in self.pieces:
            await emit(TextDelta(piece))
            self.sent += 1
        return Reply(Message("assistant", "".join(self.pieces)))

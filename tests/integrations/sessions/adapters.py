"""The asyncio and sync sessions, called from their own kind of thread, for tests on trio."""

import asyncio
import functools
import threading
from contextlib import asynccontextmanager, contextmanager

import trio

from bareloop.integrations.bridge import open_bridge, open_sync_bridge


class Adapter:
    """`run` takes a function of the wrapped kind, and blocks until it has its result."""

    def __init__(self, inner, run, names):
        self._inner, self._run, self._names = inner, run, names

    @property
    def session_id(self):  # From Python 3.12, a protocol check does not see __getattr__.
        return self._inner.session_id

    def __getattr__(self, name):
        return getattr(self._inner, name)

    async def _call(self, target, name, *args, **options):
        function = functools.partial(getattr(target, self._names.get(name, name)), *args, **options)
        with trio.CancelScope(shield=True):
            return await trio.to_thread.run_sync(self._run, function)

    async def turn(self, prompt, **options):
        return await self._call(self._inner, "turn", prompt, **options)

    async def interrupt(self):
        await self._call(self._inner, "interrupt")

    @asynccontextmanager
    async def turn_stream(self, prompt, **options):
        manager = self._inner.turn_stream(prompt, **options)
        events = await self._call(manager, "__aenter__")
        try:
            yield Adapter(events, self._run, self._names)
        except BaseException as error:
            if not await self._call(manager, "__aexit__", type(error), error, None):
                raise
        else:
            await self._call(manager, "__aexit__", None, None, None)

    async def collect(self):
        return await self._call(self._inner, "collect")

    def __aiter__(self):
        return self

    async def __anext__(self):
        return await self._call(self._inner, "__anext__")


@contextmanager
def through_sync_bridge(session):
    def run(function):
        try:
            return function()
        except StopIteration:
            raise StopAsyncIteration from None

    names = {"__aenter__": "__enter__", "__aexit__": "__exit__", "__anext__": "__next__"}
    with open_sync_bridge() as bridge:
        yield Adapter(bridge.wrap(session), run, names)


@contextmanager
def through_asyncio_bridge(session):
    def run(function):
        async def call():
            return await function()

        return asyncio.run_coroutine_threadsafe(call(), loop).result()

    loop, manager = asyncio.new_event_loop(), open_bridge()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield Adapter(run(manager.__aenter__).wrap(session), run, {})
    finally:
        run(lambda: manager.__aexit__(None, None, None))
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()

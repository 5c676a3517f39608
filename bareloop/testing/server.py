"""A strict provider on loopback sockets, which breaks its replies as a script tells it to."""

import concurrent.futures
import contextlib
import contextvars
import json
import ssl
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import Any, TypedDict, Unpack

import h11
import trio
from attrs import evolve

from bareloop import ApiClient
from bareloop.adapters import open_plain_nursery, require_number, require_trio
from bareloop.testing.connection import ResponsePlan, ServerConnection, plan_reply
from bareloop.testing.dialects.anthropic import AnthropicDialect
from bareloop.testing.dialects.base import Dialect, Received
from bareloop.testing.dialects.chat import ChatDialect
from bareloop.testing.dialects.gemini import GeminiDialect
from bareloop.testing.dialects.responses import ResponsesDialect
from bareloop.testing.rules import check_history, check_unicode, not_json, require
from bareloop.testing.script import Script, ScriptError, count_tokens, is_probe, resolve
from bareloop.testing.steps import Pings, Raw, Reset, Say, Stall, Status, Step

#: The servers opened around the running code, for the sweep to watch.
open_servers = contextvars.ContextVar[tuple["FaultServer", ...]]("open_servers", default=())


class ServerOptions(TypedDict, total=False):
    #: The step for every request after the script is spent.
    default: Step | None
    #: The most bytes of a body that go into one write.
    split: int | None
    #: A server-side context with a certificate for 127.0.0.1.
    tls: ssl.SSLContext | None
    #: A request with more tokens gets the vendor's overflow error, and takes no step.
    context_window: int | None
    #: False lets invalid requests through.
    strict: bool


class FaultServer:
    """Speaks all four wires, told apart by path. It may be used from any thread or trio run.

    `requests` lists each `Received`, and `violations` says why requests were refused with a 400.
    `url` and `port` are its address. `connections_made` and `open_connections` are counts.
    """

    def __init__(self, port: int, script: Script, options: ServerOptions) -> None:
        self.port = port
        self.url = f"{'https' if options.get('tls') else 'http'}://127.0.0.1:{port}"
        self.requests: list[Received] = []
        #: Why requests were refused: a broken rule, or a spent script.
        self.violations: list[str] = []
        self.connections_made = 0
        self.open_connections = 0
        self._script = script
        self._options = options
        self._dialects = ChatDialect(), ResponsesDialect(), AnthropicDialect(), GeminiDialect()
        self._answering = self._stalled = 0
        self._watchers: list[Callable[[], None]] = []

    def add(self, *steps: Step) -> None:
        """Extend the script."""
        self._script.add(steps)

    def base_url(self, wire: str = "openai-chat") -> str:
        """The address to give a client of this wire or provider."""
        if wire.startswith("vertex"):
            return f"{self.url}/v1/projects/test/locations/global"
        if wire in ("bedrock", "bedrock-mantle", "foundry"):
            return f"{self.url}/anthropic"
        return self.url if wire in ("anthropic", "gemini") else f"{self.url}/v1"

    def client(
        self, wire: str = "openai-chat", **options: Any
    ) -> AbstractAsyncContextManager[ApiClient]:
        """`open_client` for this server. `wire` may also be a provider, or "provider:model"."""
        from bareloop import open_client

        wire, _, model = wire.partition(":")
        model = model or ("gemini-3-test" if wire in ("gemini", "vertex") else "test-model")
        options = {"base_url": self.base_url(wire), "api_key": "test-key", **options}
        return open_client(f"{wire}:{model}", **options)

    async def wait_for_requests(self, count: int) -> None:
        """Until `requests` has `count` entries."""
        await self._wait(lambda: len(self.requests) >= count)

    async def wait_until_stalled(self, count: int = 1) -> None:
        """Until `count` replies are in a `Stall` or in `Pings`, with all before it sent."""
        await self._wait(lambda: self._stalled >= count)

    async def wait_until_idle(self) -> None:
        """Until every reply has ended, or its client has hung up."""
        await self._wait(lambda: not self._answering)

    async def wait_until_closed(self) -> None:
        """Until no connection is open, not even one that is kept alive."""
        await self._wait(lambda: not self.open_connections)

    async def _wait(self, condition: Callable[[], bool]) -> None:
        token, met = trio.lowlevel.current_trio_token(), trio.Event()

        def watch() -> None:
            if condition():
                with contextlib.suppress(trio.RunFinishedError):
                    token.run_sync_soon(met.set)

        self._watchers.append(watch)
        try:
            watch()
            await met.wait()
        finally:
            self._watchers.remove(watch)

    def _changed(self) -> None:
        for watch in self._watchers.copy():
            watch()

    @contextmanager
    def _counting(self, counter: str) -> Iterator[None]:
        vars(self)[counter] += 1
        self._changed()
        try:
            yield
        finally:
            vars(self)[counter] -= 1
            self._changed()

    async def accept(self, listener: trio.SocketListener, nursery: trio.Nursery) -> None:
        while True:
            nursery.start_soon(self._serve, await listener.accept())

    async def _serve(self, tcp: trio.SocketStream) -> None:
        connection = ServerConnection(tcp, self._options.get("tls"), self._options.get("split"))
        self.connections_made += 1
        with self._counting("open_connections"), contextlib.closing(connection):
            async with open_plain_nursery() as nursery:
                nursery.start_soon(self._converse, connection)
                await connection.read_until_closed()
                nursery.cancel_scope.cancel()

    async def _converse(self, connection: ServerConnection) -> None:
        gone = trio.BrokenResourceError, trio.ClosedResourceError, h11.RemoteProtocolError
        with contextlib.suppress(*gone), contextlib.closing(connection):
            while True:
                request = await connection.next_request()
                with self._counting("_answering"):
                    await self._play(await self._plan(request), connection)
                if not connection.reuse():
                    return

    async def _plan(self, request: Received) -> ResponsePlan:
        path = request.path.partition("?")[0]
        found = next((each for each in self._dialects if path.endswith(each.endings)), None)
        request, problem = _read(request, found)
        dialect = found or self._dialects[0]
        self.requests.append(request)
        self._changed()
        tokens = count_tokens(request.messages, request.system)
        window = self._options.get("context_window")
        step: Step
        try:
            require(
                not problem or (request.model and self._options.get("strict") is False), problem
            )
            if window and tokens > window and not is_probe(request.messages):
                step = Status(400, body=dialect.overflow(tokens, window))
            else:
                step = self._script.take(request.messages)
        except ScriptError as error:
            self.violations.append(f"{request.wire or request.path}: {error}")
            status = 400 if found else 404
            step = Status(status, body=dialect.error(status, str(error)))

        step = await resolve(step, request)
        if isinstance(step, BaseException):
            raise ScriptError(f"a server cannot raise {step!r}; use Status or StreamError")
        if isinstance(step, Raw) and step.status == 200:
            dialect.saw(step.body)
        if not isinstance(step, Say):
            return plan_reply(step, request, dialect, len(self.requests))
        # The port keeps the ids of two servers apart, when a conversation moves between them.
        prefix = dialect.id_prefix and f"{dialect.id_prefix}_{self.port}_"
        speech = self._script.complete(step, tokens, prefix)
        if step.then is None:
            dialect.remember(speech, request)
        return plan_reply(speech, request, dialect, len(self.requests))

    async def _play(self, plan: ResponsePlan, connection: ServerConnection) -> None:
        await trio.sleep(plan.delay)
        if plan.status is not None:
            await connection.start(plan.status, plan.headers)
        for data, gap in plan.writes:
            await connection.write(data)
            if gap:
                await trio.sleep(gap)
        match plan.then:
            case Reset():
                connection.reset()
            case Stall():
                with self._counting("_stalled"):
                    await trio.sleep_forever()
            case Pings(every):
                with self._counting("_stalled"):
                    while True:
                        await connection.write(plan.ping)
                        await trio.sleep(every)
            case _:
                await connection.end()


def _read(request: Received, dialect: Dialect | None) -> tuple[Received, str]:
    """As much of a request as makes sense, and the first rule that it breaks, if any."""
    if dialect is None:
        return request, "no wire has this path"
    request = evolve(request, wire=dialect.name)
    try:
        request = evolve(request, json=json.loads(request.body.decode(), parse_constant=not_json))
        model, stream = dialect.target(request.path, request.json)
        request = evolve(request, model=model, stream=stream)
        check_unicode(json.dumps(request.json, ensure_ascii=False))
        request = dialect.read(request)
        check_history(request.messages)
        dialect.require_reasoning(request)
    except ScriptError as error:
        return request, str(error)
    except UnicodeError:
        return request, "some text is not valid Unicode"
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        return request, f"the request does not have this wire's shape: {error!r}"
    return request, ""


@asynccontextmanager
async def open_fault_server(
    *steps: Step, **options: Unpack[ServerOptions]
) -> AsyncIterator[FaultServer]:
    """Serve one step for each request, on a free port of 127.0.0.1, while the block lasts.

    `default` and `context_window` are as for `ScriptedClient`. `split` is the most bytes of a body
    in one write. `tls` is a server-side context with a certificate for 127.0.0.1, whose CA the
    client needs as `verify`. `strict=False` lets requests through that break a provider's rule.
    """
    require_trio()
    if unknown := options.keys() - ServerOptions.__annotations__.keys():
        raise TypeError(f"open_fault_server() has no option {unknown.pop()!r}")
    for name in ("split", "context_window"):
        require_number(name, options.get(name), least=1, whole=True, optional=True)
    script = Script(steps, options.get("default"))
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    server = FaultServer(listener.socket.getsockname()[1], script, options)
    open_servers.set((*open_servers.get(), server))
    try:
        async with listener, open_plain_nursery() as nursery:
            nursery.start_soon(server.accept, listener, nursery, name="fault server")
            yield server
            nursery.cancel_scope.cancel()
    finally:
        open_servers.set(tuple(each for each in open_servers.get() if each is not server))


@contextmanager
def fault_server_in_thread(*steps: Step, **options: Unpack[ServerOptions]) -> Iterator[FaultServer]:
    """`open_fault_server` for sync and asyncio tests, and for those on the mock clock."""
    started: concurrent.futures.Future[tuple[FaultServer, trio.lowlevel.TrioToken]]
    started = concurrent.futures.Future()
    stop = trio.Event()
    errors: list[BaseException] = []

    async def serve() -> None:
        async with open_fault_server(*steps, **options) as server:
            started.set_result((server, trio.lowlevel.current_trio_token()))
            await stop.wait()

    def run() -> None:
        try:
            trio.run(serve)
        except BaseException as error:
            (errors.append if started.done() else started.set_exception)(error)

    thread = threading.Thread(target=run, name="fault server", daemon=True)
    thread.start()
    server, token = started.result()
    try:
        yield server
    finally:
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(stop.set)
        thread.join()
        if errors:  # It is the likely cause of whatever went wrong in the block.
            raise errors[0]

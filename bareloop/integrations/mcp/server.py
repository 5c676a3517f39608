"""One MCP server, which is connected to again whenever a call finds its connection gone.

Each connection lives in a shielded task of its own. So the SDK's task groups never wrap the
caller's code or its exceptions, and a cancel cannot cut a shutdown short. A connection that is
lost stays open until the calls that are still on it have ended.

A connection tries the newest protocol, then the older handshake, and then the older SSE transport.
"""

import dataclasses
import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import trio
from mcp import Client, ConnectionClosedError, SessionNotFoundError, types
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from bareloop import SessionError
from bareloop.integrations.mcp.config import ServerConfig
from bareloop.integrations.mcp.links import HttpLink, StdioLink, refusals
from bareloop.integrations.mcp.listing import Listing
from bareloop.integrations.mcp.results import mend_result
from bareloop.secrets import get_logger
from bareloop.support import open_plain_nursery

logger = get_logger()

CallResult = types.CallToolResult | types.InputRequiredResult

CLOSE_TIMEOUT = 5.0
_PROBE_INTERVAL = 2.0
_LISTEN_INTERVAL = 30.0

# Without a handler, the SDK prints tracebacks for faults that are reported here as errors.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class McpServer:
    """Makes calls, and tells `on_change` whenever its `listing` may have changed."""

    def __init__(self, config: ServerConfig, nursery: trio.Nursery, start_timeout: float) -> None:
        self.config = config
        self.listing = Listing()
        self.instructions = ""
        self.on_change: Callable[[], object] = lambda: None
        self._nursery = nursery
        self._start_timeout = start_timeout
        self._connections: list[_McpConnection] = []
        self._closed = False

    async def connect(self) -> "_McpConnection":
        if self._closed:
            advice = "use its tools inside the open_mcp block"
            raise self.config.error(f"{self.config.label} is closed; {advice}")
        if not self._connections or self._connections[-1].lost:
            for old in self._connections:
                old.close_if_spent()
            self._connections = [each for each in self._connections if each.calls]
            self._connections.append(_McpConnection(self.config, self._adopt))
            self._nursery.start_soon(self._connections[-1].run, self._start_timeout)
        connection = self._connections[-1]
        await connection.settled.wait()
        if connection.client is None:
            raise connection.failure("did not start", connection.problem, connection.link.status)
        self.instructions = (connection.client.instructions or "").strip()
        return connection

    def _adopt(self, listing: Listing) -> None:
        self.listing = listing
        self.on_change()

    async def call(self, name: str, arguments: dict[str, Any], **options: Any) -> CallResult:
        """`options` are those of the SDK's `call_tool`. This raises only `SessionError`."""
        for last_try in False, True:
            connection = await self.connect()
            statuses: list[int] = []
            token = refusals.set(statuses)
            try:
                return await connection.call(name, arguments, options)
            except Exception as exc:
                problem = _describe(exc)
                # Only when the server had forgotten the session is it certain that nothing ran.
                if last_try or not isinstance(exc, SessionNotFoundError):
                    break
            finally:
                refusals.reset(token)
        status = statuses[0] if statuses else None
        if status in (401, 403):
            connection.link.lost = True  # The next connection picks up a login made meanwhile.
            raise connection.failure("refused the call", problem, status)
        if connection.link.lost:
            raise connection.failure(
                "was lost, and the next call starts it afresh", problem, status
            )
        with_status = f" with the HTTP status {status}" if status else ""
        raise self.config.error(f"the call failed{with_status}: {problem}")

    def close(self) -> None:
        self._closed = True
        for connection in self._connections:
            connection.close()


class _McpConnection:
    """One process or HTTP session. `run` is its task, and holds the SDK's client until `close`."""

    def __init__(self, config: ServerConfig, on_listing: Callable[[Listing], object]) -> None:
        self.link = _link(config)
        #: Set once there is a `client`, or a `problem`.
        self.settled = trio.Event()
        self.client: Client | None = None
        self.problem = "it was closed"
        self.calls = 0
        self._listing = Listing()
        self._on_listing = on_listing
        self._tools_changed = trio.Event()
        self._tools_read = trio.Event()
        self._tools_read.set()
        self._config = config
        self._scope = trio.CancelScope(shield=True)
        self._closing = trio.Event()
        self._greeted = False

    @property
    def lost(self) -> bool:
        return self.settled.is_set() and self.link.lost

    async def run(self, start_timeout: float) -> None:
        self._scope.deadline = trio.current_time() + start_timeout
        try:
            with self._scope:
                await self._hold_somehow()
            if not self._closing.is_set():
                self.problem = f"it was not ready after {start_timeout:g} s (start_timeout)"
        except Exception as exc:
            self.problem = _describe(exc)
        finally:
            self.link.lost = True
            self.settled.set()

    async def _hold_somehow(self) -> None:
        try:
            return await self._hold("auto")
        except Exception:
            if self._greeted:
                raise
        try:  # Some servers die of the request that asks which protocol they speak.
            self.link = _link(self._config)
            return await self._hold("legacy")
        except Exception:
            is_refused = self._config.transport == "http" and self.link.status in (400, 404, 405)
            if self._greeted or not is_refused:
                raise
        self.link = HttpLink(self._config, sse=True)
        await self._hold("legacy")

    async def _hold(self, mode: str) -> None:
        async with (
            Client(
                self.link.open(),
                mode=mode,
                middleware=[self._listing.screen, mend_result, _no_questions, self._repeat_probe],
                message_handler=self._notice,
                elicitation_callback=_decline,
                # A result that misses its own schema is still the result of a call that ran.
                validate_tool_results=False,
            ) as client,
            open_plain_nursery() as nursery,
        ):
            self._greeted = True
            await self._listing.read(client)
            self._on_listing(self._listing)
            self._scope.deadline = math.inf
            self.link.mark_started()
            self.client = client
            self.settled.set()
            nursery.start_soon(self._follow_tools, client)
            nursery.start_soon(self._listen, client)
            await self._closing.wait()
            nursery.cancel_scope.cancel()

    async def _notice(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._note_change()

    def _note_change(self) -> None:
        self._tools_changed.set()
        if self._tools_read.is_set():
            self._tools_read = trio.Event()

    async def _listen(self, client: Client) -> None:
        """In the newest protocol, a server tells of changes only on a stream that we open."""
        tools = client.server_capabilities.tools
        while tools and tools.list_changed and client.protocol_version in MODERN_PROTOCOL_VERSIONS:
            with suppress(Exception):
                async with client.listen(tools_list_changed=True) as changes:
                    self._note_change()  # One may have been missed.
                    async for _ in changes:
                        self._note_change()
            await trio.sleep(_LISTEN_INTERVAL)

    async def _follow_tools(self, client: Client) -> None:
        while True:
            await self._tools_changed.wait()
            self._tools_changed = trio.Event()
            try:
                with trio.fail_after(_LISTEN_INTERVAL):
                    await self._listing.read(client)
            except Exception as exc:
                why = self._config.scrub(_describe(exc))
                logger.info("%s keeps its earlier tools: %s", self._config.label, why)
            else:
                self._on_listing(self._listing)
            if not self._tools_changed.is_set():
                self._tools_read.set()
            await trio.sleep(0.1)  # A server might announce a change each time that it is read.

    async def _repeat_probe(self, message: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
        """A server that the probe has crashed may exit only once it has read another line."""
        if message.method != "server/discover" or self._config.transport != "stdio":
            return await call_next(message)

        async def repeat() -> None:
            await trio.sleep(_PROBE_INTERVAL)
            while True:
                with trio.move_on_after(_PROBE_INTERVAL):
                    with suppress(Exception):  # Only the first one's outcome counts.
                        await call_next(message)
                    return

        async with open_plain_nursery() as nursery:
            nursery.start_soon(repeat)
            answer = await call_next(message)
            nursery.cancel_scope.cancel()
        return answer

    async def call(self, name: str, arguments: dict[str, Any], options: Any) -> CallResult:
        assert self.client is not None
        self.calls += 1
        try:
            result: CallResult = await self.client.session.call_tool(
                name, arguments, allow_input_required=True, **options
            )
            if not self._tools_read.is_set():
                # The call may have added tools, which the model expects in the next round.
                with trio.move_on_after(_PROBE_INTERVAL, shield=True):
                    await self._tools_read.wait()
            return result
        except (ConnectionClosedError, SessionNotFoundError):
            self.link.lost = True
            raise
        finally:
            self.calls -= 1
            self.close_if_spent()

    def close_if_spent(self) -> None:
        if self.link.lost and not self.calls:
            self.close()

    def close(self) -> None:
        self._closing.set()
        if self.client is None:
            self._scope.cancel()
        else:
            self._scope.deadline = min(self._scope.deadline, trio.current_time() + CLOSE_TIMEOUT)

    def failure(self, what: str, problem: str, status: int | None) -> SessionError:
        why = self.link.explain(problem, status)
        return self._config.error(f"{self._config.label} {what}: {why}", self.link.exit_code)


def _link(config: ServerConfig) -> StdioLink | HttpLink:
    if config.transport == "stdio":
        return StdioLink(config)
    return HttpLink(config, sse=config.transport == "sse")


async def _no_questions(message: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
    """In the older protocol a question holds its call open, so we do not offer to take any."""
    if message.method == "initialize":
        message = dataclasses.replace(message, params={**message.params, "capabilities": {}})
    return await call_next(message)


async def _decline(context: object, params: object) -> types.ElicitResult:
    """The SDK offers to take questions only if it has a callback. `questions.py` takes them."""
    return types.ElicitResult(action="decline")


def _describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        error = error.__cause__
    return str(error) or type(error).__name__

"""One MCP server, connected again whenever it is needed and gone.

Each connection lives in a shielded task of its own. So the SDK's task groups never wrap the
caller's code or its exceptions, and a cancel cannot cut a shutdown short.
"""

import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import trio
from mcp import Client, ConnectionClosedError, SessionNotFoundError, types

from bareloop import SessionError, SessionErrorKind
from bareloop.adapters import open_plain_nursery, shorten
from bareloop.integrations.mcp.config import ServerConfig
from bareloop.integrations.mcp.links import HttpLink, StdioLink
from bareloop.integrations.mcp.listing import Listing

CLOSE_TIMEOUT = 5.0
_PROBE_INTERVAL = 2.0

# Or the SDK prints tracebacks for faults that are reported here as errors.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class Server:
    def __init__(self, config: ServerConfig, nursery: trio.Nursery, start_timeout: float) -> None:
        self.config = config
        self.listing = Listing()
        self.instructions = ""
        self._nursery = nursery
        self._start_timeout = start_timeout
        self._connections: list[_Connection] = []
        self._closed = False

    async def connect(self) -> "_Connection":
        if self._closed:
            raise _error(f"{self.config.label} is closed; use its tools inside the open_mcp block")
        if not self._connections or self._connections[-1].lost:
            for old in self._connections:
                old.close_if_spent()
            self._connections = [each for each in self._connections if each.calls]
            self._connections.append(_Connection(self.config))
            self._nursery.start_soon(self._connections[-1].run, self._start_timeout)
        connection = self._connections[-1]
        await connection.settled.wait()
        if connection.client is None:
            raise connection.failure("did not start", connection.problem)
        self.listing = connection.listing
        self.instructions = (connection.client.instructions or "").strip()
        return connection

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """Raises only `SessionError`."""
        for last_try in False, True:
            connection = await self.connect()
            try:
                return await connection.call(name, arguments)
            except Exception as exc:
                problem = _describe(exc)
                # Only when the server had forgotten the session is it certain that nothing ran.
                if last_try or not isinstance(exc, SessionNotFoundError):
                    break
        if connection.link.lost:
            raise connection.failure("was lost, and the next call starts it afresh", problem)
        raise _error(self.config.scrub(f"the call failed: {problem}"))

    def close(self) -> None:
        self._closed = True
        for connection in self._connections:
            connection.close()


class _Connection:
    def __init__(self, config: ServerConfig) -> None:
        self.link = _link(config)
        #: Set once there is a `client`, or a `problem`.
        self.settled = trio.Event()
        self.client: Client | None = None
        self.problem = "it was closed"
        self.listing = Listing()
        self.calls = 0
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
                try:
                    await self._hold("auto")
                except Exception:
                    if self._greeted:
                        raise
                    # Some servers die of the request that asks which protocol they speak.
                    self.link = _link(self._config)
                    await self._hold("legacy")
            if not self._closing.is_set():
                self.problem = f"it was not ready after {start_timeout:g} s (start_timeout)"
        except Exception as exc:
            self.problem = _describe(exc)
        finally:
            self.link.lost = True
            self.settled.set()

    async def _hold(self, mode: str) -> None:
        async with Client(
            self.link.open(),
            mode=mode,
            middleware=[self.listing.screen, self._repeat_probe],
            # A result that misses its own schema is still the result of a call that ran.
            validate_tool_results=False,
        ) as client:
            self._greeted = True
            await self.listing.read(client)
            self._scope.deadline = math.inf
            self.link.mark_started()
            self.client = client
            self.settled.set()
            await self._closing.wait()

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

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        assert self.client is not None
        self.calls += 1
        try:
            return await self.client.call_tool(name, arguments)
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

    def failure(self, what: str, problem: str) -> SessionError:
        why = self.link.explain(self._config.scrub(problem))
        return _error(f"{self._config.label} {what}: {why}", self.link.exit_code)


def _link(config: ServerConfig) -> StdioLink | HttpLink:
    return StdioLink(config) if config.transport == "stdio" else HttpLink(config)


def _describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        error = error.__cause__
    return str(error) or type(error).__name__


def _error(message: str, exit_code: int | None = None) -> SessionError:
    return SessionError(shorten(message, 5000), kind=SessionErrorKind.PROCESS, exit_code=exit_code)

"""An outside agent's process: its lines in and out, and how its end is reported."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import trio

from bareloop import SessionError, SessionErrorKind
from bareloop.adapters import open_plain_nursery
from bareloop.adapters.processes import (
    URL_PASSWORD,
    Capture,
    Child,
    describe_exit,
    environment_without_secrets,
    is_secret_name,
    open_child,
)
from bareloop.integrations.acp import rpc
from bareloop.integrations.acp.rpc import Code, Peer, RpcError, RpcRequest

CANCELLED = {"outcome": {"outcome": "cancelled"}}
EOF_GRACE = 2.0
_EXIT_DELAY = 1.0  # A closed pipe mostly means that the process is exiting, so wait for that.
_SHOWN_CHARS = 2000
_SHORTEST_SECRET = 6


class RequestReceiver(Protocol):
    async def receive(self, request: RpcRequest, size: int) -> None:
        """An update or a permission request. No further line is read until this returns."""


class AgentProcess:
    """Runs the agent's command, and passes its requests to the turn that is running.

    However the process ends, `gone` is set, and `error()` then says why.
    """

    def __init__(self, command: Sequence[str], cwd: Path, env: Mapping[str, str]) -> None:
        self.peer = Peer()
        #: The running turn. Without one, updates are dropped and permission is refused.
        self.receiver: RequestReceiver | None = None
        #: Lets a turn see whether the agent is still writing.
        self.lines_read = 0
        self.gone = trio.Event()
        self._command, self._cwd, self._env = command, cwd, env
        self._secrets = [value for name, value in env.items() if is_secret_name(name)]
        self._secrets += [found for value in env.values() for found in URL_PASSWORD.findall(value)]
        # More than is shown, so that a secret is hidden before a cut can split it.
        self._log = Capture(tail=4 * _SHOWN_CHARS)
        # Shielded, since a turn that an outer scope cancels still has to tell the agent.
        self._scope = trio.CancelScope(shield=True)
        self._child: Child | None = None
        self._problem = ""

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        """Run the process until it ends or `stop` is called."""
        env = environment_without_secrets() | dict(self._env)
        try:
            with self._scope:
                async with (
                    open_child(
                        self._command, env=env, cwd=self._cwd, log=self._log, talk=True
                    ) as self._child,
                    open_plain_nursery() as nursery,
                ):
                    nursery.start_soon(self._write, self._child)
                    await self._read(self._child)
        except OSError as error:
            self._problem = f"could not be started ({error.strerror}); check that it is installed"
        finally:
            self.gone.set()

    def stop(self, problem: str, *, grace: float = 0) -> None:
        """`problem` completes "the agent ...". It gets `grace` seconds to exit by itself."""
        if not (self._scope.cancel_called or self.gone.is_set()):
            self._problem = problem
            if self._child is not None:
                self._child.eof_grace = grace
            self._scope.cancel()

    async def unless_gone(self, work: Callable[[], Awaitable[None]]) -> None:
        """Do the work, but cancel it if the process ends first."""

        @trio.lowlevel.enable_ki_protection
        async def watch() -> None:
            await self.gone.wait()
            nursery.cancel_scope.cancel()

        async with open_plain_nursery() as nursery:
            nursery.start_soon(watch)
            await work()
            nursery.cancel_scope.cancel()

    def error(self) -> SessionError:
        code = None if self._child is None else self._child.exit_code
        ended = "" if code is None else f"ended with {describe_exit(code)}"
        what = ", and ".join(filter(None, (self._problem, ended)))
        message = f"the ACP agent {Path(self._command[0]).name!r} {what}"
        if output := self.scrub(self._log.text).strip()[-_SHOWN_CHARS:]:
            message += f". Its last output:\n{output}"
        return SessionError(message, kind=SessionErrorKind.PROCESS, exit_code=code)

    def scrub(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[hidden]")
        return text

    @trio.lowlevel.enable_ki_protection
    async def _write(self, child: Child) -> None:
        try:
            await self.peer.write(child.send)
        except trio.BrokenResourceError:
            await trio.sleep(_EXIT_DELAY)
            if child.exit_code is None:  # Or else the reader ends it, after the last line.
                self.stop("closed its stdin")

    async def _read(self, child: Child) -> None:
        while True:
            try:
                line = await child.receive_line(rpc.MAX_LINE_BYTES)
            except ValueError:  # It may be the answer that a turn waits for, so it is not skipped.
                self.stop(f"wrote a line of over {rpc.MAX_LINE_BYTES:,} bytes")
                return
            if not line:
                break
            self.lines_read += 1
            await self._take(line)
            # Our answers must not pile up for an agent that does not read them.
            await self.peer.drain(down_to=2 * rpc.MAX_LINE_BYTES)
        with trio.move_on_after(_EXIT_DELAY):
            await child.wait()
        self.stop("closed its stdout" if child.exit_code is None else "")

    async def _take(self, line: bytes) -> None:
        try:
            request = self.peer.take(line)
        except RpcError:  # Launchers and banners write to stdout. It may explain a failure.
            self._log.add(line)
            return
        if request is None:
            return
        if request.method not in ("session/update", "session/request_permission"):
            request.answer(RpcError(Code.METHOD_NOT_FOUND, "this client does not support that"))
        elif self.receiver is None:
            request.answer(CANCELLED)
        else:
            await self.receiver.receive(request, len(line))

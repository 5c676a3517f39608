"""An outside agent, in a process of its own, as a `Session`."""

import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from inspect import iscoroutinefunction
from pathlib import Path
from typing import Any, Self

import trio

from bareloop import (
    Approve,
    ConfigError,
    Event,
    EventStream,
    File,
    Image,
    Prompt,
    SessionError,
    SessionErrorKind,
    StopReason,
    Text,
    Turn,
    TurnOutput,
)
from bareloop.adapters import (
    Protected,
    open_plain_nursery,
    require_number,
    require_trio,
    seconds,
    user_message,
)
from bareloop.integrations.acp.agent import EOF_GRACE, AgentProcess
from bareloop.integrations.acp.content import PROTOCOL_VERSION, fence, implementation, to_block
from bareloop.integrations.acp.exchange import AgentTurn, explain
from bareloop.integrations.acp.rpc import Code, Json, RpcError, as_object
from bareloop.integrations.acp.translate import SeenIds


def open_acp_agent(
    command: Sequence[str | os.PathLike[str]],
    *,
    cwd: str | os.PathLike[str] = ".",
    env: Mapping[str, str] | None = None,
    session_id: str | None = None,
    approve: Approve | None = None,
    on_event: Callable[[Event], object] | None = None,
    start_timeout: float | None = 60,
    cancel_timeout: float = 5,
) -> AbstractAsyncContextManager["AcpSession"]:
    """Start an agent that speaks ACP on its stdio, with a new session or that of `session_id`.

    It gets this process's environment without its secrets, plus `env`. Its permission requests go
    to `approve`, and are denied without one. It is stopped if it takes over `cancel_timeout`
    seconds to answer a cancel, and it never outlives the block.
    """
    require_number("start_timeout", start_timeout, least=0.001, optional=True)
    require_number("cancel_timeout", cancel_timeout, least=0.001)
    if not isinstance(session_id, str | None):
        raise ConfigError(f"session_id is a string or None, not a {type(session_id).__name__}")
    if not (approve is None or callable(approve)):
        raise ConfigError(f"approve should be an async function, not {type(approve).__name__}")
    if not (on_event is None or callable(on_event)) or iscoroutinefunction(on_event):
        raise ConfigError("on_event must be a sync function; to await, read turn_stream()")
    folder = _folder(cwd)
    agent = AgentProcess(_words(command), folder, _variables(env))
    session = AcpSession(agent, approve, on_event, cancel_timeout)
    return Protected(lambda: session.running(folder, session_id, seconds(start_timeout)))


class AcpSession:
    """A `Session` whose model, tools and history are an outside agent's. See `open_acp_agent`."""

    def __init__(
        self,
        agent: AgentProcess,
        approve: Approve | None,
        on_event: Callable[[Event], object] | None,
        cancel_timeout: float,
    ) -> None:
        self._agent = agent
        self._approve = approve
        self._on_event = on_event
        self._cancel_timeout = cancel_timeout
        self._session_id = ""
        self._closed = self._may_be_late = False
        self._prompt_capabilities: Json = {}
        self._running: AgentTurn | None = None
        self._seen = SeenIds()

    @property
    def session_id(self) -> str:
        """The agent's name for this session, with which it may be opened again."""
        return self._session_id

    @trio.lowlevel.enable_ki_protection
    async def turn(self, prompt: Prompt | None, *, timeout: float | None = None) -> TurnOutput[Any]:
        """Run a turn to its end."""
        exchange = self._begin(prompt, timeout)
        return await exchange.turn.run(exchange.play, self._settle)

    def turn_stream(
        self, prompt: Prompt | None, *, timeout: float | None = None
    ) -> AbstractAsyncContextManager[EventStream[Any]]:
        """Like `turn`, but in a child task whose events the block reads. Leaving it cancels."""

        def begin() -> AbstractAsyncContextManager[EventStream[Any]]:
            exchange = self._begin(prompt, timeout)
            return exchange.turn.stream(exchange.play, self._settle)

        return Protected(begin)

    def cancel(self, reason: str | None = None) -> bool:
        """Whether this call stopped a turn. Safe from any task, thread or signal handler."""
        running = self._running
        return running is not None and running.turn.cancel(reason)

    async def interrupt(self) -> None:
        """Cancel the running turn, if any, and wait until the agent has answered or is gone."""
        require_trio()
        if running := self._running:
            await running.turn.interrupt()
        else:
            await trio.lowlevel.checkpoint()

    def _begin(self, prompt: Prompt | None, timeout: float | None) -> AgentTurn:
        if self._closed:
            raise ConfigError("the agent was closed when its `async with` block ended")
        if prompt is None:
            raise ConfigError("ACP cannot go on with a turn; give a prompt, such as 'Go on.'")
        turn = Turn(timeout=timeout, on_event=self._on_event)
        message = user_message(prompt, turn.id)
        blocks = [self._block(p) for p in message.parts if isinstance(p, Text | Image | File)]
        if self._running is not None:
            problem = "a turn is already running; wait for it or interrupt() it"
            raise SessionError(problem, kind=SessionErrorKind.BUSY)
        self._running = AgentTurn(
            turn,
            self._agent,
            message,
            {"sessionId": self._session_id, "prompt": blocks},
            approve=self._approve,
            cancel_timeout=self._cancel_timeout,
            seen=self._seen,
            may_be_late=self._may_be_late,
        )
        return self._running

    def _block(self, part: Text | Image | File) -> Json:
        block = to_block(part)
        if block["type"] == "image" and self._prompt_capabilities.get("image") is not True:
            raise ConfigError("this agent takes no images; leave them out of the prompt")
        if (
            block["type"] == "resource"
            and self._prompt_capabilities.get("embeddedContext") is not True
        ):
            if "text" not in block["resource"]:
                raise ConfigError("this agent takes no PDF files; give it the text or a path")
            name = getattr(part, "name", None) or "document"
            return to_block(Text(f"\n[File {name}]\n{fence(block['resource']['text'])}\n"))
        return block

    async def _settle(self, reason: StopReason) -> None:
        assert self._running is not None
        try:
            await self._running.settle(reason)
        finally:
            self._may_be_late, self._running = self._running.may_be_late, None

    @asynccontextmanager
    async def running(
        self, cwd: Path, session_id: str | None, timeout: float
    ) -> AsyncIterator[Self]:
        require_trio()
        async with open_plain_nursery() as nursery:
            nursery.start_soon(self._agent.run, name="bareloop ACP agent")
            grace = 0.0
            try:
                await self._start(cwd, session_id, timeout)
                grace = EOF_GRACE
                yield self
            finally:
                self._closed = True
                try:
                    with trio.CancelScope(shield=True):
                        await self.interrupt()  # The turn may be another task's.
                finally:
                    self._agent.stop("was closed", grace=grace)

    async def _start(self, cwd: Path, session_id: str | None, timeout: float) -> None:
        agent = self._agent
        problem = f"did not start a session in {timeout:g} s; check that it speaks ACP on stdio"
        try:
            with trio.move_on_after(timeout):
                await agent.unless_gone(lambda: self._handshake(cwd, session_id))
        except RpcError as error:
            problem = f"gave no session ({explain(error, agent)})"
            if error.code == Code.AUTH_REQUIRED:
                problem += "; log in with its own command, or pass its key in env="
        if not self._session_id:
            agent.stop(problem)
            await agent.gone.wait()
            raise agent.error()

    async def _handshake(self, cwd: Path, session_id: str | None) -> None:
        call = self._agent.peer.call
        hello = {"protocolVersion": PROTOCOL_VERSION, "clientCapabilities": {}}
        result = await call("initialize", hello | {"clientInfo": implementation()})
        if (version := result.get("protocolVersion")) != PROTOCOL_VERSION:
            problem = f"it speaks ACP version {version!r}, and bareloop version {PROTOCOL_VERSION}"
            raise RpcError(Code.INVALID_REQUEST, problem)
        can = as_object(result.get("agentCapabilities"))
        self._prompt_capabilities = as_object(can.get("promptCapabilities"))
        params = {"cwd": str(cwd), "mcpServers": []}
        if session_id is None:
            session_id = (await call("session/new", params)).get("sessionId")
        elif isinstance(as_object(can.get("sessionCapabilities")).get("resume"), dict):
            await call("session/resume", params | {"sessionId": session_id})
        elif can.get("loadSession") is True:
            await call("session/load", params | {"sessionId": session_id})
        else:
            raise ConfigError("this agent cannot load sessions; leave out session_id")
        if not (isinstance(session_id, str) and session_id):
            raise RpcError(Code.INVALID_REQUEST, "there is no sessionId")
        self._session_id = session_id


def _words(command: object) -> list[str]:
    if isinstance(command, Sequence) and not isinstance(command, str | bytes) and command:
        words = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in command]
        if all(isinstance(word, str) and "\0" not in word for word in words):
            return words
    raise ConfigError('command is a list of strings, such as ["bareloop", "acp"]; no shell is used')


def _folder(cwd: str | os.PathLike[str]) -> Path:
    if not (isinstance(cwd, str | os.PathLike) and os.path.isdir(cwd)):
        raise ConfigError(f"cwd must be a folder that exists, not {cwd!r}")
    return Path(os.path.abspath(cwd))


def _variables(env: Mapping[str, str] | None) -> dict[str, str]:
    env = {} if env is None else env
    if isinstance(env, Mapping) and all(
        isinstance(name, str)
        and isinstance(value, str)
        and "=" not in name
        and "\0" not in name + value
        for name, value in env.items()
    ):
        return dict(env)
    raise ConfigError("env maps names to values, and both are strings without NUL characters")

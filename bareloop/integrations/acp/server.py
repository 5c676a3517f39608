"""The agent's side: requests from an editor, and the sessions that they open and close."""

import importlib.util
import os
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path

import trio

from bareloop import BareLoop, ConfigError, LoopError, Store
from bareloop.adapters import open_plain_nursery, require_trio
from bareloop.integrations.acp import rpc
from bareloop.integrations.acp.content import PROTOCOL_VERSION, implementation, to_meta
from bareloop.integrations.acp.editor_session import AcpContext, EditorSession
from bareloop.integrations.acp.rpc import Code, Json, Peer, RpcError, RpcRequest, as_list, as_object
from bareloop.integrations.acp.stdio import Lines, Stdio
from bareloop.integrations.mcp import McpTools, open_mcp
from bareloop.secrets import get_logger, hide_credentials

logger = get_logger()

FLUSH_DEADLINE = 2.0

MakeLoop = Callable[[AcpContext], BareLoop | AbstractAsyncContextManager[BareLoop]]


async def serve_acp(
    make_loop: MakeLoop,
    *,
    store: Store | None = None,
    stream: trio.abc.Stream | None = None,
    on_end: Callable[[], object] = lambda: None,
) -> None:
    """Serve one editor until it hangs up, with a new loop from `make_loop` for each session.

    `make_loop` may also give an async context manager of a loop, which lasts for the session.
    Without a `stream`, this takes stdin and stdout for good, and prints go to stderr from then on.
    With a `store`, sessions can be loaded again. The stream is closed at the end.
    `on_end` is called when serving is over, before the turns that still run are waited for.
    """
    require_trio()
    if not callable(make_loop):
        raise ConfigError("make_loop is a function that takes an AcpContext and gives a BareLoop")
    if not isinstance(store, Store | None):
        raise ConfigError("store should be the result of `async with open_store(...)`")
    await EditorServer(make_loop, store, on_end).serve(
        Stdio().stream() if stream is None else stream
    )


class EditorServer:
    """Reads one editor's requests. Each open session is a task, which holds its resources."""

    def __init__(
        self, make_loop: MakeLoop, store: Store | None, on_end: Callable[[], object]
    ) -> None:
        self._on_end = on_end
        self._make_loop = make_loop
        self._store = store
        self._peer = Peer()
        self._sessions: dict[str, EditorSession] = {}

    async def serve(self, stream: trio.abc.Stream) -> None:
        serving = trio.CancelScope()
        writing, flushing = trio.CancelScope(shield=True), trio.CancelScope(shield=True)

        async def write() -> None:
            try:
                with writing:
                    await self._peer.write(stream.send_all)
            except trio.BrokenResourceError:
                serving.cancel()
            finally:
                flushing.cancel()

        async def flush() -> None:
            with flushing:
                await self._peer.drain(down_to=0)
            writing.cancel()

        async with stream, open_plain_nursery() as background:
            background.start_soon(write)
            try:
                with serving:
                    async with open_plain_nursery() as tasks:
                        await self._read(stream, tasks)
            finally:  # The last updates and answers still go out, if anyone is listening.
                writing.deadline = trio.current_time() + FLUSH_DEADLINE
                background.start_soon(flush)

    async def _read(self, stream: trio.abc.Stream, tasks: trio.Nursery) -> None:
        lines = Lines(stream, rpc.MAX_LINE_BYTES)
        try:
            while line := await lines.receive():
                self._take(line, tasks)
                # Stop reading if the editor takes none of our answers. Turns pause at a far smaller
                # backlog, so they never keep us from reading a cancel.
                await self._peer.drain(down_to=rpc.MAX_LINE_BYTES)
        except trio.BrokenResourceError:
            pass
        finally:
            self._on_end()
            for session in self._sessions.values():
                session.close()
            tasks.cancel_scope.cancel()

    def _take(self, line: bytes, tasks: trio.Nursery) -> None:
        request = None
        try:
            if len(line) > rpc.MAX_LINE_BYTES:
                problem = f"the message has over {rpc.MAX_LINE_BYTES:,} bytes; attach less"
                raise RpcError(Code.INVALID_REQUEST, problem)
            if request := self._peer.take(line):
                self._dispatch(request, tasks)
        except RpcError as error:
            if request:
                request.answer(error)
            else:
                self._peer.reject(line, error)

    def _dispatch(self, request: RpcRequest, tasks: trio.Nursery) -> None:
        match request.method:
            case "session/cancel":
                self._session(request).cancel()
                request.answer({})
            case _ if not request.unanswered:
                pass
            case "initialize":
                request.answer(self._introduction())
            case "session/new":
                self._open(request, os.urandom(16).hex(), tasks)
            case "session/load" | "session/resume" if self._store is not None:
                self._open(request, _session_id(request), tasks)
            case "session/prompt":
                session = self._session(request)
                assert session.tasks is not None
                session.tasks.start_soon(_handle, request, session.accept(request))
            case "session/close":
                session = self._session(request)
                session.close()
                tasks.start_soon(_handle, request, lambda: _answer_when(session.closed, request))
            case method:
                raise RpcError(Code.METHOD_NOT_FOUND, f"{method[:100]!r} is not supported")

    def _introduction(self) -> Json:
        stored, mcp = self._store is not None, importlib.util.find_spec("mcp") is not None
        return {
            "protocolVersion": PROTOCOL_VERSION,
            "agentInfo": implementation(),
            "authMethods": [],
            "agentCapabilities": {
                "loadSession": stored,
                "promptCapabilities": {"image": True, "embeddedContext": True},
                "mcpCapabilities": {"http": mcp, "sse": mcp},
                "sessionCapabilities": {"close": {}} | ({"resume": {}} if stored else {}),
            },
        }

    def _session(self, request: RpcRequest) -> EditorSession:
        session = self._sessions.get(session_id := _session_id(request))
        if session is None or session.tasks is None:
            message = f"the session {session_id[:100]!r} is not open; load it, or start a new one"
            raise RpcError(Code.NOT_FOUND, message)
        return session

    def _open(self, request: RpcRequest, session_id: str, tasks: trio.Nursery) -> None:
        cwd = request.params.get("cwd")
        if not (isinstance(cwd, str) and os.path.isabs(cwd) and os.path.isdir(cwd)):
            message = f"cwd must be the absolute path of a folder, not {repr(cwd)[:500]}"
            raise RpcError(Code.INVALID_PARAMS, message)
        known = request.method == "session/new"
        if earlier := self._sessions.get(session_id):  # Editors also load what they have open.
            known = earlier.tasks is not None
            earlier.close()
        self._sessions[session_id] = session = EditorSession(self._peer, session_id)

        async def work() -> None:
            try:
                if earlier:
                    with trio.CancelScope(shield=True):
                        await earlier.closed.wait()
                with session.closing:
                    await self._hold(session, request, Path(cwd), known)
            finally:
                session.closed.set()
                if self._sessions[session_id] is session:
                    del self._sessions[session_id]

        tasks.start_soon(_handle, request, work)

    async def _hold(
        self, session: EditorSession, request: RpcRequest, cwd: Path, known: bool
    ) -> None:
        """Open a session, answer, and keep it open. One that is `known` needs no history."""
        async with AsyncExitStack() as stack:
            journal = None
            if self._store is not None:
                journal = await stack.enter_async_context(self._store.open(session.id))
            mcp = await _start_servers(as_list(request.params.get("mcpServers")), cwd, stack)
            for problem in mcp.problems:
                logger.warning("%s", problem)
            context = AcpContext(
                cwd=cwd,
                tools=tuple(mcp),
                journal=journal,
                approve=session.approve,
                ask=session.ask,
                mcp=mcp,
            )
            loop = self._make_loop(context)
            if not isinstance(loop, BareLoop) and isinstance(loop, AbstractAsyncContextManager):
                loop = await stack.enter_async_context(loop)
            if not isinstance(loop, BareLoop):
                raise ConfigError(f"make_loop must return a BareLoop, not a {type(loop).__name__}")
            if journal is not None and loop.session_id != session.id:
                raise ConfigError("with a store, make_loop must pass journal=context.journal")
            if not (known or loop.history):
                message = f"the store has no session {session.id[:100]!r}; start a new one"
                raise RpcError(Code.NOT_FOUND, message)
            session.notes += mcp.problems
            session.attach(loop)
            if self._store is not None and request.method != "session/new":
                await session.replay(self._store, silently=request.method == "session/resume")
            await trio.lowlevel.checkpoint_if_cancelled()
            session.tasks = await stack.enter_async_context(open_plain_nursery())
            request.answer({"sessionId": session.id} if request.method == "session/new" else {})
            await trio.sleep_forever()


def _session_id(request: RpcRequest) -> str:
    if not isinstance(session_id := request.params.get("sessionId"), str):
        raise RpcError(Code.INVALID_PARAMS, "sessionId must be a string")
    return session_id


async def _handle(request: RpcRequest, work: Callable[[], Awaitable[None]]) -> None:
    """One request's failure is the editor's to show, and never ends the other sessions."""
    with request.handling():
        try:
            await work()
        except RpcError:
            raise
        except Exception as error:
            expected = isinstance(error, LoopError)
            logger.error("%s failed: %s", request.method, error, exc_info=not expected)
            code = Code.INVALID_PARAMS if isinstance(error, ConfigError) else Code.INTERNAL_ERROR
            message = str(error) if expected else f"{type(error).__name__}: {error}"
            raise RpcError(code, hide_credentials(message), to_meta(error)) from error


async def _answer_when(event: trio.Event, request: RpcRequest) -> None:
    await event.wait()
    request.answer({})


async def _start_servers(listed: list[object], cwd: Path, stack: AsyncExitStack) -> McpTools:
    """An editor passes every server that it knows, so a broken one only costs its own tools."""
    servers = {}
    for server in map(as_object, listed):
        tables = {key: _table(server.get(key)) for key in ("env", "headers")}
        servers[str(server.get("name"))] = {"cwd": cwd, **server, **tables}
    none = McpTools()
    try:
        if servers:  # The editor has filled in its variables, so what looks like one is text.
            opened = open_mcp({"mcpServers": servers}, skip_broken=True, variables=False)
            return await stack.enter_async_context(opened)
    except ConfigError as error:
        none.problems += [f"The MCP server {name!r} is left out: {error}" for name in servers]
    return none


def _table(pairs: object) -> Json:
    return {str(pair.get("name")): pair.get("value") for pair in map(as_object, as_list(pairs))}

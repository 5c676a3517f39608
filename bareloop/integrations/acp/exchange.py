"""One turn of an outside agent: a `session/prompt`, and all that comes until its answer.

Three tasks take part. The turn's task sends the prompt and waits for the answer. The process's
reading task hands over each update, in order. A third puts permission requests to `approve`, one at
a time, so that a slow approver does not hold up the updates.

An update does not name its turn, and some agents go on writing after they have answered. So unless
the agent is another bareloop, which never does, a prompt is sent only once the agent is quiet.
"""

import inspect
import math

import trio

from bareloop import (
    ApiError,
    ApiErrorKind,
    Approve,
    ConfigError,
    LimitExceeded,
    LimitKind,
    LoopError,
    Message,
    Outcome,
    Phase,
    StopReason,
    ToolCall,
    Turn,
    TurnCancelled,
    TurnEnded,
    Usage,
)
from bareloop.adapters import open_plain_nursery, shorten
from bareloop.integrations.acp.agent import CANCELLED, AgentProcess
from bareloop.integrations.acp.content import from_meta
from bareloop.integrations.acp.rpc import (
    Code,
    Json,
    RpcAnswer,
    RpcError,
    RpcRequest,
    as_list,
    as_object,
    as_text,
)
from bareloop.integrations.acp.translate import AgentCall, SeenIds, Translator
from bareloop.secrets import get_logger

logger = get_logger()

MAX_TURN_BYTES = 256 * 1024 * 1024
QUIET = 0.1  # Seconds without a line, after which the agent is taken to have finished writing.
_QUIET_CHECKS = 10

_ERROR_KINDS: dict[int, ApiErrorKind] = {
    Code.AUTH_REQUIRED: ApiErrorKind.AUTH,
    Code.INVALID_PARAMS: ApiErrorKind.BAD_REQUEST,
    Code.INVALID_REQUEST: ApiErrorKind.BAD_REQUEST,
    Code.NOT_FOUND: ApiErrorKind.BAD_REQUEST,
}


class AgentTurn:
    """`play` and `settle` are the two halves that `Turn.run` takes."""

    def __init__(
        self,
        turn: Turn,
        agent: AgentProcess,
        prompt: Message,
        params: Json,
        *,
        approve: Approve | None,
        cancel_timeout: float,
        seen: SeenIds,
        may_be_late: bool,
    ) -> None:
        self.turn = turn
        #: Whether the agent may still send updates for the last prompt that it got.
        self.may_be_late = may_be_late
        self._agent = agent
        self._prompt, self._params = prompt, params
        self._approve = approve
        self._cancel_timeout = cancel_timeout
        self._translator = Translator(turn, seen)
        self._sent = self._settling = False
        self._received = 0
        self._answered = trio.Event()
        self._ending: StopReason | LoopError = StopReason.OTHER
        self._pause = trio.CancelScope()
        self._asked: list[RpcRequest] = []
        self._ask, self._to_ask = trio.open_memory_channel[tuple[RpcRequest, AgentCall]](math.inf)
        turn.usage = Usage(complete=False)

    async def play(self) -> StopReason:
        if self.may_be_late:
            await self._wait_for_quiet()
        await self.turn.proceed()
        if self._agent.gone.is_set():
            raise self._agent.error()
        self._sent = self.may_be_late = True
        self._agent.receiver = self
        self._agent.peer.request("session/prompt", self._params, self._on_answer)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(self._decide)
            await self._agent.unless_gone(self._answered.wait)
            nursery.cancel_scope.cancel()
        if not self._answered.is_set():
            raise self._agent.error()
        if isinstance(self._ending, LoopError):
            raise self._ending
        return self._ending

    async def settle(self, reason: StopReason) -> None:
        """The agent's last updates are part of the turn, so this waits for its answer."""
        if not self._sent:
            return
        self._settling = True
        self._pause.cancel()
        agent, cut_short = self._agent, not self._answered.is_set()
        for _ in range(2):  # An agent may miss a cancel that comes right behind its prompt.
            if not self._answered.is_set():
                agent.peer.notify("session/cancel", {"sessionId": self._params["sessionId"]})
            while self._asked:
                self._asked.pop(0).answer(CANCELLED)
            with trio.move_on_after(self._cancel_timeout / 2):
                await agent.unless_gone(self._answered.wait)
        if not self._answered.is_set():
            agent.stop(f"was stopped for ignoring a cancel for {self._cancel_timeout:g} s")
            await agent.gone.wait()
        agent.receiver = None
        self.turn.messages += [self._prompt, *self._translator.close(reason, cut_short=cut_short)]

    async def _wait_for_quiet(self) -> None:
        """Check many times, since one long sleep could pass while a blocked trio reads nothing."""
        with trio.move_on_after(self._cancel_timeout):
            silent = 0
            while silent < _QUIET_CHECKS:
                read = self._agent.lines_read
                await trio.sleep(QUIET / _QUIET_CHECKS)
                silent = silent + 1 if read == self._agent.lines_read else 0

    # In the reading task

    async def receive(self, request: RpcRequest, size: int) -> None:
        self._received += size
        if self._received > MAX_TURN_BYTES:
            message = f"the agent sent over {MAX_TURN_BYTES:,} bytes in one turn; ask for less"
            kind = ApiErrorKind.MALFORMED
            self.turn.fail(ApiError(message, kind=kind, retryable=False, phase=Phase.STREAM))
        elif request.params.get("sessionId") != self._params["sessionId"]:
            pass
        elif request.method == "session/update":
            self._translator.update(as_object(request.params.get("update")))
        else:
            call = self._translator.asking(as_object(request.params.get("toolCall")))
            if call and not self._settling:
                self._asked.append(request)
                self._ask.send_nowait((request, call))
                return
        request.answer(CANCELLED)
        if self.turn.backed_up and not self._settling:
            with trio.CancelScope() as self._pause:
                await self.turn.wait_for_reader()

    def _on_answer(self, answer: RpcAnswer) -> None:
        if self._agent.receiver is not self:
            return
        self._agent.receiver = None
        self._answered.set()
        if isinstance(answer, RpcError):
            self._ending = self._error(answer)
            return
        exact = from_meta(answer.get("_meta"), TurnEnded)  # Only another bareloop sends this.
        self.turn.usage = exact.usage if exact else _usage(as_object(answer.get("usage")))
        self.may_be_late = not exact
        match answer.get("stopReason"):
            case "cancelled":
                self._ending = TurnCancelled("by the agent")
                return
            case "max_turn_requests":
                message = "the agent reached its limit of model requests; prompt it to go on"
                self._ending = LimitExceeded(message, limit=LimitKind.ROUNDS)
            case "end_turn" | "max_tokens" | "refusal" as reason:
                self._ending = exact.stop_reason if exact else StopReason(reason)
        ending = self._ending
        self._translator.answered(ending if isinstance(ending, StopReason) else StopReason.OTHER)

    def _error(self, error: RpcError) -> LoopError:
        exact = from_meta(error.data, LoopError)
        if isinstance(exact, ApiError | LimitExceeded | ConfigError):
            exact.args = (self._agent.scrub(str(exact)),)
            return exact
        return ApiError(
            f"the agent failed: {explain(error, self._agent)}",
            kind=_ERROR_KINDS.get(error.code, ApiErrorKind.SERVER),
            code=str(error.code),
            phase=Phase.STREAM if self.turn.round else Phase.INIT,
        )

    # Permission

    @trio.lowlevel.enable_ki_protection
    async def _decide(self) -> None:
        async for request, call in self._to_ask:
            await self.turn.proceed()
            with request.scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                allowed = await self._allows(call.value)
                await self.turn.proceed()
                # With `allow_always`, the agent would not ask about later calls.
                option = _option(request, "allow_once") if allowed else None
                call.if_unrun = None if option is not None else Outcome.DENIED
                if option is None:
                    if allowed:
                        logger.warning("a call is denied: the agent has no way to allow it once")
                    option = _option(request, "reject_once", "reject_always")
                if option is not None:
                    request.answer({"outcome": {"outcome": "selected", "optionId": option}})
            request.answer(CANCELLED)
            self._asked.remove(request)

    @trio.lowlevel.disable_ki_protection
    async def _allows(self, call: ToolCall) -> bool:
        """Only True lets a call through, so a callback that forgets to answer denies."""
        answer: object = self._approve and self._approve(call)
        return (await answer if inspect.isawaitable(answer) else answer) is True


def _usage(given: Json) -> Usage:
    kinds = ("total", "input", "output", "cachedRead", "cachedWrite", "thought")
    counts = [given.get(f"{kind}Tokens") or 0 for kind in kinds]
    if not (all(type(each) is int and each >= 0 for each in counts) and any(counts)):
        return Usage(complete=False)
    total, sent, received, read, written, thought = counts
    # Some agents count cached tokens and thoughts apart, which only the total shows.
    if total >= sent + received + read + written:
        sent += read + written
    if total >= sent + received + thought:
        received += thought
    return Usage(sent, received, read, written, reasoning_tokens=thought)


def _option(request: RpcRequest, *kinds: str) -> str | None:
    options = [as_object(each) for each in as_list(request.params.get("options"))]
    found = (each.get("optionId") for kind in kinds for each in options if each.get("kind") == kind)
    return next((each for each in found if isinstance(each, str)), None)


def explain(error: RpcError, agent: AgentProcess) -> str:
    """The SDKs say only "Internal error", and keep the cause in `data`."""
    data = None if from_meta(error.data, LoopError) else error.data
    return shorten(agent.scrub(as_text(f"{error}: {data}" if data else str(error))), 2000)

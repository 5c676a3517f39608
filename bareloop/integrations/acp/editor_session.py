"""One session of the server: its loop, its prompts and its permission requests."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import trio
from attrs import field, frozen

from bareloop import (
    Approve,
    BareLoop,
    Deny,
    Event,
    EventStream,
    Journal,
    LimitExceeded,
    LimitKind,
    MessageCompleted,
    PendingCall,
    Plugin,
    Prompt,
    StopReason,
    Store,
    Text,
    Tool,
    ToolCall,
    TurnCancelled,
    TurnEnded,
    TurnOutput,
    clock,
)
from bareloop.conversation.waits import by_urgency
from bareloop.integrations.acp.content import Content, from_block, to_meta
from bareloop.integrations.acp.rpc import Code, Json, Peer, RpcError, RpcRequest, as_list, as_object
from bareloop.integrations.acp.updates import CallPath, UpdateSender
from bareloop.integrations.mcp import McpTools
from bareloop.integrations.workspace import Ask, Permissions, Question
from bareloop.tools.context import admitting
from bareloop.tools.execution import CallContext

_PAGE_TURNS = 50
_STOP_REASONS = {
    StopReason.MAX_TOKENS: "max_tokens",
    StopReason.REFUSAL: "refusal",
    StopReason.CONTENT_FILTER: "refusal",
}


async def _nobody(question: Question) -> Deny:
    return Deny()


class _Everything:
    """As `guarded`, it has `Permissions` ask about every tool."""

    def __contains__(self, name: object) -> bool:
        return True


@frozen(kw_only=True)
class AcpContext:
    """What an editor's session gives the loop that is made for it."""

    #: The folder that the user has open.
    cwd: Path
    #: The tools of the editor's MCP servers.
    tools: tuple[Tool, ...]
    #: The session's place in the store, if there is one.
    journal: Journal | None
    #: Puts a call to the user. Pass it as `approve`, or await it from your own.
    approve: Approve
    #: Puts a `Question` to the user. Pass it to `Permissions`, to ask about fewer calls.
    ask: Ask = field(default=_nobody)
    #: The same tools, with their servers' instructions. The user is told of its `problems`.
    mcp: McpTools = field(factory=McpTools)


class EditorSession(Plugin):
    """Runs an editor's prompts, and puts to its user whatever a turn waits for.

    Updates come from its `event` hook, which, unlike the stream, goes on after a cancel.
    """

    inheritable = is_guard = False
    loop: BareLoop

    def __init__(self, peer: Peer, session_id: str) -> None:
        self.id = session_id
        #: Told at the start of the next turn, since some editors show nothing between turns.
        self.notes: list[str] = []
        self.closing = trio.CancelScope()
        self.closed = trio.Event()
        #: Where its prompts run, while it is open.
        self.tasks: trio.Nursery | None = None
        self._peer = peer
        self._updates = UpdateSender(self._send)
        #: The wait of a tool whose question the user was shown, and answers with the next prompt.
        self._open_question: str | None = None
        self._ending: TurnEnded | None = None
        self._latest: tuple[trio.CancelScope, trio.Event] | None = None

    def attach(self, loop: BareLoop) -> None:
        """The loop comes later than the session, since it is made with our `approve` and `ask`."""
        self.loop = loop
        self._updates.effect_of = lambda name: next(
            (t.effect for t in loop.tools if t.name == name), None
        )
        self._permissions = Permissions(loop.tools, ask=self.ask, guarded=_Everything())

    def event(self, event: Event) -> None:
        self._updates.on_event(event)
        match event:
            case TurnEnded():
                self._ending = event
            case MessageCompleted(usage=usage) if usage.input_tokens:
                knows = self.loop.compactor or self.loop.client
                if size := getattr(knows, "context_window", None):
                    self._updates.usage(usage.input_tokens + usage.output_tokens, size)

    async def replay(self, store: Store, *, silently: bool) -> None:
        """Show the whole conversation. For an editor that has it, only note its call ids."""
        self._updates.send = (lambda update: None) if silently else self._send
        count = (await store.reader.head(self.id)).turns if self.loop.history else 0
        for first in range(0, count, _PAGE_TURNS):
            end = min(first + _PAGE_TURNS, count)
            for turn in (await store.reader.page(self.id, before=end, limit=end - first)).turns:
                self._updates.withdraw_open_calls()
                for _ in self._updates.replay(turn):
                    await self._peer.drain()
        self._updates.send = self._send
        self._open_question = next((each.id for each in self._questions()), None)

    def _send(self, update: Json) -> None:
        self._peer.notify("session/update", {"sessionId": self.id, "update": update})

    # Prompts

    def accept(self, request: RpcRequest) -> Callable[[], Awaitable[None]]:
        """Gives the work to do. This is sync, so a cancel on the very next line finds its turn."""
        try:
            prompt = [from_block(block) for block in as_list(request.params.get("prompt"))]
        except ValueError as error:
            raise RpcError(Code.INVALID_PARAMS, str(error)) from None
        before = self._latest
        if before and not (before[0].cancel_called or before[1].is_set()):
            message = "a turn is already running in this session; wait for it, or cancel it"
            raise RpcError(Code.INVALID_REQUEST, message)
        self._latest = scope, done = request.scope, trio.Event()

        async def work() -> None:
            try:
                if before:  # A cancelled turn may still be settling.
                    with trio.CancelScope(shield=True):
                        await before[1].wait()
                self._ending = None
                request.answer(self._answer(await self._play(prompt)))
            except Exception:
                if not scope.cancel_called:  # After a cancel, ACP allows no other answer.
                    raise
            finally:
                if scope.cancel_called:
                    request.answer(self._answer("cancelled"))
                done.set()

        return work

    def cancel(self) -> None:
        if self._latest:
            self._latest[0].cancel()

    def close(self) -> None:
        self.cancel()
        self.closing.cancel()
        self.tasks = None

    async def _play(self, prompt: list[Content]) -> str:
        while self.notes:
            self._updates.note(self.notes.pop(0))
        question, self._open_question = self._open_question, None
        text = "".join([part.text for part in prompt if isinstance(part, Text)])
        is_answer = question is not None and bool(text) and await self.loop.resolve(question, text)
        if not is_answer:
            self._updates.withdraw_open_calls()
        elif not all(isinstance(part, Text) for part in prompt):
            self._updates.note("An answer can only be text. Send its attachments again afterwards.")
        try:
            output = await self._run(None if is_answer else prompt)
            while output.pending and await self._attend_to(output.pending):
                output = await self._run(None)
        except TurnCancelled:
            return "cancelled"
        except LimitExceeded as error:
            if error.limit is LimitKind.ROUNDS:
                return "max_turn_requests"
            raise
        reason = _STOP_REASONS.get(output.stop_reason, "end_turn")
        if reason == "refusal":  # To an editor, this means that the turn has left the history.
            await self.loop.rewind()
        return reason

    async def _run(self, prompt: Prompt | None) -> TurnOutput[object]:
        events: EventStream[object]
        async with self.loop.turn_stream(prompt, plugins=[self]) as events:
            async for _ in events:  # Read only so that a slow editor slows the model.
                await self._peer.drain()
        return events.output

    async def _attend_to(self, pending: Sequence[PendingCall]) -> bool:
        """Get an answer to one wait, or sleep until one runs out. False if the prompt must end."""
        pending = by_urgency(pending)
        deadline = pending[0].until
        approval = next((each for each in pending if each.kind == "approval"), None)
        if approval is None and (asking := next(self._questions(), None)):
            self._open_question = asking.id
            self._updates.note(
                f"{asking.name} asks: {asking.question} Your next message answers it."
            )
            return False
        if approval is None and deadline is None:
            self._updates.note("The turn waits for an answer that an editor cannot give.")
            return False
        if approval is None:
            await clock.sleep_until(deadline)
            return True
        with trio.move_on_after(clock.seconds_until(deadline)) as scope:
            question = Question(approval, warning=approval.question)
            answer = await self._ask_about(approval.path, question)
        if not scope.cancelled_caught:
            await self.loop.resolve(approval.id, answer, by="editor")
        return True

    def _questions(self) -> Iterator[PendingCall]:
        pending = by_urgency(self.loop.pending)
        return (each for each in pending if each.kind == "tool" and each.question)

    def _answer(self, reason: str) -> Json:
        return {"stopReason": reason} | ({"_meta": to_meta(self._ending)} if self._ending else {})

    # Permission

    async def approve(self, call: ToolCall) -> Any:
        return await self._permissions.approve(call)

    async def ask(self, question: Question) -> bool | Deny | Literal["always"]:
        context = admitting.get()
        path = context.path if isinstance(context, CallContext) else (question.call.id,)
        return await self._ask_about(path, question)

    async def _ask_about(
        self, path: CallPath, question: Question
    ) -> bool | Deny | Literal["always"]:
        names = {"allow_once": "Allow"}
        if question.always:
            names["allow_always"] = f"Allow {question.always} for this session"
        names["reject_once"] = "Deny"
        options = [{"optionId": kind, "kind": kind, "name": name} for kind, name in names.items()]
        call = self._updates.describe(path, question)
        params = {"sessionId": self.id, "toolCall": call, "options": options}
        try:
            result = await self._peer.call("session/request_permission", params)
        except RpcError as error:
            return Deny(f"The editor could not ask the user: {error}")
        outcome = as_object(result.get("outcome"))
        chosen = outcome.get("optionId") if outcome.get("outcome") == "selected" else None
        return "always" if chosen == "allow_always" else chosen == "allow_once" or Deny()

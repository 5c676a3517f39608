"""The two things that `play` does: ask the model, and run its calls, each through the plugins."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

import trio
from attrs import evolve

from bareloop.compaction.window import Window, window_size
from bareloop.conversation.history import REFUSALS
from bareloop.conversation.messages import Message, Role, Source, StopReason
from bareloop.conversation.records import MessageAdded
from bareloop.conversation.rules import storable, user_message
from bareloop.events import Compacted, MessageCompleted
from bareloop.loop.limits import Limits, Meter
from bareloop.loop.log import Log
from bareloop.loop.plugins import Asking, Plugin, hooks
from bareloop.loop.policies import Approval, Compaction, TypedAnswer
from bareloop.loop.turn import Turn
from bareloop.protocols import ApiClient, Compactor, Reply, Request, RoundHandler, ToolSpec
from bareloop.streaming.draft import Draft
from bareloop.streaming.round import get_reply
from bareloop.support import call_user, require_result
from bareloop.tools.context import Approve
from bareloop.tools.dispatch import Dispatch
from bareloop.tools.toolset import ToolSet

_CUT = (StopReason.MAX_TOKENS, *REFUSALS)

ToolChoice = Literal["auto", "none", "required"] | ToolSpec


class Settings(Protocol):
    """What is read from the loop anew for each round."""

    client: ApiClient
    system: str | None
    stream: bool
    stream_handler: RoundHandler | None
    limits: Limits
    approve: Approve | None
    compactor: Compactor | None

    @property
    def tools(self) -> ToolSet: ...

    @property
    def session_id(self) -> str: ...


class Steps:
    def __init__(
        self,
        settings: Settings,
        log: Log,
        window: Window,
        turn: Turn,
        plugins: Sequence[Plugin],
        client: ApiClient | None,
        tool_choice: ToolChoice,
    ) -> None:
        self.turn = turn
        self._settings = settings
        self._log = log
        self._window = window
        self._client = client
        self._tool_choice = tool_choice
        self._tools = settings.tools.by_name
        self._draft = Draft(turn, log.history.fresh_id)
        self._meter = Meter(settings.limits, turn)
        self._compaction = Compaction(lambda: settings.compactor, window, log)
        self._wrappers = hooks(plugins, "wrap")[::-1]
        typed = [] if turn.output_type is None else [TypedAnswer(turn)]
        approval = Approval(lambda: settings.approve and self._wrap(settings.approve))
        # Approvals go last, and those that an inner turn inherits go after its own.
        self._plugins = sorted([approval, *plugins], key=lambda each: isinstance(each, Approval))
        self._asks = self._hooks("model")
        self._model = [*hooks([self._meter, *typed, self._compaction], "model"), *self._asks]
        self._reviews = [*hooks(typed, "review"), *self._hooks("review")]
        self._admits, self._calls = self._hooks("admit"), self._hooks("call")

    def _hooks(self, name: str) -> list[Any]:
        return [self._wrap(hook) for hook in hooks(self._plugins, name)]

    def _wrap(self, function: Any) -> Any:
        for wrap in self._wrappers:
            function = wrap(function)
        return function

    # The model's half of a round

    async def ask_model(self) -> None:
        turn, log = self.turn, self._log
        if turn.round:
            await trio.lowlevel.checkpoint()  # A client or a plugin may never block.
        turn.value, self._tools = None, self._settings.tools.by_name
        reply = await self._asking(self._model)(self._request())

        message, reason = log.history.identify(reply.message), reply.stop_reason
        if not (calls := message.tool_calls):
            reason = StopReason.END_TURN if reason is StopReason.TOOL_CALL else reason
        elif reason not in _CUT:
            reason = StopReason.TOOL_CALL
        self._draft.accept(reply, message)
        message = self._keep(evolve(message, usage=reply.usage), reason)
        refusals = self._dispatch().refusals(calls, reason, self._tool_choice) if calls else []
        log.record(*refusals)
        final = not calls and reason is not StopReason.PAUSE
        try:  # An answer is stored together with its review, so that no crash can skip that.
            if final and (reason in _CUT or await self._review(reason)) and not log.history.ending:
                log.record_ending(reason)  # It was blank, so it is not in the history.
        finally:
            await log.save()
            turn.publish(MessageCompleted(message, reply.usage, reason))
            log.report(refusals)

    async def compact(self) -> Compacted | None:
        request, ask = self._request(), self._asking(self._asks)
        self._window.before_request(request, ask.client)
        return await self._compaction.compact(request, ask, self._window.tokens)

    def keep_partial(self, reason: StopReason) -> None:
        if reason in (StopReason.CANCELLED, StopReason.LIMIT) and self._draft.live:
            self._keep(Message(Role.ASSISTANT, self.turn.live_text, partial=True), reason)

    def _request(self) -> Request:
        # A forced call holds for one round, or the model could never give its answer.
        choice, specs = self._tool_choice, tuple([tool.spec for tool in self._tools.values()])
        possible = specs if choice == "required" else choice in specs
        return Request(
            tuple(self._log.history.messages),
            system=self._settings.system,
            tools=specs,
            tool_choice=choice
            if choice == "none" or (possible and not self.turn.round)
            else "auto",
            stream=self._settings.stream,
        )

    def _asking(self, through: Sequence[Any]) -> Asking:
        return Asking(through, self._send, self._client or self._settings.client)

    async def _send(self, request: Request, client: ApiClient) -> Reply:
        handler = self._settings.stream_handler
        return await get_reply(self.turn, handler, client, request, self._draft)

    def _keep(self, message: Message, reason: StopReason) -> Message:
        model = message.model or self._draft.model
        message = evolve(message, turn_id=self.turn.id, stop_reason=reason, model=model)
        if stored := storable(message):
            self._log.record(MessageAdded(stored))
        return message

    async def _review(self, reason: StopReason) -> bool:
        """Whether the answer will do. If not, the model is told why."""
        for review in self._reviews:
            await self.turn.proceed()
            text = await call_user(review, self.turn.output_so_far(reason))
            if text is not None and require_result(review, text, str).strip():
                self.turn.value = None
                self._meter.count_correction(text)
                self._log.record(MessageAdded(user_message(text, self.turn.id, Source.LOOP)))
                return False
        return True

    # The tools' half

    async def run_calls(self) -> None:
        await self._dispatch().run()

    def _dispatch(self) -> Dispatch:
        settings = self._settings
        compactor, client = settings.compactor, self._client or settings.client
        # As many characters as the window has tokens: about a quarter of it.
        caps = settings.limits.result_chars, window_size(compactor, client) if compactor else None
        return Dispatch(
            turn=self.turn,
            history=self._log.history,
            commit=self._log.commit,
            session_id=settings.session_id,
            tools=self._tools,
            plugins=self._plugins,
            admits=self._admits,
            arounds=self._calls,
            wrap=self._wrap,
            may_suspend=self.turn.control.may_suspend,
            parallel=settings.limits.parallel_tools,
            result_chars=min(filter(None, caps), default=None),
        )

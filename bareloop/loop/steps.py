"""The two things that `play` does: ask the model, and run its calls, each through the plugins."""

import functools
from collections.abc import Sequence

import trio
from attrs import evolve

from bareloop.compaction.window import Window, window_size
from bareloop.conversation.history import REFUSALS
from bareloop.conversation.messages import Message, Role, Source, StopReason
from bareloop.conversation.records import MessageAdded
from bareloop.conversation.rules import storable, user_message
from bareloop.events import MessageCompleted
from bareloop.loop.log import Log
from bareloop.loop.turn import Turn
from bareloop.plugins.chain import Chain, Settings
from bareloop.plugins.plugin import Plugin
from bareloop.protocols import ApiClient, Reply, Request
from bareloop.streaming.draft import Draft
from bareloop.streaming.round import get_reply
from bareloop.tools.dispatch import Dispatch
from bareloop.tools.toolset import ToolChoice

_CUT = (StopReason.MAX_TOKENS, *REFUSALS)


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
        self._client = client
        self._tool_choice = tool_choice
        self._tools = settings.tools.by_name
        self._draft = Draft(turn, log.history.fresh_id)
        self._chain = Chain(settings, plugins, turn, turn.feed.digest, window, log.commit)

    @property
    def client(self) -> ApiClient:
        return self._client or self._settings.client

    # The model's half of a round

    async def ask_model(self) -> None:
        turn, log = self.turn, self._log
        if turn.round:
            await trio.lowlevel.checkpoint()  # A client or a plugin may never block.
        turn.value, self._tools = None, self._settings.tools.by_name
        reply = await self._chain.ask(self._request(), self._send, self.client)

        message, reason = log.history.identify(reply.message), reply.stop_reason
        if not (calls := message.tool_calls):
            reason = StopReason.END_TURN if reason is StopReason.TOOL_CALL else reason
        elif reason not in _CUT:
            reason = StopReason.TOOL_CALL
        self._draft.accept(reply, message)
        message = self._keep(evolve(message, usage=reply.usage), reason)
        refusals = self._dispatch().refusals(calls, reason, self._tool_choice) if calls else []
        log.record(*refusals)
        try:  # An answer is stored together with its review, so that no crash can skip that.
            if not calls and reason is not StopReason.PAUSE:
                await self._review(reason)
        except Exception as error:
            turn.fail(error)  # So that it wins over a failure of the write below.
            raise
        finally:
            await log.save()
            turn.publish(MessageCompleted(message, reply.usage, reason))
            log.report(refusals)

    async def _review(self, reason: StopReason) -> None:
        output = functools.partial(self.turn.output_so_far, reason)
        if reason not in _CUT and (correction := await self._chain.review(output)):
            self._log.record(MessageAdded(user_message(correction, self.turn.id, Source.LOOP)))
        elif not self._log.history.ending:  # The answer was blank, so it is not in the history.
            self._log.record_ending(reason)

    async def compact(self) -> StopReason:
        await self._chain.compact(self._request(), self._send, self.client)
        return StopReason.STOPPED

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

    async def _send(self, request: Request, client: ApiClient) -> Reply:
        handler = self._settings.stream_handler
        return await get_reply(self.turn, handler, client, request, self._draft)

    def _keep(self, message: Message, reason: StopReason) -> Message:
        model = message.model or self._draft.model
        message = evolve(message, turn_id=self.turn.id, stop_reason=reason, model=model)
        if stored := storable(message):
            self._log.record(MessageAdded(stored))
        return message

    # The tools' half

    async def run_calls(self) -> None:
        await self._dispatch().run()

    def _dispatch(self) -> Dispatch:
        settings, compactor = self._settings, self._settings.compactor
        # As many characters as the window has tokens: about a quarter of it.
        caps = (
            settings.limits.result_chars,
            window_size(compactor, self.client) if compactor else None,
        )
        return Dispatch(
            turn=self.turn,
            history=self._log.history,
            commit=self._log.commit,
            session_id=settings.session_id,
            tools=self._tools,
            hooks=self._chain,
            may_suspend=self.turn.control.may_suspend,
            parallel=settings.limits.parallel_tools,
            result_chars=min(filter(None, caps), default=None),
        )

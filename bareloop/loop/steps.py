"""The two things that `play` does: ask the model, and run its calls, each through the plugins."""

import functools
import sys
from collections.abc import Awaitable, Sequence

import trio
from attrs import evolve

from bareloop.compaction.window import Window, window_size
from bareloop.conversation.history import CUT_SHORT, true_reason
from bareloop.conversation.messages import Message, Role, Source, StopReason, Usage
from bareloop.conversation.records import MessageAdded, Record
from bareloop.conversation.rules import storable, user_message
from bareloop.events import MessageCompleted
from bareloop.loop.log import Log
from bareloop.loop.turn import Turn
from bareloop.plugins.chain import Chain, Settings
from bareloop.plugins.plugin import Plugin
from bareloop.protocols import ApiClient, Reply, Request
from bareloop.streaming.draft import Draft
from bareloop.streaming.round import get_reply
from bareloop.support import aside
from bareloop.tools.dispatch import Dispatch, choice_in, is_large, refuse
from bareloop.tools.toolset import ToolChoice

_Examined = tuple[Message, StopReason, list[Record]]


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
        self._has_yielded = True
        self._draft = Draft(turn, log.history.fresh_id)
        self._chain = Chain(settings, plugins, turn, turn.feed.digest, window, log.commit)

    @property
    def client(self) -> ApiClient:
        return self._client or self._settings.client

    # The model's half of a round

    async def ask_model(self) -> None:
        turn, log = self.turn, self._log
        if not self._has_yielded:
            await trio.lowlevel.checkpoint()  # A client or a plugin may never block.
        turn.value, self._tools, self._has_yielded = None, self._settings.tools.by_name, False
        reply = await self._chain.ask(self._request(), self._send, self.client)

        examine = functools.partial(self._examine, reply.message, reply.stop_reason, reply.usage)
        message, reason, records = await aside(examine, large=is_large(reply.message.parts))
        self._draft.accept(reply, message)
        log.record(*records)
        try:  # An answer is stored together with its review, so that no crash can skip that.
            if not message.tool_calls and reason is not StopReason.PAUSE:
                await self._review(reason)
        except Exception as error:
            turn.fail(error)  # So that it wins over a failure of the write below.
            raise
        finally:
            await log.save()
            turn.publish(MessageCompleted(message, reply.usage, reason))
            log.report(records)

    def _examine(self, reply: Message, reason: StopReason, usage: Usage | None) -> _Examined:
        """The reply as the reader gets it, why it ended, and its records. This changes nothing."""
        reply, reason = self._log.history.identify(reply), true_reason(reply, reason)
        model = reply.model or (self._draft.model if self._draft.attempt else None)
        reply = evolve(reply, turn_id=self.turn.id, stop_reason=reason, usage=usage, model=model)
        calls, stored = reply.tool_calls, storable(reply)
        refusals = refuse(calls, reason, self._tool_choice, self._tools, self._result_chars())
        return reply, reason, [MessageAdded(stored), *refusals] if stored else []

    async def _review(self, reason: StopReason) -> None:
        output = functools.partial(self.turn.output_so_far, reason)
        if reason not in CUT_SHORT and (correction := await self._chain.review(output)):
            self._log.record(MessageAdded(user_message(correction, self.turn.id, Source.LOOP)))
        elif not self._log.history.ending:  # The answer was blank, so it is not in the history.
            self._log.record_ending(reason)

    async def compact(self) -> StopReason:
        await self._chain.compact(self._request(), self._send, self.client)
        return StopReason.STOPPED

    def keep_partial(self, reason: StopReason) -> None:
        if reason in (StopReason.CANCELLED, StopReason.LIMIT) and self._draft.live:
            message = Message(Role.ASSISTANT, self.turn.live_text, partial=True)
            self._log.record(*self._examine(message, reason, None)[2])

    def _request(self) -> Request:
        specs = tuple([tool.spec for tool in self._tools.values()])
        return Request(
            tuple(self._log.history.messages),
            system=self._settings.system,
            tools=specs,
            tool_choice=choice_in(self.turn.round + 1, self._tool_choice, specs),
            stream=self._settings.stream,
        )

    def _send(self, request: Request, client: ApiClient) -> Awaitable[Reply]:
        return get_reply(self.turn, self._settings.stream_handler, client, request, self._draft)

    # The tools' half

    async def run_calls(self) -> None:
        settings = self._settings
        dispatch = Dispatch(
            turn=self.turn,
            history=self._log.history,
            commit=self._log.commit,
            session_id=settings.session_id,
            tools=self._tools,
            hooks=self._chain,
            may_suspend=self.turn.control.may_suspend,
            parallel=settings.limits.parallel_tools,
            result_chars=self._result_chars(),
        )
        await dispatch.run()
        self._has_yielded = True

    def _result_chars(self) -> int | None:
        cap, compactor = self._settings.limits.result_chars, self._settings.compactor
        # At most as many characters as the window has tokens: about a quarter of it.
        return min(window_size(compactor, self.client), cap or sys.maxsize) if compactor else cap

"""What a browser can do to a chat, in whichever protocol it asks."""

import contextlib
import json
import os
from collections.abc import Sequence
from typing import Any

import trio
from attrs import evolve, frozen

from bareloop import (
    ApiError,
    ConfigError,
    Deny,
    LoopError,
    Message,
    Runner,
    SessionError,
    SubmittedTurn,
    ToolCall,
    ToolResult,
    ToolSpec,
    Transcript,
)
from bareloop.integrations.web.chat import (
    Call,
    Exchange,
    digest,
    exchanges_of,
    message_id,
    read_queued,
    read_transcript,
)
from bareloop.integrations.web.content import sentence
from bareloop.integrations.web.wording import Refused, logger

Answer = bool | Deny | ToolCall | ToolResult

_DELETE_WITHIN = 15


@frozen
class Actions:
    runner: Runner
    session_id: str
    allow_edits: bool = True

    async def ask(
        self, id: str, prompt: Message, tools: Sequence[ToolSpec], version: str | None = None
    ) -> SubmittedTurn:
        """Add a prompt. A message that the chat already has gives the turn that it has."""
        transcript = await read_transcript(self.runner.store, self.session_id)
        exchanges = exchanges_of(transcript) if transcript else []
        if known := latest(exchanges, id):
            return await self._submit(known.turn_id, prompt, tools, None)
        drop = None
        if transcript and _did_not_fit(transcript, exchanges):
            drop = None if await self.runner.current(self.session_id) else exchanges[-1].turn_id
        return await self._submit(f"{id}~{version}" if version else id, prompt, tools, drop)

    async def ask_again(
        self,
        id: str,
        prompt: Message,
        tools: Sequence[ToolSpec],
        *,
        edit: bool,
        version: str | None = None,
    ) -> SubmittedTurn:
        """Drop a message and all after it, and ask it again, as it was or as `prompt` has it."""
        version = version or digest(os.urandom(16).hex())
        running = await self.runner.current(self.session_id)
        queued = await read_queued(self.runner.store, self.session_id)
        transcript = await read_transcript(self.runner.store, self.session_id)
        old = latest(exchanges_of(transcript), id) if transcript else None
        if old is None or old.turn_id == f"{id}~{version}":  # The first try may have been refused.
            return await self.ask(id, prompt, tools, version)
        turn = await self._submit(
            f"{id}~{version}", prompt if edit else old.prompt, tools, old.turn_id
        )
        # The running one goes last, so that no other begins in its place.
        ahead = [self.runner.find(self.session_id, each.turn_id) for each in reversed(queued)]
        for each in dict.fromkeys([*ahead, running]):
            if each and each != turn:
                await each.cancel("an earlier message was asked again")
        return turn

    async def _submit(
        self, turn_id: str, prompt: Message, tools: Sequence[ToolSpec], rewind_to: str | None
    ) -> SubmittedTurn:
        parts: Any = prompt.parts
        try:
            return await self.runner.submit(
                self.session_id, parts, turn_id=turn_id, tools=tools, rewind_to=rewind_to
            )
        except ConfigError as error:
            if "with another prompt" in str(error):
                raise Refused(409, "The chat has another message with this id.") from None
            # All else has been checked, except for the size that the runner's engine can carry.
            logger.warning("a prompt for %r was refused: %s", self.session_id, error)
            raise Refused(413, "This message is too large. Attach less.") from None
        except SessionError as error:
            if error.kind != "busy":
                raise
            text = "Too many messages are waiting in this chat. Wait for an answer, or stop it."
            raise Refused(429, text) from None

    def verdict(self, call: Call, approved: object, reason: object, edited: object) -> Answer:
        """Only `true` is a yes. The stored arguments run, unless an edit is given as such."""
        if approved is not True:
            return Deny(reason) if isinstance(reason, str) and reason.strip() else Deny()
        if edited is None:
            return True
        if not self.allow_edits:
            raise Refused(403, "This server does not let a call's arguments be edited.")
        if not isinstance(edited, dict):
            raise Refused(400, "Edited arguments must be a JSON object.")
        return evolve(call.call, arguments=json.dumps(edited, ensure_ascii=False))

    async def answer(self, answers: Sequence[tuple[Call, Answer]]) -> dict[str, SubmittedTurn]:
        """Answer the calls that still wait, and give the turn of each."""
        turns = {}
        for call, answer in answers:
            if not call.pending:
                continue
            try:
                turns[call.call.id] = await self.runner.resolve(
                    self.session_id, call.call.id, answer
                )
            except ConfigError as error:
                if str(error).startswith("the edited arguments"):
                    raise Refused(400, sentence(error)) from None
                logger.warning("an answer in %r was refused: %s", self.session_id, error)
                raise Refused(409, "This call cannot be answered now. Reload the chat.") from None
        return turns

    async def stop(self) -> bool:
        if turn := await self.runner.current(self.session_id):
            await turn.cancel("the user pressed Stop")
        return turn is not None

    async def delete(self) -> None:
        with trio.move_on_after(_DELETE_WITHIN):
            while True:
                if turn := await self.runner.current(self.session_id):
                    await turn.cancel("the chat was deleted")
                    with contextlib.suppress(LoopError):
                        await turn.output()
                    continue
                try:
                    await self.runner.store.delete(self.session_id)
                    return
                except SessionError as error:
                    if error.kind != "owned":
                        raise
                await trio.sleep(0.1)
        raise Refused(409, "This chat is still in use, so it was not deleted. Try again later.")


def latest(exchanges: Sequence[Exchange], id: str) -> Exchange | None:
    """The exchange whose prompt is the message with this id."""
    return next((each for each in reversed(exchanges) if message_id(each.turn_id) == id), None)


def _did_not_fit(transcript: Transcript, exchanges: Sequence[Exchange]) -> bool:
    """Whether the last prompt overflowed unanswered. Every later request would then do the same."""
    error = transcript.ending and transcript.ending.error
    overflowed = isinstance(error, ApiError) and error.kind == "context_overflow"
    return overflowed and not exchanges[-1].entries

"""What a browser can do to a chat, in whichever protocol it asks."""

import contextlib
import itertools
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
    File,
    Image,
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
    read_transcript,
)
from bareloop.integrations.web.content import sentence
from bareloop.integrations.web.wording import Refused, logger

Answer = bool | Deny | ToolCall | ToolResult

_DELETE_WITHIN = 15
_PATIENCE = 2  # How long a request waits for a turn to begin or stop, before it goes on without.


@frozen
class Actions:
    """`lock` is this chat's. Where a prompt goes depends on those that came just before it."""

    runner: Runner
    session_id: str
    lock: trio.Lock
    allow_edits: bool = True

    async def ask(
        self, id: str, prompt: Message, tools: Sequence[ToolSpec], version: str | None = None
    ) -> SubmittedTurn:
        """Add a prompt. A message that the chat already has gives the turn that it has."""
        async with self.lock:
            return await self._add(id, prompt, tools, version)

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
        async with self.lock:
            line = await self._line()
            old = await self._stored(id)
            known = old.turn_id if old else _last_of(line, id)
            if known is None or known == f"{id}~{version}":  # The first try may have been refused.
                return await self._add(id, prompt, tools, version)
            if old is None:  # It is in line, and the turns ahead of it are to stay.
                await self._cancel(gone := line[line.index(known) :])
                await _wait_for_end(self.runner.find(self.session_id, known))
                if (old := await self._stored(id)) is None:
                    return await self._add(id, prompt, tools, version, gone)
            turn_id = await self._unspent(id, version)
            turn = await self._submit(turn_id, prompt if edit else old.prompt, tools, old.turn_id)
            await self._cancel([each for each in line if each != turn_id])
            with trio.move_on_after(_PATIENCE):  # Until it begins, the journal has what it drops.
                async with turn.watch() as events:
                    await anext(events)
            return turn

    async def _add(
        self,
        id: str,
        prompt: Message,
        tools: Sequence[ToolSpec],
        version: str | None,
        cancelled: Sequence[str] = (),
    ) -> SubmittedTurn:
        """On Temporal, a turn that was cancelled stays in line until a worker has seen that."""
        # In this order, since a turn moves from the line to the journal meanwhile.
        turn_id = await self._unspent(id, version)
        line = [each for each in await self._line() if each not in cancelled]
        transcript = await read_transcript(self.runner.store, self.session_id)
        exchanges = exchanges_of(transcript) if transcript else []
        old = latest(exchanges, id)
        if known := old.turn_id if old else _last_of(line, id):
            return await self._submit(known, prompt, tools, None)
        drop = _obstacle(transcript, exchanges) if transcript and not line else None
        return await self._submit(turn_id, prompt, tools, drop)

    async def _unspent(self, id: str, version: str | None) -> str:
        """A runner remembers the id of a turn that was dropped, and would only tell that again."""
        turn_id = f"{id}~{version}" if version else id
        while await self.runner.find(self.session_id, turn_id).has_ended():
            turn_id = f"{id}~{digest(turn_id)}"
        return turn_id

    async def _line(self) -> list[str]:
        return [each.turn_id for each in await self.runner.line(self.session_id)]

    async def _stored(self, id: str) -> Exchange | None:
        transcript = await read_transcript(self.runner.store, self.session_id)
        return latest(exchanges_of(transcript), id) if transcript else None

    async def _cancel(self, line: Sequence[str]) -> None:
        for turn_id in reversed(line):  # The first goes last, so that no other begins in its place.
            turn = self.runner.find(self.session_id, turn_id)
            await turn.cancel("an earlier message was asked again")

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
            await _wait_for_end(turn)  # So that a page which now loads the chat sees it stopped.
        return turn is not None

    async def delete(self) -> None:
        with trio.move_on_after(_DELETE_WITHIN):
            while True:
                if turn := await self.runner.current(self.session_id):
                    await turn.cancel("the chat was deleted")
                    await _wait_for_end(turn)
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


def _last_of(line: Sequence[str], id: str) -> str | None:
    return next((each for each in reversed(line) if message_id(each) == id), None)


async def _wait_for_end(turn: SubmittedTurn) -> None:
    with trio.move_on_after(_PATIENCE), contextlib.suppress(LoopError):
        await turn.output()


def _obstacle(transcript: Transcript, exchanges: Sequence[Exchange]) -> str | None:
    """The turn of an unanswered prompt for which the model would refuse every later request."""
    unanswered = list(itertools.takewhile(lambda each: not each.entries, reversed(exchanges)))
    with_files = [
        each for each in unanswered if any(isinstance(p, Image | File) for p in each.prompt.parts)
    ]
    match transcript.ending and transcript.ending.error:
        case ApiError(kind="context_overflow" | "bad_request") if with_files:
            return with_files[0].turn_id
        case ApiError(kind="context_overflow") if unanswered:
            return max(unanswered, key=lambda each: len(each.prompt.text)).turn_id
    return None

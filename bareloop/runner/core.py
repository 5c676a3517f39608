"""`Runner`: the calls that are the same on every engine.

A call here checks its arguments and puts a `TurnRequest` in line. From there, an `Engine` decides
when it runs (`local.py`, `scheduler.py`), a `Job` runs it (`job.py`), and a `SubmittedTurn` tells
what came of it (`turns.py`).
"""

import contextlib
import itertools
import math
import os
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, Literal, cast

from attrs import evolve, frozen

from bareloop import clock
from bareloop.conversation.arguments import parse_arguments
from bareloop.conversation.history import History
from bareloop.conversation.messages import File, Image, Message, Text, ToolCall
from bareloop.conversation.records import CallResolved
from bareloop.conversation.rules import Prompt, user_message
from bareloop.conversation.waits import Deny, json_copy
from bareloop.errors import ConfigError
from bareloop.events import TurnEnded, TurnStarted
from bareloop.loop.decisions import answer_record, is_overdue
from bareloop.output import OutputType, T
from bareloop.protocols import ToolSpec
from bareloop.runner.engine import Engine, InLine
from bareloop.runner.requests import (
    RequestRefused,
    Resolution,
    TurnRequest,
    answer_id,
    decode_answer,
    encode_answer,
    no_longer_waits,
    request_digest,
    require_label,
)
from bareloop.runner.turns import SubmittedTurn
from bareloop.serial import from_dict, to_dict
from bareloop.stores.store import Store
from bareloop.support import require_number
from bareloop.tools.answers import answer_schema
from bareloop.tools.definition import Tool
from bareloop.tools.toolset import ToolSet

_LATEST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()  # A later time might not be read back.


@frozen(kw_only=True)
class QueuedTurn:
    """A request in a conversation's line, without its files, and with long texts cut.

    An answer has no `prompt`, but the `wait_id` that it is for, in the turn `asked_in`.
    """

    turn_id: str
    state: Literal["begun", "ready", "held", "scheduled"]
    prompt: Message | None
    attachments: tuple[str, ...]
    at: datetime | None
    rewind_to: str | None
    wait_id: str | None
    answer: object
    asked_in: str | None


class Runner:
    """Runs turns that outlive their caller, for any number of conversations and tasks.

    Get one from `open_runner`, or from `open_temporal`. Each conversation runs one turn at a time,
    in the order in which they were submitted.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def store(self) -> Store:
        """Where the conversations are, for `read`, `list`, `annotate` and the like."""
        return self._engine.store

    async def submit(
        self,
        session_id: str,
        prompt: Prompt | None,
        *,
        turn_id: str | None = None,
        timeout: float | None = None,
        output_type: OutputType[T] = None,
        tool_choice: str | Tool = "auto",
        tools: Iterable[ToolSpec] = (),
        metadata: Mapping[str, Any] | None = None,
        rewind_to: str | None = None,
        at: datetime | None = None,
        behind: bool | None = None,
        answers: Mapping[str, object] | None = None,
    ) -> SubmittedTurn[T]:
        """Put a turn in its conversation's line, durably. Ids have 1 to 1,000 characters.

        To repeat a `turn_id` adds nothing and gives the same turn, even one that was rewound. With
        another prompt, it is a `ConfigError`. A full line is a `SessionError` of the kind `busy`.

        The arguments up to `metadata` are as in `BareLoop.turn`. A prompt of None goes on with a
        conversation that is `unfinished`, as after an `ApiError`. The timeout leaves out the wait
        in line. A call to one of `tools` suspends the turn until it is given a `ToolResult`.

        With `rewind_to`, the turn first drops the turn with that id and all later ones, once, when
        its own time has come. That is an edit; with a prompt of None it asks the dropped prompt
        again. If the same prompt then gets no reply, its earlier answer comes back. What only the
        loop can judge, such as an unknown `rewind_to` or a name in `tools` that the loop has too,
        ends the turn with a `ConfigError` and changes nothing.

        With `at`, an aware `datetime`, it runs no earlier, and until then holds up no other turn.

        If calls are pending when its time comes, `behind=True` waits until their turn has ended,
        and `behind=False` withdraws them. By default it waits if it has `at`, if a call began to
        wait after it was submitted, or if a tool sleeps without a question. An edit withdraws them.
        So does a prompt with `answers`, from the ids of pending calls to results or denials, which
        are stored first. No tool runs for them.
        """
        turn_id = os.urandom(12).hex() if turn_id is None else turn_id
        turn = self.find(session_id, turn_id, output_type=output_type)
        message = None if prompt is None else to_dict(user_message(prompt, turn_id))
        options = {
            "output_schema": None if output_type is None else answer_schema(output_type),
            "tools": _encode_tools(tools) or None,
            "metadata": _encode_metadata(metadata),
            **_encode_scalars(timeout, tool_choice, rewind_to, at, behind),
        }
        if prompt is None and rewind_to is None:
            await self._require_unfinished(session_id, turn_id)
        if not isinstance(answers, Mapping | None):
            raise ConfigError("answers is a dict from the ids of pending calls to their answers")
        if answers and (history := await self._last_turn(session_id)).calls:
            waits = ((history.find_wait(key), key, each) for key, each in answers.items())
            options["answers"] = [_resolution(history, *each) for each in waits if each[0]]
        request = TurnRequest(session_id=session_id, turn_id=turn_id, prompt=message)
        request = cast(TurnRequest, request | {k: v for k, v in options.items() if v is not None})
        kept, turn.is_new = await self._engine.enqueue(request, output_type)
        if kept != request_digest(request):
            problem = (
                f"{session_id!r} has a turn {turn_id!r} with another prompt; use a new turn_id"
            )
            raise RequestRefused(problem, "id_taken")
        return turn

    def find(
        self, session_id: str, turn_id: str, *, output_type: OutputType[T] = None
    ) -> SubmittedTurn[T]:
        """A turn that any process has submitted. An unknown one is a `ConfigError` when used.

        With the `output_type` that it was submitted with, its output has a `value`.
        """
        return SubmittedTurn(self._engine, session_id, turn_id, output_type)

    async def current(self, session_id: str) -> SubmittedTurn | None:
        """The turn that is running, or is next to. None if idle, suspended or unknown."""
        require_label("session_id", session_id)
        line = await self._engine.line(session_id)
        is_next = line and line[0].state in ("begun", "ready")
        return self.find(session_id, line[0].turn_id) if is_next else None

    async def line(self, session_id: str) -> list[SubmittedTurn]:
        """The turns that have not ended, in order. Those that wait for calls or a time are last."""
        require_label("session_id", session_id)
        return [self.find(session_id, each.turn_id) for each in await self._engine.line(session_id)]

    async def queued(self, session_id: str) -> list[QueuedTurn]:
        """Like `line`, but with what a front end shows of each."""
        require_label("session_id", session_id)
        return [_describe(each) for each in await self._engine.line(session_id)]

    async def resolve(
        self,
        session_id: str,
        call_id: str,
        answer: object,
        *,
        by: str | None = None,
        output_type: OutputType[T] = None,
        check: bool = True,
    ) -> SubmittedTurn[T]:
        """Answer a pending call durably, as in `BareLoop.resolve`, and give the part that goes on.

        The first answer counts: another one, from any process, changes nothing and gives the same
        part. That part ends `suspended` while other calls wait. `output_type` is as in `find`.

        A call that does not wait, and was never answered here, is a `ConfigError`. So are edited
        arguments that do not fit, for whose check this waits until the part begins. With
        `check=False` it does not wait, and the part ends with that error instead. Either way the
        call can then be answered again.
        """
        require_label("session_id", session_id)
        if not isinstance(call_id, str):
            raise ConfigError(f"call_id is the id of one of `pending`, not {call_id!r}")
        last = None
        for turn_id in (answer_id(call_id, number) for number in itertools.count(1)):
            # The journal is read first. If it shows no wait, the answer that took it is known.
            history = await self._last_turn(session_id)
            if (status := await self._engine.status(session_id, turn_id)) == "unknown":
                break
            last = self.find(session_id, turn_id, output_type=output_type)
            if status == "open":
                return last
        if (found := history.find_wait(call_id)) is None or is_overdue(found, clock.now()):
            if last is not None:
                return last
            raise _no_such_wait(history, call_id)

        given = _resolution(history, found, call_id, answer, by)
        request = TurnRequest(session_id=session_id, turn_id=turn_id, prompt=None, resolution=given)
        if found.entry.wait and found.entry.wait.at is None:
            request = await self._with_old_options(request, history.messages[-1].turn_id)
        turn = self.find(session_id, turn_id, output_type=output_type)
        _, turn.is_new = await self._engine.enqueue(request, output_type)
        if check and turn.is_new and isinstance(answer, ToolCall):
            await _require_accepted(turn)
        return turn

    async def _with_old_options(self, request: TurnRequest, asked_in: str | None) -> TurnRequest:
        """A release that gave records no time kept a turn's options with its request."""
        earlier = await self._engine.request(request["session_id"], asked_in) if asked_in else None
        names = "timeout", "output_schema", "tools"
        return cast(TurnRequest, request | {k: v for k, v in (earlier or {}).items() if k in names})

    async def _last_turn(self, session_id: str) -> History:
        with contextlib.suppress(ConfigError):  # Nothing is stored yet.
            return (await self.store.reader.head(session_id)).history
        return History()

    async def _require_unfinished(self, session_id: str, turn_id: str) -> None:
        with contextlib.suppress(ConfigError):
            if (await self.store.reader.head(session_id)).status == "unfinished":
                return
        if await self._engine.status(session_id, turn_id) == "unknown":  # Or else it is a repeat.
            raise ConfigError(
                f"{session_id!r} has no unfinished turn for None to go on with; "
                "a prompt is a string, or a sequence of strings, Text, Image and File"
            )


async def _require_accepted(turn: SubmittedTurn[Any]) -> None:
    async with turn.watch() as events:
        while isinstance(event := await anext(events), TurnStarted):
            pass
    if isinstance(event, TurnEnded) and isinstance(event.error, ConfigError):
        raise RequestRefused(str(event.error), "unfit")


def _no_such_wait(history: History, call_id: str) -> RequestRefused:
    if not (pending := [call.id for call in history.pending if call.id != call_id]):
        return no_longer_waits(call_id)
    message = f"the call {call_id!r} does not wait for an answer; the pending ones are {pending}"
    return RequestRefused(message, "no_such_wait")


def _resolution(
    history: History, found: Any, wait_id: str, answer: object, by: str | None = None
) -> Resolution:
    """An answer as JSON, once it has passed the checks that need no loop."""
    record = answer_record(found, wait_id, answer, by)
    if not isinstance(record, CallResolved):
        answer = record.answer
    elif record.result is not None and not isinstance(answer, bool | Deny):
        answer = record.result
    elif isinstance(answer, ToolCall):
        try:
            parse_arguments(answer.arguments)
        except ValueError as exc:
            message = f"the edited arguments do not fit {answer.name}: {exc}"
            raise RequestRefused(message, "unfit") from None
    asked_in = history.turn.turn_id or history.messages[-1].turn_id
    given = {
        "call_id": wait_id,
        "asked_in": asked_in,
        "given_at": clock.now().timestamp(),
        "by": by,
    }
    return cast(Resolution, given | encode_answer(answer))


def _encode_scalars(
    timeout: float | None,
    tool_choice: str | Tool,
    rewind_to: str | None,
    at: datetime | None,
    behind: bool | None,
) -> dict[str, Any]:
    require_number("timeout", timeout, optional=True)
    choice = tool_choice.name if isinstance(tool_choice, Tool) else tool_choice
    for name, label in ("tool_choice", choice), ("rewind_to", rewind_to):
        if label is not None:
            require_label(name, label)
    if at is not None and (not isinstance(at, datetime) or at.utcoffset() is None):
        raise ConfigError(f"at is a datetime with a time zone, like datetime.now(UTC), not {at!r}")
    if not isinstance(behind, bool | None):
        raise ConfigError(f"behind is True, False or None, not {behind!r}")
    return {
        "timeout": None if timeout == math.inf else timeout,  # JSON has no infinity.
        "tool_choice": None if choice == "auto" else choice,
        "rewind_to": rewind_to,
        "at": at and min(max(at.timestamp(), 1), _LATEST),
        "behind": behind,
    }


def _encode_metadata(metadata: Mapping[str, Any] | None) -> Any:
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
        raise ConfigError('metadata is a dict with string keys, such as {"tenant": "ann"}')
    return json_copy({**metadata}, "a turn's metadata")


def _describe(entry: InLine) -> QueuedTurn:
    outline, given = entry.outline, entry.outline.get("resolution")
    prompt: Message | None = from_dict(data) if (data := outline.get("prompt")) else None
    parts = prompt.parts if prompt else ()
    files = (part for part in parts if isinstance(part, File | Image))
    return QueuedTurn(
        turn_id=entry.turn_id,
        state=entry.state,
        prompt=prompt and evolve(prompt, parts=[part for part in parts if isinstance(part, Text)]),
        attachments=tuple([getattr(part, "name", "image") or "file" for part in files]),
        at=datetime.fromtimestamp(outline["at"], UTC) if "at" in outline else None,
        rewind_to=outline.get("rewind_to"),
        wait_id=given["call_id"] if given else None,
        answer=decode_answer(given) if given else None,
        asked_in=given["asked_in"] if given else None,
    )


def _encode_tools(tools: Iterable[ToolSpec]) -> list[dict[str, Any]]:
    specs = list(tools) if isinstance(tools, Iterable) else [None]
    checked = ToolSet()
    for spec in specs:
        if not isinstance(spec, ToolSpec):
            raise ConfigError(
                "tools is a list of ToolSpec; a tool with a function goes in make_loop"
            )
        checked.add(
            Tool.from_schema(spec.name, spec.description, spec.parameters, None, strict=spec.strict)
        )
    fields = "name", "description", "parameters", "strict"
    return [{name: getattr(each.spec, name) for name in fields} for each in checked]

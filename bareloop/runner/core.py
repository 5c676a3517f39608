"""`Runner`: the calls that are the same on every engine."""

import contextlib
import itertools
import os
from collections.abc import Iterable
from typing import Any, cast

from bareloop.conversation.arguments import parse_arguments
from bareloop.conversation.messages import ToolCall, ToolResult
from bareloop.conversation.rules import Prompt, storable_result, user_message
from bareloop.conversation.waits import Deny
from bareloop.errors import ConfigError
from bareloop.events import TurnEnded, TurnStarted
from bareloop.loop.decisions import edited, result_of
from bareloop.protocols import ToolSpec
from bareloop.runner.engine import Engine
from bareloop.runner.job import no_longer_waits
from bareloop.runner.orders import Order, Resolution, prompt_digest, require_label
from bareloop.runner.turns import SubmittedTurn
from bareloop.runner.waiting import answer_stem
from bareloop.serial import to_dict
from bareloop.stores.store import Store
from bareloop.support import require_number
from bareloop.tools.answers import answer_schema
from bareloop.tools.definition import Tool
from bareloop.tools.toolset import ToolSet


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
        output_type: Any = None,
        tool_choice: str | Tool = "auto",
        tools: Iterable[ToolSpec] = (),
        rewind_to: str | None = None,
    ) -> SubmittedTurn:
        """Put a turn in its conversation's line, durably. Ids have 1 to 1,000 characters.

        To repeat a `turn_id` adds nothing and gives the same turn, even one that was rewound. With
        another prompt, it is a `ConfigError`. A full line is a `SessionError` of the kind `busy`.

        `prompt`, `timeout`, `output_type` and `tool_choice` are as in `BareLoop.turn`. A prompt of
        None goes on with a conversation that is `unfinished`, as after an `ApiError`. The timeout
        leaves out the wait in line, and starts afresh when a turn is resumed. `tools` are run by
        you: a call to one suspends the turn until it is resolved with a `ToolResult`.

        With `rewind_to`, the turn first drops the turn with that id and all later ones, once, when
        its own time has come. That is an edit; with a prompt of None it asks the dropped prompt
        again. What only the loop can judge, such as an unknown `rewind_to` or a name in `tools`
        that the loop has too, ends the turn with a `ConfigError` and changes nothing.
        """
        require_number("timeout", timeout, optional=True)
        turn_id = os.urandom(12).hex() if turn_id is None else turn_id
        turn = self.find(session_id, turn_id, output_type=output_type)
        if prompt is None and rewind_to is None:
            await self._require_unfinished(session_id, turn_id)
        message = None if prompt is None else to_dict(user_message(prompt, turn_id))
        order = Order(session_id=session_id, turn_id=turn_id, prompt=message, timeout=timeout)
        if timeout == float("inf"):  # Which JSON lacks.
            order["timeout"] = None
        if output_type is not None:
            order["output_schema"] = answer_schema(output_type)
        if tool_choice not in ("auto", None):
            order["tool_choice"] = (
                tool_choice.name if isinstance(tool_choice, Tool) else tool_choice
            )
            require_label("tool_choice", order["tool_choice"])
        if specs := _encode_tools(tools):
            order["tools"] = specs
        if rewind_to is not None:
            require_label("rewind_to", rewind_to)
            order["rewind_to"] = rewind_to
        if await self._engine.enqueue(order, output_type) != prompt_digest(order):
            raise ConfigError(
                f"{session_id!r} has a turn {turn_id!r} with another prompt; use a new turn_id"
            )
        return turn

    def find(self, session_id: str, turn_id: str, *, output_type: Any = None) -> SubmittedTurn:
        """A turn that any process has submitted. An unknown one is a `ConfigError` when used.

        With the `output_type` that it was submitted with, its output has a `value`.
        """
        return SubmittedTurn(self._engine, session_id, turn_id, output_type)

    async def current(self, session_id: str) -> SubmittedTurn | None:
        """The turn that is running, or is first in line to. None if idle, suspended or unknown."""
        require_label("session_id", session_id)
        first = await self._engine.line(session_id, 1)
        return self.find(session_id, first[0]) if first else None

    async def line(self, session_id: str) -> list[SubmittedTurn]:
        """The turns that have not ended, in order. The first is the `current` one."""
        require_label("session_id", session_id)
        return [self.find(session_id, each) for each in await self._engine.line(session_id)]

    async def resolve(
        self,
        session_id: str,
        call_id: str,
        answer: bool | Deny | ToolCall | ToolResult,
        *,
        output_type: Any = None,
    ) -> SubmittedTurn:
        """Answer a pending call durably, as in `BareLoop.resolve`, and give the turn that goes on.

        The first answer counts: another one, from any process, changes nothing and gives the same
        turn. Each call's answer has a turn of its own, which ends `suspended` while other calls
        are pending. It has the `timeout`, `tools` and output schema of the turn that made the
        call. `output_type` is as in `find`.

        A call that does not wait, and was never answered here, is a `ConfigError`. So are edited
        arguments that do not fit, for whose check this waits until the turn begins. After that
        error, the call can be answered again.
        """
        require_label("session_id", session_id)
        call, asked_in, is_pending = await self._find_call(session_id, call_id)
        given = Resolution(call_id=call_id, asked_in=asked_in, answer=_encode_answer(call, answer))
        stem, last = answer_stem(asked_in, call_id), None
        for turn_id in (f"{stem}-{number}" for number in itertools.count(1)):
            if (standing := await self._engine.standing(session_id, turn_id)) == "unknown":
                break
            last = self.find(session_id, turn_id, output_type=output_type)
            if standing == "open":
                return last
        if last and is_pending:  # Unless that turn has run since, its answer was not taken.
            is_pending = (await self._find_call(session_id, call_id))[1:] == (asked_in, True)
        if not is_pending:
            if last is None:
                raise no_longer_waits(call_id)
            return last

        order = Order(session_id=session_id, turn_id=turn_id, prompt=None, resolution=given)
        if asked_in:
            order = cast(Order, order | await self._engine.terms(session_id, asked_in))
        await self._engine.enqueue(order, output_type)
        turn = self.find(session_id, turn_id, output_type=output_type)
        if isinstance(answer, ToolCall):
            await _require_accepted(turn)
        return turn

    async def _require_unfinished(self, session_id: str, turn_id: str) -> None:
        with contextlib.suppress(ConfigError):
            if (await self.store.read(session_id)).status == "unfinished":
                return
        if await self._engine.standing(session_id, turn_id) == "unknown":  # Or else it is a repeat.
            raise ConfigError(
                f"{session_id!r} has no unfinished turn for None to go on with; "
                "a prompt is a string, or a sequence of strings, Text, Image and File"
            )

    async def _find_call(self, session_id: str, call_id: str) -> tuple[ToolCall, str | None, bool]:
        """The latest call with this id, the turn that made it, and whether it is pending."""
        transcript = await self.store.read(session_id)
        pending = [call.id for call in transcript.pending]
        for message in reversed(transcript.messages):
            for call in message.tool_calls:
                if call.id == call_id:
                    return call, message.turn_id, call_id in pending
        raise ConfigError(f"there is no call {call_id!r}; the pending ones are {pending}")


async def _require_accepted(turn: SubmittedTurn) -> None:
    async with turn.watch() as events:
        while isinstance(event := await anext(events), TurnStarted):
            pass
    if isinstance(event, TurnEnded) and isinstance(event.error, ConfigError):
        raise event.error


def _encode_answer(call: ToolCall, answer: object) -> bool | dict[str, Any]:
    if answer is True:
        return True
    if isinstance(answer, ToolCall):
        edited(call, answer)
        try:
            parse_arguments(answer.arguments)
        except ValueError as exc:
            raise ConfigError(f"the edited arguments do not fit {call.name}: {exc}") from None
        return to_dict(answer)
    if answer is False or isinstance(answer, Deny | ToolResult):
        return to_dict(storable_result(result_of(call, answer), None))
    raise ConfigError(
        "answer a call with True, False, Deny(...), a ToolCall with edited arguments "
        f"or a ToolResult, not a {type(answer).__name__}"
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

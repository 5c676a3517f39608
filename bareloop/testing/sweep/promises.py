"""The five promises, as checks of one finished run. Each yields what it finds wrong.

Every agent of the tree is held to them, except for what only the outermost caller can see.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

import trio
from attrs import define, field

from bareloop import (
    AttemptDiscarded,
    Message,
    MessageCompleted,
    Outcome,
    Prompt,
    Role,
    StopReason,
    Suspend,
    Text,
    TextDelta,
    ToolFinished,
    ToolResult,
    ToolStarted,
    TurnCancelled,
    TurnEnded,
    TurnOutput,
)
from bareloop.conversation.history import History
from bareloop.conversation.rules import is_prompt, unfinished
from bareloop.conversation.text import valid_unicode
from bareloop.testing.rules import check_history
from bareloop.testing.script import ScriptError
from bareloop.testing.sweep.witness import SeenTurn, Witness, Work

Way = Literal["cancel", "interrupt", "scope", "leave", "raise"]


class RaisedInBlock(Exception):
    """What the way "raise" raises."""


@define
class RunEnding:
    """How a run ended, as its caller saw it."""

    #: None if the turn was over before its checkpoint came.
    way: Way | None = None
    #: What `cancel()` returned.
    accepted: bool = False
    #: The reader had reached the end of the stream before the cancel.
    read_to_end: bool = False
    read_after_cancel: bool = False
    interrupt_returned_early: bool = False
    raised: BaseException | None = None
    output: TurnOutput[Any] | None = None
    at: float = 0
    survivors: list[str] = field(factory=list)


def prompt(seen: Witness, ending: RunEnding, patience: float) -> Iterator[str]:
    if (cancelled_at := seen.cancelled_at) is None:
        return
    excused_until = cancelled_at  # A turn may wait for a sync tool, and for a tool's grace.
    for work in seen.work:
        ended_at = ending.at if work.ended_at is None else work.ended_at
        if work.tool and work.tool.on_cancel == "shield":
            excused_until = max(excused_until, min(ended_at, cancelled_at + work.tool.grace))
        elif work.tool and work.tool.on_cancel == "wait" and not work.tool.is_async:
            excused_until = max(excused_until, ended_at)
    if ending.at - excused_until > patience:
        slow = [str(work) for work in seen.work if (work.ended_at or 0) > excused_until + patience]
        yield (
            f"the turn ended {ending.at - cancelled_at:.3g} s after the cancel, with a patience of "
            f"{patience:g} s" + (f"; it waited for {' and '.join(slow)}" if slow else "")
        )


def contained(seen: Witness, ending: RunEnding) -> Iterator[str]:
    for survivor in ending.survivors:
        yield f"{survivor} outlived the turn"
    if ending.interrupt_returned_early:
        yield "interrupt() returned before the turn had settled"


def closed(turn: SeenTurn) -> tuple[Message, ...]:
    """The history as the next prompt finds it, which answers the calls of a suspended round."""
    if not (turn.open_calls and _is_suspended(turn)):
        return turn.messages
    results = [unfinished(call_id, began=False) for call_id in turn.open_calls]
    return (*turn.messages, Message(Role.TOOL, results))


def _is_suspended(turn: SeenTurn) -> bool:
    end = turn.events[-1]
    return isinstance(end, TurnEnded) and end.stop_reason is StopReason.SUSPENDED


def valid(seen: Witness, ending: RunEnding) -> Iterator[str]:
    """The sweep also sends a next request, which needs the scenario to be still open."""
    if isinstance(ending.raised, ScriptError):
        yield str(ending.raised)
    for turn in seen.turns:
        try:
            check_history(closed(turn))
        except ScriptError as error:
            yield turn.place + str(error)


def true(seen: Witness, ending: RunEnding, prompt: Prompt | None) -> Iterator[str]:
    for what in seen.started_late:
        yield f"{what} started after the cancel"
    root = seen.root
    told = tuple(root.added) if ending.output is None else ending.output.messages
    added = root.messages[len(root.base) :]
    if prompt is not None and added and added[0].role is Role.TOOL:
        added = added[1:]  # The answers to calls that were waiting before this turn.
    if added and told[-len(added) :] != added:
        yield "the history does not end in the messages of the turn's output"
    turn_id = root.events[0].turn_id
    prompts = [m for m in root.messages if m.turn_id == turn_id and is_prompt(m)]
    if prompt is not None and not (prompts and _begins_with(told, prompt)):
        yield "the prompt is not in the history"
    for turn in seen.turns:
        if turn.messages[: len(turn.base)] != turn.base:
            yield f"{turn.place}the history from before the turn has changed"
        for problem in (*_speech(turn), *_results(turn)):
            yield turn.place + problem
    journal = root.loop.journal
    if journal is not None and _live_state(History(journal.load())) != _live_state(root.history):
        yield "the journal does not hold the loop's history"


def _live_state(history: History) -> object:
    agents = {call_id: _live_state(agent) for call_id, agent in history.agents.items()}
    return history.messages, history.states, history.pending, agents


def _begins_with(messages: tuple[Message, ...], prompt: Prompt) -> bool:
    parts = [prompt] if isinstance(prompt, str) else prompt
    text = "".join(p if isinstance(p, str) else p.text for p in parts if isinstance(p, str | Text))
    return any(_same(message.text, text) for message in messages)


def _same(one: str, other: str) -> bool:
    return valid_unicode(one).split() == valid_unicode(other).split()


def _speech(turn: SeenTurn) -> Iterator[str]:
    live, completed = "", []
    for event in turn.events:
        if isinstance(event, TextDelta):
            live += event.text
        elif isinstance(event, AttemptDiscarded | MessageCompleted):
            live = ""
            if isinstance(event, MessageCompleted):
                completed.append(event.message.text)
    replies = [message for message in turn.added if message.role is Role.ASSISTANT]
    whole = [message.text for message in replies if not message.partial]
    if not _same("".join(whole), "".join(completed)):
        yield f"the model completed {completed}, but the history has {whole}"
    kept = "".join(message.text for message in replies if message.partial)
    # The text of an attempt that had already failed need not be kept.
    was_live = turn.must_stop and any(
        work.was_running_at_cancel and not work.tool and work.state != "raised"
        for work in turn.work
    )
    if (kept or was_live) and not _same(kept, live):
        yield f"the text {live!r} was streamed, but {kept!r} is kept as partial"


def _results(turn: SeenTurn) -> Iterator[str]:
    finished = [event.result for event in turn.events if isinstance(event, ToolFinished)]
    # While a round is open, its results are not in a message yet.
    results = {result.call_id: result for result in finished if result.call_id in turn.open_calls}
    results |= {result.call_id: result for each in turn.added for result in each.tool_results}
    entries: dict[str, Work] = {}  # The last entry into each call.
    for work in turn.work:
        earlier = entries.get(work.call_id)
        if earlier and not (turn.calls_are_hooked or isinstance(earlier.value, Suspend)):
            yield f"{work} ran twice"
        if work.tool:
            entries[work.call_id] = work
    for call_id, work in entries.items():
        if (result := results.get(call_id)) is None:
            if not (isinstance(work.value, Suspend) and call_id in turn.open_calls):
                yield f"{work} ran, but has no result"
        elif not _fits(turn, work, result):
            yield f"{work} {work.state}, but is recorded as {result.outcome}: {result.text!r:.200}"

    # A thread that is abandoned as it starts may not have reached the function yet.
    loose = {tool.name for tool in turn.loop.tools if Work(tool).abandonable}
    reported = Counter(result.call_id for result in finished)
    # Without this event, an answer such as `approve`'s took the tool's place.
    started = {event.call.id for event in turn.events if isinstance(event, ToolStarted)}
    for call in (call for message in turn.added for call in message.tool_calls):
        outcome = results[call.id].outcome if call.id in results else None
        claims_to_have_begun = (
            outcome is Outcome.OK and call.id in started and not turn.calls_are_hooked
        ) or (
            outcome is Outcome.INTERRUPTED
            and call.name not in loose
            and (call.id in started or not turn.calls_are_hooked)
        )
        if claims_to_have_begun and call.id not in entries:
            yield f"the tool {call.name} ({call.id}) never began, but is recorded as {outcome}"
        if reported[call.id] != 1 and (reported[call.id] or call.id not in turn.open_calls):
            yield f"ToolFinished came {reported[call.id]} times for {call.id}"


def _fits(turn: SeenTurn, work: Work, result: ToolResult) -> bool:
    """Whether a result says what its tool's function really did."""
    assert work.tool is not None
    if turn.calls_are_hooked:
        return result.outcome is not Outcome.NOT_STARTED
    if isinstance(work.value, Suspend):  # It was withdrawn as it waited.
        return result.outcome is Outcome.INTERRUPTED
    if work.call_id in turn.delegated and work.state != "returned":
        return result.outcome in (Outcome.INTERRUPTED, Outcome.ERROR)
    if work.tool.timeout is not None and result.outcome is Outcome.ERROR:
        return True
    if work.state in ("running", "cancelled") or (
        work.abandonable and result.outcome is Outcome.INTERRUPTED
    ):
        return result.outcome is Outcome.INTERRUPTED
    if work.state == "raised":
        return result.outcome is Outcome.ERROR
    if isinstance(work.value, ToolResult):
        return result.outcome is work.value.outcome
    # Only the start, since a long result is capped.
    start = valid_unicode(work.value).strip()[:20] if isinstance(work.value, str) else ""
    return result.outcome is Outcome.OK and start in result.text


def plain(seen: Witness, ending: RunEnding) -> Iterator[str]:
    raised, way = ending.raised, ending.way
    if isinstance(raised, BaseExceptionGroup):
        yield f"the turn raised a group: {raised!r}"
    for turn in reversed(seen.turns):  # The swept turn comes last, so its ending stays in `ends`.
        ends = [event for event in turn.events if isinstance(event, TurnEnded)]
        if len(ends) != 1 or ends[0] is not turn.events[-1]:
            yield f"{turn.place}TurnEnded came {len(ends)} times, and must come once, and last"
            return
    [end] = ends
    cancelled = end.stop_reason is StopReason.CANCELLED
    # A turn that had nothing left to do may have recorded an ending of its own first.
    was_at_work = any(work.was_running_at_cancel for work in seen.work)
    if (ending.accepted or was_at_work) and not cancelled:
        yield f"the turn was cancelled at work, but ended in {end.stop_reason}: {end.error!r}"
    if ending.output is not None and ending.output.stop_reason is not end.stop_reason:
        yield f"the output says {ending.output.stop_reason}, but TurnEnded says {end.stop_reason}"
    if ending.accepted and ending.read_after_cancel:
        yield "a read after cancel() gave an event, and should have raised"

    expected: type = type(end.error)
    if way == "raise":
        expected = RaisedInBlock
    elif way == "scope" and not (ending.read_to_end and raised is end.error):
        expected = trio.Cancelled
    elif way is not None and cancelled:
        expected = type(None) if way == "leave" else TurnCancelled
    if type(raised) is not expected:
        wanted = "nothing" if expected is type(None) else expected.__name__
        yield f"the turn raised {'nothing' if raised is None else repr(raised)}, not {wanted}"

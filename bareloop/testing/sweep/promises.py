"""The five promises, as checks of one finished run. Each yields what it finds wrong."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

import trio
from attrs import define, field

from bareloop import (
    AttemptDiscarded,
    Event,
    Message,
    MessageCompleted,
    Outcome,
    Prompt,
    Role,
    StopReason,
    Text,
    TextDelta,
    ToolFinished,
    ToolResult,
    ToolStarted,
    TurnCancelled,
    TurnEnded,
    TurnOutput,
)
from bareloop.adapters import History, unfinished, valid_unicode
from bareloop.testing.rules import check_history
from bareloop.testing.script import ScriptError
from bareloop.testing.sweep.witness import Witness, Work

Way = Literal["cancel", "interrupt", "scope", "leave", "raise"]


class RaisedInBlock(Exception):
    """What the way "raise" raises."""


@define
class Ending:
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


def prompt(seen: Witness, ending: Ending, patience: float) -> Iterator[str]:
    if (cancelled_at := seen.cancelled_at) is None:
        return
    excused_until = cancelled_at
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


def contained(seen: Witness, ending: Ending) -> Iterator[str]:
    for survivor in ending.survivors:
        yield f"{survivor} outlived the turn"
    if ending.interrupt_returned_early:
        yield "interrupt() returned before the turn had settled"


def closed(seen: Witness) -> tuple[Message, ...]:
    """The history as the next prompt finds it, which answers the calls of a suspended round."""
    history = seen.loop.history
    if not (seen.loop.pending and any(_ended_in(e, StopReason.SUSPENDED) for e in seen.events)):
        return history
    results = [unfinished(call.id, began=False) for call in history[-1].tool_calls]
    return (*history, Message(Role.TOOL, results))


def _ended_in(event: Event, reason: StopReason) -> bool:
    return isinstance(event, TurnEnded) and event.stop_reason is reason


def valid(seen: Witness, ending: Ending) -> Iterator[str]:
    """The sweep also sends a next request, which needs the scenario to be still open."""
    if isinstance(ending.raised, ScriptError):
        yield str(ending.raised)
    try:
        check_history(closed(seen))
    except ScriptError as error:
        yield str(error)


def true(seen: Witness, ending: Ending, prompt: Prompt | None) -> Iterator[str]:
    for what in seen.started_late:
        yield f"{what} started after the cancel"
    history, base = seen.loop.history, seen.base
    if history[: len(base)] != base:
        yield "the history from before the turn has changed"
    added = history[len(base) :]
    if prompt is not None and added and added[0].role is Role.TOOL:
        added = added[1:]  # The answers to calls that were waiting before this turn.
    # After a compaction, only the output still has all of the turn.
    told = added if ending.output is None else ending.output.messages
    if added and told[-len(added) :] != added:
        yield "the history does not end in the messages of the turn's output"
    turn_id = seen.events[0].turn_id if seen.events else None
    prompts = [m for m in history if m.turn_id == turn_id and m.role is Role.USER and not m.source]
    if prompt is not None and not (prompts and _begins_with(told or history, prompt)):
        yield "the prompt is not in the history"
    yield from _speech(seen, told)
    yield from _results(seen, told)
    journal = seen.loop.journal
    if journal is not None and tuple(History(journal.load()).messages) != history:
        yield "the journal does not hold the loop's history"


def _begins_with(messages: tuple[Message, ...], prompt: Prompt) -> bool:
    parts = [prompt] if isinstance(prompt, str) else prompt
    text = "".join(p if isinstance(p, str) else p.text for p in parts if isinstance(p, str | Text))
    return any(_same(message.text, text) for message in messages)


def _same(one: str, other: str) -> bool:
    return valid_unicode(one).split() == valid_unicode(other).split()


def _speech(seen: Witness, told: tuple[Message, ...]) -> Iterator[str]:
    live, completed = "", []
    for event in seen.events:
        if isinstance(event, TextDelta):
            live += event.text
        elif isinstance(event, AttemptDiscarded | MessageCompleted):
            live = ""
            if isinstance(event, MessageCompleted):
                completed.append(event.message.text)
    replies = [message for message in told if message.role is Role.ASSISTANT]
    whole = [message.text for message in replies if not message.partial]
    if not _same("".join(whole), "".join(completed)):
        yield f"the model completed {completed}, but the history has {whole}"
    kept = "".join(message.text for message in replies if message.partial)
    # The text of an attempt that had already failed need not be kept.
    was_live = any(not work.tool and work.state != "raised" for work in seen.running_at_cancel)
    if (kept or was_live) and not _same(kept, live):
        yield f"the text {live!r} was streamed, but {kept!r} is kept as partial"


def _results(seen: Witness, told: tuple[Message, ...]) -> Iterator[str]:
    results = {result.call_id: result for message in told for result in message.tool_results}
    finished = [event.result for event in seen.events if isinstance(event, ToolFinished)]
    waiting = seen.loop.history[-1].tool_calls if seen.loop.pending else ()
    if waiting:  # The round is open, so its results are not in a message yet.
        results = {result.call_id: result for result in finished} | results
    runs = [work for work in seen.work if work.tool]
    began = Counter(work.call_id for work in runs)
    for work in runs:
        if began[work.call_id] > 1 and not seen.calls_are_hooked:
            yield f"{work} ran {began[work.call_id]} times"
        elif (result := results.get(work.call_id)) is None:
            yield f"{work} ran, but has no result"
        elif not (
            result.outcome != "not_started" if seen.calls_are_hooked else _fits(work, result)
        ):
            yield f"{work} {work.state}, but is recorded as {result.outcome}: {result.text!r:.200}"

    # A thread that is abandoned as it starts may not have reached the function yet.
    loose = {tool.name for tool in seen.loop.tools if Work(tool).abandonable}
    reported = Counter(result.call_id for result in finished)
    # Without this event, an answer such as `approve`'s took the tool's place.
    started = {event.call.id for event in seen.events if isinstance(event, ToolStarted)}
    for call in (call for message in told for call in message.tool_calls):
        outcome = results[call.id].outcome if call.id in results else None
        claims = (outcome is Outcome.OK and call.id in started and not seen.calls_are_hooked) or (
            outcome is Outcome.INTERRUPTED and call.name not in loose
        )
        if claims and call.id not in began:
            yield f"the tool {call.name} ({call.id}) never began, but is recorded as {outcome}"
        if reported[call.id] != 1 and (reported[call.id] or call not in waiting):
            yield f"ToolFinished came {reported[call.id]} times for {call.id}"


def _fits(work: Work, result: ToolResult) -> bool:
    assert work.tool is not None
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


def plain(seen: Witness, ending: Ending) -> Iterator[str]:
    raised, way = ending.raised, ending.way
    ends = [event for event in seen.events if isinstance(event, TurnEnded)]
    if isinstance(raised, BaseExceptionGroup):
        yield f"the turn raised a group: {raised!r}"
    if len(ends) != 1 or ends[0] is not seen.events[-1]:
        yield f"TurnEnded came {len(ends)} times, and must come once, as the last event"
        return
    [end] = ends
    cancelled = end.stop_reason is StopReason.CANCELLED
    # A turn that had nothing left to do may have recorded an ending of its own first.
    if (ending.accepted or seen.running_at_cancel) and not cancelled:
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

"""Properties of the fold, for any records that it accepts."""

from contextlib import suppress

from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

from bareloop import (
    CallFinished,
    CallResolved,
    CallStarted,
    CallSuspended,
    Message,
    MessageAdded,
    Snapshot,
    SteerQueued,
    ToolCall,
    ToolResult,
    TurnClosed,
    TurnResumed,
    from_dict,
    to_dict,
)
from bareloop.adapters import History
from bareloop.conversation.history import Step
from bareloop.testing.rules import check_history

MOVES = ["prompt", "answer", "pause", "calls", "calls", "steer", "closed", "resumed", "compact"]
MOVES += ["suspend", "suspend", "approve", "deny", "start", "start", "finish", "finish"]
plans = st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 2)), max_size=40)


def record_for(move, n, history, serial):
    ids = [*history.calls] or ["none"]
    call = ToolCall(ids[n % len(ids)], "f")
    calls = [ToolCall(f"c{serial}-{each}", "f") for each in range(n + 1)]
    return {
        "prompt": MessageAdded(Message("user", "Go")),
        "answer": MessageAdded(Message("assistant", "Hi", stop_reason="end_turn")),
        "pause": MessageAdded(Message("assistant", "Hm", stop_reason="pause")),
        "calls": MessageAdded(Message("assistant", calls, stop_reason="tool_call")),
        "steer": SteerQueued(Message("user", f"steer {serial}", source="steer")),
        "closed": TurnClosed("t", "cancelled"),
        "resumed": TurnResumed("t"),
        "compact": None
        if history.calls
        else Snapshot("compacted", tuple(history.messages), tuple(history.queued)),
        "suspend": CallSuspended(call, ids[-1] if call.id != ids[-1] else None),
        "approve": CallResolved(evolve(call, arguments='{"edited": true}')),
        "deny": CallResolved(call, ToolResult(call.id, "No", "denied")),
        "start": CallStarted(call.id),
        "finish": CallFinished(ToolResult(call.id, "Real")),
    }[move]


def walk(plan):
    """After each record that fits: the history, and the records so far."""
    records = [MessageAdded(Message("user", "First"))]
    history = History(records)
    for serial, (move, n) in enumerate(plan):
        before = state(history)
        with suppress(ValueError):
            history.apply(record := record_for(move, n, history, serial))
            records.append(record)
            yield history, records
            continue
        assert state(history) == before  # A record that does not fit changes nothing.


def state(history):
    runnable = [entry.call for entry in history.runnable()]
    return (
        [*history.messages],
        [*history.queued],
        history.pending,
        runnable,
        history.status,
        history.next_step(),
    )


@settings(max_examples=150)
@given(plans)
def test_closing_leads_to_a_valid_and_true_history_that_keeps_all_steering(plan):
    for history, records in walk(plan):
        closed = History([*records, *history.closing()])
        check_history(closed.messages)
        assert (closed.closing(), closed.pending, closed.queued) == ([], (), [])
        steering = [r.message for r in records if isinstance(r, SteerQueued)]
        assert [m for m in closed.messages if m.source] == steering
        expected = {}
        for record in records:
            match record:
                case CallStarted(call_id):
                    expected[call_id] = "interrupted"
                case CallFinished(result) | CallResolved(_, ToolResult() as result):
                    expected[result.call_id] = result.outcome
        for result in (r for message in closed.messages for r in message.tool_results):
            assert result.outcome == expected.get(result.call_id, "not_started")


@settings(max_examples=150)
@given(plans)
def test_no_call_can_start_twice_or_while_it_waits(plan):
    for history, records in walk(plan):
        started = [record.call_id for record in records if isinstance(record, CallStarted)]
        waiting = {r.call.id for r in records if isinstance(r, CallSuspended)}
        waiting -= {r.call.id for r in records if isinstance(r, CallResolved)}
        runnable = {entry.call.id for entry in history.runnable()}
        assert len(started) == len(set(started))
        assert not waiting & (runnable | set(started))
        assert not runnable & set(started)


@given(plans)
def test_a_restart_from_the_last_snapshot_finds_the_same_state(plan):
    for history, records in walk(plan):
        start = max((n for n, r in enumerate(records) if isinstance(r, Snapshot)), default=0)
        assert state(History(from_dict(to_dict(r)) for r in records[start:])) == state(history)


@settings(max_examples=150)
@given(plans)
def test_repairs_keep_what_waits_and_are_needed_once(plan):
    for history, records in walk(plan):
        repaired = History([*records, *history.repairs()])
        assert repaired.pending == history.pending
        assert not any(isinstance(each.last, CallStarted) for each in repaired.calls.values())
        assert not any(isinstance(record, CallFinished) for record in repaired.repairs())
        if repaired.next_step() is Step.WAIT:
            assert repaired.status == "suspended"
        if repaired.status == "idle":
            assert repaired.next_step() is Step.STOP

"""Properties of the fold, for any records that it accepts."""

from contextlib import suppress

from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

from bareloop import (
    AgentRecord,
    CallFinished,
    CallResolved,
    CallStarted,
    CallSuspended,
    Message,
    MessageAdded,
    Snapshot,
    StateChanged,
    SteerQueued,
    ToolCall,
    ToolResult,
    TurnClosed,
    TurnResumed,
    WaitEnded,
    from_dict,
    to_dict,
)
from bareloop.adapters import History
from bareloop.testing.rules import check_history

MOVES = ["prompt", "answer", "pause", "calls", "calls", "steer", "closed", "resumed", "compact"]
MOVES += ["suspend", "suspend", "approve", "deny", "start", "start", "finish", "finish"]
MOVES += ["start to retry", "wake", "state", "agent", "checkpoint"]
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
        "compact": None if history.calls else history.compacted(tuple(history.messages)),
        "checkpoint": history.snapshot(),
        "suspend": CallSuspended(call),
        "start to retry": CallStarted(call.id, key="k", retry=True),
        "wake": WaitEnded(call.id, call.id, {"n": serial}),
        "state": StateChanged("Todo", {"n": serial}),
        "agent": AgentRecord(call.id, MessageAdded(Message("user", "Do it", turn_id="inner"))),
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
    return (
        [*history.messages],
        [*history.queued],
        history.pending,
        [call_id for call_id in history.calls if history.is_ready(call_id)],
        history.status,
        history.ending,
        {**history.states},
        history.rewound(1).states,
        (history.turn.rounds, history.turn.between_rounds),
        {key: state(agent) for key, agent in history.agents.items()},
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
def test_a_call_starts_again_only_to_retry_or_after_an_answer(plan):
    *_, (_, records) = walk([*plan, ("steer", 0)])
    may_start = {}
    for record in records:
        match record:
            case CallStarted(call_id):
                assert may_start.get(call_id, True)
                may_start[call_id] = record.retry or (call_id, "early") in may_start
            case CallSuspended(call):
                may_start[call.id] = may_start.pop((call.id, "early"), False)
            case CallResolved(ToolCall(call_id)):
                may_start[call_id] = True
            case WaitEnded(call_id):
                may_start[call_id] = may_start[call_id, "early"] = True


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
        lasts = [each.last for each in repaired.calls.values()]
        assert all(last.retry for last in lasts if isinstance(last, CallStarted))
        assert not any(isinstance(record, CallFinished) for record in repaired.repairs())
        if repaired.calls and not any(map(repaired.is_ready, repaired.calls)):
            assert repaired.status == "suspended"

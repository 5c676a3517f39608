import pytest

from bareloop import (
    AgentEvent,
    AttemptDiscarded,
    Steered,
    TextDelta,
    ToolCallDelta,
    ToolProgress,
)
from bareloop.eventlog import EventLog


def inner(path, event):
    for call_id in reversed(path):
        event = AgentEvent(call_id, event)
    return event


def log_of(events):
    log = EventLog()
    for event in events:
        log.append(event)
    return log


def test_each_agents_deltas_merge_and_are_discarded_apart():
    paths = "a", "b", "ac"
    log = log_of(inner(path, TextDelta(str(n))) for n in range(3) for path in paths)
    assert log.events == [inner(path, TextDelta("012")) for path in paths]
    log.append(discarded := inner("a", AttemptDiscarded(None)))
    assert log.events == [inner("b", TextDelta("012")), inner("ac", TextDelta("012")), discarded]


def test_the_arguments_of_two_calls_stay_apart():
    log = log_of(ToolCallDelta(call_id, "x") for call_id in "aabb")
    assert log.events == [ToolCallDelta("a", "xx"), ToolCallDelta("b", "xx")]


@pytest.mark.parametrize("path", ["", "a", "ab"])
def test_only_the_latest_progress_of_each_call_is_kept(path):
    reports = [inner(path, ToolProgress(id, str(n))) for n in range(500) for id in "xy"]
    assert log_of(reports).events == reports[-200:]


def test_only_the_latest_rounds_of_an_inner_agent_are_kept():
    events = [inner("a", Steered(str(n), round=n)) for n in range(500)]
    assert log_of(events).events == events[-100:]


async def test_each_cursor_gets_all_once_at_its_own_pace():
    log = log_of([TextDelta("a")])
    with log.follow() as quick, log.follow() as slow:
        assert await quick.read() == [TextDelta("a")]
        for text in "bc":
            log.append(TextDelta(text))
            assert await quick.read() == [TextDelta(text)]
        log.close()
        assert [await slow.read(), await slow.read()] == [[TextDelta("abc")], []]
    with log.follow() as late:
        assert [await late.read(), await late.read()] == [[TextDelta("abc")], []]

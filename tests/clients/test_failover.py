import pytest
import trio
import trio.testing

from bareloop import (
    ApiError,
    AttemptDiscarded,
    BareLoop,
    ConfigError,
    Failover,
    StreamHandler,
    TextDelta,
    TurnCancelled,
)
from bareloop.testing import (
    Call,
    Reset,
    Say,
    ScriptedClient,
    Stall,
    Status,
    StreamError,
    open_fault_server,
)
from tests.clients.support import ask, failure

HANDLED = {"stream_handler": StreamHandler()}
QUOTA = Status(429, body={"error": {"code": "insufficient_quota", "message": "Spent."}})


def throttled(seconds):
    return Status(429, {"retry-after": str(seconds)})


def backup():
    return ScriptedClient(default="backup")


async def test_one_failure_moves_only_that_request(autojump_clock):
    client = Failover(ScriptedClient(Status(500), "primary", Reset(), "primary"), backup())
    assert [await ask(client) for _ in range(4)] == ["backup", "primary"] * 2


async def test_it_rests_a_failing_client_and_returns_when_it_recovers(autojump_clock):
    primary = ScriptedClient(*[Status(500)] * 3, default="primary")
    client = Failover(primary, backup())
    for pause, requests in [(0, 1), (0, 2), (0, 2), (29, 2), (1, 3), (29, 3)]:
        await trio.sleep(pause)
        assert (await ask(client), len(primary.requests)) == ("backup", requests)
    await trio.sleep(1)
    assert await ask(client) == await ask(client) == "primary"


async def test_one_probe_at_a_time_and_a_cancelled_one_is_replaced(autojump_clock):
    primary = ScriptedClient(Status(500), Stall(), "primary")
    client = Failover(primary, backup(), failures=1, cooldown=5)
    await ask(client)
    await trio.sleep(5)
    async with BareLoop(client).turn_stream("Hi"):
        await trio.testing.wait_all_tasks_blocked()
        assert await ask(client) == await ask(client) == "backup"
        assert len(primary.requests) == 2
    assert await ask(client) == "primary"


@pytest.mark.parametrize(
    "fault",
    [Stall(), Say("half", then=Stall()), Say("half", then=Reset()), Status(500), throttled(1)],
)
async def test_the_default_handler_reaches_the_backup_and_nothing_is_doubled(fault, autojump_clock):
    shown, spare = [], backup()

    def watch(event):
        if isinstance(event, TextDelta):
            shown.append(event.text)
        elif isinstance(event, AttemptDiscarded):
            shown.clear()

    client = Failover(ScriptedClient(default=fault), spare)
    assert await ask(client, on_event=watch, **HANDLED) == "backup"
    assert shown == ["backup"] and spare.requests[0].stream


async def test_each_retry_goes_to_another_client(autojump_clock):
    stalled = [ScriptedClient(Stall()) for _ in range(3)]
    assert await ask(Failover(*stalled, backup()), **HANDLED) == "backup"


async def test_stalls_count_as_failures(autojump_clock):
    client = Failover(ScriptedClient(Stall(), Stall()), backup())
    for _ in range(3):
        assert await ask(client, **HANDLED) == "backup"
    assert 600 < trio.current_time() < 602


@pytest.mark.parametrize("piece", ["half", Call("look")])
async def test_without_a_handler_a_failure_after_output_ends_the_turn(piece, autojump_clock):
    spare = backup()
    error = await failure(Failover(ScriptedClient(Say(piece, then=Reset())), spare))
    assert (error.kind, error.phase, spare.requests) == ("network", "stream", [])


@pytest.mark.parametrize(
    "fault",
    [
        throttled(3600),
        QUOTA,
        Status(401),
        Say("half", then=StreamError("quota")),
    ],
)
async def test_what_would_end_a_turn_does_not_while_a_backup_is_healthy(fault, autojump_clock):
    primary = ScriptedClient(default=fault)
    client = Failover(primary, ScriptedClient(Status(500), Status(500), default="backup"))
    assert await ask(client, **HANDLED) == await ask(client) == "backup"
    assert len(primary.requests) == 1 and trio.current_time() < 10


async def test_retry_after_is_obeyed_beyond_the_cooldown(autojump_clock):
    client = Failover(ScriptedClient(throttled(100), "primary"), backup())
    for pause, text in [(0, "backup"), (99, "backup"), (1, "primary")]:
        await trio.sleep(pause)
        assert await ask(client) == text


async def test_when_all_are_throttled_the_shortest_wait_counts(autojump_clock):
    primary = ScriptedClient(throttled(20), "primary")
    client = Failover(primary, ScriptedClient("backup", throttled(3600)))
    assert await ask(client) == "backup"
    await trio.sleep(5)
    assert await ask(client, **HANDLED) == "primary"
    assert trio.current_time() == 20


async def test_when_all_fail_for_good_the_error_names_each(autojump_clock):
    client = Failover(ScriptedClient(QUOTA, "primary"), ScriptedClient(Status(401)))
    error = await failure(client, **HANDLED)
    assert (error.kind, error.retryable, error.earlier) == ("quota", False, ())
    assert "the primary failed" in str(error) and "backup 1 failed" in str(error)
    assert await ask(client) == "primary"


async def test_a_clients_own_error_is_left_as_it_was(autojump_clock):
    error = ApiError("Spent.", kind="quota")
    await failure(Failover(ScriptedClient(error), ScriptedClient(Status(500))))
    assert (str(error), error.retryable) == ("Spent.", False)


async def test_the_callers_own_doing_is_no_failure(autojump_clock):
    overflow = ApiError("Too long.", kind="context_overflow")
    primary, spare = ScriptedClient(Status(400), overflow, KeyError(), *[Stall()] * 3), backup()
    client = Failover(primary, spare, failures=1)
    assert (await failure(client, **HANDLED)).kind == "bad_request"
    assert (await failure(client, **HANDLED)).kind == "context_overflow"
    with pytest.raises(KeyError):
        await ask(client)
    with trio.move_on_after(1):
        await ask(client, **HANDLED)
    loop = BareLoop(client, **HANDLED)
    with pytest.raises(TurnCancelled):
        async with loop.turn_stream("Hi") as events:
            await trio.sleep(1)
            loop.cancel()
            await events.collect()
    async with loop.turn_stream("Hi"):
        await trio.sleep(1)
    primary.add("primary")
    assert (await ask(client), spare.requests) == ("primary", [])


async def test_usage_is_incomplete_if_a_failed_client_had_begun_to_count(autojump_clock):
    client = Failover(ScriptedClient(Status(500), Say(then=Reset())), backup())
    assert (await BareLoop(client).turn("Hi")).usage.complete
    assert not (await BareLoop(client).turn("Hi")).usage.complete


async def test_across_providers():
    async with (
        open_fault_server(Status(529), Status(529)) as down,
        open_fault_server("backup", Reset(), default=Reset()) as up,
        down.client("anthropic") as primary,
        up.client("gemini") as spare,
    ):
        client = Failover(primary, spare)
        assert await ask(client) == "backup"
        error = await failure(client)
    assert "529" in str(error) and "broke" in str(error)
    assert not down.violations and not up.violations


@pytest.mark.parametrize(
    ("clients", "options"),
    [(["openai:m"], {}), ([[backup()]], {}), ([backup()], {"failures": 0})],
)
def test_bad_input(clients, options):
    with pytest.raises(ConfigError):
        Failover(*clients, **options)

"""examples/on_call.py, whose worker is killed again and again."""

import os
import subprocess
import sys

import pytest
import trio

from bareloop import CallFinished, LimitExceeded, open_runner, open_store
from bareloop.conversation.records import innermost
from tests.outside import ROOT

EXAMPLE = ROOT / "examples" / "on_call.py"


def start(folder, *arguments, **settings):
    """What it prints is added to the file `log`."""
    env = os.environ | {"PYTHONPATH": str(ROOT), "ON_CALL_CHECK_AFTER": "0.05"} | settings
    with (folder / "log").open("a") as log:
        return subprocess.Popen(
            [sys.executable, EXAMPLE, *arguments], cwd=folder, env=env, stdout=log
        )


async def finished_calls(store):
    exports = [await store.export(each.session_id) for each in await store.list()]
    return sum(type(innermost(record)) is CallFinished for each in exports for record in each)


async def test_it_handles_every_alert_once_though_it_is_killed_throughout(tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) < 150
    alerts = [("acme", "A-1"), ("acme", "A-2"), ("bolt", "B-1")]
    log, kills, finished = tmp_path / "log", 0, 0
    assert start(tmp_path, "alert", "acme", "A-1", "A-1").wait() == 0
    async with open_store(tmp_path / "on_call.db") as store, open_runner(store, None) as desk:
        turns = [
            await desk.submit(f"{t}/ops", id, turn_id=id, metadata={"alert": id}, behind=True)
            for t, id in alerts
        ]

        async def is_done():
            listed = await store.list()
            states = [await store.read(each.session_id) for each in listed]
            return sum(m.text.startswith("Handled") for s in states for m in s.messages) == 3

        while not await is_done():
            with start(tmp_path, "run") as worker:
                try:  # Each worker dies as soon as it is seen to have finished two calls.
                    while await finished_calls(store) < finished + 2 and not await is_done():
                        assert worker.poll() is None
                        for each in await store.list(waiting=True):
                            for call in (await store.read(each.session_id)).pending:
                                await desk.resolve(each.session_id, call.id, True)
                        await trio.sleep(0.01)
                finally:
                    worker.kill()
            kills, finished = kills + 1, await finished_calls(store)

        restarts = [line.split()[-1] for line in log.read_text().splitlines() if "restart" in line]
        assert len(restarts) == len(set(restarts)) and kills >= 3
        for tenant, count in ("acme", 2), ("bolt", 1):
            transcript = await store.read(f"{tenant}/ops")
            results = [result for each in transcript.messages for result in each.tool_results]
            assert [each.outcome for each in results] == ["ok"] * 5 * count
            assert results[-1].text == "[]"
        for turn in turns:  # A restart that left no line in the log must have been cut off.
            records = map(innermost, await store.export(turn.session_id))
            outcomes = [each.result.outcome for each in records if type(each) is CallFinished]
            assert turn.turn_id in restarts or "interrupted" in outcomes


async def test_a_tenant_stops_at_its_cap(tmp_path):
    async with open_store(tmp_path / "on_call.db") as store, open_runner(store, None) as desk:
        with start(tmp_path, "run", ON_CALL_TOKENS="1") as worker:
            try:
                for name, replies in ("acme/ops", 1), ("acme/other", 0), ("bolt/ops", 1):
                    turn = await desk.submit(name, "db is slow")
                    with pytest.raises(LimitExceeded, match="its cap"):
                        await turn.output()
                    assert (
                        sum(each.role == "assistant" for each in await turn.messages()) == replies
                    )
            finally:
                worker.kill()

"""The `bareloop worker` command, the example in docs/temporal.md, and what Temporal has stored."""

import asyncio
import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from temporalio.client import Client, WorkflowHistory
from temporalio.worker import Replayer, Worker

from bareloop import ConfigError
from bareloop.cli.worker import main
from bareloop.integrations.temporal.workflows import ConversationWorkflow, TurnWorkflow
from bareloop.testing import Call
from tests.outside import ROOT

STORE = "--store=postgresql://127.0.0.1:1/unused"


def test_the_manual(cluster, tmp_path):
    page = (ROOT / "docs" / "temporal.md").read_text("utf-8")
    agent, client = re.findall(r"```python\n(.*?)```", page, re.S)
    model = f"'openai-chat:m', base_url={cluster.model.base_url('openai-chat')!r}, api_key='dummy'"
    agent, found = re.subn('"anthropic:[^"]*"', model, agent)
    assert found == 1
    (tmp_path / "agent.py").write_text(agent)
    client = client.replace("open_temporal(store)", "open_temporal(store, task_queue='manual')")

    worker = cluster.workers.start("--task-queue=manual", factory="agent:factory", cwd=tmp_path)
    try:
        command = [sys.executable, "-W", "error", "-c", client]
        done = subprocess.run(command, env=cluster.workers.env, capture_output=True, text=True)
    finally:
        worker.process.terminate()
        status = worker.process.wait()
    assert (done.returncode, done.stderr, status) == (0, "", 0)
    assert done.stdout.endswith("Re: Where is my parcel?\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["agent:factory"], "needs a postgresql:// URL"),
        (["agent:factory", "--store=agent.db"], "needs a postgresql:// URL"),
        (["agent.py", STORE], "expected MODULE:FACTORY"),
        (["no_such_module:factory", STORE], "No module named 'no_such_module'"),
        (["json:absent", STORE], "has no attribute 'absent'"),
        (["builtins:list", STORE], "make it an @asynccontextmanager"),
        (["agent:factory", STORE, "--grace=nan"], "expected seconds"),
        (["agent:factory", STORE, "--max-turns=0"], "whole number above 0"),
    ],
)
def test_bad_arguments(arguments, words, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with pytest.raises(ConfigError, match=words):
        main(arguments)


@pytest.mark.parametrize("release", [1, 2, 3])
def test_stored_histories_replay(release):
    """Each sample is as its release ran it, so never record one again.

    1. An API retry, cancels, a termination, a half submission and a continue-as-new.
    2. Answers, a call that waits, queued prompts, and turns that were running or put aside.
    3. Those again, with timers, deadlines, held prompts and a prompt that gave way to them.
    """
    sample = Path(__file__).with_name(f"version_{release}.json.gz")
    stored = json.loads(gzip.decompress(sample.read_bytes()))

    async def replay():
        replayer = Replayer(workflows=[ConversationWorkflow, TurnWorkflow])
        for name, history in stored:
            await replayer.replay_workflow(WorkflowHistory.from_json(name, history))

    assert len(stored) > 4
    asyncio.run(replay())


def test_a_turn_that_leaves_and_joins_again_at_once_holds_up_no_other(cluster):
    """A repeated `submit` can do that. With no worker up, both signals come in one step."""

    async def main():
        sdk = await Client.connect(cluster.address)
        for name in "first", "second":
            await sdk.start_workflow("stand-in", id=name, task_queue="unserved")
        line = await sdk.start_workflow(
            "bareloop.conversation.v1", {"turns": ["first", "second"]}, id="line", task_queue="own"
        )

        async def work_until(workflow_id, kind):
            workflows = [ConversationWorkflow]
            async with Worker(sdk, task_queue="own", workflows=workflows, max_cached_workflows=0):
                handle = sdk.get_workflow_handle(workflow_id)
                async for event in handle.fetch_history_events(wait_new_event=True):
                    if event.HasField(f"{kind}_event_attributes"):
                        return

        await work_until("line", "timer_started")
        await line.signal("leave", "first")
        await line.signal("join", "first")
        await work_until("second", "workflow_execution_signaled")
        events = (await line.fetch_history()).events
        assert not any(each.HasField("timer_fired_event_attributes") for each in events)

    asyncio.run(asyncio.wait_for(main(), 90))


def test_a_version_1_client_is_understood(cluster):
    """It gives no position, and yet a prompt that it sends after a call waits withdraws that."""

    async def submit(turn_id):
        name = f"bareloop/old/{turn_id}"
        prompt = {"type": "message", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
        submission = {"session_id": "old", "turn_id": turn_id, "prompt": prompt}
        submission |= {"timeout": None, "takeover_after": 10}
        sdk = await Client.connect(cluster.address)
        turn = await sdk.start_workflow(
            "bareloop.turn.v1", {**submission, "unknown": 1}, id=name, task_queue="bareloop"
        )
        await sdk.start_workflow(
            "bareloop.conversation.v1",
            {"turns": []},
            id="bareloop/old",
            task_queue="bareloop",
            start_signal="join",
            start_signal_args=[name],
        )
        return await turn.result()

    cluster.scripts["old"].extend([Call("refund", {"amount": 1}), "Hello."])
    assert asyncio.run(submit("1"))["stop_reason"] == "suspended"
    ending = asyncio.run(submit("2"))
    assert (ending["text"], ending["stop_reason"], ending["error"]) == ("Hello.", "end_turn", None)
    assert ending["usage"]["type"] == "usage"

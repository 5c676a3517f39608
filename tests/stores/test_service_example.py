import contextlib
import os
import subprocess
import sys

import trio

from bareloop.testing import Call, Stall, open_fault_server
from tests.outside import ROOT
from tests.stores.helpers import STALLING, history_of, texts


@contextlib.contextmanager
def service(server, path):
    variables = {"BARELOOP_MODEL": "openai-chat:test", "BARELOOP_BASE_URL": server.base_url()}
    with subprocess.Popen(
        [sys.executable, ROOT / "examples" / "service.py", path],
        env={**os.environ, **variables},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


async def hear(process):
    line = await trio.to_thread.run_sync(process.stdout.readline, abandon_on_cancel=True)
    return line.strip()


async def test_it_answers_steers_cancels_and_resumes(path):
    async with open_fault_server("one", Stall(), STALLING, "three", "four") as server:
        with service(server, path) as process:
            assert await hear(process) == "ready, with 0 messages"
            process.stdin.write("first\nsecond\n")
            assert await hear(process) == "reply: one"
            await server.wait_for_requests(2)
            process.stdin.write("/steer briefly\n/cancel\nthird\n")
            assert await hear(process) == "steering"
            assert await hear(process) == "stopped: the turn was cancelled: the operator asked"
            await server.wait_for_requests(3)
        with service(server, path) as process:
            assert await hear(process) == "ready, with 5 messages"
            assert await hear(process) == "reply: three"
            process.stdin.write("fourth\n")
            process.stdin.close()
            assert await hear(process) == "reply: four"
            assert await trio.to_thread.run_sync(process.wait) == 0
    expected = ["first", "one", "second", "briefly", "third", "three", "fourth", "four"]
    assert texts(await history_of(path, "service")) == expected


async def test_an_approval_survives_a_kill_and_a_cancelled_turn_stays_cancelled(path):
    question = """/yes or /no: refund '{"order": 7}'"""
    async with open_fault_server(Call("refund", {"order": 7}), Stall()) as server:
        with service(server, path) as process:
            process.stdin.write("Refund order 7\n")
            assert [await hear(process) for _ in range(2)] == ["ready, with 0 messages", question]
        with service(server, path) as process:
            assert [await hear(process) for _ in range(2)] == ["ready, with 2 messages", question]
            process.stdin.write("/yes\n")
            assert await hear(process) == "refunding order 7"
            await server.wait_for_requests(2)
            process.stdin.write("/cancel\n")
            assert (await hear(process)).startswith("stopped:")
        with service(server, path) as process:
            process.stdin.write("/yes\n")
            assert await hear(process) == "ready, with 3 messages"
            assert await hear(process) == "nothing is waiting for approval"
    assert len(server.requests) == 2

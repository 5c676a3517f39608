"""The example, as its own process under uvicorn, against a fault server."""

import json
import os
import re
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from bareloop.integrations.bridge import open_sync_bridge
from bareloop.testing import Call, Cut, Say, Stall, Status, open_fault_server
from tests.integrations.bridge.helpers import block_until

EXAMPLE = Path(__file__).parents[3] / "examples" / "web_chat.py"


class Site:
    def __init__(self, bridge, model, web):
        self.bridge, self.model, self.web = bridge, model, web

    def script(self, *steps):
        self.model.add(*steps)
        return f"/chats/{uuid.uuid4()}"

    @contextmanager
    def stream(self, chat, prompt="hi"):
        with self.web.stream("POST", f"{chat}/turn", json={"prompt": prompt}) as response:
            yield map(json.loads, response.iter_lines())

    def turn(self, chat, prompt="hi"):
        with self.stream(chat, prompt) as updates:
            return [" ".join(update.values()) for update in updates]


@pytest.fixture(scope="module")
def site():
    with open_sync_bridge() as bridge:
        model = bridge.enter(open_fault_server())
        settings = {
            "BARELOOP_MODEL": "openai-chat:test",
            "BARELOOP_BASE_URL": model.base_url("openai-chat"),
            "OPENAI_API_KEY": "dummy",
        }
        with subprocess.Popen(
            [sys.executable, EXAMPLE, "0"],
            env=os.environ | settings,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        ) as server:
            try:
                log = ""
                while not (address := re.search(r"running on (http://127\.0\.0\.1:\d+)", log)):
                    log += (line := server.stderr.readline())
                    assert line, log
                with httpx.Client(base_url=address[1], timeout=60) as web:
                    yield (site := Site(bridge, model, web))
                    with site.stream(site.script(Say("Half", then=Stall()))) as updates:
                        next(updates)
                        server.send_signal(signal.SIGTERM)
                        assert list(updates) == [{"type": "stopped"}]
                log = server.communicate(timeout=60)[1]
                assert "shutdown complete" in log and "Traceback" not in log, log
                assert not model.violations
            finally:
                server.kill()


def test_the_page_is_served_to_local_names_only(site):
    page = site.web.get("/").text
    assert "textContent" in page and "innerHTML" not in page
    assert site.web.get("/", headers={"host": "other.example"}).status_code == 400
    assert site.web.post("/chats/not-an-id/turn", json={"prompt": "hi"}).status_code == 422


def test_a_tool_runs_and_a_broken_attempt_is_taken_back(site):
    chat = site.script(Call("current_time"), Say("Wrong", then=Cut()), "<b>Noon</b>")
    assert site.turn(chat) == [
        *("keep", "tool current_time"),
        *("text Wrong", "discard"),
        *("text <b>Noon</b>", "keep", "done"),
    ]
    assert re.match(r"\d{4}-", site.model.requests[-1].json["messages"][-1]["content"])


def test_stop_ends_the_turn_and_the_chat_goes_on(site):
    chat = site.script(Say("Half", then=Stall()), "Next")
    with site.stream(chat) as updates:
        assert next(updates) == {"type": "text", "text": "Half"}
        assert "already running" in site.turn(chat)[0]
        assert site.web.post(f"{chat}/stop").json() == {"stopped": True}
        assert list(updates) == [{"type": "stopped"}]
    assert site.web.post(f"{chat}/stop").json() == {"stopped": False}
    assert site.turn(chat) == ["text Next", "keep", "done"]


def test_a_closed_connection_cancels_the_turn(site):
    chat = site.script(Say("Half", then=Stall()), "Next")
    with site.stream(chat) as updates:
        next(updates)
    site.bridge.run(site.model.wait_until_closed)
    updates = block_until(lambda: [each for each in site.turn(chat) if "already" not in each])
    assert updates == ["text Next", "keep", "done"]
    assert [m["content"] for m in site.model.requests[-1].json["messages"]] == ["hi", "Half", "hi"]


def test_errors_reach_the_page(site):
    chat = site.script(Status(401))
    assert site.turn(chat, " ")[0].startswith("error")
    assert "401" in site.turn(chat)[0]

"""`bareloop serve` as a process: its options, and what survives its death."""

import signal
import sys

import httpx
import pytest
import trio

from bareloop import BareLoop, ConfigError, open_store
from bareloop.cli import serve
from bareloop.testing import Call, Say, ScriptedClient, Stall, open_fault_server
from tests.integrations.web.process import FACTORY, open_serve
from tests.integrations.web.site import responded, text_of


async def test_a_reply_and_an_approval_survive_a_kill(tmp_path):
    steps = Say("Lost ", then=Stall()), Say("Asking. ", Call("refund", {"order": 7})), "Done."
    async with open_fault_server(*steps) as model:
        options = {"home": tmp_path, "MODEL_URL": model.base_url("openai-chat")}
        async with (
            open_serve(FACTORY, "--store", "a.db", **options) as server,
            server.browser.begin("hi") as frames,
        ):
            await frames.until("text-delta")
            token = server.token
            stranger = await server.browser.get("api/chat", headers={"authorization": ""})
            assert stranger.status_code == 401
            await server.end(signal.SIGKILL)
            with pytest.raises(httpx.TransportError):
                await frames.rest()
        async with open_serve(FACTORY, "--store", "a.db", **options) as server:
            assert server.token == token
            assert (tmp_path / "bareloop" / "web-token").stat().st_mode & 0o777 == 0o600
            await server.browser.get("api/chat/c/stream")
            waiting = await server.browser.messages()
            assert waiting[1]["metadata"] == {"status": "waiting"}
            await server.end(signal.SIGKILL)
        async with open_serve(FACTORY, "--store", "a.db", "--no-token", **options) as server:
            assert server.token is None
            assert await server.browser.messages() == waiting
            assert text_of(await server.browser.say(responded(waiting[1]))) == "Done."
        sent = [each["content"] for each in model.requests[-1].json["messages"]]
        assert sent == ["hi", "Asking. ", "Refunded order 7"]


async def test_a_browser_that_does_not_read_cannot_keep_the_server(tmp_path):
    async with open_store(tmp_path / "a.db") as store, store.open("c") as journal:
        await BareLoop(ScriptedClient("Fine"), journal=journal).turn("x" * 12_000_000)
    async with (
        open_fault_server() as model,
        open_serve(
            FACTORY, "--store", "a.db", home=tmp_path, MODEL_URL=model.base_url("openai-chat")
        ) as server,
        await trio.open_tcp_stream("127.0.0.1", server.browser.base_url.port) as stream,
    ):
        head = f"host: localhost\r\nauthorization: Bearer {server.token}"
        await stream.send_all(f"GET /api/chat/c/messages HTTP/1.1\r\n{head}\r\n\r\n".encode())
        while b"xxx" not in await stream.receive_some(1000):
            pass
        with trio.fail_after(20):
            assert await server.end(signal.SIGTERM) == 128 + signal.SIGTERM


async def test_the_chats_options_a_token_a_full_window_and_ctrl_c(tmp_path):
    (work := tmp_path / "work").mkdir()
    write = Call("run_command", {"command": "echo x$BARELOOP_TOKEN > a.txt"})
    async with open_fault_server(write, default="Fine", context_window=4000) as model:
        flags = "-m", "openai-chat:test", "--base-url", model.base_url("openai-chat")
        async with open_serve(
            *flags, "--workspace", work, home=tmp_path, BARELOOP_TOKEN="s3cret"
        ) as server:
            web = server.browser
            assert (await web.get("")).status_code == 401
            web.headers["authorization"] = "Bearer s3cret"
            await web.say("hi")
            assert not (work / "a.txt").exists()
            await web.say(responded((await web.messages())[1]))
            assert (work / "a.txt").read_text() == "x\n"

            for _ in range(8):
                assert text_of(await web.say("word " * 600)) == "Fine"

            model.add(Say("Half", then=Stall()))
            async with web.begin("hi", "d") as frames:
                await frames.until("text-delta")
                assert await server.end(signal.SIGINT) == 0
                with pytest.raises(httpx.TransportError):  # It must not pass for a whole answer.
                    await frames.rest()
            assert "Traceback" not in server.log and "s3cret" not in server.log
    assert (tmp_path / "bareloop" / "web.db").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--host 0.0.0.0 --no-token", "other machines"),
        ("--port 70000", "65535"),
        ("a:b --model x:y", "--model has no effect"),
        ("nothing_here:factory", "cannot load"),
        ("--temporal", "postgresql://"),
        ("--task-queue q", "need --temporal"),
    ],
)
def test_wrong_options_are_refused_before_anything_opens(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    with pytest.raises(ConfigError, match=cause):
        serve.main(["--store", str(tmp_path / "a.db"), *arguments.split()])
    assert not list(tmp_path.iterdir())

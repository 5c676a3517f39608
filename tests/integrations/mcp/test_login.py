"""OAuth, against the SDK's own server and provider."""

import json
import socket
import stat
import subprocess
import sys

import httpx
import pytest
import trio

from bareloop import ConfigError, SessionError
from bareloop.integrations.mcp import login, logout, open_mcp
from tests.integrations.mcp.helpers import HERE, SDK_LEAVES_GENERATORS
from tests.integrations.workspace.helpers import call

pytestmark = SDK_LEAVES_GENERATORS

OTHER_PROCESS = """
import sys, trio
from bareloop.integrations.mcp import open_mcp

async def main():
    async with open_mcp(sys.argv[1]) as [ping]:
        print("ready", flush=True)
        while await trio.to_thread.run_sync(sys.stdin.readline):
            print((await ping({})).text, flush=True)

trio.run(main)
"""


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        (tmp_path / "mcp.json").write_text(json.dumps({"hosted": {"url": url}}))
        command = [sys.executable, HERE / "login_server.py", tmp_path, str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            yield tmp_path / "mcp.json"
            server.kill()


async def browser(url):
    with trio.CancelScope(shield=True):  # The login ends as soon as it has its code.
        async with httpx.AsyncClient(follow_redirects=True, timeout=60) as client:
            await client.get(url)


async def test_a_login_from_start_to_end(tmp_path, settings):
    advice = f"401; log in with `bareloop mcp login {settings} hosted`"
    async with open_mcp(settings, skip_broken=True) as tools:
        assert advice in tools.problems[0]
    (tmp_path / "deny").touch()
    with pytest.raises(SessionError, match=r"the login to .* failed"):
        await login(settings, "hosted", show_url=browser)
    (tmp_path / "deny").unlink()

    await login(settings, "hosted", show_url=browser)
    [tokens] = tmp_path.glob("**/mcp-logins/*")
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (tokens, *tokens.parents[:2])]
    assert modes == [0o600, 0o700, 0o700]

    command = [sys.executable, "-c", OTHER_PROCESS, settings]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as other:  # noqa: ASYNC220
        async with open_mcp(settings) as tools:
            assert await trio.to_thread.run_sync(other.stdout.readline) == "ready\n"
            for issued in 2, 3:  # Both find the token expired, and one of them renews it.
                (tmp_path / "expired").write_text((tmp_path / "issued").read_text())
                print(file=other.stdin, flush=True)
                assert (await call(tools, "hosted__ping")).text == "pong"
                assert await trio.to_thread.run_sync(other.stdout.readline) == "pong\n"
                assert len((tmp_path / "issued").read_text().split()) == issued
            assert not (tmp_path / "reused").exists()

            assert (await logout(settings, "hosted"), await logout(settings, "hosted")) == (1, 0)
            refused = await call(tools, "hosted__ping")
            assert (refused.outcome, advice in refused.text) == ("error", True)
            await login(settings, "hosted", show_url=browser)
            assert (await call(tools, "hosted__ping")).text == "pong"


@pytest.mark.parametrize(
    ("entry", "why"),
    [
        ({"b": {"url": "http://127.0.0.1"}}, r"there are \['b'\]"),
        ({"a": {"command": "x"}}, "takes no login"),
        ({"a": {"url": "http://127.0.0.1", "headers": {"authorization": "x"}}}, "takes no login"),
        ({"a": {"url": "http://127.0.0.1", "oauth": {"redirectUri": "x"}}}, "redirect_uri"),
    ],
)
async def test_what_cannot_be_logged_in_to(entry, why):
    with pytest.raises(ConfigError, match=why):
        await login(entry, "a", show_url=browser)

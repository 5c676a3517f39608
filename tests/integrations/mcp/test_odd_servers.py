import base64
import json
import re

import pytest
import trio

from bareloop import Image, SessionError
from bareloop.integrations.mcp import open_mcp
from tests.integrations.mcp.helpers import cancel_a_call, odd
from tests.integrations.workspace.helpers import PNG, assert_gone, call, pids_in, runs, until


async def use(config, **options):
    async with open_mcp(config, **options):
        pass


async def test_a_clean_exit_takes_the_servers_children_along(tmp_path):
    async with open_mcp({"odd": odd(tmp_path)}) as tools:
        assert len(tools) == 6  # One on each page.
    assert (tmp_path / "eof").exists()
    assert_gone(*await pids_in(tmp_path / "pids"))
    assert "inside the open_mcp block" in (await call(tools, "odd__env")).text


async def test_a_cancel_during_shutdown_still_ends_a_launchers_stubborn_child(tmp_path):
    async def cancel_at_eof():
        await until((tmp_path / "eof").exists)
        nursery.cancel_scope.cancel()

    server = odd(tmp_path, "stubborn")
    launcher = ["-c", '"$@"; exit', "launcher", server["command"], *server["args"]]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(cancel_at_eof)
        await use({"odd": {"command": "sh", "args": launcher}})
    assert not any(map(runs, await pids_in(tmp_path / "pids")))


@pytest.mark.parametrize("habits", [["mute", "stubborn"], []], ids=["starting", "started"])
async def test_an_outer_cancel(tmp_path, habits):
    ready = trio.Event()

    async def hold():
        async with open_mcp({"odd": odd(tmp_path, *habits)}, start_timeout=None):
            ready.set()
            await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(hold)
        pids = await pids_in(tmp_path / "pids")
        if not habits:
            await ready.wait()
        nursery.cancel_scope.cancel()
    assert_gone(*pids)


@pytest.mark.parametrize("error", [KeyError(1), KeyboardInterrupt()])
async def test_the_blocks_exception_passes_as_itself(tmp_path, error):
    with pytest.raises(type(error)) as info:
        async with open_mcp({"odd": odd(tmp_path)}):
            raise error
    assert info.value is error
    assert_gone(*await pids_in(tmp_path / "pids"))


async def test_a_failed_start_shows_the_end_of_stderr_and_no_secret(tmp_path):
    (other := tmp_path / "other").mkdir()
    bad = odd(tmp_path, "crash", "--api-key", "dummy-flag", env={"LOGIN": "dummy-env"})
    wait = ["-c", 'until [ -s other/pids ]; do sleep 0.02; done; exec "$@"', "-", bad["command"]]
    bad |= {"command": "sh", "args": wait + bad["args"], "cwd": tmp_path}
    with pytest.raises(SessionError, match=r"'bad'.*did not start.*exit code 1") as info:
        await use({"slow": odd(other, "mute"), "bad": bad})
    assert str(info.value).endswith("filler\ncannot log in with [hidden] or [hidden]")
    assert len(str(info.value)) < 2500
    assert (info.value.kind, info.value.exit_code) == ("process", 1)
    for folder in tmp_path, other:
        assert_gone(*await pids_in(folder / "pids"))


async def test_other_failed_starts(tmp_path):
    with pytest.raises(SessionError, match=r"not ready after 0\.2 s \(start_timeout\)"):
        await use({"odd": odd(tmp_path, "mute")}, start_timeout=0.2)
    with pytest.raises(SessionError, match=r"no-such-program.*is installed"):
        await use({"odd": {"command": "no-such-program"}})
    with pytest.raises(SessionError, match=r"no-such-folder.*'cwd'"):
        await use({"odd": odd(tmp_path, cwd=tmp_path / "no-such-folder")})
    with pytest.raises(SessionError, match="does not end after 1,000 pages"):
        await use({"odd": odd(tmp_path, "circular")})


async def test_death_mid_call_is_an_error_at_once_and_the_next_call_restarts(tmp_path):
    async with open_mcp({"odd": odd(tmp_path)}) as tools:
        pids = await pids_in(tmp_path / "pids")
        result = await call(tools, "odd__die")
        assert result.outcome == "error"
        assert re.search(r"(?s)exit code 1.*my last words", result.text)
        assert (await call(tools, "odd__env")).outcome == "ok"
        assert_gone(*pids)
    assert_gone(*await pids_in(tmp_path / "pids"))


async def test_floods(tmp_path):
    async with open_mcp({"odd": odd(tmp_path)}) as tools:
        assert (await call(tools, "odd__flood")).text == "still here"
        assert "more than 67,108,864 bytes" in (await call(tools, "odd__endless")).text


async def test_a_late_answer_to_a_cancelled_call_is_dropped(tmp_path):
    async with open_mcp({"odd": odd(tmp_path)}) as tools:
        await cancel_a_call(tools, "odd__late", tmp_path)
        assert (await call(tools, "odd__flood")).text == "still here"


async def test_a_call_timeout_reaches_the_server(tmp_path):
    async with open_mcp({"odd": odd(tmp_path)}, call_timeout=0.5) as tools:
        assert "timed out" in (await call(tools, "odd__late")).text
        await until((tmp_path / "cancelled").exists)


async def test_results(tmp_path):
    def text(text):
        return {"type": "text", "text": text}

    def media(kind, data, media_type):
        return {"type": kind, "data": base64.b64encode(data).decode(), "mimeType": media_type}

    async with open_mcp({"odd": odd(tmp_path)}) as tools:

        async def reply(*content, **more):
            return await call(tools, "odd__reply", result={"content": content, **more})

        assert (await reply()).text == "(no output)"
        assert (await reply(structuredContent={"n": 1})).text == '{"n": 1}'
        summary = await reply(text("One row."), structuredContent={"city": "Lima"})
        assert summary.text == 'One row.\n{"city": "Lima"}'
        assert (await reply(text("Lima"), structuredContent={"city": "Lima"})).text == "Lima"
        failed = await reply(text("No."), isError=True)
        assert (failed.outcome, failed.text) == ("error", "No.")
        assert (await reply(media("image", PNG, "image/jpeg"))).parts == (Image(PNG),)
        assert (await reply(media("image", b"<svg/>", "image/svg+xml"))).text == "<svg/>"
        assert "4 bytes was left out" in (await reply(media("audio", b"RIFF", "audio/wav"))).text
        assert "base64" in (await reply({"type": "image", "data": "é", "mimeType": "a"})).text
        assert "left out" in (await reply(media("image", PNG + bytes(6 << 20), "image/png"))).text
        halved = await call(
            tools, "odd__reply", raw=r'{"content":[{"type":"text","text":"a\ud83d"}]}'
        )
        assert halved.text == "a\ufffd"
        odd_one = await reply(text("Paid."), {"type": "unheard of"}, {"type": "text"}, "bare")
        assert (odd_one.outcome, odd_one.text.count("breaks the protocol")) == ("ok", 2)
        assert (odd_one.text[:5], odd_one.text[-4:]) == ("Paid.", "bare")
        assert (await reply(text("Paid.") | {"annotations": {"priority": 9}})).text == "Paid."
        refused = await call(tools, "odd__reply", error={"code": -32602, "message": "no way"})
        assert (refused.outcome, refused.text) == ("error", "the call failed: no way")


async def test_names_are_valid_distinct_and_stable(tmp_path, caplog):
    names = ["plain", "a.b", "a/b", "a_b", "天气", "新闻", "x" * 80 + "1", "x" * 80 + "2"]
    env = {"NAMES": json.dumps([*names, "plain", "broken"])}
    config = {name: odd(tmp_path, env=env) for name in ("one", "1 more", "1.more")}
    async with open_mcp(config) as tools:
        assert [(await call(tools, tool.name)).text for tool in tools] == names * 3
    assert tools[0].name == "one__plain"
    assert tools[0].spec.parameters == {"type": "object", "properties": {}}
    assert all(re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_-]{,63}", tool.name) for tool in tools)
    assert "broken" in caplog.text
    async with open_mcp(dict(reversed(config.items()))) as again:
        assert {tool.name for tool in again} == {tool.name for tool in tools}


async def test_a_server_without_tools(tmp_path):
    async with open_mcp({"odd": odd(tmp_path, env={"NAMES": "[]"})}) as tools:
        assert tools == []

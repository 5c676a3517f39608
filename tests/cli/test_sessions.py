import json
import stat

import trio

from bareloop import from_dict
from bareloop.testing import Call, Stall


def sessions(cli, *args, **options):
    return cli.run("sessions", *args, model=False, **options)


def test_list_show_export_delete(cli, server):
    server.add(Call("weather", {"city": "Lima"}), "Mild.\x1b[2J")
    cli.run("--session", "trip", "--tools", "tools.py", "Weather?")
    assert stat.S_IMODE(cli.data.stat().st_mode) == 0o700

    assert sessions(cli).stdout.split()[0] == "trip"
    prompt, call, *rest = sessions(cli, "show", "--plain", "trip").stdout.splitlines()
    assert (prompt, rest) == ("> Weather?", ["<- weather: 17 C in Lima", "Mild.\\x1b[2J"])
    assert call.startswith("-> weather")
    lines = sessions(cli, "export", "trip").stdout.splitlines()
    assert from_dict(json.loads(lines[-1])).message.text == "Mild.\x1b[2J"

    assert sessions(cli, "delete", "trip").returncode == 0
    missing = sessions(cli, "show", "trip")
    assert missing.returncode == 2
    assert "no session 'trip'" in missing.stderr


def test_an_open_session_can_be_read_but_not_taken(cli, server):
    server.add(Stall())
    cli.start("--session", "busy", "--store", "mine.db", "hello")
    trio.run(server.wait_until_stalled)
    env = {"BARELOOP_STORE": "mine.db"}
    assert "  > hello\n" in sessions(cli, "show", "--store", "mine.db", "busy").stdout
    for done in sessions(cli, "delete", "busy", env=env), cli.run("-s", "busy", "hi", env=env):
        assert done.returncode == 1
        assert "open elsewhere" in done.stderr
    assert not cli.data.exists()


def test_a_mistyped_store_is_neither_created_nor_taken_for_the_usual_one(run_here, tmp_path):
    assert "no store at typo.db" in run_here("sessions", "--store", "typo.db").stderr
    assert "--store: the path is empty" in run_here("sessions", "delete", "x", "--store", "").stderr
    assert not list(tmp_path.iterdir())

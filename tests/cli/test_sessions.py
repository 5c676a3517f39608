import json
import stat
from datetime import UTC, datetime, timedelta

import trio

from bareloop import BareLoop, Suspend, ToolContext, from_dict, open_runner, open_store, tool
from bareloop.testing import Call, ScriptedClient, Stall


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


def test_the_timeline_has_timers_answers_and_what_was_rewound(cli):
    @tool
    def remind(context: ToolContext):
        if context.wake is None:
            return Suspend(until=timedelta(0))
        return "asked" if context.wake.answer else Suspend("Really?")

    async def prepare():
        async with open_store(cli.folder / "s.db") as store, store.open("s") as journal:
            client = ScriptedClient(Call("remind"), "Done.", "Other.")
            loop = BareLoop(client, tools=[remind], journal=journal)
            await loop.turn("go")
            [asked] = (await loop.turn(None)).pending
            await loop.resolve(asked.id, {"sure": True}, by="bo\x1b")
            await loop.turn(None)
            await loop.rewind()
            loop.system = "Be brief."
            await loop.turn("again")

    trio.run(prepare)
    lines = [line[10:] for line in sessions(cli, "show", "--store", "s.db", "s").stdout.split("\n")]
    story = [
        "[a timer woke remind]",
        "[remind is entered again]",
        "[remind waits for an answer: Really?]",
        '[remind answered by bo\\x1b: {"sure": true}]',
        "Done.",
        "[the last turn was dropped here]",
        "> again",
    ]
    places = [lines.index(each) for each in story]
    assert places == sorted(places)
    assert "system prompt of 9 characters" in lines[places[-1] + 1]


def test_a_turn_that_a_timer_began_is_marked(cli):
    async def prepare():
        client = ScriptedClient("Good morning.")
        async with (
            open_store(cli.folder / "s.db") as store,
            open_runner(store, lambda journal: BareLoop(client, journal=journal)) as runner,
        ):
            turn = await runner.submit("s", "Wake up", at=datetime(2020, 6, 15, 12, tzinfo=UTC))
            await turn.output()

    trio.run(prepare)
    mark = "[begun by a timer for 2020-06-1"
    assert mark in sessions(cli, "show", "--store", "s.db", "s").stdout
    cli.chat("--store", "s.db", "-s", "s").see(mark)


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

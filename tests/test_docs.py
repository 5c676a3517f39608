"""The examples in the README and the manual run, and the manual's links and reference hold.

A `python` block is run in this process, with every provider replaced by a loopback server. One
that begins with `# name.py` is saved under that name instead, for the page's `console` blocks,
whose `$ python` commands must print what they show. A comment on the line before a block can say
`run by` another test, or that it is `another library's`.
"""

import asyncio
import contextlib
import functools
import importlib
import inspect
import re
import runpy
import shlex
import signal
import subprocess
import sys

import attrs
import httpx
import pytest
import trio
from fastapi import Request
from fastapi.testclient import TestClient

import bareloop
from bareloop.integrations import web
from bareloop.integrations.bridge import open_bridge
from bareloop.testing import Say, ScriptedClient, open_fault_server
from docs import generate
from tests.integrations.local.model import model_folder
from tests.outside import ROOT

DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("[A-Z]*.md")), *sorted(DOCS.rglob("*.md"))]
BLOCK = re.compile(r"(?:<!-- ([^\n]*) -->\n)?```python\n(.*?)```", re.S)
FILE = re.compile(r"# (\w+\.py)\n")
COMMAND = re.compile(r"^\$ python (.*)\n((?:(?!\$ |```).*\n)*)", re.M)


def name(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def blocks(page):
    return BLOCK.findall(page.read_text("utf-8"))


def examples():
    for page in PAGES:
        for number, (note, code) in enumerate(blocks(page), 1):
            # The README's example kills its process, and has a test of its own.
            if note != "another library's" and not FILE.match(code) and page.name != "README.md":
                yield pytest.param(page, note, code, id=f"{name(page)}-{number}")


def save_files(page, folder):
    files = {match[1]: code for _, code in blocks(page) if (match := FILE.match(code))}
    for file, code in files.items():
        (folder / file).write_text(code, "utf-8")
    return list(files)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs code as a program in an empty folder, and gives its globals."""
    real = bareloop.open_client

    @contextlib.asynccontextmanager
    async def open_client(model, **options):
        async with contextlib.AsyncExitStack() as stack:
            if not options.get("base_url"):
                reply = Say("A short ", "answer.", gap=0.001)
                server = await stack.enter_async_context(open_fault_server(default=reply))
                model = "openai-chat:model"
                options |= {"base_url": server.base_url("openai-chat"), "api_key": "dummy"}
            yield await stack.enter_async_context(real(model, **options))

    def run(code):
        monkeypatch.setattr(bareloop, "open_client", open_client)
        (tmp_path / "example.py").write_text(code, "utf-8")
        return runpy.run_path("example.py", run_name="__main__")

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize(("page", "note", "code"), list(examples()))
def test_example(page, note, code, run):
    if note:  # It needs an outside server, which that test has.
        assert page.name in (ROOT / note.removeprefix("run by ")).read_text("utf-8")
    else:
        run(code)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if COMMAND.search(page.read_text("utf-8"))], ids=name
)
def test_commands_print_what_the_page_shows(page, tmp_path):
    save_files(page, tmp_path)
    for arguments, shown in COMMAND.findall(page.read_text("utf-8")):
        command = [sys.executable, "-u", "-W", "error", *shlex.split(arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert (done.stdout, done.stderr, done.returncode) == (shown, "", 0), arguments


def test_every_saved_file_is_run_or_imported(tmp_path):
    for page in PAGES:
        text = page.read_text("utf-8")
        for file in save_files(page, tmp_path):
            module = file.removesuffix(".py")
            uses = rf"^\$ python {file}|^\$ bareloop serve {module}:|^from {module} import"
            assert re.search(uses, text, re.M), f"nothing in {name(page)} runs {file}"


def test_the_tutorial_is_served_and_its_approval_survives_a_restart(tmp_path):
    save_files(page := DOCS / "tutorial.md", tmp_path)
    arguments, shown = re.search(
        r"\$ (bareloop serve .*)\n(.*\n)", page.read_text("utf-8")
    ).groups()

    @contextlib.contextmanager
    def served():
        command = [sys.executable, "-m", *shlex.split(arguments), "--port", "0"]
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
            try:
                said = server.stderr.readline()
                address, _, token = said.split()[-1].partition("?token=")
                assert re.sub(r":\d+", ":8000", said).replace(token, "...") == shown
                headers = {"Authorization": f"Bearer {token}"}
                with httpx.Client(base_url=address, headers=headers, timeout=60) as http:
                    yield http
            finally:
                server.kill()

    def post(http, message):
        body = {"id": "chat", "trigger": "submit-message", "messages": [message]}
        http.post("api/chat", json=body).raise_for_status()

    with served() as http:
        assert "<html" in http.get("").text
        text = {"type": "text", "text": "Refund order 7"}
        post(http, {"id": "prompt", "role": "user", "parts": [text]})
    with served() as http:
        reply = http.get("api/chat/chat/messages").json()[-1]
        [call] = [part for part in reply["parts"] if part.get("state") == "approval-requested"]
        call.update(state="approval-responded", approval=call["approval"] | {"approved": True})
        post(http, reply)
        parts = http.get("api/chat/chat/messages").json()[-1]["parts"]
        assert parts[-1]["text"] == "Order 7 is refunded."


def test_the_readme_example_on_the_embedded_model(tmp_path):
    code = blocks(ROOT / "README.md")[0][1]
    model = f"{f'local:{model_folder()}'!r}, temperature=0"
    (tmp_path / "example.py").write_text(code.replace('"local:"', model), "utf-8")
    first, second = (
        subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
        for _ in range(2)
    )
    assert (first.returncode, second.returncode) == (1, 0), first.stderr + second.stderr
    assert first.stdout == "[asking the weather service]\n"
    assert re.fullmatch(r"[^[]*17[^[]*\n.{40,} \[stopped\]\n", second.stdout, re.S)


def test_the_fastapi_example_answers(run):
    with TestClient(run(blocks(DOCS / "asyncio.md")[0][1])["app"]) as http:
        assert http.post("/chats/ann", params={"prompt": "Hello"}).json() == "A short answer."
        assert http.post("/chats/ann/stream", params={"prompt": "Hi"}).text == "A short answer."


def test_the_asyncio_guide_watches_a_submitted_turn(run, capsys):
    example = run(blocks(DOCS / "asyncio.md")[1][1])

    def make_loop(journal):
        return bareloop.BareLoop(ScriptedClient("Hi."), journal=journal)

    async def main():
        async with open_bridge() as bridge:
            store = await bridge.enter(bareloop.open_store("chats.db"))
            runner = await bridge.enter(bareloop.open_runner(store, make_loop))
            await example["submit_and_watch"](bridge, runner, "ann", "Hello")

    asyncio.run(main())
    assert re.fullmatch(r"TurnStarted.*TextDelta.*TurnEnded.*", capsys.readouterr().out, re.S)


def test_the_web_guide_names_the_user(run):
    user = run(blocks(DOCS / "web.md")[3][1])["user"]
    sessions = {}, {"user": "ann"}
    assert [user(Request({"type": "http", "session": it})) for it in sessions] == [None, "ann"]


def test_the_web_guide_makes_a_loop_and_mounts_the_page(run):
    shop, mounted = (run(code) for _, code in blocks(DOCS / "web.md")[:2])

    async def ask():
        async with shop["factory"]() as make_loop:
            return await make_loop(None).turn("Hello")

    assert trio.run(ask).text == "A short answer."
    local = {"base_url": "http://localhost", "client": ("127.0.0.1", 1)}
    with TestClient(mounted["app"], **local) as http:
        assert "<html" in http.get("/chat/").text


async def test_the_web_guide_serves_until_a_signal(run, monkeypatch, capsys):
    real = web.serve

    async def serve(runner, task_status):
        async with trio.open_nursery() as nursery:
            task_status.started(await nursery.start(functools.partial(real, runner, port=0)))
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(web, "serve", serve)
    example = run(blocks(DOCS / "web.md")[2][1])
    async with bareloop.open_store("chats.db") as store, bareloop.open_runner(store, id) as runner:
        await example["serve_until_stopped"](runner)
    assert capsys.readouterr().out.startswith("http://127.0.0.1:")


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in slugs, f"{target}#{anchor}"


@pytest.mark.parametrize("listing", ["mkdocs.yml", "docs/index.md"])
def test_the_navigation_lists_every_page(listing):
    listed = re.findall(r"[\w/]+\.md", (ROOT / listing).read_text("utf-8"))
    assert {*listed, "index.md"} == {name(page) for page in DOCS.rglob("*.md")}


def test_the_reference_is_current():
    stored = {page: page.read_text("utf-8") for page in (DOCS / "api").glob("*.md")}
    made = generate.pages()
    stale = [page.name for page in {*stored, *made} if stored.get(page) != made.get(page)]
    assert not stale, "run: python docs/generate.py"


@pytest.mark.parametrize("module", generate.public_modules())
def test_every_export_has_a_description(module):
    assert [export.name for export in generate.exports(module) if not export.description] == []


@pytest.mark.parametrize("module", ["bareloop", "bareloop.testing"])
def test_the_reference_shows_the_real_constructors(module):
    """The generator works them out from the source, so compare it with attrs."""
    for export in generate.exports(module):
        cls = getattr(importlib.import_module(module), export.name)
        if isinstance(cls, type) and attrs.has(cls):
            inherited = {field.name for field in attrs.fields(cls) if field.inherited}
            real = [each for each in inspect.signature(cls).parameters if each not in inherited]
            shown = [re.match(r"\**(\w*)", each)[1] for each in generate.constructor(export)]
            assert list(filter(None, shown)) == real


def test_the_table_of_limits_has_the_real_defaults():
    rows = re.findall(
        r"\| ([\d,]+) ?(\w*)[^|]*\| `(\w+)\((\w+)=\)` \|",
        (DOCS / "guarantees.md").read_text("utf-8"),
    )
    homes = {
        e.name: module for module in generate.public_modules() for e in generate.exports(module)
    }
    assert len(rows) > 15
    for number, unit, owner, parameter in rows:
        signature = inspect.signature(getattr(importlib.import_module(homes[owner]), owner))
        stated = int(number.replace(",", "")) * (2**20 if unit == "MiB" else 1)
        assert signature.parameters[parameter].default == stated, f"{owner}({parameter}=)"


def test_the_manual_stays_short():
    written = [*DOCS.glob("*.md"), *DOCS.glob("reference/*.md")]
    assert sum(len(page.read_text("utf-8").split()) for page in written) < 32_000

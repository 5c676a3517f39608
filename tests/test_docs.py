"""The examples in the README and the manual run, and the manual's links and reference hold."""

import re
import subprocess
import sys

import pytest

from tests.outside import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(?:<!-- run by (\S+) -->\n)?```python\n(.*?)```", re.S)

# Runs an example with every provider replaced by a loopback server.
RUNNER = """
import contextlib, runpy, sys
import bareloop
from bareloop.testing import Say, open_fault_server

real = bareloop.open_client

@contextlib.asynccontextmanager
async def open_client(model, **options):
    async with contextlib.AsyncExitStack() as stack:
        if not options.get("base_url"):
            reply = Say("A short ", "answer.", gap=0.001)
            server = await stack.enter_async_context(open_fault_server(default=reply))
            model = "openai-chat:model"
            options = {**options, "base_url": server.base_url("openai-chat"), "api_key": "dummy"}
        yield await stack.enter_async_context(real(model, **options))

bareloop.open_client = open_client
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def examples():
    for page in PAGES:
        for number, (test, code) in enumerate(BLOCK.findall(page.read_text("utf-8")), 1):
            yield pytest.param(page, test, code, id=f"{page.name}-{number}")


@pytest.mark.parametrize(("page", "test", "code"), list(examples()))
def test_example(page, test, code, tmp_path):
    if test:  # It needs an outside server, which that test has.
        assert page.name in (ROOT / test).read_text("utf-8")
        return
    (tmp_path / "example.py").write_text(code, "utf-8")
    command = [sys.executable, "-W", "error", "-c", RUNNER, "example.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in slugs, f"{target}#{anchor}"

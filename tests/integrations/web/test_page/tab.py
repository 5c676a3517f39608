"""The page as a person uses it: by the names and roles that a screen reader would give."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

from bareloop.integrations.bridge import open_sync_bridge
from tests.outside import missing, program

try:
    from playwright.sync_api import expect, sync_playwright
except ImportError:
    expect = sync_playwright = None

PATIENCE_MS = 30_000
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-gpu",
]


@contextmanager
def launch():
    chromium = program("chromium")
    if sync_playwright is None:
        missing("playwright is not installed; it is in the test extra")
    expect.set_options(timeout=PATIENCE_MS)
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=chromium, args=FLAGS)) as browser,
    ):
        yield browser


@contextmanager
def entered(manager):
    """Hold a trio context manager. The bridge will not block this thread, which has a loop.

    What it gives also has `run`, which runs an async function beside it.
    """
    with ThreadPoolExecutor(1) as thread:
        bridge = thread.submit(lambda: open_sync_bridge().__enter__()).result()
        try:
            held = thread.submit(bridge.enter, manager).result()
            held.run = lambda function: thread.submit(bridge.run, function).result()
            yield held
        finally:
            thread.submit(bridge.close).result()


def heard(site):
    """The texts in the model's last request."""
    return [message.text for message in site.model.requests[-1].messages]


class Profile:
    """Tabs that share their connections. A script's error or an outside load fails the test."""

    def __init__(self, browser, **options):
        self.context = browser.new_context(reduced_motion="reduce", **options)
        self.context.set_default_timeout(PATIENCE_MS)
        self.faults = []
        self._spare = []
        self.context.on("weberror", lambda event: self.faults.append(event.error.stack))
        self.context.on("console", self._note_violation)
        self.context.on("request", self._note_stranger)

    def _note_stranger(self, request):
        if urlsplit(request.url).hostname not in ("127.0.0.1", None):
            self.faults.append(f"it asked for {request.url}")

    def _note_violation(self, message):
        if "Content Security Policy" in message.text:
            self.faults.append(message.text)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.context.close()
        self.check()

    def check(self):
        faults, self.faults = self.faults, []
        assert not faults

    def reset(self):
        """Keep one blank tab for the next test, since a new one takes a process to start."""
        for page in self.context.pages[1:]:
            page.close()
        self._spare = self.context.pages
        for page in self._spare:
            page.unroute_all()
            page.goto("about:blank")
        self.check()

    def open(self, url):
        page = self._spare.pop() if self._spare else self.context.new_page()
        page.goto(url)
        return Tab(page)


class Tab:
    def __init__(self, page):
        self.page = page
        self.box = page.get_by_role("textbox", name="Message", exact=True)
        self.prompts = page.get_by_role("article", name="You").locator(".bubble")
        self.answers = page.get_by_role("article", name="Assistant")
        self.answer = self.answers.last
        self.texts = self.answers.locator(".text:not(.reasoning *)")
        self.chats = page.get_by_role("navigation", name="Chats").get_by_role("link")
        self.problem = page.locator("footer").get_by_role("alert")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def call(self, name):
        return self.page.get_by_role("group", name=f"Tool call: {name}")

    def state_of(self, call):
        return call.locator("> details .state")

    @property
    def chat_id(self):
        return self.page.url.partition("#")[2]

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def ask(self, text, status="done"):
        """Send, and wait until the answer has ended so."""
        self.send(text)
        expect(self.box).to_have_value("")
        self.wait_for(status)

    def wait_for(self, status):
        expect(self.answer).to_have_attribute("data-status", status)

    def reloaded(self):
        """For checks that must hold both as streamed and as stored."""
        yield
        self.page.reload()
        yield

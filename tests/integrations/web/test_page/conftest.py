"""One headless Chromium for all the page's tests."""

import pytest
import trio

from bareloop import TextDelta
from tests.integrations.web.site import open_site
from tests.integrations.web.test_page.tab import Profile, entered, launch


# Not for the session: while Playwright runs, this thread cannot start an asyncio loop.
@pytest.fixture(scope="package")
def browser():
    with launch() as browser:
        yield browser


@pytest.fixture(scope="package")
def shared_profile(browser):
    with Profile(browser) as profile:
        yield profile


@pytest.fixture
def profile(shared_profile):
    yield shared_profile
    shared_profile.reset()


@pytest.fixture
def site():
    # Under a prefix, an absolute address in the page would fail.
    with entered(open_site(prefix="/chat")) as site:
        yield site


@pytest.fixture
def tab(site, profile):
    return profile.open(site.url)


class Gate:
    """Holds back each piece of a model's text until the test allows it."""

    def __init__(self, model):
        self.allowed = self.passed = 0
        self._send, model.send = model.send, self.send

    def allow(self, count):
        self.allowed += count

    async def send(self, request, emit):
        async def held(delta):
            if isinstance(delta, TextDelta):
                while self.passed >= self.allowed:  # noqa: ASYNC110 - the test is another thread
                    await trio.sleep(0.005)
                self.passed += 1
            await emit(delta)

        return await self._send(request, held)


@pytest.fixture
def gate(site):
    return Gate(site.model)

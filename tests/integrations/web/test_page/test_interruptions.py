"""Reloads, many tabs, and a server that dies."""

import functools
import random
import re
import signal
from datetime import UTC, datetime, timedelta

from bareloop import CallStarted, Message, MessageAdded, ToolCall
from bareloop.testing import Call, Say, Stall, fault_server_in_thread
from tests.integrations.web.process import FACTORY, open_serve
from tests.integrations.web.site import DEADLINE
from tests.integrations.web.test_page.tab import entered, expect
from tests.outside import kept_port

# Keeps every state of the answer that was ever on screen, through reloads.
RECORD = """new MutationObserver(() => {
    const texts = [...document.querySelectorAll(".text")].map((it) => it.textContent);
    sessionStorage.seen = `${sessionStorage.seen ?? ""}\\n${texts.join(" ")}`;
}).observe(document, {childList: true, subtree: true, characterData: true})"""
HIDE = """(hidden) => {
    Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
    document.dispatchEvent(new Event("visibilitychange"));
}"""


def on_stream(request):
    return "/live?" in request.url


def test_reloads_at_random_instants_show_each_word_once(site, tab, gate):
    rng = random.Random(2)
    words = [f"w{number}" for number in range(90)]
    steps = [[f"{word} " for word in words[at : at + 30]] for at in (0, 30, 60)]
    add = Call("add", {"a": 1, "b": 2})
    site.model.add(Say(*steps[0], add, gap=0.01), Say(*steps[1], add, gap=0.01))
    site.model.add(Say(*steps[2], gap=0.01))
    tab.page.add_init_script(RECORD)
    tab.send("Count")
    expect(tab.prompts).to_have_count(1)
    while gate.allowed < len(words):
        # The page reloads when one word shows, while the words after it are on their way.
        cue = words[min(gate.allowed + rng.randrange(4), len(words) - 1)]
        gate.allow(rng.randint(4, 25))
        if rng.random() < 0.7:
            expect(tab.answer).to_contain_text(cue)
        tab.page.reload(wait_until=rng.choice(["commit", "load"]))
    tab.wait_for("done")
    assert " ".join(tab.texts.all_inner_texts()).split() == words
    expect(tab.call("add")).to_have_count(2)
    seen = [state.split() for state in tab.page.evaluate("sessionStorage.seen").splitlines()]
    tab.page.close()  # Or the next test would inherit the script.
    assert len({len(state) for state in seen}) > 3
    assert all(state == words[: len(state)] for state in seen)
    assert len(site.model.requests) == 3


def test_stop_works_with_more_than_six_tabs_streaming(site, profile, gate):
    site.model.add(*[Say("One", " two", then=Stall())] * 7)
    tabs = [profile.open(site.url) for _ in range(7)]
    for tab in tabs:
        tab.send("Go")
    gate.allow(14)
    for tab in tabs:  # Those without a stream of their own keep up too.
        expect(tab.texts).to_have_text(["One two"])
    for tab in [tabs[0], tabs[-1]]:
        tab.button("Stop").click()
        tab.wait_for("stopped")
    tabs[1].wait_for("running")


def test_another_tab_follows_a_turn_lets_go_while_hidden_and_can_stop_it(site, profile, tab, gate):
    site.model.add(Say("One", " two", then=Stall()))
    other = profile.open(tab.page.url)
    expect(other.page.get_by_text("What is on your mind?")).to_be_visible()
    tab.send("Go")
    gate.allow(1)
    expect(other.texts).to_have_text(["One"])
    with other.page.expect_event("requestfailed", on_stream):
        other.page.evaluate(HIDE, True)
    gate.allow(1)
    other.page.evaluate(HIDE, False)
    expect(other.texts).to_have_text(["One two"])
    other.button("Stop").click()
    tab.wait_for("stopped")


def test_the_page_outlives_a_server_killed_in_mid_reply_and_while_a_call_waits(profile, tmp_path):
    script = [
        "Hello",
        Say("Lost words", then=Stall()),
        Say("Found words", Call("refund", {"order": 7})),
        "Refunded",
    ]

    def serve():
        options = ["--store", "chats.db", "--port", str(port)]
        return entered(open_serve(FACTORY, *options, home=tmp_path, MODEL_URL=model.base_url()))

    with fault_server_in_thread(*script) as model, kept_port() as port:
        with serve() as server:
            tab = profile.open(server.link)
            tab.ask("Hi")
            tab.send("Refund it")
            expect(tab.texts).to_have_text(["Hello", "Lost words"])
            server.process.send_signal(signal.SIGKILL)
            expect(tab.page.get_by_role("status")).to_contain_text("cannot be reached")

        with serve() as server:
            tab.wait_for("waiting")
            expect(tab.texts).to_have_text(["Hello", "Found words"])
            expect(tab.page.get_by_role("status")).to_be_empty()
            tab.page.get_by_role("textbox", name="order").fill("8")
            server.process.send_signal(signal.SIGKILL)
        tab.button("Approve").click()
        expect(tab.page.get_by_role("status")).to_contain_text("cannot be reached")

        with serve():
            expect(tab.page.get_by_role("status")).to_be_empty()
            expect(tab.page.locator(".error:visible")).to_have_count(0)
            tab.button("Approve").click()
            for _ in tab.reloaded():
                tab.wait_for("done")
                expect(tab.page.locator(".bubble, .text")).to_have_text(
                    ["Hi", "Hello", "Refund it", "Found words", "Refunded"]
                )

    # What the page shows is what the model has.
    *said, results = model.requests[-1].messages
    assert [message.text for message in said] == ["Hi", "Hello", "Refund it", "Found words"]
    assert "Refunded order 8" in results.tool_results[0].text
    assert len(model.requests) == len(script)


def test_stop_is_kept_until_the_server_is_back(site, tab):
    site.model.add(Say("One", then=Stall()))
    tab.send("Go")
    expect(tab.texts).to_have_text(["One"])
    tab.page.route("**/api/**", lambda route: route.abort())
    tab.button("Stop").click()
    expect(tab.page.get_by_role("status")).to_contain_text("will be stopped")
    tab.page.unroute_all()
    tab.wait_for("stopped")
    expect(tab.page.get_by_role("status")).to_be_empty()


def test_a_call_that_a_crash_cut_off_and_one_that_never_ran_have_their_own_words(site, tab):
    calls = [ToolCall(name, name, "{}") for name in ("slow", "broken")]
    said = Message("user", "Go", turn_id="t"), Message("assistant", calls, turn_id="t")

    async def leave_open():
        async with site.runner.store.open(tab.chat_id) as journal:
            await journal.append([*map(MessageAdded, said), CallStarted("slow")])

    site.run(leave_open)
    tab.wait_for("unfinished")
    states = tab.state_of(tab.page.get_by_role("group"))
    expect(states).to_have_text(["Interrupted", "Not started yet"])
    site.model.add("Fine")
    tab.ask("Never mind")
    expect(states).to_have_text(["Interrupted", "Not run"])


def test_a_page_that_is_behind_cannot_drop_what_it_has_not_seen(site, tab):
    site.model.add("A", "B")
    tab.ask("One")
    tab.page.route("**/view?*", lambda route: route.fulfill(status=204))
    with tab.page.expect_request("**/view?*"):  # Any earlier one has been answered by then.
        pass
    site.run(lambda: site.browser.say("Two", tab.chat_id))
    tab.button("Regenerate").click()
    expect(tab.problem).to_contain_text("The chat has changed")
    tab.page.unroute_all()
    expect(tab.texts).to_have_text(["A", "B"])  # An idle page follows the chat.


def test_a_turn_that_a_timer_begins_is_shown(site, tab):
    site.model.add("Awake")
    submit = functools.partial(site.runner.submit, tab.chat_id)
    site.run(lambda: submit("Much later", at=DEADLINE))
    site.run(lambda: submit("Wake up", at=datetime.now(UTC) + timedelta(seconds=0.2)))
    expect(tab.texts).to_have_text(["Awake"])
    expect(tab.prompts).to_have_text(["Wake up", "Much later"])
    expect(tab.page.get_by_text(re.compile("Scheduled for .*2099"))).to_be_visible()
    expect(tab.page.get_by_role("article", name="You").first).to_contain_text("Scheduled for")
    expect(tab.button("Stop")).to_be_hidden()

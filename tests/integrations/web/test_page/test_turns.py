"""Asking, and what the page shows of each way that a turn can go."""

import pytest

from bareloop import (
    BareLoop,
    Citation,
    Cited,
    Message,
    Reply,
    Role,
    StopReason,
    Text,
    TextDelta,
    Usage,
)
from bareloop.testing import Call, Reset, Say, ScriptedClient, Stall, Status
from tests.integrations.web.test_page.tab import expect, heard


def test_a_reload_keeps_the_conversation_and_the_draft(site, tab):
    site.model.add(Say(Call("add", {"a": 2, "b": 3}), reasoning="Add them."), "It is **5**.")
    tab.ask("2 + 3?")
    tab.box.fill("And")
    for _ in tab.reloaded():
        expect(tab.prompts).to_have_text(["2 + 3?"])
        expect(tab.texts.locator("strong")).to_have_text("5")
        expect(tab.box).to_have_value("And")
        tab.answer.get_by_text("Reasoning").click()
        expect(tab.answer.get_by_text("Add them.")).to_be_visible()
        tab.call("add").get_by_text("Done").click()
        expect(tab.call("add").get_by_role("definition")).to_have_text(['{ "a": 2, "b": 3 }', "5"])


def test_tools_show_their_progress_and_their_failure(site, tab):
    site.model.add(Say(Call("broken"), Call("slow")), "Over.")
    tab.send("Go")
    expect(tab.call("broken")).to_contain_text("Failed")
    expect(tab.call("slow")).to_contain_text("Running")
    expect(tab.call("slow").locator(".progress")).to_be_visible()
    site.release()
    expect(tab.call("slow")).to_contain_text("Done")
    expect(tab.call("slow").locator(".progress")).to_be_hidden()


def test_stopped_cut_filtered_and_empty_answers_are_marked(site, tab):
    site.loop_options["stream_handler"] = None  # It would ask again for the empty one.
    site.model.add(
        "Whole",
        Say("So far", then=Stall()),
        Say("Half", stop_reason="max_tokens"),
        Say("Rude", stop_reason="content_filter"),
        Say(),
    )
    tab.ask("One")
    tab.send("Two")
    expect(tab.texts.last).to_have_text("So far")
    tab.button("Stop").click()
    tab.wait_for("stopped")
    expect(tab.box).to_be_focused()
    for status in ["cut", "filtered", "empty"]:
        tab.ask("Next", status)
    for _ in tab.reloaded():
        expect(tab.texts).to_have_text(["Whole", "So far", "Half", "Rude"])
        marks = tab.answers.locator(".mark:visible")
        expect(marks).to_contain_text(["Stopped", "Cut off", "content filter", "empty answer"])
        expect(marks).to_have_count(4)


def test_the_text_of_a_retried_attempt_is_taken_back(site, tab, gate):
    site.model.add(Say("Wrong", " start", then=Reset()), "Right")
    tab.send("Go")
    gate.allow(1)
    expect(tab.texts).to_have_text(["Wrong"])
    gate.allow(1)
    expect(tab.texts).to_have_count(0)
    expect(tab.answer.locator(".note.working")).not_to_be_empty()
    gate.allow(1)
    tab.wait_for("done")
    expect(tab.texts).to_have_text(["Right"])


def test_an_error_is_said_once_without_a_proxys_html_and_can_be_retried(site, tab):
    site.model.add(Status(403, body="<html><body><h1>Forbidden</h1>nginx</body></html>"), "Fine")
    tab.ask("Go", "error")
    for _ in tab.reloaded():
        error = tab.page.locator(".error:visible")
        expect(error).to_have_count(1)
        expect(tab.page.locator("[aria-live]")).to_be_empty()
        assert tab.page.locator("body").inner_text().count(error.inner_text()) == 1
        assert "<" not in error.inner_text()
    tab.button("Retry").click()
    expect(tab.texts).to_have_text(["Fine"])
    expect(tab.prompts).to_have_text(["Go"])
    expect(error).to_have_count(0)


def test_a_prompt_that_a_proxy_refuses_stays_in_the_box(site, tab):
    site.model.add("Fine")
    refusal = {"status": 502, "content_type": "text/html", "body": "<h1>Proxy</h1>"}
    tab.page.route("**/ask", lambda route: route.fulfill(**refusal))
    tab.send("Go")
    expect(tab.problem).to_have_text("The server answered with status 502.")
    refusal["status"] = 200  # Its login page.
    tab.box.press("Enter")
    expect(tab.problem).to_have_text("The server cannot be reached.")
    tab.page.unroute_all()
    tab.box.press("Enter")
    expect(tab.texts).to_have_text(["Fine"])
    expect(tab.problem).to_be_hidden()


def test_a_prompt_whose_turn_cannot_begin_comes_back(site, tab):
    site.loop_options["tools"] = ["no tool"]
    tab.send("Go")
    expect(tab.problem).to_contain_text("The server's log")
    expect(tab.box).to_have_value("Go")
    expect(tab.page.locator(".error:visible")).to_have_count(1)


def test_a_message_that_is_sent_during_an_answer_is_queued_and_stop_sends_no_draft(site, tab):
    site.model.add(Say("A", then=Stall()), Say("B", then=Stall()))
    send = tab.button("Send").bounding_box()
    tab.send("One")
    expect(tab.texts).to_have_text(["A"])
    assert tab.button("Send").bounding_box() == send
    tab.ask("Two", "queued")
    for _ in tab.reloaded():
        expect(tab.answer).to_contain_text("Queued")
        expect(tab.texts).to_have_text(["A"])
    tab.box.fill("A draft")
    tab.button("Stop").dblclick()
    expect(tab.texts).to_have_text(["A", "B"])
    tab.wait_for("running")
    expect(tab.box).to_have_value("A draft")


@pytest.mark.parametrize(("text", "steps"), [("word " * 5000, []), ("word", [Status(400)])])
def test_a_prompt_that_the_model_cannot_take_makes_way_and_the_page_says_so(site, tab, text, steps):
    site.model.context_window = 1000
    site.model.add("Hello", *steps, "Still here")
    tab.ask("Hi")
    tab.ask(text, "error")
    expect(tab.answer).to_contain_text("If you send another")
    tab.ask("Another")
    expect(tab.problem).to_contain_text("it was removed: “word")
    expect(tab.prompts).to_have_text(["Hi", "Another"])
    assert heard(site) == ["Hi", "Hello", "Another"]


def test_a_regenerate_that_fails_keeps_the_good_answer_for_the_page_and_the_model(site, tab):
    site.model.add("Good", Status(403), "Next")
    tab.ask("Go")
    tab.button("Regenerate").click()
    expect(tab.problem).to_contain_text("credentials")
    for _ in tab.reloaded():
        expect(tab.texts).to_have_text(["Good"])
    tab.send("More")
    expect(tab.texts).to_have_text(["Good", "Next"])
    assert heard(site) == ["Go", "Good", "More"]


def test_formulas_right_to_left_text_and_thinking_are_shown_as_they_should_be(site, tab):
    formula = "$$\na_1 * b_2\n- \\{c\\}\n$$"
    reply = f"<think>Hm, well.</think>{formula}\n\n# שלום\n\n- واحد\n\n|א|ב|\n|-|-|\n|ג|ד|\n"
    site.model.add(Say(*reply, gap=0.003, then=Stall()))
    tab.send("Go")
    for _ in tab.reloaded():
        expect(tab.texts.locator("td")).to_have_count(2)
        assert tab.texts.locator(".formula").inner_text() == formula
        for tag in "h1", "ul", "table":
            expect(tab.texts.locator(tag)).to_have_css("direction", "rtl")
        expect(tab.texts).not_to_contain_text("think")
        expect(tab.answer.get_by_text("Hm, well.")).to_be_hidden()


def test_a_long_reply_is_drawn_a_bounded_number_of_times(site, tab):
    lines = [f"line {n}\n" for n in range(2000)]
    pieces = ["".join(lines[at : at + 20]) for at in range(0, 2000, 20)]
    site.model.add(Say("```\n", *pieces, "```", gap=0.015))
    tab.page.evaluate(
        """() => new MutationObserver((changes) => changes.forEach(({addedNodes}) =>
            addedNodes.forEach((it) => window.drawn = (window.drawn ?? 0) + it.textContent.length)
        )).observe(document.body, {childList: true, subtree: true})"""
    )
    tab.ask("Go")
    assert tab.texts.locator("code").inner_text() + "\n" == "".join(lines)
    assert tab.page.evaluate("drawn") < 14 * len("".join(lines))


def test_a_long_chat_loads_its_end_and_an_old_chat_has_its_heading(site, tab):
    async def fill():
        for n in range(51):
            async with site.runner.store.open(f"c{n}") as journal:
                pairs = [
                    (Message("user", f"Q{n}.{m}"), Message("assistant", "A")) for m in range(25)
                ]
                history = [each for pair in pairs[: 1 if n else 25] for each in pair]
                await BareLoop(ScriptedClient("A"), journal=journal, history=history).turn("Last")

    site.run(fill)
    tab.page.goto(f"{site.url}#c0")
    expect(tab.page.get_by_role("heading", level=1)).to_have_text("Q0.0")
    expect(tab.prompts).to_have_count(20)
    tab.button("Show earlier messages").click()
    expect(tab.prompts).to_have_count(26)
    expect(tab.button("Show earlier messages")).to_be_hidden()
    tab.page.get_by_label("Search chats").fill("q0.0")
    expect(tab.chats).to_have_text(["Q0.0"])


def test_edit_and_regenerate_replace_what_follows(site, tab):
    site.model.add("A", "B", "B again", "C")
    tab.ask("One")
    tab.ask("Two")
    tab.button("Regenerate").last.click()
    expect(tab.texts).to_have_text(["A", "B again"])
    assert heard(site) == ["One", "A", "Two"]
    tab.button("Edit").first.click()
    expect(tab.page.get_by_label("Edit your message")).to_have_value("One")
    tab.page.keyboard.type(" more")
    tab.page.keyboard.press("Enter")
    expect(tab.box).to_be_focused()
    for _ in tab.reloaded():
        expect(tab.texts).to_have_text(["C"])
        expect(tab.prompts).to_have_text(["One more"])
    assert heard(site) == ["One more"]


def test_chats_are_listed_opened_renamed_and_deleted(site, tab):
    site.model.add(Say("A", then=Stall()), "B")
    tab.send("First")
    expect(tab.chats).to_have_text(["First"])
    tab.button("New chat").click()
    expect(tab.prompts).to_have_count(0)
    tab.ask("Second")
    expect(tab.chats).to_have_text(["Second", "First"])
    tab.chats.last.click()
    expect(tab.texts).to_have_text(["A"])
    expect(tab.button("Stop")).to_be_visible()
    expect(tab.page).to_have_title("First · bareloop")
    tab.page.once("dialog", lambda dialog: dialog.accept("Named"))
    tab.chats.last.hover()
    tab.button("Rename First").click()
    expect(tab.page).to_have_title("Named · bareloop")
    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.button("Delete Named").click()
    for _ in tab.reloaded():
        expect(tab.chats).to_have_text(["Second"])
        expect(tab.prompts).to_have_count(0)


def test_sources_are_listed_and_only_web_addresses_link(site, tab, monkeypatch):
    good = Citation(end=3, url="https://trio.test/docs", title="Trio")
    bad = Citation(end=3, url="javascript:alert(1)", title="Trap")

    async def send(request, emit):
        for delta in [TextDelta("Yes"), Cited(good), Cited(bad), Cited(good)]:
            await emit(delta)
        message = Message(Role.ASSISTANT, [Text("Yes", citations=[good, bad, good])])
        return Reply(message, StopReason.END_TURN, Usage())

    monkeypatch.setattr(site.model, "send", send)
    tab.ask("Is it?")
    for _ in tab.reloaded():
        expect(tab.page.get_by_role("list", name="Sources")).to_contain_text("Trio · trio.test")
        expect(tab.answer.get_by_role("link")).to_have_attribute("href", good.url)


def test_markup_from_the_user_the_model_and_a_tool_stays_text(site, tab):
    markup = '<img src="http://a.test/x" onerror="alert(1)">'
    site.model.add(
        Say(markup, Call("add", {markup: markup}), reasoning=markup), "![](http://a.test/y)"
    )
    tab.ask(markup)
    for _ in tab.reloaded():
        expect(tab.prompts).to_have_text([markup])
        expect(tab.texts).to_have_text([markup, "http://a.test/y"])
        expect(tab.chats).to_contain_text(["<img"])
        expect(tab.page.locator("img")).to_have_count(0)

"""Asking, and what the page shows of each way that a turn can go."""

from bareloop import Citation, Cited, Message, Reply, Role, StopReason, Text, TextDelta, Usage
from bareloop.testing import Call, Reset, Say, Stall, Status
from tests.integrations.web.site import user
from tests.integrations.web.test_page.tab import expect, heard

POST = """(body) => fetch("api/chat", {
    method: "POST", headers: {"content-type": "application/json"}, body: JSON.stringify(body)
})"""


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
    expect(tab.answer.locator(".note")).not_to_be_empty()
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
    tab.page.route("**/api/chat", lambda route: route.fulfill(**refusal))
    tab.send("Go")
    expect(tab.problem).to_have_text("The server answered with status 502.")
    refusal["status"] = 200  # Its login page.
    with tab.page.expect_request("**/messages"):
        tab.box.press("Enter")
    expect(tab.problem).to_have_text("The server cannot be reached.")
    tab.page.unroute_all()
    tab.box.press("Enter")
    expect(tab.texts).to_have_text(["Fine"])
    expect(tab.problem).to_be_hidden()


def test_a_prompt_whose_turn_cannot_begin_comes_back(site, tab):
    site.loop_options["no_such_option"] = 1
    tab.send("Go")
    expect(tab.problem).to_contain_text("The server's log")
    expect(tab.box).to_have_value("Go")
    expect(tab.page.locator(".error:visible")).to_have_count(1)


def test_a_prompt_in_line_is_shown_and_then_answered(site, tab):
    site.model.add(Say("A", then=Stall()), "B")
    tab.send("One")
    expect(tab.texts).to_have_text(["A"])
    body = {"id": tab.page.url.partition("#")[2], "messages": [user("Two")]}
    tab.page.evaluate(POST, body)
    tab.page.reload()
    tab.wait_for("queued")
    expect(tab.texts).to_have_text(["A"])
    tab.button("Stop").click()
    expect(tab.texts).to_have_text(["A", "B"])


def test_a_context_overflow_does_not_end_the_chat(site, tab):
    site.model.context_window = 500
    site.model.add("Hello", "Still here")
    tab.ask("Hi")
    tab.ask("word " * 5000, "error")
    tab.ask("Shorter")
    expect(tab.texts).to_have_text(["Hello", "Still here"])
    expect(tab.prompts).to_have_text(["Hi", "Shorter"])
    assert heard(site) == ["Hi", "Hello", "Shorter"]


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
    for _ in tab.reloaded():
        expect(tab.texts).to_have_text(["C"])
        expect(tab.prompts).to_have_text(["One more"])
    assert heard(site) == ["One more"]


def test_chats_are_listed_opened_and_deleted(site, tab):
    lists = [{"chats": [], "next": None}] * 3

    def too_early(route):
        is_list = lists and route.request.method == "GET"
        return route.fulfill(json=lists.pop()) if is_list else route.continue_()

    site.model.add(Say("A", then=Stall()), "B")
    # The first lists are read before the turn has begun.
    tab.page.route("**/api/chat", too_early)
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
    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.button("Delete First").click()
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

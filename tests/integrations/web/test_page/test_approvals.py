"""Approving, editing and denying calls."""

import pytest

from bareloop.testing import Call, Say
from tests.integrations.web.test_page.tab import expect


def orders(site):
    return [order for _, order in site.ran]


@pytest.fixture
def waiting(site, tab):
    site.model.add(Call("refund", {"order": 7}), "Over")
    tab.ask("Refund it", "waiting")
    return tab


def test_edited_arguments_run_once_they_are_valid(site, waiting):
    call = waiting.call("refund")
    order = call.get_by_role("textbox", name="order")
    for bad, said in [("eight", "not valid JSON"), ("[8]", "order")]:
        order.fill(bad)
        waiting.button("Approve").click()
        expect(call.get_by_role("alert")).to_contain_text(said)
    waiting.button("Edit as JSON").click()
    call.get_by_role("textbox", name="Arguments").fill('{"order": 9007199254740993}')
    waiting.button("Approve").click()
    for _ in waiting.reloaded():
        expect(waiting.texts).to_have_text(["Over"])
        expect(call.locator("summary")).to_contain_text("order: 9007199254740993")
    assert orders(site) == [9007199254740993]


def test_enter_in_the_reason_denies_and_the_model_hears_why(site, waiting):
    waiting.page.get_by_label("Reason for denying").fill("Too late")
    waiting.page.keyboard.press("Enter")
    for _ in waiting.reloaded():
        expect(waiting.texts).to_have_text(["Over"])
        expect(waiting.call("refund")).to_contain_text("Denied")
    assert site.ran == []
    assert "Too late" in site.model.requests[-1].messages[-1].tool_results[0].text


def test_answering_one_call_keeps_the_edits_to_another(site, tab):
    site.model.add(Say(Call("refund", {"order": 1}), Call("refund", {"order": 2})), "Over")
    tab.ask("Refund both", "waiting")
    tab.call("refund").last.get_by_role("textbox", name="order").fill("3")
    tab.button("Approve").first.click()
    expect(tab.call("refund").first).to_contain_text("Done")
    tab.button("Approve").click()
    expect(tab.texts).to_have_text(["Over"])
    assert orders(site) == [1, 3]


def test_a_new_prompt_withdraws_the_approval(site, waiting):
    waiting.ask("Never mind")
    expect(waiting.button("Approve")).to_have_count(0)
    assert site.ran == []


def test_the_same_approval_from_two_tabs_runs_once(site, profile, waiting):
    other = profile.open(waiting.page.url)
    held = []
    for tab in [waiting, other]:
        # Both are clicked before the server hears of either.
        tab.page.route("**/api/chat", lambda route: held.append(route))
        with tab.page.expect_request("**/api/chat"):
            tab.button("Approve").click()
    while len(held) < 2:
        other.page.evaluate("0")  # Lets Playwright call the handler.
    for route in held:
        route.continue_()
    for tab in [waiting, other]:
        tab.wait_for("done")
        expect(tab.texts).to_have_text(["Over"])
        expect(tab.call("refund")).to_contain_text("Done")
        expect(tab.page.locator(".error:visible")).to_have_count(0)
    assert orders(site) == [7]
    assert len(site.model.requests) == 2


def test_characters_that_hide_text_are_spelled_out(tab):
    shown = tab.page.evaluate(
        """async (input) => {
            const {approvalForm} = await import("./static/approval.js");
            const boxes = approvalForm("run", input).querySelectorAll("textarea");
            return [...boxes].map((box) => box.value);
        }""",
        {"plain": "é\n\tb", "hidden": "ls \u202e\r\U000e0041"},
    )
    assert shown == ["é\n\tb", r'"ls \u202e\r\udb40\udc41"']

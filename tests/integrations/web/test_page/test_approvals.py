"""Approving, editing and denying calls."""

import re

import pytest

from bareloop import Suspend
from bareloop.testing import Call, Say, fault_server_in_thread
from tests.integrations.web.process import open_serve
from tests.integrations.web.test_page.tab import entered, expect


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
        expect(waiting.call("refund").get_by_text("Too late")).to_be_visible()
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
    expect(waiting.state_of(waiting.call("refund"))).to_have_text("Not run")
    assert site.ran == []


def test_the_same_approval_from_two_tabs_runs_once(site, profile, waiting):
    other = profile.open(waiting.page.url)
    held = []
    for tab in [waiting, other]:
        # Both are clicked before the server hears of either.
        tab.page.route("**/answer", lambda route: held.append(route))
        with tab.page.expect_request("**/answer"):
            tab.button("Approve").click()
    while len(held) < 2:
        other.page.evaluate("0")  # Lets Playwright call the handler.
    for route in held:
        route.continue_()
    for tab in [waiting, other]:
        tab.wait_for("done")
        expect(tab.texts).to_have_text(["Over"])
        expect(tab.call("refund")).to_contain_text("Done")
    while not (said := waiting.problem.all_inner_texts() + other.problem.all_inner_texts()):
        pass
    assert "was not used" in said[0] and len(said) == 1
    assert orders(site) == [7]
    assert len(site.model.requests) == 2


def test_characters_that_hide_text_are_spelled_out(tab):
    shown = tab.page.evaluate(
        """async (input) => {
            const {answerForm} = await import("./static/approval.js");
            const boxes = answerForm({name: "run", input, wait: {}}).querySelectorAll("textarea");
            return [...boxes].map((box) => box.value);
        }""",
        {"plain": "é\n\tb", "hidden": "ls \u202e\r\U000e0041"},
    )
    assert shown == ["é\n\tb", r'"ls \u202e\r\udb40\udc41"']


def test_while_one_call_runs_the_others_show_their_true_state_and_take_clicks(site, profile, tab):
    async def approve(call):
        return Suspend()

    site.loop_options["approve"] = approve
    site.model.add(Say(Call("slow"), *(Call("refund", {"order": n}) for n in (1, 2, 3))))
    tab.ask("Go", "waiting")
    other = profile.open(tab.page.url)
    other.page.get_by_role("textbox", name="order").last.fill("33")
    slow, refunds = tab.call("slow"), tab.call("refund")
    slow.get_by_role("button", name="Approve").click()
    for each in tab, other:
        expect(each.state_of(each.call("slow"))).to_have_text("Running")
        expect(each.state_of(each.call("refund"))).to_have_text(["Needs your approval"] * 3)

    refunds.first.get_by_role("textbox", name="order").fill("11")
    refunds.first.get_by_role("button", name="Approve").click()
    refunds.nth(1).get_by_role("button", name="Deny").click()
    for each in tab, other:
        states = [re.compile("Approved|Done"), "Denied", "Needs your approval"]
        expect(each.state_of(each.call("refund"))).to_have_text(states)
    expect(other.page.get_by_role("textbox", name="order")).to_have_value("33")
    tab.button("Stop").click()
    tab.wait_for("stopped")
    expect(tab.state_of(slow)).to_have_text("Interrupted")
    expect(slow).to_contain_text("It may have had its effect.")
    expect(tab.state_of(refunds.last)).to_have_text("Not run")


def test_dropping_a_call_that_ran_asks_first(site, waiting):
    waiting.button("Approve").click()
    waiting.wait_for("done")
    asked = []
    waiting.page.once("dialog", lambda dialog: (asked.append(dialog.message), dialog.dismiss()))
    waiting.button("Regenerate").click()
    assert "calls that have run: refund" in asked[0]
    site.model.add("Again")
    waiting.page.once("dialog", lambda dialog: dialog.accept())
    waiting.button("Regenerate").click()
    expect(waiting.texts).to_have_text(["Again"])
    assert len(site.model.requests) == 3


def test_an_inner_agent_works_under_its_call_and_asks_the_user(site, tab):
    site.model.add(Call("delegate", {"prompt": "Do it"}), "Over")
    question = Call("consult", {"question": "Which <b>colour</b>?"})
    site.helper.add(Say("On *it*", Call("refund", {"order": 7})), question, Call("slow"), "Did it")
    tab.ask("Go", "waiting")
    outer = tab.call("delegate")
    expect(outer.locator(".text em")).to_have_text("it")
    expect(tab.page.get_by_role("navigation").get_by_text("Waiting")).to_be_visible()
    outer.get_by_role("button", name="Approve").click()
    for _ in tab.reloaded():
        expect(outer.get_by_text("Which <b>colour</b>?", exact=True)).to_be_visible()
        expect(outer).to_contain_text(re.compile("Until .*2099"))
    outer.get_by_label("Your answer").fill("blue")
    tab.page.keyboard.press("Enter")
    expect(outer.get_by_text("Halfway there")).to_be_visible()
    site.release()
    tab.wait_for("done")
    expect(tab.texts).to_have_text(["On it", "Did it", "Over"])
    expect(tab.call("consult")).to_contain_text("They said blue")
    expect(tab.page.get_by_role("navigation").get_by_text("Waiting")).to_be_hidden()


def test_a_call_that_sleeps_holds_the_next_message_until_it_is_stopped(site, tab):
    site.model.add(Call("consult", {"question": ""}), "Next")
    tab.ask("Sleep", "waiting")
    expect(tab.call("consult")).to_contain_text(re.compile("Waiting.*Until .*2099", re.S))
    expect(tab.call("consult").get_by_role("button")).to_have_count(0)
    tab.ask("Hello?", "queued")
    tab.button("Stop").click()
    expect(tab.texts).to_have_text(["Next"])


def test_a_workspace_shows_diffs_whole_commands_and_failures(profile, tmp_path):
    (work := tmp_path / "work").mkdir()
    command = "echo broken" + "\n" * 80 + "exit 3"
    script = [
        Call("write_file", {"path": ".git/hooks/pre-push", "content": "one\n"}),
        Call("run_command", {"command": command}),
        "Over",
    ]
    with fault_server_in_thread(*script) as model:
        flags = "-m", "openai-chat:test", "--base-url", model.base_url(), "--workspace", work
        with entered(open_serve(*flags, home=tmp_path)) as server:
            tab = profile.open(server.link)
            tab.ask("Go", "waiting")
            expect(tab.page.locator(".diff .inserted")).to_have_text(["+one"])
            expect(tab.page.locator(".warning")).to_contain_text(".git")
            tab.button("Deny").click()
            box = tab.page.get_by_role("textbox", name="command")
            expect(box).to_have_value(command)
            assert box.evaluate("it => it.scrollHeight <= it.clientHeight + 1")
            tab.button("Approve").click()
            expect(tab.call("run_command").locator(".outcome")).to_contain_text("broken")

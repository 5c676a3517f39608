"""Typing, pasting, attaching and copying, and the page on other screens."""

import pytest

from bareloop import File, Image
from bareloop.testing import Call, Say, Stall
from tests.integrations.web.site import PNG, open_site
from tests.integrations.web.test_page.tab import Profile, entered, expect, heard

HAND_OVER = """(element, [how, name, type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, {type}));
    const Event = how === "paste" ? ClipboardEvent : DragEvent;
    element.dispatchEvent(new Event(how, {clipboardData: data, dataTransfer: data, bubbles: true}));
}"""


def choose(tab, name, data):
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Attach").click()
    chooser.value.set_files({"name": name, "mimeType": "text/plain", "buffer": data})


@pytest.mark.parametrize("secure", [True, False])
def test_copied_code_is_pasted_with_its_line_breaks(site, tab, secure):
    code = f"def f():\n\n    return {secure}"
    if not secure:  # As on plain HTTP, anywhere but on localhost.
        tab.page.evaluate("delete Navigator.prototype.clipboard")
    site.model.add(f"```python\n{code}\n```", "Seen")
    tab.ask("Write it")
    tab.button("Copy code").click()
    expect(tab.button("Copy code")).to_have_text("Copied")
    tab.box.press("ControlOrMeta+v")
    tab.box.press("Shift+Enter")
    tab.page.keyboard.type("Why?\n")
    for _ in tab.reloaded():
        expect(tab.texts.last).to_have_text("Seen")
        assert tab.prompts.last.inner_text() == heard(site)[-1] == f"{code}\nWhy?"


def test_files_are_chosen_pasted_and_dropped(site, tab):
    site.model.add("Seen")
    choose(tab, "notes.md", "Grüße".encode())
    tab.box.evaluate(HAND_OVER, ["paste", "shot.png", "image/png", list(PNG)])
    tab.box.evaluate(HAND_OVER, ["drop", "paper.pdf", "application/pdf", list(b"%PDF-1.4\n%%EOF")])
    expect(tab.page.locator("#attachments li")).to_have_count(3)
    tab.ask("Look")
    notes, shot, paper, _ = site.model.requests[0].messages[0].parts
    assert notes == File("Grüße".encode(), name="notes.md")
    assert shot == Image(PNG)
    assert paper.media_type == "application/pdf"
    for _ in tab.reloaded():
        prompt = tab.page.get_by_role("article", name="You")
        expect(prompt.get_by_role("listitem")).to_have_text(["notes.md", "", "paper.pdf"])
        expect(prompt.get_by_role("img")).to_have_js_property("naturalWidth", 1)
        expect(tab.page.locator("#attachments li")).to_have_count(0)


def test_a_large_photo_is_scaled_and_texts_are_read_in_their_encoding(site, tab):
    site.model.add("Seen")
    size = tab.box.evaluate(
        """async (box) => {
            const canvas = new OffscreenCanvas(2400, 800), noise = new ImageData(2400, 800);
            new Uint32Array(noise.data.buffer).forEach((_, at, all) =>
                all[at] = Math.random() * 2 ** 24 | 0xff000000);
            canvas.getContext("2d").putImageData(noise, 0, 0);
            const file = new File([await canvas.convertToBlob()], "photo.png", {type: "image/png"});
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(file);
            box.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
            return file.size;
        }"""
    )
    assert size > 5_000_000
    text = "Name;Preis\r\nMüller\u2019s Café;3,50 €\r\n"
    for encoding in "utf-16", "cp1252":
        choose(tab, f"{encoding}.csv", text.encode(encoding))
    tab.ask("Look")
    photo, *files, _ = site.model.requests[0].messages[0].parts
    assert photo.media_type == "image/jpeg"
    expect(tab.page.get_by_role("img")).to_have_js_property("naturalWidth", 2048)
    assert [each.data.decode() for each in files] == [text, text]


def test_a_draft_is_not_shown_to_the_next_user(profile):
    with entered(open_site(user=lambda request: request.cookies.get("who"))) as site:

        def sign_in(name):
            profile.context.add_cookies([{"name": "who", "value": name, "url": site.url}])

        sign_in("ann")
        tab = profile.open(site.url)
        expect(tab.page.get_by_text("What is on your mind?")).to_be_visible()
        tab.box.fill("Ann's secret")
        sign_in("bob")
        expect(tab.box).to_have_value("")
        tab.box.fill("Bob's secret")
        sign_in("ann")
        tab.page.reload()
        expect(tab.page.get_by_text("What is on your mind?")).to_be_visible()
        assert "secret" not in tab.box.input_value() + str(
            tab.page.evaluate("({...sessionStorage})")
        )


def test_a_file_that_is_refused_is_named_and_the_draft_is_kept(site, tab):
    site.model.add("Fine")
    choose(tab, "nothing.txt", b"")
    expect(tab.problem).to_have_text("nothing.txt was not attached: it is empty.")
    choose(tab, "program.exe", b"MZ\0\xff")
    tab.send("Look")
    expect(tab.problem).to_contain_text("program.exe")
    tab.button("Remove program.exe").click()
    tab.page.keyboard.press("Enter")
    expect(tab.texts).to_have_text(["Fine"])
    assert heard(site) == ["Look"]


def test_the_answer_stays_in_view_until_the_reader_scrolls_up(site, tab, gate):
    site.model.add(Say("First", "\n\nmore" * 60 + "\n\nSecond", "\n\nmore" * 60 + "\n\nThird"))
    tab.send("a long message\n" * 500)
    for word in ["First", "Second"]:
        gate.allow(1)
        expect(tab.texts.get_by_text(word)).to_be_in_viewport()
    tab.texts.get_by_text("Second").hover()
    tab.page.mouse.wheel(0, -10_000)
    expect(tab.prompts).to_be_in_viewport()
    gate.allow(1)
    tab.wait_for("done")
    expect(tab.texts.get_by_text("First")).to_be_in_viewport()
    tab.button("Jump to the latest").click()
    expect(tab.texts.get_by_text("Third")).to_be_in_viewport()


def test_the_keyboard_alone_sends_approves_and_stops(site, tab):
    site.model.add(Call("refund", {"order": 7}), Say("Refunded", then=Stall()))
    keyboard = tab.page.keyboard
    expect(tab.box).to_be_focused()
    tab.page.evaluate("() => { document.ariaNotify = (text) => window.spoken = text }")
    keyboard.type("Refund it\n")
    tab.wait_for("waiting")
    assert tab.page.evaluate("spoken") == "A tool call is waiting."
    for _ in range(4):
        keyboard.press("Shift+Tab")
    expect(tab.button("Approve")).to_be_focused()
    keyboard.press("Enter")
    expect(tab.texts).to_have_text(["Refunded"])
    expect(tab.box).to_be_focused()
    tab.page.evaluate("document.ariaNotify = null")  # As in an older browser.
    keyboard.press("Escape")
    expect(tab.page.locator("[aria-live]")).to_have_text("Refunded Stopped.")


@pytest.fixture
def phone(browser):
    size = {"width": 340, "height": 640}
    with Profile(browser, viewport=size, is_mobile=True, has_touch=True, color_scheme="dark") as it:
        yield it


def test_it_fits_a_phone_in_dark_mode(site, phone):
    wide = "w" * 200
    reply = f"{wide}\n\n```\n{wide}\n```\n\n|a|b|\n|-|-|\n|{wide}|c|"
    site.model.add(Say(reply, Call("add", {wide: wide}), Call("refund", {"order": 7})))
    tab = phone.open(site.url)
    choose(tab, f"{wide}.txt", b"text")
    expect(tab.page.locator("#attachments button")).to_be_in_viewport(ratio=1)
    tab.box.fill(wide)
    tab.button("Send").tap()
    expect(tab.button("Approve")).to_be_in_viewport(ratio=1)
    expect(tab.button("Send")).to_be_in_viewport(ratio=1)
    for selector in ["html", "#scroller"]:
        assert tab.page.locator(selector).evaluate("it => it.scrollWidth") <= 340
    expect(tab.page.locator("body")).to_have_css("background-color", "rgb(26, 27, 26)")
    expect(tab.chats).to_have_count(0)
    tab.button("Chats").tap()
    expect(tab.chats).to_have_count(1)
    tab.button("New chat").tap()
    expect(tab.chats).to_have_count(0)
    expect(tab.answers).to_have_count(0)

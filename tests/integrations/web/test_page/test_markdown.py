"""The Markdown renderer, in the browser."""

import random
import re

import pytest

from tests.integrations.web.site import open_site
from tests.integrations.web.test_page.tab import entered

RENDER = """async ([text, sizes]) => {
    const {Markdown} = await import("./static/markdown.js");
    const markdown = new Markdown();
    const observer = new MutationObserver(() => {});
    observer.observe(markdown.node, {childList: true, subtree: true});
    let drawn = 0;
    const count = () => observer.takeRecords().forEach(({addedNodes}) =>
        addedNodes.forEach((node) => drawn += node.textContent.length));
    for (let at = 0, i = 0; at < text.length; count()) {
        markdown.append(text.slice(at, at += sizes[i++ % sizes.length]));
    }
    const early = markdown.node.textContent;
    markdown.end();
    return {html: markdown.node.innerHTML, early, drawn};
}"""
NOISE = re.compile(
    r'<div class="bar">.*?</div>|</?(span|div|thead|tbody)\b[^>]*>'
    r'| (dir|title|target|rel|tabindex|type|disabled)="[^"]*"'
)


@pytest.fixture(scope="module")
def render(shared_profile):
    with entered(open_site()) as site:
        page = shared_profile.open(site.url).page
        yield lambda text, sizes=(10**9,): page.evaluate(RENDER, [text, sizes])
        shared_profile.reset()


def a(address, label=None):
    return f'<a href="{address}">{label or address}</a>'


INLINE = {
    "one\ntwo": "one\ntwo",
    "*a* **b** ***c*** ~~d~~": (
        "<em>a</em> <strong>b</strong> <em><strong>c</strong></em> <del>d</del>"
    ),
    "**a *b* c** _d_": "<strong>a <em>b</em> c</strong> <em>d</em>",
    "**a*b*c**": "<strong>a<em>b</em>c</strong>",
    "**two\nlines**": "<strong>two\nlines</strong>",
    "**注意\uff1a**这": "<strong>注意\uff1a</strong>这",
    "snake_case_name, 2 * 3 * 4, 2*3*4, ~5, **open": (
        "snake_case_name, 2 * 3 * 4, 2*3*4, ~5, **open"
    ),
    "`*a*` `` b`c `` `open": "<code>*a*</code> <code>b`c</code> `open",
    r"\*a\* C:\dir": r"*a* C:\dir",
    "&lt;b&gt; &#65; &#x42; &bogus;": "&lt;b&gt; A B &amp;bogus;",
    '[**a**](https://a.test/x_(y) "title")': a("https://a.test/x_(y)", "<strong>a</strong>"),
    "(see https://a.test/x_y_z).": f"(see {a('https://a.test/x_y_z')}).",
    "[https://a.test/](https://b.test/)": a("https://b.test/", "https://a.test/"),
    "<mailto:a@b.test> a[0]": f"{a('mailto:a@b.test')} a[0]",
    "![cat](https://a.test/cat.png)": a("https://a.test/cat.png", "cat"),
    "<img src=x onerror=alert(1)><br>": "&lt;img src=x onerror=alert(1)&gt;&lt;br&gt;",
}
NOT_LINKS = ["javascript:alert(1)", "JaVaScRiPt:x", "data:text/html,x", "//a.test", "api/chat", "#"]
BLOCKS = {
    **{text: f"<p>{html}</p>" for text, html in INLINE.items()},
    **{f"[a]({address})": f"<p>[a]({address})</p>" for address in NOT_LINKS},
    "# A #\r\n\r\nb\r\n\r\n---\r\n#c": "<h1>A</h1><p>b</p><hr><p>#c</p>",
    "- a\n  - b\n\n- c": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ul>",
    "3. a\n  * b\n4. c": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>'
    ),
    "born in\n1984. Then": "<p>born in\n1984. Then</p>",
    "- [x] a": '<ul><li class="task"><input checked=""><p>a</p></li></ul>',
    "> a\n>\n> - b\n\nc": "<blockquote><p>a</p><ul><li><p>b</p></li></ul></blockquote><p>c</p>",
    "```py\n\n\t*a* <b>\n\n```\nc": "<pre><code>\n\t*a* &lt;b&gt;\n</code></pre><p>c</p>",
    "````\n```\n````": "<pre><code>```</code></pre>",
    "```\nnever closed": "<pre><code>never closed</code></pre>",
    "1. a\n   ```\n   b\n\n    c\n   ```": (
        '<ol start="1"><li><p>a</p><pre><code>b\n\n c</code></pre></li></ol>'
    ),
    "    a\n\n    b\nc": "<pre><code>a\n\nb</code></pre><p>c</p>",
    "x\n| a | b |\n|---|--:|\n| `c\\|d` | e<br>f |\n|| g |\ny": (
        '<p>x</p><table><tr><th>a</th><th class="right">b</th></tr>'
        '<tr><td><code>c|d</code></td><td class="right">e<br>f</td></tr>'
        '<tr><td></td><td class="right">g</td></tr></table><p>y</p>'
    ),
}


def test_markdown_becomes_these_elements(render):
    assert {text: NOISE.sub("", render(text)["html"]) for text in BLOCKS} == BLOCKS


def test_how_the_text_is_split_makes_no_difference(render):
    rng = random.Random(1)
    for _ in range(8):
        text = "\n".join([*rng.sample(list(BLOCKS), 12), "*long* " * 300])
        sizes = [rng.randint(1, 12) for _ in range(50)]
        assert render(text, sizes)["html"] == render(text)["html"]


def test_an_unfinished_line_is_shown(render):
    assert render("# One\n- **two** thr", [3])["early"] == "Onetwo thr"
    assert render("word " * 1000 + "end", [7])["early"].count("word") == 1000


@pytest.mark.parametrize(
    ("head", "piece"),
    [
        ("", "a **b** c "),
        ("", "a line of text\n"),
        ("", "- an item\n"),
        ("```\n", "x = 1\n"),
        ("```\n", "x=1;"),
        ("a|b\n-|-\n", "one|two\n"),
    ],
)
def test_a_streamed_character_is_drawn_a_bounded_number_of_times(render, head, piece):
    text = head + piece * (20_000 // len(piece))
    # Drawing it all again for each piece would draw each character 500 times.
    assert render(text, [20])["drawn"] < 12 * len(text)


def test_marks_without_end_neither_hang_nor_nest_without_limit(render):
    for piece in ["> ", "- ", "*a ", "[", "[a](", "[a](b ", "`a``", "<http:", "http://)", " ", "|"]:
        html = render(piece * 10_000 + "end" + " a*" * 100)["html"]
        assert "end" in html
        assert max(map(html.count, ["<blockquote", "<ul", "<em"])) <= 32

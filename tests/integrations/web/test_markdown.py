"""The HTML that the page is given for a model's Markdown."""

import random
import re
from html import escape
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from bareloop.integrations.web.markdown import MarkdownStream, render

NOISE = re.compile(
    r'<div class="bar">.*?</div>|</?(span|div|thead|tbody)\b[^>]*>\n?(?=<)|</?span[^>]*>|</div>'
    r'| (dir|target|rel|tabindex|type|disabled)="[^"]*"'
)


def gist(text):
    return re.sub(r">\n(?=<|$)", ">", NOISE.sub("", render(text)))


def a(address, label=None):
    return f'<a href="{address}">{label or address}</a>'


AS_WRITTEN = [
    r"$a_1 * b_2 * c_3$ and $\{x\}_n$, or $ a_*b_* $",
    r"\(x_*y_* \, z\) \[a \\[2pt] _b_\]",
    "$$\na\n- b\n=\n+ c \\\\\n$$",
    "So: \\[\n- x_1\n* y_1\n\\] and on",
    "\\begin{align*}\na &= b \\\\\n- c\n\\end{align*}",
    "snake_case_name, 2 * 3 * 4, 2*3*4, 2**3**4, ~5 to ~6, main.py",
    "<img src=x onerror=alert(1)><script>",
    *(f"[a]({each})" for each in ["javascript:x", "JaVaScRiPt:x", "data:text/html,x", "//a.test"]),
]
CASES = {
    **{text: f"<p>{escape(text)}</p>" for text in AS_WRITTEN},
    "**$5** or **$6**, `$a` `$b`": (
        "<p><strong>$5</strong> or <strong>$6</strong>, <code>$a</code> <code>$b</code></p>"
    ),
    "**Step 1**: *2*": "<p><strong>Step 1</strong>: <em>2</em></p>",
    "**1**st **x2**y": "<p><strong>1</strong>st <strong>x2</strong>y</p>",
    "&copy; &rarr; &#65; &bogus;": "<p>© → A &amp;bogus;</p>",
    "[a](https://a.test '\"c\"')": '<p><a href="https://a.test" title="&quot;c&quot;">a</a></p>',
    "(see https://a.test/x_y_z).": f"<p>(see {a('https://a.test/x_y_z')}).</p>",
    "![cat](https://a.test/c.png)": f"<p>{a('https://a.test/c.png', 'cat')}</p>",
    "[![cat](https://a.test/c.png)](https://b.test)": f"<p>{a('https://b.test', 'cat')}</p>",
    "- a\n  $$\n  - b\n  $$\n- c": "<ul><li>a$$\n- b\n$$</li><li>c</li></ul>",
    "```py\n\nif a < 1: # <b>\n```": "<pre><code>\nif a &lt; 1: # &lt;b&gt;</code></pre>",
    '```"><b>\nnever closed': "<pre><code>never closed</code></pre>",
    "a | b\n--|--:\nc<br>d\ne | f | g": (
        '<table><tr><th>a</th><th class="right">b</th></tr><tr><td>c<br />\nd</td>'
        '<td class="right"></td></tr><tr><td>e</td><td class="right">f</td></tr></table>'
    ),
}


@pytest.mark.parametrize("text", CASES)
def test_markdown_becomes_these_elements(text):
    assert gist(text) == CASES[text]


def streamed(text, sizes):
    """The finished blocks, and what was last shown after them."""
    stream, finished, last, at = MarkdownStream(), "", "", 0
    while at < len(text):
        change = stream.add(text[at : (at := at + next(sizes))])
        finished += change.get("finished", "")
        last = change["last"] if "last" in change else last + change["text"]
    return finished, last


def test_how_the_text_is_split_makes_no_difference():
    chance = random.Random(1)
    blocks = [each for each in CASES if "never closed" not in each] + ["1. a\n\n2. b", "> a\nb"]
    for _ in range(5):
        text = "\n\n".join([*chance.sample(blocks, 10), "The\nend"])
        finished, last = streamed(text, iter(lambda: chance.randint(1, 12), None))
        assert finished + last == render(text)
        assert last == render("The\nend")


@pytest.mark.parametrize(
    ("head", "line"),
    [("", "a b "), ("", "a\n\n"), ("", "- a\n"), ("```py\n", "x = 1\n"), ("a|b\n-|-\n", "c|d\n")],
)
def test_a_streamed_character_is_parsed_a_bounded_number_of_times(head, line, monkeypatch):
    parse, parsed = MarkdownIt.parse, []
    monkeypatch.setattr(MarkdownIt, "parse", lambda it, s: parsed.append(len(s)) or parse(it, s))
    text = head + (line if head or "-" in line else "word " * 4 + line) * 2000
    streamed(text, iter(lambda: 100, None))
    assert sum(parsed) < 12 * len(text)


def test_no_text_becomes_markup_of_its_own():
    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            assert tag not in ("script", "img", "b", "style")
            for name, value in attributes:
                assert not name.startswith(("on", "style", "src"))
                assert name != "href" or re.match("$|https?://|mailto:", value)

    pieces = ["<script>", "<img src=x onerror=y>", '" onclick="x', "<b>", "javascript:x", "&lt;"]
    pieces += ["[", "](", ")", "![", "https://a.test/", "$", "$$", "\\(", "\\)", "`", "```", "html"]
    pieces += ["\n", "\n\n", "|", "-|-", "> ", "[!NOTE]", "- [x] ", "<", ">", " ", '"', "]: "]
    chance = random.Random(1)
    for _ in range(500):
        Reader().feed(render("".join(chance.choices(pieces, k=30))))


@pytest.mark.parametrize("piece", ["> ", "- ", "*a ", "[", "[a](", "\\(", "$$\n\\[", "\\begin{a}"])
def test_marks_without_end_lose_no_text(piece):
    assert "finale" in render(piece * 2000 + "finale")


def test_references_to_a_long_address_do_not_multiply_the_text():
    text = "[a] " * 300 + "\n\n[a]: https://a.test/" + "x" * 2000
    assert len(render(text)) < 25 * len(text)

"""A model's Markdown as HTML for the page, whole or as it streams.

The page inserts this HTML as it is, so every character of the text must come out escaped. Raw HTML
is off, only web and mail addresses become links, and an image becomes a link, so nothing is
fetched. Formulas are shown exactly as they were written.
"""

import functools
import re
import time
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name

_MAX_NESTING = 40
_SHORT_BLOCK = 1000  # An unfinished block of up to this many characters is drawn at every change.
_COLOUR_SECONDS_PER_CHAR = 20e-6  # Several times what colouring takes. Slower code stays plain.
# Only the lexers that are widely used, since one slow pattern in a rare one would hold the server.
_LANGUAGES = re.compile(
    r"(ba|z)?sh|shell|console|powershell|c|cpp|c\+\+|c#|cs|csharp|css|scss|dart|diff|docker(file)?"
    r"|elixir|go|graphql|haskell|html|xml|ini|toml|ya?ml|java|kotlin|scala|swift|[jt]sx?|json"
    r"|(java|type)script|lua|make(file)?|perl|php|py(thon)?3?|r|rb|ruby|rs|rust|sql|hcl|(la)?tex"
)
_COLOURS = ("Comment", "String", "Number", "Keyword", "Tag", "Function", "Inserted", "Deleted")

# No alternative looks past the next opening of its kind, which keeps the search linear.
_FORMULA = re.compile(
    r"\$\$(?:[^$]|\$(?!\$))+\$\$"
    r"|\\\[(?:\\\\|(?!\\[\[\]]).)++\\\]"
    r"|\\\((?:\\\\|(?!\\[()]).)++\\\)"
    r"|\\begin\{([a-zA-Z]{1,20}\*?)\}(?:(?!\\(?:begin|end)\{\1\}).){1,10000}+\\end\{\1\}"
    r"|\$(?=\S)[^$`\n]++(?<=\S)\$(?!\w)"
    r"|\$(?= [^$`\n]*[\\_^])[^$`\n]++(?<= )\$(?! ?\d)",
    re.S,
)
_FORMULA_OPENS = re.compile(r"^(\$\$|\\\[|\\begin\{[a-zA-Z]+\*?\})|(\$\$|\\\[)$")
_TIMES = re.compile(r"(?<=[0-9])(?:\*\*(?=[0-9])|\*(?=[0-9a-zA-Z(]))|(?<=[a-zA-Z)])\*(?=[0-9])")
_BREAK = re.compile(r"<br ?/?>")


def render(text: str) -> str:
    return _html(_parser().parse(text), text)


class MarkdownStream:
    """Renders a growing text at a cost that is linear in its length.

    Each finished block is rendered once. The last block is rendered again as it grows, but a long
    one only when it has grown by an eighth, and meanwhile the new text is passed on as it is.
    """

    def __init__(self) -> None:
        self._unfinished = ""
        self._rendered = 0  # The length that the unfinished text had when it was last rendered.

    def add(self, piece: str) -> dict[str, str]:
        """Gives plain `text` to append, or the HTML of the `finished` blocks and the `last`."""
        self._unfinished += piece
        if self._rendered > _SHORT_BLOCK and len(self._unfinished) < self._rendered * 1.125:
            return {"text": piece}
        lines = re.split(r"\r\n?|\n", self._unfinished)
        tokens = _parser().parse(self._unfinished)
        # A block is finished once the first line of the next is whole: "2" may yet become "2. b".
        starts = [
            (at, token.map[0])
            for at, token in enumerate(tokens)
            if token.level == 0 and token.map and token.map[0] < len(lines) - 1
        ]
        cut, line = starts[-1] if starts else (0, 0)
        self._unfinished = "\n".join(lines[line:])
        self._rendered = len(self._unfinished)
        return {
            "finished": _html(tokens[:cut], "\n".join(lines[:line])),
            "last": _html(tokens[cut:], self._unfinished, colours=False),
        }


def _html(tokens: Sequence[Token], source: str, *, colours: bool = True) -> str:
    is_cut = any(token.level >= _MAX_NESTING - 1 for token in tokens)  # The parser gave up there.
    # A long address that many links refer to would be written out for each of them.
    attributes = (
        it for token in tokens for each in token.children or () for it in each.attrs.values()
    )
    if is_cut or sum(len(str(each)) for each in attributes) > 20 * len(source) + 10_000:
        return f'<p dir="auto">{escape(source)}</p>'
    parser = _parser()
    return str(parser.renderer.render(tokens, parser.options, {"colours": colours}))


@functools.cache
def _parser() -> MarkdownIt:
    options = {"html": False, "breaks": True, "strikethrough_single_tilde": False}
    parser = MarkdownIt("gfm-like2", options | {"maxNesting": _MAX_NESTING})
    parser.validateLink = _is_linkable  # type: ignore[method-assign]
    assert parser.linkify is not None
    parser.linkify.set({"fuzzy_link": False})  # Or else main.py and README.md would be links.
    parser.block.ruler.before("lheading", "formula", _formula_lines, {"alt": ["paragraph"]})
    parser.inline.ruler.before("escape", "as_written", _as_written)
    parser.core.ruler.push("for_the_page", _for_the_page)
    for name, rule in ("fence", _code), ("code_block", _code), ("formula", _formula):
        parser.add_render_rule(name, rule)
    return parser


def _is_linkable(url: str) -> bool:
    return url.lower().startswith(("https://", "http://", "mailto:"))


def _formula_lines(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Keeps the lines of a formula in one paragraph, so that a minus begins no list."""

    def text_of(line: int) -> str:
        return state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]].rstrip()

    opening = _FORMULA_OPENS.search(_FORMULA.sub("x", text_of(first)))
    if opening is None or silent:
        return opening is not None
    closing = opening[0].replace("[", "]").replace("begin", "end")
    after = first + 1
    while after < end and not state.isEmpty(after):
        after += 1
        if closing in text_of(after - 1):
            break
    state.push("paragraph_open", "p", 1).map = [first, after]
    inline = state.push("inline", "", 0)
    inline.content = state.getLines(first, after, state.blkIndent, False).strip()
    inline.children = []
    state.push("paragraph_close", "p", -1)
    state.line = after
    return True


def _as_written(state: StateInline, silent: bool) -> bool:
    """Formulas, the signs in 2*3*4, and the <br> that models write in tables."""
    for kind, pattern in ("formula", _FORMULA), ("text", _TIMES), ("hardbreak", _BREAK):
        if found := pattern.match(state.src, state.pos, state.posMax):
            if not silent:
                state.push(kind, "", 0).content = found[0]
            state.pos = found.end()
            return True
    return False


def _for_the_page(state: StateCore) -> None:
    for token in state.tokens:
        if token.level == 0 and token.nesting == 1:
            token.attrSet("dir", "auto")
        if style := token.attrs.pop("style", None):  # The page's policy forbids inline styles.
            token.attrSet("class", str(style).removeprefix("text-align:"))
        if token.children:
            token.children = list(_with_safe_links(token.children))


def _with_safe_links(tokens: Sequence[Token]) -> Iterator[Token]:
    elsewhere = {"target": "_blank", "rel": "noopener noreferrer"}
    in_link = False
    for token in tokens:
        if token.type == "image":
            address = str(token.attrs["src"])
            label = Token("text", "", 0, content=token.content or address)
            link = Token("link_open", "a", 1, attrs={"href": address, **elsewhere})
            is_plain = in_link or not address
            yield from [label] if is_plain else [link, label, Token("link_close", "a", -1)]
            continue
        if token.type in ("link_open", "link_close"):
            in_link = token.nesting == 1
            token.attrs.update(elsewhere if in_link else {})
        yield token


def _formula(_: object, tokens: Sequence[Token], at: int, *__: object) -> str:
    kind = "formula lines" if "\n" in tokens[at].content else "formula"
    return f'<span class="{kind}" dir="ltr">{escape(tokens[at].content)}</span>'


def _code(_: object, tokens: Sequence[Token], at: int, __: object, env: dict[str, Any]) -> str:
    code, language = tokens[at].content.removesuffix("\n"), next(iter(tokens[at].info.split()), "")
    is_known = env["colours"] and _LANGUAGES.fullmatch(language.lower())
    body = _coloured(code, _lexer(language.lower())) if is_known else escape(code)
    copy = '<button type="button" class="quiet" aria-label="Copy code">Copy</button>'
    return (
        f'<div class="code" dir="ltr"><div class="bar"><span>{escape(language[:40])}</span>{copy}'
        f'</div><pre tabindex="0"><code>{body}</code></pre></div>'
    )


@functools.cache
def _lexer(language: str) -> Lexer:
    alias = {"yml": "yaml"}.get(language, language)
    try:
        return get_lexer_by_name(alias, stripnl=False)
    except ValueError:
        return get_lexer_by_name("text", stripnl=False)


def _coloured(code: str, lexer: Lexer) -> str:
    deadline = time.thread_time() + 0.1 + len(code) * _COLOUR_SECONDS_PER_CHAR
    spans, done = [], 0
    for kind, text in lexer.get_tokens(code):
        text = text[: len(code) - done]  # A lexer adds a line break at the end.
        if not code.startswith(text, done) or time.thread_time() > deadline:
            break
        done += len(text)
        colour = next((name.lower() for name in _COLOURS if name in tuple(kind)), None)
        spans.append(f'<span class="{colour}">{escape(text)}</span>' if colour else escape(text))
    return "".join(spans) + escape(code[done:])

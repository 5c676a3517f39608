"""Markdown that arrives in pieces, rendered by rich one finished block at a time. No I/O.

markdown-it says where the blocks begin. All but the last are finished, and so are all but the last
item of a list. A finished block is rendered once and then forgotten, which keeps the work linear.

Rendering never loses text. HTML and entities are not Markdown here, so `List<int>` stays, and
`&#x202e;` cannot bring back a character that was escaped. A block that would still come out with
fewer letters than it has, such as a table that is too wide, is shown as it was written.
"""

import copy
import itertools
import re
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

#: The terminal's own colours, which suit its background.
THEME = Theme(
    {
        "markdown.code": "cyan",
        "markdown.block_quote": "none",
        "markdown.h1": "bold underline",
        "markdown.h2": "bold underline",
        **{f"markdown.h{level}": "bold" for level in range(3, 7)},
        "markdown.link": "underline",
        "markdown.link_url": "none",
        "markdown.table.header": "bold",
        "markdown.table.border": "bright_black",
    }
)
_BLOCK_RULES = ["blockquote", "code", "fence", "heading", "hr", "lheading", "list", "table"]
_INLINE_RULES = ["backticks", "emphasis", "escape", "link", "newline", "strikethrough"]
_SPLITTER = MarkdownIt("zero").enable(_BLOCK_RULES).disable("inline")
_PARSER = MarkdownIt("zero").enable(_BLOCK_RULES + _INLINE_RULES).disable("text_join")
_URL = re.compile(r"(?<!\S)\S*?://\S+ ?")
# Up to this many characters, an open block is parsed at each line and previewed with its styles.
_SHORT_BLOCK = 2000
# Some lexers take quadratic time, so longer code than this gets no colours.
_HIGHLIGHTED_LINE, _HIGHLIGHTED_BLOCK = 1000, 100_000


class Blocks:
    """Collects a text, and hands out its blocks as they are finished."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._size = 0
        self._parse_at = 0  # The size from which it is worth looking for the open block's end.

    def feed(self, piece: str) -> list[str]:
        """The blocks that this piece finishes, each with the blank lines that follow it."""
        self._pieces.append(piece)
        self._size += len(piece)
        if "\n" not in piece or self._size < self._parse_at:
            return []
        lines, newline, rest = "".join(self._pieces).rpartition("\n")
        *finished, last = _split(lines + newline)
        self._pieces, self._size = [last, rest], len(last) + len(rest)
        self._parse_at = self._size * 9 // 8 if self._size > _SHORT_BLOCK else 0
        return finished

    def rest(self) -> list[str]:
        """The blocks that are left, if the text ends here."""
        return _split("".join(self._pieces))

    @property
    def is_short(self) -> bool:
        return self._size <= _SHORT_BLOCK


def _split(source: str) -> list[str]:
    starts = {0}
    for token in _SPLITTER.parse(source):
        if token.map and token.level == (1 if token.type == "list_item_open" else 0):
            starts.add(token.map[0])
    lines, edges = source.split("\n"), sorted(starts)
    finished = ["\n".join(lines[a:b]) + "\n" for a, b in itertools.pairwise(edges)]
    return [*finished, "\n".join(lines[edges[-1] :])]


def render(block: str, console: Console) -> list[Text]:
    """A block's rows. Those of code may be wider than the console, so that they can be copied."""
    lines = block.removesuffix("\n").split("\n")
    gap = [] if lines[-1].strip() else [Text()]
    if not (tokens := _PARSER.parse(block)):
        return gap if block else []
    if tokens[0].type == "code_block":
        return list(map(Text, lines))
    if tokens[0].type == "fence":
        return _fenced(lines, tokens[0])
    for token in tokens:
        _keep_as_written(token.children or [])
    document = copy.copy(_EMPTY)
    document.parsed = tokens
    styled = [(each.text, each.style or "") for each in console.render(document)]
    rows = list(Text.assemble(*styled).split("\n"))
    if sum(_letters(row.plain) for row in rows) < _letters(block):
        return [row for line in lines for row in wrap(Text(line), console)]
    for row in rows:
        row.rstrip()
    while rows and not rows[0]:
        del rows[0]
    while rows and not rows[-1]:
        del rows[-1]
    return rows + gap


def wrap(text: Text, console: Console) -> list[Text]:
    """Break a line between words. A long address is left whole, so that it can be followed."""
    if text.cell_len <= console.width:
        return [text]
    urls = [each for each in _URL.finditer(text.plain) if console.width < len(each[0]) < 4000]
    rows: list[Text] = []
    for index, part in enumerate(text.divide([end for url in urls for end in url.span()])):
        if index % 2:
            rows.append(part)
        elif part:
            rows += part.wrap(console, console.width, overflow="fold")
    return rows


def _letters(text: str) -> int:
    return sum(map(str.isalnum, text))


def _keep_as_written(tokens: list[Token]) -> None:
    """Undo what is more often code than Markdown: `__init__`, `a*b*c` and `\\(x\\)`."""
    undone: list[bool] = []
    before = ""
    for token in tokens:
        if token.type in ("em_open", "strong_open"):
            is_in_word = before[-1:].isascii() and before[-1:].isalnum()
            undone.append(token.markup == "__" or is_in_word)
        if token.type == "softbreak":
            token.type = "hardbreak"
        elif token.type == "text_special":
            token.type = "text"
            token.content = token.content if token.content in "*_`#" else token.markup
        elif token.tag in ("em", "strong") and (undone[-1] if token.nesting > 0 else undone.pop()):
            token.type, token.content = "text", token.markup
        before = token.content


def _fenced(lines: list[str], fence: Token) -> list[Text]:
    end = 1 + len(fence.content.removesuffix("\n").split("\n")) * bool(fence.content)
    code = _highlight("\n".join(lines[1:end]), fence.info).split("\n", allow_blank=True)
    first, *last = [Text(line, "bright_black") for line in (lines[0], *lines[end:])]
    return [first, *(code if end > 1 else ()), *last]


def _highlight(code: str, info: str) -> Text:
    if len(code) > _HIGHLIGHTED_BLOCK or max(map(len, code.split("\n"))) > _HIGHLIGHTED_LINE:
        return Text(code)
    language = info.strip().partition(" ")[0] or "text"
    text = Syntax("", language, theme="ansi_dark", tab_size=0).highlight(code)[: len(code)]
    return text if text.plain == code else Text(code)


# rich's own elements cut cells short, pad code, centre a heading and drop a number's dot.


class _Paragraph(markdown.Paragraph):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        self.text.justify = "default"
        if options.max_width < console.width:  # It is in a list or a quote.
            yield self.text
            return
        for line in self.text.split("\n"):
            for row in wrap(line, console):
                yield from row.render(console, end="\n")


class _Heading(markdown.Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text


class _Item(markdown.ListItem):
    def render_bullet(self, console: Console, options: ConsoleOptions) -> RenderResult:
        return self._under("• ", console, options)

    def render_number(
        self, console: Console, options: ConsoleOptions, number: int, last_number: int
    ) -> RenderResult:
        return self._under(f"{number}. ", console, options)

    def _under(self, mark: str, console: Console, options: ConsoleOptions) -> RenderResult:
        inside = options.update_width(options.max_width - len(mark))
        for line in console.render_lines(self.elements, inside, pad=False) or [[]]:
            yield from (Segment(mark), *line, Segment.line())
            mark = " " * len(mark)


class _NestedCode(markdown.CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        label = "" if self.lexer_name == "text" else self.lexer_name
        code = _highlight(self.text.plain.rstrip("\n"), self.lexer_name)
        code.no_wrap, code.justify = False, "default"
        yield from (Text(f"```{label}", "bright_black"), code, Text("```", "bright_black"))


class _Table(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            table.show_edge = table.collapse_padding = False
            for column in table.columns:
                column.overflow = "fold"
            yield table


class _Document(markdown.Markdown):
    elements: ClassVar = markdown.Markdown.elements | {
        "paragraph_open": _Paragraph,
        "heading_open": _Heading,
        "list_item_open": _Item,
        "fence": _NestedCode,
        "code_block": _NestedCode,
        "table_open": _Table,
    }


# Copied for each block, since a new one would build a parser. A link shows its address.
_EMPTY = _Document("", hyperlinks=False)

"""The pieces of Markdown, as styled text. Each function takes a bounded amount of it.

`rich.markdown` needs a whole document, and drops whatever looks like HTML, such as `List<int>`.
"""

import re

from markdown_it import MarkdownIt
from rich import box
from rich.console import Console
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

# Without entities, since `&#x202e;` would bring back what was escaped.
_PARSER = MarkdownIt("zero").enable(["backticks", "emphasis", "escape", "link", "strikethrough"])
_STYLES = {"em": "italic", "strong": "bold", "s": "strike", "a": "underline", "code": "cyan"}
_MARKS = re.compile(r"`+|(?<=\S)\*+|\*+(?=\S)|~~|[\[\] ]")
_URL = re.compile(r"(?<!\S)\S*?://\S+ ?")
_THEME = Syntax.get_theme("ansi_dark")  # The terminal's own colours, whatever its background.
_LONGEST_HIGHLIGHTED = 1000  # Some lexers take quadratic time on a line.


def inline(source: str) -> Text:
    """Emphasis, code and links. A link shows its address, so it cannot pose as another."""
    text, opened = Text(), []
    for token in _PARSER.parseInline(source)[0].children or ():
        if token.markup == "__":  # Far more often Python's than Markdown's.
            text.append("__")
        elif token.nesting == 1:
            opened.append((len(text), token.attrs.get("href")))
        elif token.nesting == -1:
            start, address = opened.pop()
            text.stylize(_STYLES[token.tag], start)
            if address and address != text.plain[start:]:
                text.append(f" ({address})")
        else:
            text.append(token.content, _STYLES.get(token.tag))
    return text


def gap(source: str, start: int, stop: int) -> int | None:
    """The first space in `source[start:stop]` that is outside all emphasis, code and links."""
    opened: list[str] = []
    for match in _MARKS.finditer(source, 0, stop):
        mark = match[0]
        if mark == " ":
            if not opened and match.start() >= start:
                return match.start()
        elif opened and mark == opened[-1]:
            opened.pop()
        elif mark != "]" and not (opened and "`" in opened[-1]):
            opened.append("]" if mark == "[" else mark)
    return None


def table(lines: list[str]) -> Table | None:
    """The table in these lines, if they are one."""
    if len(lines) < 2 or not re.fullmatch(r"[ |:]*-[ |:-]*", lines[1]):
        return None
    head, rule, *body = [re.split(r"(?<!\\)\|", _inside(line)) for line in lines]
    if any(len(row) > len(head) for row in body) or len(rule) != len(head):
        return None
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="bold")
    for cell, dashes in zip(head, rule, strict=True):
        to_right = dashes.strip().endswith(":") and not dashes.strip().startswith(":")
        made.add_column(_cell(cell), justify="right" if to_right else "left", overflow="fold")
    for row in body:
        made.add_row(*map(_cell, row))
    return made


def _inside(line: str) -> str:
    return line.strip().removeprefix("|").removesuffix("|")


def _cell(source: str) -> Text:
    return inline(source.strip().replace("\\|", "|"))


class Fence:
    """A block of code, highlighted one line at a time."""

    def __init__(self, marks: str, language: str) -> None:
        self._closing = re.compile(rf"\s*{marks}+\s*")
        self._lexer = Syntax("", language or "text", tab_size=0).lexer
        self._opener = ""  # The line that began the string or comment that is still open.

    def ends_at(self, line: str) -> bool:
        return bool(self._closing.fullmatch(line))

    def highlight(self, line: str, *, whole: bool) -> Text:
        if self._lexer is None or len(line) > _LONGEST_HIGHLIGHTED:
            return Text(line)
        text, kind = Text(), None
        for kind, value in self._lexer.get_tokens(f"{self._opener}{line}\n"):
            text.append(value, _THEME.get_style_for_token(kind))
        text = text[len(self._opener) : -1]
        if whole:
            goes_on = str(kind).startswith(("Token.Literal.String", "Token.Comment.Multiline"))
            self._opener = (self._opener or f"{line}\n") if goes_on else ""
        return text if text.plain == line else Text(line)


class Line:
    """A line of prose that is being wrapped under its lead."""

    def __init__(
        self, console: Console, columns: int, lead: str, style: str, is_markdown: bool
    ) -> None:
        self.is_markdown = is_markdown
        self.is_item = bool(lead.strip(" │"))
        self.indent = len(lead)
        self._console = console
        self._room = max(columns - 1 - len(lead), 2)  # The last column is left for the cursor.
        self._lead = lead
        self._style = style
        self._open = Text()

    def extend(self, source: str) -> list[Text]:
        """The rows that this fills."""
        *full, self._open = self._wrap(source)
        rows = self._led(full)
        if full:
            self._lead = re.sub("[^│]", " ", self._lead)
        return rows

    def preview(self, source: str) -> list[Text]:
        """All the rows that are left, if the line ends with this."""
        return self._led(self._wrap(source))

    def _led(self, rows: list[Text]) -> list[Text]:
        under = re.sub("[^│]", " ", self._lead)
        return [Text(under if index else self._lead) + row for index, row in enumerate(rows)]

    def _wrap(self, source: str) -> list[Text]:
        source = source.replace("\t", "    ")
        added = inline(source) if self.is_markdown else Text(source)
        added.stylize_before(self._style)
        text = self._open + added
        if text.cell_len <= self._room:
            return [text]
        urls = [each for each in _URL.finditer(text.plain) if self._room < len(each[0]) < 4000]
        rows: list[Text] = []
        for index, part in enumerate(text.divide([end for url in urls for end in url.span()])):
            if index % 2:
                rows.append(part)
            elif part:
                rows += part.wrap(self._console, self._room, overflow="fold")
        return rows

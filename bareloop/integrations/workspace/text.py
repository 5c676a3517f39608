"""Text as the model sees it, and as a file stores it.

What was read must be fit to write back, so an encoding is never guessed: a file is UTF-8 unless it
starts with a byte order mark. A byte that is not valid there is a *raw byte*. The model sees it as
`\\xe9`, and may write it in the same way. It sees every line ending as `\\n`, and each line that it
keeps gets its own ending back.
"""

import codecs
import re
from collections import Counter, defaultdict, deque

from attrs import frozen

from bareloop.integrations.workspace.root import Refused

SAMPLE_BYTES = 8192
_MARKS = {  # UTF-32 first: its little-endian mark starts with that of UTF-16.
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_RAW = 0xDC00  # Decoding keeps a byte that is not UTF-8 as the character at _RAW + byte.
_ESCAPE = re.compile(r"\\x([89a-fA-F][0-9a-fA-F])")
_ENDING = re.compile(r"(\r\n?|\n)")


@frozen
class TextFormat:
    """How a text is stored. The model sees plain text, and this is put back."""

    mark: bytes = b""
    encoding: str = "utf-8"

    @classmethod
    def of(cls, data: bytes) -> "TextFormat":
        mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
        encoding = _MARKS.get(mark, "utf-8")
        if "\0" in data[:SAMPLE_BYTES].decode(encoding, "replace"):
            raise Refused("it is a binary file, not text")
        return cls(mark, encoding)

    def decode(self, data: bytes) -> str:
        return data[len(self.mark) :].decode(self.encoding, self._lossless)

    def encode(self, text: str) -> bytes:
        return self.mark + text.encode(self.encoding, self._lossless)

    @property
    def _lossless(self) -> str:
        return "surrogateescape" if self.encoding == "utf-8" else "surrogatepass"


def shown(data: bytes) -> str:
    """A file's text, with a byte that is not UTF-8 spelled as `\\xe9`."""
    form = TextFormat.of(data)
    return data[len(form.mark) :].decode(form.encoding, "backslashreplace")


def with_newline(text: str, newline: str) -> str:
    return text.replace("\r\n", "\n").replace("\n", newline)


def usual_newline(text: str) -> str:
    if "\r" in text and "\n" not in text:
        return "\r"
    return "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"


def ended_like(new: str, old: str, newline: str) -> str:
    """The model is shown every line ending as \\n. The lines that `old` has get theirs back."""
    if set(_ENDING.findall(old)) <= {newline}:
        return with_newline(new, newline)
    endings = defaultdict[str, deque[str]](deque)
    parts = _ENDING.split(old)
    for line, ending in zip(parts[::2], parts[1::2], strict=False):
        endings[line].append(ending)
    *lines, last = with_newline(new, "\n").split("\n")
    return "".join(x + (endings[x].popleft() if endings[x] else newline) for x in lines) + last


def has_raw_bytes(text: str) -> bool:
    return re.search("[\udc80-\udcff]", text) is not None


def unescape(given: str, stored: str) -> str:
    """Undo the `\\xe9` spelling in what the model wrote for `stored`, which is not UTF-8."""
    literal, present = set(_ESCAPE.findall(stored)), set(stored)

    def meant(escape: re.Match[str]) -> str:
        byte = chr(_RAW + int(escape[1], 16))
        if escape[1] in literal and byte in present:
            raise Refused(
                f"it is not UTF-8, and has {escape[0]} both as a byte and as four characters; "
                "edit around it, or convert the file with iconv"
            )
        return escape[0] if escape[1] in literal else byte

    return _ESCAPE.sub(meant, given)


def refuse_mixing(new: str, stored: str) -> None:
    """The encoding of `stored` is unknown, so a letter that it lacks has no known bytes."""
    if not all(each.isascii() or has_raw_bytes(each) for each in set(new) - set(stored)):
        raise Refused(
            "it is not UTF-8, so write new text in ASCII, and other bytes like \\xe9; "
            "iconv can convert the file"
        )


def replace(text: str, old: str, new: str, *, everywhere: bool) -> tuple[str, int]:
    """The edited text, and how many places changed. In `old`, any line ending matches any."""
    if old == new:
        raise Refused("old_text and new_text are the same, so nothing would change")
    converts, newline = _ENDING.sub("\n", old) == _ENDING.sub("\n", new), usual_newline(text)
    lines = with_newline(old, "\n").split("\n")
    pattern = re.compile(r"(?>\r\n?|\n)".join(map(re.escape, lines)))
    if (first := pattern.search(text)) is None:
        raise Refused("old_text is not in it; read the file, and copy the text exactly")
    # One that overlaps the first makes the place just as unclear.
    after = first.start() + 1 + first[0].startswith("\r\n")
    if not everywhere and pattern.search(text, after):
        raise Refused("old_text occurs more than once; add lines around it, or set replace_all")
    places = Counter(found[0] for found in pattern.finditer(text))
    edited = {each: new if converts else ended_like(new, each, newline) for each in places}
    if not (count := sum(times for each, times in places.items() if edited[each] != each)):
        raise Refused("it already has new_text there, so nothing would change")
    return pattern.sub(lambda found: edited[found[0]], text), count

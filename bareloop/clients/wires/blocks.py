"""The parts of a reply while they arrive, and what the model meant by a call's pieces.

Servers and gateways garble calls. They repeat a piece, send the whole so far in each piece, send
`{}` or `null` first, or send the same call twice. Three rules undo that:

  - Pieces that join into valid JSON always mean just that.
  - Once a piece might be anything else, no more is passed on until the end, so that what the
    reader gets adds up to what runs.
  - A call that only echoes another is left out, so that it does not run twice.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from attrs import Factory, define

from bareloop.clients.wires.data import Json
from bareloop.conversation.messages import Citation, Image, Part
from bareloop.conversation.text import JsonOutline, parse_json, valid_unicode

_PLACEHOLDERS = ("", "{}", "null", '""')
_SEAM = re.compile(r"(?<=\})(?=\s?\{)")
_MAX_SEAMS = 1000
# A server may repeat the whole arguments this often. Reading each repeat costs their full length.
_MAX_ACCOUNTS = 4


class _Joined:
    """Pieces of one object. Each character is examined once at most, and only on demand."""

    def __init__(self, *pieces: str) -> None:
        self.pieces = list(pieces)
        self._outline = JsonOutline()
        self._examined = self._size = self._opened = self._closed = 0

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def is_whole(self) -> bool:
        self._examine()
        return 0 < self._opened <= self._closed

    def is_start_of(self, piece: str) -> bool:
        self._examine()
        return self._size <= len(piece) and piece.lstrip().startswith(self.text.lstrip())

    def _examine(self) -> None:
        news = "".join(self.pieces[self._examined :])
        marks = self._outline.feed(news)
        self._examined = len(self.pieces)
        self._size += len(news)
        self._opened += marks.count("{")
        self._closed += marks.count("}")


class ArgumentPieces:
    """One call's arguments as they come, and how much of them the reader has been given."""

    def __init__(self) -> None:
        self._joined = _Joined()
        #: All that has come.
        self.pieces = self._joined.pieces
        self._shown: list[str] = []
        self._released = 0  # In pieces.
        self._settled = 0
        self._doubtful = False

    def is_whole(self) -> bool:
        return self._joined.is_whole()

    def is_start_of(self, piece: str) -> bool:
        return self._joined.is_start_of(piece)

    def add(self, piece: str) -> None:
        if self.pieces and not self._doubtful and piece.lstrip()[:1] in ("{", "n"):
            after_nothing = self.pieces in (["null"], ['""'])
            self._doubtful = after_nothing or self.is_whole() or self.is_start_of(piece)
        self.pieces.append(piece)

    def add_plain(self, piece: str) -> bool:
        """Take a piece that can be passed on as it is, as nearly all can, or else return False."""
        if self._doubtful or not 0 < self._released == len(self.pieces):
            return False
        if not piece.isascii() or piece.lstrip()[:1] in "{n":
            return False
        self.pieces.append(piece)
        self._shown.append(piece)
        self._released += 1
        return True

    def settle(self, whole: str) -> None:
        """Take the server's own account of the whole, unless it says less than the pieces did."""
        self._settled += 1
        if self._settled > _MAX_ACCOUNTS:
            return
        known = self.meant()
        glued = self._joined.text.startswith(whole)
        if glued or known.startswith(whole) or (is_placeholder(whole) and known.strip()):
            whole = known
        shown = "".join(self._shown)
        self._doubtful = not whole.startswith(shown)
        pieces = [whole] if self._doubtful else [shown, whole[len(shown) :]]
        self._joined = _Joined(*filter(None, pieces))
        self.pieces, self._released = self._joined.pieces, int(bool(shown))

    def release(self, *, moved_on: bool = False) -> str:
        """What can be passed on now. `moved_on` says that another call has begun."""
        pieces = self.pieces
        if self._doubtful or not pieces or "\ud800" <= pieces[-1][-1] <= "\udbff":
            return ""
        news = "".join(pieces[self._released :])
        if not self._released:
            if len(news) < 16 and any(each.startswith(news.strip()) for each in _PLACEHOLDERS):
                return ""
            # An object that comes in one piece may be a snapshot, closed early to make it valid.
            if len(pieces) == 1 and not moved_on and news.endswith("}") and self.is_whole():
                return ""
        self._released = len(pieces)
        self._shown.append(news := valid_unicode(news))
        return news

    def meant(self) -> str:
        """The arguments as the model meant them, or else as they came."""
        text = self._joined.text
        if (self._doubtful or "}{" in text or "}\n{" in text) and _value(text) is None:
            once = self.pieces[::2]
            if once == self.pieces[1::2] and _value("".join(once)) is not None:
                text = "".join(once)
            else:
                text = _last_version(self.pieces) or _last_version(_unglued(text)) or text
        return valid_unicode(text)

    def finish(self, whole: str) -> tuple[str, str]:
        """The final arguments, given what was meant, and what the reader still lacks of them."""
        shown = "".join(self._shown)
        self._doubtful = True
        if whole.startswith(shown):
            return whole, whole[len(shown) :]
        # What was shown cannot be taken back, but a call must run as the model meant it.
        return shown if canonical(shown) == canonical(whole) else whole, ""


def is_placeholder(text: str) -> bool:
    return len(text) < 16 and "".join(text.split()) in _PLACEHOLDERS


def canonical(text: str) -> str:
    """The same for all the ways to write the same arguments."""
    value = {} if is_placeholder(text) else _value(text)
    return text if value is None else json.dumps(value, sort_keys=True)


def grows_into(earlier: str, later: str) -> bool:
    """Whether both are objects, and the later is the earlier with more written."""
    old, new = {} if is_placeholder(earlier) else _value(earlier), _value(later)
    return isinstance(old, dict) and _grows_into(old, new)


def _grows_into(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(old, dict):
        return all(key in new and _grows_into(old[key], new[key]) for key in old)
    if isinstance(old, list):
        return len(old) <= len(new) and all(map(_grows_into, old, new))
    return bool(new.startswith(old) if isinstance(old, str) else old == new)


def _last_version(pieces: list[str]) -> str | None:
    """The one object that the pieces tell again and again, or None if they tell rival ones."""
    versions = [_Joined()]
    for piece in pieces:
        current = versions[-1]
        if piece.strip() in ("null", '""') and (not current.pieces or current.is_whole()):
            continue
        if piece.lstrip()[:1] == "{" and current.is_whole():
            versions.append(_Joined(piece))
        elif piece.lstrip()[:1] == "{" and current.is_start_of(piece):
            versions[-1] = _Joined(piece)
        else:
            current.pieces.append(piece)
    best, *rest = (version.text for version in versions)
    known = {} if is_placeholder(best) else _value(best)  # Parsed once, however many follow.
    for text in rest:
        if best.startswith(text) or is_placeholder(text):
            continue
        if not (isinstance(known, dict) and _grows_into(known, value := _value(text))):
            return None
        if not _grows_into(value, known):
            best, known = text, value
    return best if versions[0].is_whole() and _value(best) is not None else None


def _unglued(text: str) -> list[str]:
    """Cut wherever one object may end and another begin, for a gateway that has joined them."""
    return _SEAM.split(text, _MAX_SEAMS)


def _value(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return None


@define(eq=False)
class Block:
    """A part in the making. An `Opaque` one is left out unless it is given a `native`."""

    kind: type[Part]
    place: int
    native: Json | None = None
    pieces: list[str] = Factory(list)
    #: Half of a surrogate pair, which cannot be passed on yet.
    held: str = ""
    image: Image | None = None
    #: Where its text begins, in all of the reply's text of this kind.
    offset: int | None = None
    citations: list[Citation] = Factory(list)
    _measured: int = 0
    _length: int = 0

    def length(self) -> int:
        self._length += sum(map(len, self.pieces[self._measured :]))
        self._measured = len(self.pieces)
        return self._length


@define(eq=False)
class CallBlock(Block):
    """A call in the making. `given_id` is the server's id, and `id` the one it started with."""

    arguments: ArgumentPieces = Factory(ArgumentPieces)
    id: str = ""
    given_id: str = ""
    name: str = ""
    started: bool = False
    #: The server took it back, so it is left out of the reply.
    withdrawn: bool = False
    #: The call that the server sent in the same place, or under the same signature, just before.
    follows: "CallBlock | None" = None


def resolve_echoes(calls: Sequence[CallBlock]) -> dict[CallBlock, str]:
    """The arguments of each call that the model meant. The others are left out.

    Calls are one if they have the same name and arguments, and the same id or, lacking that, the
    same place. An announcement without arguments is one with the call that has them.
    """
    if all(call.started for call in calls):
        return {call: call.arguments.meant() for call in calls}
    meant: dict[CallBlock, str] = {}
    identities: dict[CallBlock | None, object] = {}
    latest: dict[object, CallBlock] = {}
    known: dict[object, CallBlock] = {}
    for call in calls:
        text = call.arguments.meant()
        identities[call] = call.given_id or identities.get(call.follows, call)
        group = identities[call], call.name
        first = latest.get(group)
        original = known.get((group, canonical(text)))
        if first and not original and not call.started:
            same_place = call.follows is not None
            if not text.strip() or (same_place and is_placeholder(text)):
                original = first
            elif not meant[first].strip() or (
                same_place
                and (is_placeholder(meant[first]) or call.given_id)
                and grows_into(meant[first], text)
            ):
                original, meant[first] = first, text
        if original and not call.started:
            original.native = original.native or {}
            for name, value in (call.native or {}).items():
                original.native.setdefault(name, value)
        else:
            original = latest[group] = call
            meant[call] = text
        if meant[original] is text:
            known[group, canonical(text)] = original
    return meant

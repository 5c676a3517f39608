"""Parts in the making, and which of a reply's calls only echo another."""

from collections.abc import Sequence

from attrs import Factory, define

from bareloop.clients.wires.data import Json
from bareloop.clients.wires.fragments import Arguments, canonical, grows_into, is_placeholder
from bareloop.conversation.messages import Citation, Part


@define(eq=False)
class Block:
    """A part in the making. An `Opaque` one is left out unless it is given a `native`."""

    kind: type[Part]
    place: int
    native: Json | None = None
    pieces: list[str] = Factory(list)
    #: Half of a surrogate pair, which cannot be passed on yet.
    held: str = ""
    data: bytes = b""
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
    arguments: Arguments = Factory(Arguments)
    id: str = ""
    given_id: str = ""
    name: str = ""
    started: bool = False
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

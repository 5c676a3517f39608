"""Messages between the stores that are open on one database."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from bareloop.errors import ConfigError
from bareloop.stores.rows import key_of

Deliver = Callable[[int, str], None]


class Mail:
    """Passing messages, which are never stored: `store.mail`. On SQLite none is delivered.

    A text is ASCII without NUL, of any length. It arrives whole or not at all, and in order for
    each sender. Only a role that may read the store's tables can read or send them.
    """

    def __init__(self) -> None:
        self._boxes: dict[str, list[Deliver]] = {}

    @contextmanager
    def receive(self, box: str, deliver: Deliver) -> Iterator[None]:
        """During the block, call `deliver(sender, text)` for each message to the word `box`."""
        self._boxes.setdefault(box, []).append(deliver)
        try:
            yield
        finally:
            self._boxes[box].remove(deliver)
            if not self._boxes[box]:
                del self._boxes[box]

    async def send(self, to: int, box: str, text: str) -> None:
        """To a `sender` seen earlier. A store has another number once it has lost its lock."""
        _check(box, text)
        await self._post(to, box, text)

    async def send_to_owner(self, session_id: str, box: str, text: str) -> None:
        """To the store that has this conversation open, if any, which may be this one."""
        _check(box, text)
        await self._post(key_of(session_id), box, text)

    async def _post(self, to: int | str, box: str, text: str) -> None:
        await trio.lowlevel.checkpoint()


def _check(box: str, text: str) -> None:
    if not (box.isascii() and box.isprintable()) or " " in box or not 0 < len(box) <= 200:
        raise ConfigError(f"a box is an ASCII word of at most 200 characters, not {box!r}")
    if not text.isascii() or "\0" in text:
        raise ConfigError("mail is ASCII text without NUL, such as json.dumps gives")

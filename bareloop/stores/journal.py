"""The journal of an open conversation."""

from collections.abc import Sequence

import trio

from bareloop.conversation.messages import Message
from bareloop.conversation.records import Record
from bareloop.protocols import RunningTurn, journals_loaded
from bareloop.stores.backend import Claim, Write
from bareloop.stores.committer import Committer
from bareloop.stores.reader import Entry, Reader
from bareloop.stores.rewinds import abbreviate, last_snapshot
from bareloop.stores.rows import encode


class StoredJournal:
    """A `SharedJournal`. It holds the live records, and forgets them at each snapshot."""

    def __init__(
        self, claim: Claim, live: list[Record], committer: Committer, reader: Reader
    ) -> None:
        self._reader = reader
        self._claim = claim
        self._live = live
        self._committer = committer
        self._appending = trio.Lock()

    def __repr__(self) -> str:
        return f"<journal of {self.session_id!r}>"

    @property
    def session_id(self) -> str:
        return self._claim.session_id

    @property
    def position(self) -> int:
        """How many records the conversation holds in all."""
        return self._claim.length

    def load(self) -> Sequence[Record]:
        self._claim.check()
        journals_loaded.get([]).append(self)
        return tuple(self._live)

    async def append(self, records: Sequence[Record], /) -> None:
        claim, records = self._claim, tuple(records)
        async with self._appending:
            claim.check()
            stored = abbreviate(records, self._live, claim.length - claim.start)
            rows = encode(stored, claim.length)
            start = claim.start if (at := last_snapshot(stored)) is None else claim.length + at
            await self._committer.commit(Write(claim, rows, start))
            if (at := last_snapshot(records)) is not None:
                self._live.clear()
            self._live += records[at:]
            claim.start, claim.length = start, claim.length + len(rows)

    async def before(self, turn_id: str) -> tuple[Message, ...]:
        """The live history as it stood before that turn, even if a summary has replaced it since.

        An unknown or rewound turn is a `ConfigError`.
        """
        self._claim.check()
        earlier, more = await self._reader.before(Entry.of(self._claim), turn_id)
        return tuple((await self._reader.history(earlier, more)).messages)

    def attach(self, turn: RunningTurn | None, /) -> None:
        self._claim.attach(turn)

"""Why no cancel is lost, whenever it comes.

A client records its cancel in Temporal, and then sends it through the store. A worker makes the
turn reachable through the store, and then asks Temporal. So at least one of them sees the other.
For that, a turn must be reachable before its loop exists, and with no gap when the loop begins.
"""

from collections.abc import Sequence

from bareloop import Journal, Record, TurnCancelled
from bareloop.adapters import SharedJournal
from bareloop.protocols import TurnControl


class Gate:
    """To the store it is the turn, and to the loop it is the journal."""

    def __init__(self, journal: Journal, turn_id: str) -> None:
        assert isinstance(journal, SharedJournal)
        self.turn_id = turn_id
        #: The loop's turn, while it runs.
        self.turn: TurnControl | None = None
        #: A cancel that came before the loop's turn.
        self.early: TurnCancelled | None = None
        self._journal = journal

    async def open(self) -> None:
        self._journal.attach(self)
        await self._journal.append(())

    # `SharedJournal`

    @property
    def session_id(self) -> str:
        return self._journal.session_id

    def load(self) -> Sequence[Record]:
        return self._journal.load()

    async def append(self, records: Sequence[Record], /) -> None:
        await self._journal.append(records)

    def attach(self, turn: TurnControl | None, /) -> None:
        self.turn = turn
        if turn is None:
            self._journal.attach(None)
        elif self.early is not None:
            turn.cancel(self.early.reason)

    # `TurnControl`

    def cancel(self, reason: str | None = None) -> bool:
        if self.turn is not None:
            return self.turn.cancel(reason)
        if first := self.early is None:
            self.early = TurnCancelled(reason)
        return first

    def fail(self, error: Exception) -> bool:
        # Before the turn, its first write finds out.
        return self.turn is not None and self.turn.fail(error)

    def steer(self, text: str) -> bool:
        return self.turn is not None and self.turn.steer(text)

    async def save(self) -> None:
        if self.turn is not None:
            await self.turn.save()

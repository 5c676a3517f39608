"""Forks and deletes, made in many short commits so that other conversations go on in between.

While that lasts, the conversation counts as empty and is marked `UNSETTLED`. So a fork appears
whole with its last commit, and a deleted conversation is gone with the first. If the work is cut
short, the conversation's next owner removes the rows that were left, and `Store` sees to it that
there soon is one.
"""

from collections.abc import Sequence

from bareloop.stores.backend import Backend, Claim, Copy, Statements
from bareloop.stores.committer import Committer
from bareloop.stores.encoding import batches
from bareloop.stores.rows import KNOWN, UNSETTLED, decode_id, store_error

_PORTION = 500
#: The tables that grow with a conversation's records, and their columns after `conversation`.
_COLUMNS = {
    "bareloop_records": "position, checksum, data",
    "bareloop_turns": "position, number, said, is_first, turn_key, totals",
    "bareloop_texts": "digest, position, data",
}
_EMPTY = "start = 0, length = 0, metadata = '{}', totals = '{}', waiting = 0, deadline = NULL"


class Portions:
    """Copies and removes the rows of conversations that this store owns."""

    def __init__(self, backend: Backend, committer: Committer) -> None:
        self._backend = backend
        self._committer = committer

    async def copy(self, copy: Copy) -> bool:
        """Fill an empty conversation. False if the source or the claim is gone."""
        claim = copy.write.claim
        await self._update(claim, f"indexed_to = {UNSETTLED}")
        for table, condition, values in await self._portions(copy.source, copy.length):
            statement = (
                f"INSERT INTO {table} SELECT {claim.row}, {_COLUMNS[table]} FROM {table} "
                f"WHERE conversation = {copy.source} AND {condition}"
            )
            await self._change_unsettled(claim, statement, values)
        return await self._backend.finish_copy(copy)

    async def erase(self, claim: Claim) -> None:
        submissions = f"DELETE FROM bareloop_submissions WHERE conversation IN {self._own(claim)}"
        await self._update(claim, f"indexed_to = {UNSETTLED}, {_EMPTY}", submissions)
        await self._remove_rows(claim)
        await self.delete_if_unused(claim)

    async def settle(self, claim: Claim) -> None:
        """Remove what an unsettled conversation holds, so that it can be written to."""
        await self._remove_rows(claim)
        await self._update(claim, "indexed_to = 0")

    async def delete_if_unused(self, claim: Claim) -> None:
        """A prompt that was submitted since the delete began is the start of a new conversation."""
        statement = (
            f"DELETE FROM bareloop_conversations AS c WHERE id IN {self._own(claim)} "
            f"AND NOT {KNOWN} "
            "AND NOT EXISTS (SELECT 1 FROM bareloop_submissions WHERE conversation = c.id)"
        )
        await self._committer.change(Statements([(statement, ())]))
        await self._backend.scrub()

    async def abandoned(self) -> list[str]:
        """The unsettled conversations that nobody is working on."""
        rows = await self._backend.read(
            "SELECT name FROM bareloop_conversations AS c WHERE indexed_to <> length AND CASE "
            f"WHEN indexed_to = {UNSETTLED} THEN NOT {self._backend.is_owned('c')} ELSE false END"
        )
        return [decode_id(name) for (name,) in rows]

    async def _remove_rows(self, claim: Claim) -> None:
        for table, condition, values in await self._portions(claim.row, 2**62):
            statement = f"DELETE FROM {table} WHERE conversation = {claim.row} AND {condition}"
            await self._change_unsettled(claim, statement, values)

    async def _portions(self, row: int, length: int) -> list[tuple[str, str, Sequence[str]]]:
        """What a conversation holds below a position, as tables, conditions and their values."""
        found: list[tuple[str, str, Sequence[str]]] = []
        below = f"WHERE conversation = {row} AND position < {length}"
        for table in ("bareloop_records", "bareloop_turns"):
            [(last,)] = await self._backend.read(f"SELECT max(position) FROM {table} {below}")
            for at in range(0, 0 if last is None else last + 1, _PORTION):
                span = f"position >= {at} AND position < {min(at + _PORTION, length)}"
                found.append((table, span, ()))
        digests = await self._backend.read(f"SELECT digest FROM bareloop_texts {below}")
        for batch in batches(digest for (digest,) in digests):
            found.append(("bareloop_texts", f"digest IN ({', '.join('?' * len(batch))})", batch))
        return found

    async def _update(self, claim: Claim, columns: str, *earlier: str) -> None:
        update = f"UPDATE bareloop_conversations SET {columns} WHERE id IN {self._own(claim)}"
        if not await self._committer.change(
            Statements([(each, ()) for each in (*earlier, update)])
        ):
            raise store_error(f"{claim.session_id!r} was taken over meanwhile; try again")

    async def _change_unsettled(self, claim: Claim, statement: str, values: Sequence[str]) -> None:
        fence = self._own(claim, f"AND indexed_to = {UNSETTLED}")
        await self._committer.change(Statements([(f"{statement} AND EXISTS {fence}", values)]))

    def _own(self, claim: Claim, condition: str = "") -> str:
        """SQL that selects the claim's row, for as long as the claim holds."""
        claim.check()
        fence = self._backend.fence(claim)
        return f"(SELECT id FROM bareloop_conversations WHERE id = {claim.row} {condition} {fence})"

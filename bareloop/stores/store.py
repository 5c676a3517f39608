"""What can be done with stored conversations, whichever database holds them."""

import builtins
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any

import trio

from bareloop.conversation.records import Record
from bareloop.errors import ConfigError, SessionError, SessionErrorKind
from bareloop.protocols import Journal
from bareloop.stores import catalog
from bareloop.stores.backend import COMMAND_TIMEOUT, Backend, Claim, Command, Copy, Spawn
from bareloop.stores.catalog import Conversation
from bareloop.stores.committer import Committer
from bareloop.stores.journal import Appender, StoredJournal, stamped
from bareloop.stores.portions import Portions
from bareloop.stores.reader import Reader, Transcript
from bareloop.stores.rows import KNOWN, key_of, store_error
from bareloop.stores.submissions import HOME, Submissions
from bareloop.support import require_trio

_TIDY_AFTER = 1  # By then the conversation has been released.


class Store:
    """Many conversations in one database. Get one from `open_store`."""

    def __init__(
        self, backend: Backend, committer: Committer, spawn: Spawn, on_exit: ExitStack
    ) -> None:
        self._backend = backend
        self._committer = committer
        self._portions = Portions(backend, committer)
        self._spawn = spawn
        self._claims: dict[str, Claim] = {}
        #: Single turns and pages of them, for the runner and the front ends.
        self.reader = Reader(backend, committer, self._check_open)
        #: Whether its `async with` block has ended.
        self.closed = False
        #: The turns that a runner was asked for.
        self.submissions = Submissions(backend, committer, self._check_open)
        #: Passing messages to other stores on the same database.
        self.mail = backend.mail
        on_exit.callback(self._close)

    def __repr__(self) -> str:
        return f"<Store {self._backend.where}>"

    @asynccontextmanager
    async def open(self, session_id: str) -> AsyncIterator[Journal]:
        """Own a conversation, new or not, for as long as the block lasts."""
        async with self._own(session_id) as claim:
            appender = await Appender.load(claim, self._committer, self.reader)
            yield StoredJournal(appender, self.reader)

    async def list(
        self,
        *,
        prefix: str = "",
        waiting: bool = False,
        after: Conversation | None = None,
        limit: int | None = None,
    ) -> builtins.list[Conversation]:
        """The conversations that hold any record or metadata, the latest to change first.

        It gives at most `limit` of those whose id starts with `prefix` and, with `waiting`, that
        wait for an answer. For the next page, pass the last one as `after`, of which only
        `session_id` and `updated` count. A conversation that changes meanwhile moves to the first
        page, and no other is skipped or repeated.
        """
        self._check_open()
        return await catalog.list_page(
            self._backend, self.reader, prefix, after, limit, waiting=waiting
        )

    async def read(self, session_id: str) -> Transcript:
        """A conversation as it stands, open or not. An unknown id is a `ConfigError`.

        A prompt that is still in a runner's line is not among the messages.
        """
        return await self.reader.transcript(session_id)

    async def export(self, session_id: str) -> builtins.list[Record]:
        """Every record of a conversation, open or not, with all that was compacted or rewound.

        Where a rewind kept over 250 messages, they are a read-only sequence that equals the tuple,
        and that shares its memory with the other rewinds.
        """
        return await self.reader.export(session_id)

    async def fork(self, session_id: str, new_id: str, before: str | None = None) -> None:
        """Copy a conversation, open or not, with its past and its metadata, to an unused id.

        With the id of a turn as `before`, the copy ends just ahead of that turn, and is idle.
        In the copy, a call that had begun is interrupted, and one that was approved and has not
        run is pending again. Turns that are in a runner's line are not copied.
        """
        source = await self.reader.find_indexed(session_id)
        await self._require_unused(new_id)
        source, live, more = await self.reader.to_fork(source, before)
        async with self._own(new_id) as claim:
            await self._require_unused(new_id)
            appender = Appender(claim, source, live, self._committer, self.reader)
            copy = Copy(source.row, source.length, await appender.prepare(stamped(more)))
            with self._tidying_after_a_failure():
                if not await self._portions.copy(copy):
                    claim.check()
                    raise self.reader.unknown(session_id)
            # Nothing wakes the copy while it is owned, so this is in time for its deadlines.
            if home := await self.submissions.get(session_id, HOME):
                await self.submissions.add(new_id, HOME, home.data | home.notes, ending={})

    async def annotate(self, session_id: str, metadata: Mapping[str, Any]) -> None:
        """Merge keys into a conversation's metadata, open or not. The value None removes a key.

        The whole is JSON of at most 1 MB. It does not change the order of `list`. An id that was
        never opened, and has no submission, is a `ConfigError`.
        """
        self._check_open()
        if not await catalog.annotate(self._backend, self._committer, session_id, metadata):
            raise self.reader.unknown(session_id)

    async def delete(self, session_id: str) -> bool:
        """Erase a conversation that nobody has open. Returns whether `list` had it."""
        if await self._is_listed(session_id) is None:
            return False
        async with self._own(session_id) as claim:
            listed = await self._is_listed(session_id)
            with self._tidying_after_a_failure():
                await self._portions.erase(claim)
            return bool(listed)

    async def cancel(
        self, session_id: str, reason: str | None = None, *, turn_id: str | None = None
    ) -> bool:
        """Cancel the turn that is running now, and never a later one. Returns whether this did."""
        if not isinstance(reason, str | None):
            raise ConfigError(f"reason is a string or None, not a {type(reason).__name__}")
        return await self._send(session_id, Command("cancel", reason, turn_id))

    async def steer(self, session_id: str, text: str, *, turn_id: str | None = None) -> bool:
        """Steer the turn that is running now. True means that the text is in the journal."""
        if not isinstance(text, str) or not text.strip():
            raise ConfigError("steering is a string that is not blank")
        return await self._send(session_id, Command("steer", text, turn_id))

    async def _send(self, session_id: str, command: Command) -> bool:
        if not isinstance(command.turn_id, str | None):
            raise ConfigError(f"turn_id is a string, not a {type(command.turn_id).__name__}")
        self._check_open()
        claim = self._claims.get(key_of(session_id))
        if claim is None or claim.lost or not claim.acquired:
            return await self._send_elsewhere(session_id, command)
        # No schedule point, or a later turn could begin.
        await trio.lowlevel.checkpoint_if_cancelled()
        taken = await claim.obey(command)
        await trio.lowlevel.cancel_shielded_checkpoint()
        return taken

    async def _send_elsewhere(self, session_id: str, command: Command) -> bool:
        what = f"the {command.action} of {session_id!r}"
        try:
            answer = await self._backend.send(session_id, command)
        except SessionError as error:
            raise store_error(f"{what} may or may not have arrived: {error}") from None
        if answer == "withdrawn":
            raise store_error(f"{what} was withdrawn: its owner was silent for {COMMAND_TIMEOUT} s")
        if answer not in ("yes", "no"):
            raise store_error(f"{what} reached its owner, which then failed; check the history")
        return answer == "yes"

    @asynccontextmanager
    async def _own(self, session_id: str) -> AsyncIterator[Claim]:
        self._check_open()
        claim = Claim(session_id)
        if self._claims.setdefault(claim.key, claim) is not claim:
            raise self._owned(session_id, "is already open in this store")
        try:
            if not await self._backend.acquire(claim):
                raise self._owned(session_id, "is open elsewhere")
            claim.acquired = True
            if claim.is_unsettled:
                await self._portions.settle(claim)
            yield claim
        finally:
            claim.lose("this journal was closed when its `async with` block ended")
            try:
                await self._backend.release(claim)
            finally:
                del self._claims[claim.key]

    @contextmanager
    def _tidying_after_a_failure(self) -> Iterator[None]:
        async def tidy_soon() -> None:
            await trio.sleep(_TIDY_AFTER)
            await self._tidy()

        try:
            yield
        except BaseException:
            if not self.closed:
                self._spawn(tidy_soon)
            raise

    async def _tidy(self) -> None:
        """Remove what is left of forks and deletes that were cut short, in any process."""
        with suppress(SessionError):  # The next store to be opened tries again.
            for session_id in await self._portions.abandoned():
                async with self._own(session_id) as claim:
                    await self._portions.delete_if_unused(claim)

    async def _is_listed(self, session_id: str) -> bool | None:
        """None if the store has no trace of that id."""
        self._check_open()
        query = f"SELECT {KNOWN} FROM bareloop_conversations WHERE key = ?"
        rows = await self._backend.read(query, key_of(session_id))
        return bool(rows[0][0]) if rows else None

    async def _require_unused(self, session_id: str) -> None:
        if await self._is_listed(session_id):
            what = self.reader.describe(session_id)
            raise ConfigError(f"there already is a {what}; delete it, or use another id")

    def _owned(self, session_id: str, how: str) -> SessionError:
        what = self.reader.describe(session_id)
        message = f"{what} {how}; close it there first, or use another id"
        return SessionError(message, kind=SessionErrorKind.OWNED)

    def _check_open(self) -> None:
        require_trio()
        if self.closed:
            raise store_error("the store was closed when its `async with` block ended")

    def _close(self) -> None:
        self.closed = True
        for claim in self._claims.values():
            claim.lose("this journal was closed when its store's `async with` block ended")

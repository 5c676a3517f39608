"""Mail as notifications on a lease's private channel.

A notice is `mail SERIAL SENDER BOX LEFT PIECE`, where LEFT counts the pieces that follow. Those of
one statement arrive together and in order, and the serial keeps the server from merging equal ones.
"""

from collections.abc import Awaitable, Callable

import trio

from bareloop.errors import SessionError
from bareloop.secrets import get_logger
from bareloop.stores.backend import Spawn
from bareloop.stores.mail import Mail
from bareloop.stores.postgres import schema
from bareloop.stores.postgres.lease import Lease
from bareloop.stores.rows import store_error

logger = get_logger()

_PIECE = 7500  # A notice must be under 8,000 bytes.


class _Outbox:
    def __init__(self) -> None:
        self.pieces: list[tuple[int | str, str]] = []
        self.done = trio.Event()
        self.failure: str | None = "the store was closed"


class PostgresMail(Mail):
    """Cuts each text into notices, and puts those that arrive together again."""

    def __init__(self, live_lease: Callable[[], Awaitable[Lease]], spawn: Spawn) -> None:
        super().__init__()
        self.closed = False
        self._live_lease = live_lease
        self._spawn = spawn
        self._batch: _Outbox | None = None
        self._sending = trio.Lock()
        self._arriving: list[str] = []
        self._expected: tuple[object, ...] = ()

    async def _post(self, to: int | str, box: str, text: str) -> None:
        """What is posted during one statement shares the next."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if self.closed:
            raise store_error("the store was closed when its `async with` block ended")
        if (batch := self._batch) is None:
            self._spawn(self._send_batch)
            batch = self._batch = _Outbox()
        pieces = [text[at : at + _PIECE] for at in range(0, len(text) or 1, _PIECE)]
        batch.pieces += [
            (to, f"{box} {len(pieces) - n} {piece}") for n, piece in enumerate(pieces, 1)
        ]
        await batch.done.wait()
        if batch.failure is not None:
            raise store_error(batch.failure)

    async def _send_batch(self) -> None:
        batch = self._batch
        assert batch is not None
        try:
            async with self._sending:
                self._batch = None
                lease = await self._live_lease()
                values = {
                    "me": lease.id,
                    "leases": [to if isinstance(to, int) else 0 for to, _ in batch.pieces],
                    "keys": [to if isinstance(to, str) else "" for to, _ in batch.pieces],
                    "pieces": [piece for _, piece in batch.pieces],
                }
                await lease.bulk.query(schema.MAIL, values, repeatable=False)
                batch.failure = None
        except SessionError as error:
            batch.failure = str(error)
        finally:
            if self._batch is batch:
                self._batch = None
            batch.done.set()

    def on_notice(self, notice: str) -> None:
        match notice.split(" ", 5):
            case ["mail", _, sender, box, left, piece] if _are_numbers(sender, left):
                if (sender, box, int(left)) != self._expected:
                    self._arriving = []  # The rest of that one was lost with a connection.
                self._arriving.append(piece)
                self._expected = sender, box, int(left) - 1
                if not int(left):
                    text, self._arriving = "".join(self._arriving), []
                    self._deliver(int(sender), box, text)

    def _deliver(self, sender: int, box: str, text: str) -> None:
        for deliver in list(self._boxes.get(box, ())):
            try:
                deliver(sender, text)
            except Exception:  # This runs within the lease's heartbeat, which must go on.
                logger.exception("the receiver of the box %r failed", box)


def _are_numbers(*texts: str) -> bool:
    return all(text.isdecimal() and len(text) <= 19 for text in texts)

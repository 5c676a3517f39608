"""Live events from a worker to a watcher, by `store.mail`, and only while that keeps asking.

A watcher sends the conversation's owner `BOX EPOCH` again and again, and `BOX EPOCH bye` when it
leaves. For each request that is new to it, the worker sends a numbered stream of batches to that
box, from the turn's start. A watcher that misses one starts a new epoch. Mail may be lost, so how
a turn ended is always taken from Temporal, and what is missing then comes from the journal.
"""

import contextlib
import json
import os
import re
from collections.abc import Awaitable, Callable

import trio
from attrs import evolve

from bareloop.errors import ConfigError, LoopError, SessionError
from bareloop.eventlog import EventLog
from bareloop.events import Event
from bareloop.runner.job import Postponed
from bareloop.runner.requests import Ending, digest, last_event
from bareloop.serial import from_dict, to_dict
from bareloop.stores.store import Store
from bareloop.support import open_plain_nursery

_ASK_EVERY = 1.0
_FORGET_AFTER = 5.0
_BATCH_EVERY = 0.01
_PATIENCE = 0.5  # With the database for last words, and with a worker for its first.
_MAX_WATCHERS = 1000


def _box(session_id: str, turn_id: str) -> str:
    return digest([session_id, turn_id])


class EventSender:
    """The worker's end, which streams one job's log to each watcher that asks."""

    def __init__(self, store: Store, session_id: str, turn_id: str, log: EventLog) -> None:
        self._mail = store.mail
        self._box = _box(session_id, turn_id)
        self._log = log
        self._watchers: dict[tuple[int, str], trio.CancelScope] = {}
        self._is_whole = False

    async def serve_during(
        self, work: Callable[[], Awaitable[Ending | Postponed]]
    ) -> Ending | Postponed:
        async with open_plain_nursery() as nursery:

            def on_request(sender: int, text: str) -> None:
                if not (request := re.fullmatch(r"(\w{1,64} \d{1,9})( bye)?", text)):
                    return
                key = sender, request[1]
                if key not in self._watchers and len(self._watchers) < _MAX_WATCHERS:
                    self._watchers[key] = trio.CancelScope()
                    nursery.start_soon(self._stream, *key)
                if scope := self._watchers.get(key):
                    scope.deadline = trio.current_time() + (0 if request[2] else _FORGET_AFTER)

            with self._mail.receive(self._box, on_request):
                outcome = await work()
            self._is_whole = not isinstance(outcome, Postponed)
            self._log.close()
            nursery.cancel_scope.deadline = trio.current_time() + _PATIENCE
        return outcome

    async def _stream(self, sender: int, request: str) -> None:
        stream, number = os.urandom(8).hex(), 0
        with (
            self._watchers[sender, request],
            contextlib.suppress(SessionError),
            self._log.follow() as cursor,
        ):
            while (events := await cursor.read()) or self._is_whole:
                batch = json.dumps([stream, number, [to_dict(event) for event in events]])
                await self._mail.send(sender, request.split()[0], batch)
                if not events:  # An empty batch says that there are no more.
                    break
                number += 1
                await trio.sleep(0 if self._log.closed else _BATCH_EVERY)
        del self._watchers[sender, request]


class EventReceiver:
    """The watcher's end. `tune` gives what the tasks `keep_asking` and `await_ending` find."""

    def __init__(self, store: Store, session_id: str, turn_id: str) -> None:
        self._store = store
        self._ids = session_id, turn_id
        self._broken: set[str] = set()
        self._expected: tuple[object, int] | None = None  # A stream, and its next number.
        self._live: EventLog | None = None
        self._last: Event | None = None
        self._is_whole = self._has_replayed = False
        self._outcome: Ending | LoopError | None = None
        self._changed = trio.lowlevel.ParkingLot()
        self._asking = trio.CancelScope()

    async def tune(self) -> EventLog | Ending | None:
        # A turn that is between workers has a stored part to show meanwhile.
        with trio.move_on_after(float("inf") if self._has_replayed else _PATIENCE):
            while self._live is None and self._outcome is None:
                await self._changed.park()
        if isinstance(outcome := self._outcome, LoopError):
            raise outcome
        if outcome is None and self._live is not None:
            return self._live
        self._has_replayed = True
        return outcome

    async def await_ending(self, wait: Callable[[], Awaitable[Ending]]) -> None:
        try:
            self._outcome = ending = await wait()
        except LoopError as error:
            self._outcome = error
        else:
            if self._live and self._last and self._is_whole:
                self._live.append(evolve(last_event(ending, self._ids[1]), round=self._last.round))
        self._asking.cancel()
        self._switch(None)

    async def keep_asking(self) -> None:
        box, began = os.urandom(12).hex(), trio.current_time()

        async def say(suffix: str = "") -> None:
            with contextlib.suppress(SessionError):
                text = f"{box} {len(self._broken)}{suffix}"
                await self._store.mail.send_to_owner(self._ids[0], _box(*self._ids), text)

        try:
            with self._asking, self._store.mail.receive(box, self._on_batch):
                while True:
                    await say()
                    # Often at first, since a turn that was just submitted is about to begin.
                    eager = 0.02 + (trio.current_time() - began) / 20
                    await trio.sleep(_ASK_EVERY if self._live else min(eager, _ASK_EVERY))
        finally:
            if self._live is not None:
                with trio.move_on_after(_PATIENCE, shield=True):
                    await say(" bye")

    def _on_batch(self, sender: int, text: str) -> None:
        try:
            stream, number, data = json.loads(text)
            events = [event for event in map(from_dict, data) if isinstance(event, Event)]
        except (ValueError, TypeError, RecursionError, ConfigError):
            return  # Perhaps from a later release. The next batch shows the gap.
        if self._outcome is not None:
            return
        if number == 0:
            self._switch(EventLog())
        elif self._expected != (stream, number):
            self._broken.add(str(stream))  # It has a gap, or its start was lost.
            return
        assert self._live is not None
        self._expected, self._is_whole = (stream, number + 1), not events
        for event in events:
            self._live.append(event)
            self._last = event

    def _switch(self, live: EventLog | None) -> None:
        if self._live is not None:
            self._live.close()
        self._live = live
        self._changed.unpark_all()

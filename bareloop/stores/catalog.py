"""The list of conversations, and their metadata."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import trio
from attrs import field, frozen

from bareloop.conversation.messages import Usage
from bareloop.errors import ConfigError
from bareloop.stores.backend import Backend, Statements
from bareloop.stores.committer import Committer
from bareloop.stores.encoding import decode_totals
from bareloop.stores.reader import Reader
from bareloop.stores.rows import (
    HEAD_LENGTH,
    KNOWN,
    Damaged,
    damaged,
    decode_id,
    decode_json,
    encode_id,
    encode_json,
    key_of,
)
from bareloop.support import require_number

MAX_METADATA_BYTES = 1_000_000

_EPOCH = datetime.fromtimestamp(0, UTC)
_TICK = timedelta(microseconds=1)
_FEW = 1000
#: Only the index knows what waits. An earlier release wrote none, and of its conversations only
#: those for which this is true are worth indexing for a list.
_MAY_WAIT = """
CASE WHEN indexed_to = length THEN false ELSE EXISTS (
    SELECT 1 FROM bareloop_records WHERE conversation = id AND position >= start AND data LIKE ?
) END
"""
_UNINDEXED = "SELECT name FROM bareloop_conversations WHERE indexed_to <> length"


@frozen
class Conversation:
    """An entry of `Store.list`. `records` counts the whole past.

    It is `waiting` if a call waits for an answer, and does not merely sleep until its deadline.
    `usage` is all that it has spent. That is None for a conversation of an earlier release, until
    it is next opened or read.
    """

    session_id: str
    created: datetime
    updated: datetime
    records: int
    metadata: dict[str, Any] = field(factory=dict, hash=False)
    waiting: bool = False
    usage: Usage | None = None


async def list_page(
    backend: Backend,
    reader: Reader,
    prefix: str,
    after: Conversation | None,
    limit: int | None,
    *,
    waiting: bool,
) -> list[Conversation]:
    require_number("limit", limit, whole=True, optional=True)
    if not isinstance(prefix, str):
        raise ConfigError(f"prefix is a string, not a {type(prefix).__name__}")
    if after is not None and not (isinstance(after, Conversation) and after.updated.tzinfo):
        raise ConfigError(f"after is the last Conversation of the page before, not {after!r}")
    where, moment = KNOWN, "moment"
    values: list[object] = ["%call_suspended%"]
    if waiting:
        await _index(reader, await backend.read(_UNINDEXED))
        where += " AND waiting = 1"
    if prefix:
        name = encode_id(prefix)
        head = name[:HEAD_LENGTH]
        span = head, head + "\x7f"  # An encoded id is printable ASCII.
        # A few matches are sorted, and many are met soon enough on a walk back in time. Adding
        # zero, or taking a substring, keeps a database away from the index for the other way.
        if await _are_few(backend, span):
            where, moment = f"{where} AND head >= ? AND head < ?", "moment + 0"
            values += span
        else:
            where += " AND substr(head, 1, ?) = ?"
            values += len(head), head
        if name != head:
            where += " AND substr(name, 1, ?) = ?"
            values += len(name), name
    if after is not None:
        where += f" AND ({moment}, key) < (?, ?)"
        values += (after.updated - _EPOCH) // _TICK, key_of(after.session_id)
    query = (
        f"SELECT name, created, moment, length, metadata, indexed_to, totals, waiting, {_MAY_WAIT} "
        f"FROM bareloop_conversations WHERE {where} ORDER BY {moment} DESC, key DESC LIMIT ?"
    )
    values.append(2**62 if limit is None else min(limit, 2**62))
    rows = await backend.read(query, *values)
    if unsure := [row for row in rows if row[-1]]:
        await _index(reader, unsure)
        rows = await backend.read(query, *values)
    page: list[Conversation] = []
    try:
        for at in range(0, len(rows), _FEW):
            await trio.lowlevel.checkpoint()
            page += [_conversation(row) for row in rows[at : at + _FEW]]
    except (AttributeError, TypeError, ValueError, OverflowError, OSError, Damaged) as exc:
        raise damaged(backend.where, "its list of conversations is unreadable") from exc
    return page


async def _index(reader: Reader, rows: Sequence[Any]) -> None:
    """One that is damaged or deleted does not keep the others from being listed."""
    for name, *_ in rows:
        with contextlib.suppress(Damaged, ConfigError, AttributeError, ValueError):
            await reader.find_indexed(decode_id(name))


async def _are_few(backend: Backend, span: tuple[str, str]) -> bool:
    return not await backend.read(
        f"SELECT 1 FROM bareloop_conversations WHERE {KNOWN} AND head >= ? AND head < ? "
        f"ORDER BY head LIMIT 1 OFFSET {_FEW - 1}",
        *span,
    )


def _conversation(row: Sequence[Any]) -> Conversation:
    name, created, moment, length, metadata, indexed_to, totals, waiting, _ = row
    usage = None
    if indexed_to == length:
        usage = decode_totals(totals, name).usage if length else Usage()
    return Conversation(
        decode_id(name),
        created=_EPOCH + round(created * 1e6) * _TICK,
        updated=_EPOCH + moment * _TICK,
        records=length,
        metadata=json.loads(metadata),
        waiting=waiting == 1 and indexed_to == length,
        usage=usage,
    )


async def annotate(
    backend: Backend, committer: Committer, session_id: str, changes: Mapping[str, Any]
) -> bool:
    """False if the conversation was never opened, nor given a submission."""
    if not isinstance(changes, Mapping) or not all(isinstance(name, str) for name in changes):
        raise ConfigError('metadata is a dict with string keys, such as {"title": "Refunds"}')
    query = "SELECT id, metadata FROM bareloop_conversations WHERE key = ?"
    swap = "UPDATE bareloop_conversations SET metadata = ? WHERE id = ? AND metadata = ?"
    while found := await backend.read(query, key_of(session_id)):
        [(row, old)] = found
        merged = {**decode_json(old, f"the metadata of {session_id!r}"), **changes}
        kept = {name: value for name, value in merged.items() if value is not None}
        new = encode_json(kept, "a conversation's metadata", MAX_METADATA_BYTES)
        if await committer.change(Statements([(swap, (new, row, old))])):
            return True
    return False

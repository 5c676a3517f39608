"""The tables, and the transactions that change them."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator, Sequence

from bareloop.stores.backend import Claim, Copy, Statements, Write
from bareloop.stores.rows import (
    HEAD_LENGTH,
    INDEXES_OF_FORMAT_3,
    KNOWN,
    encode_id,
)

APPLICATION_ID = int.from_bytes(b"brlp")

# Step N leads from format N to the next. A step only adds, so that a process of the release before
# it can go on with the conversations that it understands.
_STEPS = (
    (
        """CREATE TABLE bareloop_conversations (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            key TEXT NOT NULL UNIQUE,
            name TEXT NOT NULL,
            created REAL NOT NULL,
            updated REAL NOT NULL,
            start INTEGER NOT NULL DEFAULT 0,
            length INTEGER NOT NULL DEFAULT 0
        )""",
        """CREATE TABLE bareloop_records (
            conversation INTEGER NOT NULL,
            position INTEGER NOT NULL,
            checksum INTEGER NOT NULL,
            data TEXT NOT NULL,
            PRIMARY KEY (conversation, position)
        )""",
        f"PRAGMA application_id = {APPLICATION_ID}",
    ),
    (
        "ALTER TABLE bareloop_conversations ADD metadata TEXT NOT NULL DEFAULT '{}'",
        f"ALTER TABLE bareloop_conversations ADD head TEXT AS (substr(name, 1, {HEAD_LENGTH}))",
        "ALTER TABLE bareloop_conversations ADD moment INTEGER AS (round(updated * 1e6))",
        f"""CREATE INDEX bareloop_by_time ON bareloop_conversations (moment, key, head)
        WHERE {KNOWN}""",
        f"""CREATE INDEX bareloop_by_name ON bareloop_conversations (head, moment, key)
        WHERE {KNOWN}""",
        """CREATE TABLE bareloop_submissions (
            arrival INTEGER PRIMARY KEY AUTOINCREMENT,
            conversation INTEGER NOT NULL,
            turn_key TEXT NOT NULL,
            turn_id TEXT NOT NULL,
            submission TEXT NOT NULL,
            ending TEXT,
            UNIQUE (conversation, turn_key)
        )""",
        """CREATE INDEX bareloop_waiting ON bareloop_submissions (conversation, arrival)
        WHERE ending IS NULL""",
        """CREATE TRIGGER bareloop_erase AFTER DELETE ON bareloop_conversations
        BEGIN DELETE FROM bareloop_submissions WHERE conversation = old.id; END""",
    ),
    (
        "ALTER TABLE bareloop_conversations ADD turn_mark INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE bareloop_conversations ADD indexed_to INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE bareloop_conversations ADD totals TEXT NOT NULL DEFAULT '{}'",
        "ALTER TABLE bareloop_conversations ADD waiting INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE bareloop_conversations ADD deadline REAL",
        "ALTER TABLE bareloop_submissions ADD due REAL NOT NULL DEFAULT 0",
        "ALTER TABLE bareloop_submissions ADD tries INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE bareloop_submissions ADD cancel TEXT",
        "ALTER TABLE bareloop_submissions ADD notes TEXT",
        "ALTER TABLE bareloop_submissions ADD held INTEGER",
        "ALTER TABLE bareloop_submissions ADD outline TEXT",
        """CREATE TABLE bareloop_texts (
            conversation INTEGER NOT NULL,
            digest TEXT NOT NULL,
            position INTEGER NOT NULL,
            data BLOB NOT NULL,
            PRIMARY KEY (conversation, digest)
        )""",
        """CREATE TABLE bareloop_turns (
            conversation INTEGER NOT NULL,
            position INTEGER NOT NULL,
            number INTEGER NOT NULL,
            said INTEGER NOT NULL,
            is_first INTEGER NOT NULL,
            turn_key TEXT NOT NULL,
            totals TEXT NOT NULL,
            PRIMARY KEY (conversation, position, said, turn_key)
        ) WITHOUT ROWID""",
        """CREATE TABLE bareloop_commands (
            id INTEGER PRIMARY KEY,
            conversation INTEGER NOT NULL,
            turn_mark INTEGER NOT NULL,
            data TEXT NOT NULL,
            answer TEXT
        )""",
        *INDEXES_OF_FORMAT_3,
        """CREATE TRIGGER bareloop_erase_more AFTER DELETE ON bareloop_conversations BEGIN
            DELETE FROM bareloop_texts WHERE conversation = old.id;
            DELETE FROM bareloop_turns WHERE conversation = old.id;
            DELETE FROM bareloop_commands WHERE conversation = old.id;
        END""",
    ),
)


@contextlib.contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


def upgrade(db: sqlite3.Connection, version: int) -> None:
    """Within a transaction. A blank database has version 0."""
    for reached, step in enumerate(_STEPS[version:], version + 1):
        for statement in (*step, f"PRAGMA user_version = {reached}"):
            db.execute(statement)


def add(claim: Claim, db: sqlite3.Connection) -> None:
    db.execute(
        "INSERT OR IGNORE INTO bareloop_conversations (key, name, created, updated) "
        "VALUES (:key, :name, :now, :now)",
        {"key": claim.key, "name": encode_id(claim.session_id), "now": time.time()},
    )


def write(works: Sequence[Write | Statements], db: sqlite3.Connection) -> list[int]:
    with transaction(db):
        return [
            _append(db, work)
            if isinstance(work, Write)
            else [db.execute(*statement).rowcount for statement in work.statements][-1]
            for work in works
        ]


def finish_copy(copy: Copy, db: sqlite3.Connection) -> bool:
    with transaction(db):
        query = "SELECT metadata FROM bareloop_conversations WHERE id = ? AND length >= ?"
        source = db.execute(query, [copy.source, copy.length]).fetchone()
        if source is None or not _append(db, copy.write, copy.length):
            return False
        update = "UPDATE bareloop_conversations SET metadata = ? WHERE id = ?"
        db.execute(update, (*source, copy.write.claim.row))
        return True


def empty_the_log(db: sqlite3.Connection) -> bool:
    """False if another connection is using it."""
    return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]


def _append(db: sqlite3.Connection, write: Write, copied: int = 0) -> int:
    claim, rows, start, pieces, update = write
    if claim.lost:  # It may have been released while this thread waited for the database.
        return 0
    if not db.execute(
        "UPDATE bareloop_conversations SET start = ?, length = length + ?, updated = ?, "
        "turn_mark = ? WHERE id = ? AND length = ?",
        (start, copied + len(rows), time.time(), claim.turn_mark, claim.row, claim.length),
    ).rowcount:
        return 0
    insert = "INSERT INTO bareloop_records VALUES (?, ?, ?, ?)"
    db.executemany(insert, [(claim.row, *row) for row in rows])
    insert = "INSERT OR IGNORE INTO bareloop_texts VALUES (?, ?, ?, ?)"
    db.executemany(insert, [(claim.row, *piece) for piece in pieces])
    if update is not None:
        insert = "INSERT OR IGNORE INTO bareloop_turns VALUES (?, ?, ?, ?, ?, ?, ?)"
        db.executemany(insert, [(claim.row, *run) for run in update.runs])
        db.execute(
            "UPDATE bareloop_conversations "
            "SET indexed_to = ?, totals = ?, waiting = ?, deadline = ? WHERE id = ?",
            (*update[1:], claim.row),
        )
    return 1

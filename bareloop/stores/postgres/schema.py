"""The tables, and the statements that change them.

A conversation's `owner` is the key of an advisory lock, which one store holds for all of its
conversations. The owner is alive for as long as nobody else can take that lock.
"""

from bareloop.stores.postgres.connection import Database
from bareloop.stores.rows import FORMAT, check_format

_CREATION_LOCK = int.from_bytes(b"bareloop")  # Even, so never an owner's.

_CREATE = f"""
CREATE TABLE bareloop_format AS SELECT {FORMAT} AS version;
CREATE TABLE bareloop_conversations (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    key text NOT NULL UNIQUE,
    name text NOT NULL,
    created double precision NOT NULL,
    updated double precision NOT NULL,
    start bigint NOT NULL DEFAULT 0,
    length bigint NOT NULL DEFAULT 0,
    owner bigint,
    turn_mark bigint NOT NULL DEFAULT 0
);
CREATE TABLE bareloop_records (
    conversation bigint NOT NULL,
    position bigint NOT NULL,
    checksum bigint NOT NULL,
    data text NOT NULL,
    PRIMARY KEY (conversation, position)
);
CREATE UNLOGGED TABLE bareloop_commands (
    id bigint PRIMARY KEY,
    sender bigint NOT NULL,
    owner bigint NOT NULL,
    conversation bigint NOT NULL,
    turn_mark bigint NOT NULL,
    data text NOT NULL
);
"""

_NOW = "extract(epoch FROM now())"


def _gone(owner: str) -> str:
    # Shared, so that two who ask at once do not take each other for the owner.
    return f"coalesce(pg_try_advisory_xact_lock_shared({owner}), true)"


ACQUIRE = f"""
INSERT INTO bareloop_conversations AS c (key, name, created, updated, owner)
VALUES (%(key)s, %(name)s, {_NOW}, {_NOW}, %(me)s)
ON CONFLICT (key) DO UPDATE SET owner = %(me)s, turn_mark = 0 WHERE {_gone("c.owner")}
RETURNING id, start, length
"""

RELEASE = """
UPDATE bareloop_conversations SET owner = NULL
WHERE key = ANY(%(keys)s) AND owner = %(me)s RETURNING id
"""

# A takeover changes the same row as the fence, so one of the two waits for the other's commit.
WRITE = f"""
WITH fenced AS (
    UPDATE bareloop_conversations AS c
    SET start = w.start, length = c.length + w.added, turn_mark = w.turn_mark, updated = {_NOW}
    FROM unnest(
        %(ids)s::bigint[], %(lengths)s::bigint[], %(added)s::bigint[],
        %(starts)s::bigint[], %(marks)s::bigint[]
    ) AS w (id, length, added, start, turn_mark)
    WHERE c.id = w.id AND c.length = w.length AND c.owner = %(me)s AND NOT {_gone("c.owner")}
    RETURNING c.id
), stored AS (
    INSERT INTO bareloop_records
    SELECT r.* FROM unnest(
        %(conversations)s::bigint[], %(positions)s::bigint[],
        %(checksums)s::bigint[], %(data)b::text[]
    ) AS r (conversation, position, checksum, data)
    WHERE r.conversation IN (SELECT id FROM fenced)
)
SELECT id FROM fenced
"""

ERASE = """
WITH fenced AS (
    DELETE FROM bareloop_conversations WHERE id = %(row)s AND owner = %(me)s RETURNING id
), erased AS (
    DELETE FROM bareloop_records WHERE conversation = (SELECT id FROM fenced)
)
SELECT id FROM fenced
"""

# The command is in a table because a notification is small, and any role may read or send one.
POST = f"""
WITH posted AS (
    INSERT INTO bareloop_commands
    SELECT %(id)s, %(me)s, owner, id, turn_mark, %(data)s FROM bareloop_conversations
    WHERE key = %(key)s AND NOT {_gone("owner")}
    RETURNING id, owner
)
SELECT owner, pg_notify('bareloop_' || owner, id::text) FROM posted
"""

# By the owner to obey it, or by the sender to withdraw it: only one of them can.
TAKE = """
DELETE FROM bareloop_commands WHERE id = %(id)s AND %(me)s IN (owner, sender)
RETURNING sender, conversation, turn_mark, data
"""

ANSWER = "SELECT pg_notify('bareloop_' || %(sender)s, %(answer)s)"

IS_GONE = f"SELECT {_gone('%(owner)s::bigint')}"


def prepare(db: Database, where: str) -> None:
    """Check the format, or create the tables. Only the first start needs the right to create."""
    exists = "SELECT FROM pg_class WHERE relname = 'bareloop_format' AND pg_table_is_visible(oid)"
    if not db.execute(exists).rowcount:
        db.execute(f"SELECT pg_advisory_lock({_CREATION_LOCK})")
        if not db.execute(exists).rowcount:
            db.execute(_CREATE)
        db.execute(f"SELECT pg_advisory_unlock({_CREATION_LOCK})")
    found = db.execute("SELECT version FROM bareloop_format").fetchone()
    check_format(where, found and found[0])
    db.execute(f"DELETE FROM bareloop_commands WHERE {_gone('owner')}")

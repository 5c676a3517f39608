"""The tables, and the statements that change them.

A conversation's `owner` is the key of an advisory lock, which one store holds for all of its
conversations. The owner is alive for as long as nobody else can take that lock.

Any role may see that key, and may listen and notify on any channel that it can name. So a store's
channel has a random name, which it leaves in `bareloop_channels`.
"""

from bareloop.stores.postgres.connection import Database
from bareloop.stores.rows import (
    FORMAT,
    HEAD_LENGTH,
    INDEXES_OF_FORMAT_3,
    KNOWN,
    check_format,
)

_CREATION_LOCK = int.from_bytes(b"bareloop")  # Even, so never an owner's.

_CREATE = """
CREATE TABLE bareloop_format AS SELECT 1 AS version;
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

# New tables go beside the others.
_IN_THEIR_SCHEMA = """
SELECT set_config('search_path', relnamespace::regnamespace::text, true)
FROM pg_class WHERE oid = 'bareloop_format'::regclass;
"""


def _copy_grants(tables: str) -> str:
    """Whoever may use the table of records may use these new ones."""
    return f"""
    DO $$ DECLARE privilege text; who text; BEGIN
        FOR privilege, who IN
            SELECT privilege_type, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')
            FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
            WHERE oid = 'bareloop_records'::regclass
        LOOP
            EXECUTE format('GRANT %s ON {tables} TO %s', privilege, who);
        END LOOP;
    END $$;
    """


_TO_FORMAT_2 = f"""
{_IN_THEIR_SCHEMA}
ALTER TABLE bareloop_conversations
    ADD metadata text NOT NULL DEFAULT '{{}}',
    ADD head text COLLATE "C" GENERATED ALWAYS AS (left(name, {HEAD_LENGTH})) STORED,
    ADD moment bigint GENERATED ALWAYS AS (round(updated * 1e6)) STORED;
CREATE INDEX bareloop_by_time ON bareloop_conversations (moment, key, head) WHERE {KNOWN};
CREATE INDEX bareloop_by_name ON bareloop_conversations (head, moment, key) WHERE {KNOWN};
CREATE TABLE bareloop_submissions (
    arrival bigint GENERATED ALWAYS AS IDENTITY,
    conversation bigint NOT NULL REFERENCES bareloop_conversations ON DELETE CASCADE,
    turn_key text NOT NULL,
    turn_id text NOT NULL,
    submission text NOT NULL,
    ending text,
    PRIMARY KEY (conversation, turn_key)
);
CREATE INDEX bareloop_waiting ON bareloop_submissions (conversation, arrival) WHERE ending IS NULL;
CREATE UNLOGGED TABLE bareloop_channels (store bigint PRIMARY KEY, channel text NOT NULL);
{_copy_grants("bareloop_submissions, bareloop_channels")}
"""

_TO_FORMAT_3 = f"""
{_IN_THEIR_SCHEMA}
ALTER TABLE bareloop_conversations
    ADD indexed_to bigint NOT NULL DEFAULT 0,
    ADD totals text NOT NULL DEFAULT '{{}}',
    ADD waiting integer NOT NULL DEFAULT 0,
    ADD deadline double precision;
ALTER TABLE bareloop_submissions
    ADD due double precision NOT NULL DEFAULT 0,
    ADD tries integer NOT NULL DEFAULT 0,
    ADD cancel text,
    ADD notes text,
    ADD held bigint,
    ADD outline text;
CREATE TABLE bareloop_texts (
    conversation bigint NOT NULL REFERENCES bareloop_conversations ON DELETE CASCADE,
    digest text NOT NULL,
    position bigint NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (conversation, digest)
);
CREATE TABLE bareloop_turns (
    conversation bigint NOT NULL REFERENCES bareloop_conversations ON DELETE CASCADE,
    position bigint NOT NULL,
    number bigint NOT NULL,
    said bigint NOT NULL,
    is_first integer NOT NULL,
    turn_key text NOT NULL,
    totals text NOT NULL,
    PRIMARY KEY (conversation, position, said, turn_key)
);
{";".join(INDEXES_OF_FORMAT_3)};
{_copy_grants("bareloop_texts, bareloop_turns")}
"""

# This table has no key, and a publication for all tables allows no update without an identity.
_SET_FORMAT = f"""
ALTER TABLE bareloop_format REPLICA IDENTITY FULL;
UPDATE bareloop_format SET version = {FORMAT};
"""

# Step N leads from format N to the next. A step only adds, so that a process of the release before
# it can go on with the conversations that it understands.
_STEPS = (_CREATE, _TO_FORMAT_2, _TO_FORMAT_3)

NOW = "extract(epoch FROM now())"


def gone(owner: str) -> str:
    # Shared, so that two who ask at once do not take each other for the owner.
    return f"coalesce(pg_try_advisory_xact_lock_shared({owner}), true)"


def _notify(store: str, notice: str) -> str:
    return f"(SELECT pg_notify(channel, {notice}) FROM bareloop_channels WHERE store = {store})"


# The lock comes first, since the rows of a store without one are swept away.
ARRIVE = """
SELECT pg_advisory_lock({me});
INSERT INTO bareloop_channels VALUES ({me}, '{channel}');
LISTEN {channel};
"""

# It is already ours if a release is still due, or if this statement is being repeated.
ACQUIRE = f"""
INSERT INTO bareloop_conversations AS c (key, name, created, updated, owner)
VALUES (%(key)s, %(name)s, {NOW}, {NOW}, %(me)s)
ON CONFLICT (key) DO UPDATE SET owner = %(me)s, turn_mark = 0
WHERE c.owner = %(me)s OR {gone("c.owner")}
RETURNING id, start, length, indexed_to
"""

# It gives the keys of the rows that it had to skip, so that one lock does not hold up the others.
RELEASE = """
WITH ours AS (
    SELECT id, key FROM bareloop_conversations WHERE key = ANY(%(keys)s) AND owner = %(me)s
), released AS (
    UPDATE bareloop_conversations SET owner = NULL WHERE id IN (
        SELECT id FROM bareloop_conversations WHERE key = ANY(%(keys)s) AND owner = %(me)s
        FOR NO KEY UPDATE SKIP LOCKED
    ) RETURNING id
)
SELECT key FROM ours WHERE id NOT IN (SELECT id FROM released)
"""

# A takeover changes the same row as the fence, so one of the two waits for the other's commit.
# Each table of values comes as one array for each of its columns: `texts0`, `texts1` and so on.
WRITE = f"""
WITH fenced AS (
    UPDATE bareloop_conversations AS c
    SET start = w.start, length = c.length + w.added, turn_mark = w.turn_mark, updated = {NOW},
        indexed_to = coalesce(w.indexed_to, c.indexed_to),
        totals = coalesce(w.totals, c.totals),
        waiting = coalesce(w.waiting, c.waiting),
        deadline = CASE WHEN w.totals IS NULL THEN c.deadline ELSE w.deadline END
    FROM unnest(
        %(writes0)s::bigint[], %(writes1)s::bigint[], %(writes2)s::bigint[], %(writes3)s::bigint[],
        %(writes4)s::bigint[], %(writes5)s::bigint[], %(writes6)s::text[], %(writes7)s::integer[],
        %(writes8)s::float8[]
    ) AS w (id, length, added, start, turn_mark, indexed_to, totals, waiting, deadline)
    WHERE c.id = w.id AND c.length = w.length AND c.owner = %(me)s AND NOT {gone("c.owner")}
    RETURNING c.id
), records AS (
    INSERT INTO bareloop_records SELECT * FROM unnest(
        %(records0)s::bigint[], %(records1)s::bigint[], %(records2)s::bigint[], %(records3)b::text[]
    ) AS r (id) WHERE id IN (SELECT id FROM fenced)
), texts AS (
    INSERT INTO bareloop_texts SELECT * FROM unnest(
        %(texts0)s::bigint[], %(texts1)s::text[], %(texts2)s::bigint[], %(texts3)b::bytea[]
    ) AS r (id) WHERE id IN (SELECT id FROM fenced) ON CONFLICT DO NOTHING
), turns AS (
    INSERT INTO bareloop_turns SELECT * FROM unnest(
        %(turns0)s::bigint[], %(turns1)s::bigint[], %(turns2)s::bigint[], %(turns3)s::bigint[],
        %(turns4)s::integer[], %(turns5)s::text[], %(turns6)s::text[]
    ) AS r (id) WHERE id IN (SELECT id FROM fenced) ON CONFLICT DO NOTHING
)
SELECT id FROM fenced
"""

# After a write whose answer was lost.
LENGTHS = f"""
SELECT id, length FROM bareloop_conversations
WHERE id = ANY(%(ids)s) AND owner = %(me)s AND NOT {gone("owner")}
"""

# A `WRITE` follows in the same transaction. It passes its fence only if this one has.
FINISH_COPY = f"""
UPDATE bareloop_conversations AS c SET length = %(copied)s, metadata = source.metadata
FROM bareloop_conversations AS source
WHERE source.id = %(source)s AND source.length >= %(copied)s
    AND c.id = %(row)s AND c.length = 0 AND c.owner = %(me)s AND NOT {gone("c.owner")}
"""

IN_TURN = f"""
SELECT id FROM bareloop_conversations WHERE id = %(row)s AND turn_mark <> 0 AND NOT {gone("owner")}
"""

# The command is in a table because a notification is small.
POST = f"""
WITH posted AS (
    INSERT INTO bareloop_commands
    SELECT %(id)s, %(me)s, owner, id, turn_mark, %(data)s FROM bareloop_conversations
    WHERE key = %(key)s AND NOT {gone("owner")}
    RETURNING id, owner
)
SELECT owner, {_notify("posted.owner", "posted.id::text")} FROM posted
"""

# By the owner to obey it, or by the sender to withdraw it: only one of them can.
TAKE = """
DELETE FROM bareloop_commands WHERE id = %(id)s AND %(me)s IN (owner, sender)
RETURNING sender, conversation, turn_mark, data
"""

ANSWER = f"SELECT {_notify('%(sender)s::bigint', '%(answer)s')}"

MAIL = """
SELECT pg_notify(channel, concat_ws(' ', 'mail', serial, %(me)s::bigint, piece))
FROM (
    SELECT m.serial, m.piece, coalesce(
        nullif(m.lease, 0), (SELECT owner FROM bareloop_conversations AS c WHERE c.key = m.key)
    ) AS target
    FROM unnest(%(leases)s::bigint[], %(keys)b::text[], %(pieces)b::text[])
    WITH ORDINALITY AS m (lease, key, piece, serial)
) AS addressed
JOIN bareloop_channels ON store = target ORDER BY serial
"""

IS_GONE = f"SELECT {gone('%(owner)s::bigint')}"


def prepare(db: Database, where: str) -> None:
    """Create or upgrade the tables, in one transaction. Only that needs the right to create."""
    if _format(db, where) < FORMAT:
        db.execute(f"SELECT pg_advisory_lock({_CREATION_LOCK})")
        try:
            if steps := _STEPS[_format(db, where) :]:  # Another process may have been first.
                # While this waits for a lock, so does every write behind it.
                db.execute("SET LOCAL lock_timeout = '500ms';" + "".join(steps) + _SET_FORMAT)
        finally:
            db.execute(f"SELECT pg_advisory_unlock({_CREATION_LOCK})")
    db.execute(f"DELETE FROM bareloop_commands WHERE {gone('owner')}")
    db.execute(f"DELETE FROM bareloop_channels WHERE {gone('store')}")


def _format(db: Database, where: str) -> int:
    exists = "SELECT FROM pg_class WHERE relname = 'bareloop_format' AND pg_table_is_visible(oid)"
    if not db.execute(exists).rowcount:
        return 0
    found = db.execute("SELECT version FROM bareloop_format").fetchone()
    return check_format(where, found and found[0])

-- The tables of format 3 on PostgreSQL.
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
ALTER TABLE bareloop_conversations
    ADD metadata text NOT NULL DEFAULT '{}',
    ADD head text COLLATE "C" GENERATED ALWAYS AS (left(name, 200)) STORED,
    ADD moment bigint GENERATED ALWAYS AS (round(updated * 1e6)) STORED;
CREATE INDEX bareloop_by_time ON bareloop_conversations (moment, key, head) WHERE (length <> 0 OR metadata <> '{}');
CREATE INDEX bareloop_by_name ON bareloop_conversations (head, moment, key) WHERE (length <> 0 OR metadata <> '{}');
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
ALTER TABLE bareloop_conversations
    ADD indexed_to bigint NOT NULL DEFAULT 0,
    ADD totals text NOT NULL DEFAULT '{}',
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
CREATE INDEX bareloop_inbox ON bareloop_conversations (moment, key, head) WHERE waiting = 1;
CREATE INDEX bareloop_deadlines ON bareloop_conversations (deadline) WHERE deadline IS NOT NULL;
CREATE INDEX bareloop_unindexed ON bareloop_conversations (id) WHERE indexed_to <> length;
CREATE INDEX bareloop_due ON bareloop_submissions (due, arrival) WHERE ending IS NULL AND held IS NULL;
CREATE INDEX bareloop_held ON bareloop_submissions (conversation) WHERE ending IS NULL AND held IS NOT NULL;
CREATE INDEX bareloop_turns_by_number ON bareloop_turns (conversation, number, position);
CREATE INDEX bareloop_turns_by_id ON bareloop_turns (conversation, turn_key, position);
ALTER TABLE bareloop_format REPLICA IDENTITY FULL;
UPDATE bareloop_format SET version = 3;

-- The tables of format 1 on PostgreSQL.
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

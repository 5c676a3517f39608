"""What format 1 stored can be read, and written to, for ever."""

import contextlib
import json
import shutil
import sqlite3
import typing

import psycopg

from bareloop import BareLoop, Outcome, Part, Record, Role, Source, StopReason, open_store, to_dict
from bareloop.testing import ScriptedClient
from tests.stores.helpers import STALLING, mid_stream, outcomes
from tests.stores.sample import CONVERSATIONS, KEPT, ODD_ID, SAMPLE, STEER


def restore_the_sample(location, path):
    shutil.copy(SAMPLE, path)
    if location == path:
        return
    with psycopg.connect(location) as db, contextlib.closing(sqlite3.connect(path)) as source:
        db.execute(SAMPLE.with_suffix(".sql").read_text())
        for table in "bareloop_conversations", "bareloop_records":
            rows = source.execute(f"SELECT * FROM {table}")
            columns = ", ".join(column[0] for column in rows.description)
            with db.cursor().copy(f"COPY {table} ({columns}) FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
        db.execute("ALTER TABLE bareloop_conversations ALTER id RESTART WITH 100")


async def test_the_version_1_sample_still_works(location, path):
    restore_the_sample(location, path)
    async with open_store(location) as store, open_store(location) as other:
        assert {each.session_id for each in await store.list()} == set(CONVERSATIONS)
        for session_id, records in CONVERSATIONS.items():
            assert list(map(to_dict, await store.export(session_id))) == list(map(to_dict, records))
        async with store.open(ODD_ID) as journal:
            assert BareLoop(ScriptedClient(), journal=journal).history == KEPT
        async with store.open("sample") as journal:
            loop = BareLoop(ScriptedClient("17 C", STALLING), journal=journal)
            assert outcomes(loop.history) == ["denied", "ok", "interrupted", "not_started"]
            assert loop.history[-1] == STEER
            assert (await loop.turn(None)).text == "17 C"
            async with mid_stream(loop):
                assert await other.cancel("sample")


def test_the_sample_has_every_record_part_and_enum_member():
    records = [record for each in CONVERSATIONS.values() for record in each]
    for cls in (*typing.get_args(Record), *typing.get_args(Part)):
        assert f"{cls.__name__}(" in repr(records)
    text = json.dumps(list(map(to_dict, records)))
    fields = {"role": Role, "source": Source, "outcome": Outcome, "stop_reason": StopReason}
    for field, members in fields.items():
        assert not [each for each in members if f'"{field}": "{each}"' not in text]
    assert b'{"type":"rewind","kept":16}' in SAMPLE.read_bytes()

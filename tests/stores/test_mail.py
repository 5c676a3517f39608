import psycopg
import pytest
import trio

from bareloop import BareLoop, ConfigError, open_store
from bareloop.testing import ScriptedClient
from tests.postgres import PASSWORD, USER
from tests.stores.helpers import STALLING, mid_stream, refused, sql, until


async def test_mail_arrives_whole_and_in_order(postgres_url, caplog):
    asked, answered = [], []
    letters = ["same", "same", "", " a b ", "x" * 30_000, "%s '" * 5000]
    async with open_store(postgres_url) as owner, open_store(postgres_url) as other:
        with (
            owner.mail.receive("ask", lambda *mail: 1 / 0),
            owner.mail.receive("ask", lambda *mail: asked.append(mail)),
            other.mail.receive("answer", lambda _, text: answered.append(text)),
        ):
            await other.mail.send_to_owner("chat", "ask", "nobody owns it")
            async with owner.open("chat"):
                await other.mail.send_to_owner("chat", "unheard", "dropped")
                await other.mail.send_to_owner("chat", "ask", "hello")
                await until(lambda: asked)
            [(sender, text)] = asked
            assert text == "hello" and "ZeroDivisionError" in caplog.text
            for text in letters:
                await owner.mail.send(sender, "answer", text)
            async with trio.open_nursery() as nursery:
                for text in letters:
                    nursery.start_soon(owner.mail.send, sender, "answer", text)
            await until(lambda: len(answered) == 12)
    assert answered[:6] == letters and sorted(answered[6:]) == sorted(letters)
    with refused("store was closed"):
        await owner.mail.send(sender, "answer", "late")


async def test_a_role_without_rights_can_neither_hear_nor_be_heard(postgres_url):
    sql(postgres_url, f"CREATE ROLE stranger LOGIN PASSWORD '{PASSWORD}'")
    got = []
    async with (
        open_store(postgres_url) as owner,
        open_store(postgres_url) as other,
        owner.open("chat") as journal,
        mid_stream(BareLoop(ScriptedClient(STALLING), journal=journal)),
    ):
        with (
            psycopg.connect(postgres_url.replace(USER, "stranger"), autocommit=True) as db,
            owner.mail.receive("box", lambda _, text: got.append(text)),
        ):
            keys = "SELECT classid::bigint << 32 | objid::bigint FROM pg_locks"
            locks = db.execute(f"{keys} WHERE locktype = 'advisory'").fetchall()
            assert len(locks) >= 2
            for (key,) in locks:
                db.execute(f"NOTIFY bareloop_{key}, 'mail 1 1 box 0 forged'")
                db.execute(f"NOTIFY bareloop_{key}, '{key}'")
                db.execute(f"LISTEN bareloop_{key}")
            assert await other.cancel("chat")
            await other.mail.send_to_owner("chat", "box", "private")
            await until(lambda: got)
            db.execute("LISTEN last; NOTIFY last")  # Notices come in the order of their commits.
            assert [each.channel for each in db.notifies(stop_after=1)] == ["last"]
    assert got == ["private"]


async def test_what_mail_cannot_carry(path):
    async with open_store(path) as store:
        await store.mail.send_to_owner("chat", "box", "goes nowhere")
        for box, text in [("two words", ""), ("", ""), ("box", "é"), ("box", "\0")]:
            with pytest.raises(ConfigError):
                await store.mail.send(1, box, text)

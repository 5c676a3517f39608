"""Random orders and kills for two processes on one store, checked against a ledger of effects.

For a longer run, set RANDOM_STEPS, and RANDOM_SEED for another one. The seed fixes the choices,
but not how the processes interleave.
"""

import json
import os
import random
import subprocess
import sys
import time
from collections import Counter

import pytest
import trio

from bareloop import (
    BareLoop,
    CallFinished,
    ConfigError,
    LoopError,
    MessageAdded,
    MessageCompleted,
    TurnCancelled,
    open_runner,
    open_store,
)
from bareloop.conversation.records import SteerQueued, innermost
from bareloop.conversation.rules import is_prompt
from bareloop.testing import ScriptedClient
from tests.outside import ROOT
from tests.runner.random_worker import PLANS

STEPS, SEED = int(os.environ.get("RANDOM_STEPS", 100)), int(os.environ.get("RANDOM_SEED", 1))
WEIGHTS = {"submit": 20, "timer": 5, "edit": 4, "resolve": 40, "cancel": 10, "steer": 8, "fork": 2}
KILL_EVERY = 40


class Driver:
    def __init__(self, location, ledger, desk):
        self.orders, self.chats, self.turns = [], ["a", "b", "c"], []
        #: The call that each wait is for.
        self.calls = {}
        self.workers = [None, None]
        self._sent, self._ledger = [set(), set()], ledger
        self._command = [sys.executable, "-m", "tests.runner.random_worker", location, ledger]
        self._desk, self._random = desk, random.Random(SEED)

    async def restart(self, index):
        await self.kill(index)
        pipe = subprocess.PIPE
        worker = await trio.lowlevel.open_process(self._command, stdin=pipe, stdout=pipe, cwd=ROOT)
        self.workers[index], self._sent[index] = worker, set()
        assert await worker.stdout.receive_some()

    async def kill(self, index):
        if worker := self.workers[index]:
            self.workers[index], code = None, worker.poll()
            worker.kill()
            with trio.CancelScope(shield=True):
                await worker.wait()
                await worker.stdin.aclose()
                await worker.stdout.aclose()
            assert code is None

    async def send(self, action, chat, subject, more=None):
        self.orders.append((action, chat, subject, more))
        line = json.dumps([len(self.orders) - 1, action, chat, subject, more]) + "\n"
        self._sent[index := self._random.randrange(2)].add(len(self.orders) - 1)
        await self.workers[index].stdin.send_all(line.encode())

    async def step(self, number):
        choose, name = self._random.choice, f"t{number}"
        [action] = self._random.choices(list(WEIGHTS), list(WEIGHTS.values()))
        chat, turn = choose(self.turns[-6:] or [(None, None)])
        if action in ("submit", "timer", "edit") or chat is None:
            more = {
                "prompt": f"{choose(list(PLANS))} {name}",
                "behind": choose([None, True, False]),
            }
            if action == "edit" and chat:
                more["rewind_to"] = turn
            else:
                chat = choose(self.chats)
            if action == "timer":
                more["at"] = time.time() + self._random.uniform(0, 0.5)
            self.turns.append((chat, name))
            await self.send("submit", chat, name, more)
        elif action == "resolve":
            for chat, call in (await self.pending())[:2]:
                for _ in range(choose([1, 2])):  # Two answers may race.
                    await self.send("resolve", chat, call.id, choose([True, True, False]))
        elif action == "fork":
            await self.send("fork", chat, f"fork-{name}")
        else:
            await self.send(action, chat, turn, f"steering {name}" if action == "steer" else None)
        self.chats = sorted({*self.chats, *(c.session_id for c in await self._desk.store.list())})
        await trio.sleep(self._random.uniform(0, 0.02))

    async def pending(self):
        store, found = self._desk.store, []
        for each in await store.list(waiting=True):
            for call in (await store.read(each.session_id)).pending:
                self.calls[call.id] = call.path[-1]
                found += [(each.session_id, call)] * (call.kind == "approval")
        return found

    async def drain(self):
        """Approve all that waits, until the living have carried out each order and all is idle."""
        while True:
            for chat, call in await self.pending():
                await self.send("resolve", chat, call.id, True)
            entries = map(json.loads, self._ledger.read_text().split("\n")[:-1])
            unanswered = set.union(*self._sent) - {entry[1] for entry in entries}
            chats = {*self.chats, *(each.session_id for each in await self._desk.store.list())}
            busy = [chat for chat in chats if await self._is_busy(chat)]
            if not busy and not unanswered:
                return sorted(each.session_id for each in await self._desk.store.list())
            await trio.sleep(0.05)

    async def _is_busy(self, chat):
        desk = self._desk
        before = await desk.store.submissions.position(chat)
        if await desk.line(chat):
            return True
        status = (await desk.store.read(chat)).status if before else "idle"
        # Only a fork can be left unfinished, since it copies a turn but not its request.
        if status == "unfinished" and chat.startswith("fork"):
            return False
        return status != "idle" or await desk.store.submissions.position(chat) != before


@pytest.mark.timeout(180 + STEPS)
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
async def test_nothing_is_lost_or_doubled(tmp_path, request, database):
    location = (
        tmp_path / "a.db" if database == "sqlite" else request.getfixturevalue("postgres_url")
    )
    (ledger := tmp_path / "ledger").touch()
    async with open_store(location) as store, open_runner(store, None) as desk:
        driver = Driver(location, ledger, desk)
        try:
            for index in 0, 1:
                await driver.restart(index)
            for number in range(1, STEPS):
                await driver.step(number)
                if number % KILL_EVERY == 0:
                    await driver.restart(number // KILL_EVERY % 2)
            chats = await driver.drain()
        finally:
            for index in 0, 1:
                await driver.kill(index)
        entries = [json.loads(line) for line in ledger.read_text().splitlines()]
        check_effects(entries, driver)
        await check_journals(entries, driver.orders, desk, chats)


def check_effects(entries, driver):
    effects = [tuple(entry[1:]) for entry in entries if entry[0] == "effect"]
    assert len(effects) == len(set(effects)) > 0
    approved = {
        (chat, driver.calls[wait])
        for action, chat, wait, answer in driver.orders
        if action == "resolve" and answer
    }
    assert {(chat, id) for chat, _, name, id in effects if name == "refund"} <= approved
    cancelled, denied = set(), set()
    for kind, *entry in entries:
        if kind == "effect":
            assert tuple(entry[:2]) not in cancelled
        elif kind == "refused":
            assert (
                entry[1] in ("RequestRefused", "ConfigError")
                or "its owner" in entry[2]
                or "open" in entry[2]
            ), entry
        else:
            action, chat, subject, more = driver.orders[entry[0]]
            if action == "cancel":
                cancelled.add((chat, subject))
            elif action == "resolve" and entry[1] and not more:
                denied.add((chat, driver.calls[subject]))
    assert not denied & {(chat, id) for chat, _, _, id in effects}


async def check_journals(entries, orders, desk, chats):
    effects = {entry[4] for entry in entries if entry[0] == "effect"}
    prompts, steering = {}, Counter()
    for chat in chats:
        for record in await desk.store.export(chat):
            if type(record) is MessageAdded and is_prompt(record.message):
                assert prompts.setdefault((chat, record.message.turn_id), record) is record
            elif type(record) is SteerQueued:
                steering[chat, record.message.text] += 1
            elif type(last := innermost(record)) is CallFinished and last.result.text == "done":
                assert last.result.call_id in effects
        async with desk.store.open(chat) as journal:  # A strict model accepts what is left.
            await BareLoop(ScriptedClient("Fine."), journal=journal).turn("Is this valid?")

    stopped = {(chat, turn) for action, chat, turn, _ in orders if action == "cancel"}
    for action, chat, subject, more in (orders[e[1]] for e in entries if e[0] == "done" and e[2]):
        if action == "steer":
            assert steering[chat, more] == 1
        elif action == "submit":
            turn = desk.find(chat, subject)
            try:
                output = await turn.final_output()
            except TurnCancelled as error:
                assert (chat, subject) in stopped or "withdrew" in str(error)
            except LoopError as error:
                is_bad_edit = isinstance(error, ConfigError) and "rewind_to" in more
                assert is_bad_edit or "processes died" in str(error)
            else:
                assert prompts[chat, subject].at.timestamp() >= more.get("at", 0)
                async with turn.watch(whole=True) as events:
                    replies = [e.message.text async for e in events if type(e) is MessageCompleted]
                assert output.text == replies[-1] == "One moment."

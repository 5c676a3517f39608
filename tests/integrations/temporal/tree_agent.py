"""The tree in tests/tree.py, on workers that are killed at the worst moments of its turn."""

import os
import signal
from datetime import timedelta

from bareloop import CallFinished, MessageAdded
from bareloop.conversation.records import innermost
from tests import tree

#: A worker dies just before or after it stores this text, once for each.
MOMENTS = [("after", "Got: mailed"), ("before", "paid 5"), ("before", "woke")]


class Doomed:
    def __init__(self, journal, ledger):
        self.journal, self.ledger = journal, ledger

    def __getattr__(self, name):
        return getattr(self.journal, name)

    async def append(self, records):
        inner = [innermost(each) for each in records]
        messages = [each.message for each in inner if isinstance(each, MessageAdded)]
        replies = [each for each in messages if each.role == "assistant"]
        results = [each.result for each in inner if isinstance(each, CallFinished)]
        self.pass_by("before", replies + results)
        await self.journal.append(records)
        for reply in replies:
            self.ledger.add("request", reply.turn_id, "stored")
        self.pass_by("after", replies + results)

    def pass_by(self, way, stored):
        for moment in [(way, each.text) for each in stored]:
            if moment in MOMENTS and moment not in self.ledger.entries("kill"):
                self.ledger.add("kill", *moment)
                os.kill(os.getpid(), signal.SIGKILL)


def make_loop(journal, folder):
    ledger = tree.Ledger(folder / f"{journal.session_id}.ledger")
    if "source" in journal.session_id:
        return tree.make_loop(journal, ledger.add)
    options = {"compactor": tree.compactor(), "nap": timedelta(seconds=1)}
    return tree.make_loop(Doomed(journal, ledger), ledger.add, **options)

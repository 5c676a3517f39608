import json

import trio
from attrs import evolve

from bareloop import Plugin, Suspend, from_dict, to_dict, tool


class JsonJournal:
    """A journal as a user of the first release would have written it."""

    session_id = "chat"

    def __init__(self, lines=(), delay=0):
        self.lines, self.delay, self.writes = list(lines), delay, []

    def load(self):
        return [from_dict(json.loads(line)) for line in self.lines]

    async def append(self, records):
        assert records
        await trio.sleep(self.delay)
        self.lines += [json.dumps(to_dict(record)) for record in records]
        self.writes.append(len(self.lines))


class Slow(Plugin):
    """It awaits before and after the work in every hook."""

    async def model(self, request, ask):
        await trio.sleep(0.1)
        reply = await ask(request)
        await trio.sleep(0.1)
        return reply

    async def admit(self, call, context):
        await trio.sleep(0.1)
        return True

    async def call(self, call, context, run):
        await trio.sleep(0.1)
        result = await run()
        await trio.sleep(0.1)
        return result

    async def review(self, output):
        await trio.sleep(0.1)
        return "Again." if output.text == "Draft." else None


def plugin(**hooks):
    made = Plugin()
    vars(made).update(hooks)
    return made


def results(messages):
    return [(r.outcome, r.text) for message in messages for r in message.tool_results]


def outcomes(messages):
    return [outcome for outcome, _ in results(messages)]


def ledger_tool(ledger, name="pay", **options):
    """A tool that notes each amount that it pays."""

    async def pay(amount: int) -> str:
        ledger.append(amount)
        return f"paid {amount}"

    return tool(pay, name=name, **options)


def with_amount(call, amount):
    return evolve(call, arguments=json.dumps({"amount": amount}))


def amount_of(call):
    return json.loads(call.arguments)["amount"]


async def suspend(call):
    return Suspend()


def crashed(journal, after):
    """The journal as it was once the first record of the type `after` was written."""
    end = next(n for n, line in enumerate(journal.lines) if f'"type": "{after}"' in line)
    return JsonJournal(journal.lines[: next(n for n in journal.writes if n > end)])

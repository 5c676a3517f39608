"""A service that takes a conversation with approvals to its end, from wherever it stands."""

import trio
from attrs import evolve

from bareloop import BareLoop, Deny, SessionError, Suspend, ToolContext, open_store, tool
from bareloop.testing import Call, Say, ScriptedClient

ASKED = {"plain": 1, "edited": 2, "denied": 3}
APPROVED = {"plain": 1, "edited": 20}


def make_loop(journal, report):
    @tool
    async def refund(amount: int, context: ToolContext) -> str:
        report("ran", context.call.id, amount)
        return "refunded"

    @tool
    async def look(context: ToolContext) -> str:
        report("ran", context.call.id, None)
        return "seen"

    async def approve(call):
        return Suspend() if call.name == "refund" else True

    def reply(request):
        if request.messages[-1].tool_results:
            return "done"
        refunds = (Call("refund", {"amount": amount}, id=name) for name, amount in ASKED.items())
        return Say(Call("look", {}, id="look"), *refunds)

    client = ScriptedClient(default=reply)
    return BareLoop(client, tools=[look, refund], approve=approve, journal=journal)


class Reporting:
    def __init__(self, journal, report):
        self.session_id, self.load = journal.session_id, journal.load
        self._journal, self._report = journal, report

    async def append(self, records):
        self._report("writing")
        await self._journal.append(records)
        self._report("written")


async def serve(store, session_id, report):
    """One step at a time, each with the conversation newly opened."""
    while True:
        async with store.open(session_id) as journal:
            loop = make_loop(Reporting(journal, report), report)
            if not loop.history:
                await loop.turn("go")
            elif loop.status == "suspended":
                call = loop.pending[0]
                edited = evolve(call, arguments='{"amount": 20}')
                answer = {"plain": True, "edited": edited, "denied": Deny("no")}[call.id]
                assert await loop.resolve(call.id, answer)
                report("answered", call.id)
                await loop.turn(None)
            elif loop.status == "unfinished":
                await loop.turn(None)
            else:
                return loop.history


async def answer_at_once(pipe, location, amount):
    async with open_store(location) as store:
        pipe.send("ready")
        while session_id := pipe.recv():
            pipe.send(await _answer(store, session_id, amount))


async def _answer(store, session_id, amount):
    while True:
        try:
            async with store.open(session_id) as journal:
                loop = make_loop(journal, None)
                call = evolve(loop.history[1].tool_calls[1], arguments=f'{{"amount": {amount}}}')
                return await loop.resolve(call.id, call)
        except SessionError as error:
            assert error.kind == "owned"
            await trio.sleep(0.002)

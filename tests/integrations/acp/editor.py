"""An editor that checks every message that it gets against the schema."""

import itertools
import json
from contextlib import asynccontextmanager

import trio
import trio.testing

from bareloop import BareLoop
from bareloop.integrations.acp import serve_acp
from bareloop.support import open_plain_nursery
from tests.integrations.acp.schema import check


class Editor:
    def __init__(self, stream, cwd):
        self.stream = stream
        self.cwd = str(cwd)
        self.updates = []
        self.answers = {}
        self.questions = []
        self._asked = {}
        self._ids = itertools.count(1)
        self._unread = b""

    def line(self, method, *, notify=False, **params):
        message = {"jsonrpc": "2.0"}
        if not notify:
            message["id"] = self.last_id = next(self._ids)
            self._asked[self.last_id] = method
        return json.dumps(message | {"method": method, "params": params}).encode() + b"\n"

    async def send(self, method, **params):
        await self.stream.send_all(self.line(method, **params))
        return self.last_id

    async def read(self):
        """Take in one message. False at the end of the stream."""
        while b"\n" not in self._unread:
            if not (data := await self.stream.receive_some()):
                assert not self._unread
                return False
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        message = check(line, self._asked)
        if "method" not in message:
            self.answers[message["id"]] = message.get("result", message.get("error"))
        elif "id" in message:
            self.questions.append(message)
        else:
            self.updates.append(
                {**message["params"]["update"], "in": message["params"]["sessionId"]}
            )
        return True

    async def until(self, condition):
        while not condition():
            assert await self.read(), "the agent hung up"

    async def answer(self, number):
        await self.until(lambda: number in self.answers)
        return self.answers.pop(number)

    async def call(self, method, **params):
        return await self.answer(await self.send(method, **params))

    async def new(self, servers=()):
        return (await self.call("session/new", cwd=self.cwd, mcpServers=servers))["sessionId"]

    async def load(self, session, method="session/load"):
        self.updates.clear()
        return await self.call(method, sessionId=session, cwd=self.cwd, mcpServers=[])

    async def start(self, session, *blocks):
        return await self.send("session/prompt", **prompt(session, *blocks))

    async def prompt(self, session, *blocks):
        self.updates.clear()
        return await self.answer(await self.start(session, *blocks))

    async def cancel(self, session):
        await self.send("session/cancel", notify=True, sessionId=session)

    async def question(self):
        await self.until(lambda: self.questions)
        return self.questions.pop(0)

    async def reply(self, question, **body):
        line = json.dumps({"jsonrpc": "2.0", "id": question["id"], **body}) + "\n"
        await self.stream.send_all(line.encode())

    async def choose(self, question, kind):
        (option,) = [o["optionId"] for o in question["params"]["options"] if o["kind"] == kind]
        await self.reply(question, result={"outcome": {"outcome": "selected", "optionId": option}})

    def text(self, kind="agent_message_chunk"):
        chunks = [each["content"] for each in self.updates if each["sessionUpdate"] == kind]
        return "".join(chunk.get("text", "") for chunk in chunks)

    def statuses(self):
        return [each["status"] for each in self.updates if "status" in each]

    def kinds(self):
        return [kind for kind, _ in itertools.groupby(u["sessionUpdate"] for u in self.updates)]


def prompt(session, *blocks):
    blocks = [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]
    return {"sessionId": session, "prompt": blocks}


@asynccontextmanager
async def open_editor(client, cwd, *, store=None, make_loop=None, pair=None, tools=(), **options):
    """Serves loops on `client` in this process. With `ask=True`, every call asks."""
    ask = options.pop("ask", False)

    def usual(context):
        loop = BareLoop(
            client,
            tools=[*tools, *context.tools],
            journal=context.journal,
            approve=context.approve if ask else None,
            **options,
        )
        editor.loops.append(loop)
        return loop

    ours, theirs = pair or trio.testing.memory_stream_pair()
    editor = Editor(ours, cwd)
    editor.loops = []
    async with open_plain_nursery() as nursery:
        nursery.start_soon(lambda: serve_acp(make_loop or usual, store=store, stream=theirs))
        editor.hello = await editor.call("initialize", protocolVersion=1)
        yield editor
        await ours.send_eof()
        while await editor.read():
            pass

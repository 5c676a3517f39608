"""Scripted conversations with the agent that both engines run."""

import ast
import collections
import itertools
import re

import trio

from bareloop import AttemptDiscarded, BareLoop, MessageCompleted, Role, SessionError, TextDelta
from bareloop.testing import ScriptedClient

_numbers = itertools.count()


class Cluster:
    """The model plays each conversation's script, and then echoes."""

    def __init__(self):
        self.scripts = collections.defaultdict(collections.deque)
        self.requests = collections.defaultdict(list)

    def answer(self, request):
        name = ast.literal_eval(request.system.partition(" ")[2]) if request.system else None
        self.requests[name].append(request)
        script = self.scripts[name]
        return script.popleft() if script else f"Re: {request.messages[-1].text[:50]}"


def chat_maker(cluster, runner, test_name):
    def new(*script, name=""):
        name = re.sub(r"\W", "_", name or test_name)[-50:]
        return Chat(cluster, runner, f"{name}-{next(_numbers)}", script)

    return new


class Chat:
    """One conversation, with what the model, the tools and the journal saw of it."""

    def __init__(self, cluster, runner, name, script):
        self.name, self.folder = name, cluster.folder
        self.requests = cluster.requests[name]
        self._cluster, self._store, self._runner = cluster, runner.store, runner
        cluster.scripts[name] += script

    async def submit(self, prompt, **options):
        return await self._runner.submit(self.name, prompt, **options)

    async def resolve(self, call_id, answer, **options):
        return await self._runner.resolve(self.name, call_id, answer, **options)

    @property
    def notes(self):
        path = self._cluster.folder / f"{self.name}.notes"
        return path.read_text().split() if path.exists() else []

    def hold(self):
        (self._cluster.folder / f"{self.name}.released").unlink()

    def release(self):
        (self._cluster.folder / f"{self.name}.released").touch()

    @property
    def worker(self):
        """The one that made the latest request."""
        return self._cluster.workers.by_pid(int(self.requests[-1].system.split()[0]))

    async def history(self):
        """In short form, once a strict model has accepted it."""
        while True:
            try:
                async with self._store.open(self.name) as journal:
                    messages = BareLoop(ScriptedClient(), journal=journal).history
                break
            except SessionError as error:
                assert error.kind == "owned"
        await BareLoop(ScriptedClient("Fine."), history=messages).turn("Is this valid?")
        return [brief(each) for each in messages]


def brief(message):
    if message.role is Role.TOOL:
        return " ".join(result.outcome for result in message.tool_results)
    calls = " ".join(f"{call.name}()" for call in message.tool_calls)
    return calls or message.text + "..." * message.partial


async def until(condition):
    """For what happens in another process."""
    with trio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)


async def watched(turn):
    async with turn.watch() as events:
        return [event async for event in events]


async def read_until(events, text):
    """The events up to the one with which a page would show this text."""
    seen = []
    while shown(seen) != text:
        seen.append(await anext(events))
    return seen


def shown(events):
    """The text of a page that has had these events, with a bar after each whole reply."""
    whole = live = ""
    for event in events:
        if isinstance(event, TextDelta):
            live += event.text
        elif isinstance(event, MessageCompleted):
            whole, live = f"{whole}{live}|", ""
        elif isinstance(event, AttemptDiscarded):
            live = ""
    return whole + live


def milestones(events):
    names = (type(event).__name__ for event in events)
    return [name for name in names if not name.endswith("Delta") and name != "ToolCallStarted"]

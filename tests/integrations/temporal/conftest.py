"""One PostgreSQL, one Temporal, one model and two workers, which all of these tests share."""

import ast
import collections
import itertools
import re

import pytest
import trio

from bareloop import BareLoop, Role, SessionError, open_store
from bareloop.integrations.temporal import open_temporal
from bareloop.testing import ScriptedClient, fault_server_in_thread
from tests.integrations.temporal.servers import Workers, run_temporal
from tests.postgres import run_postgres

TAKEOVER = 3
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


@pytest.fixture(scope="package")
def shared_cluster(tmp_path_factory):
    cluster = Cluster()
    with (
        run_postgres(fsync="off") as cluster.postgres,
        run_temporal() as server,
        fault_server_in_thread(default=cluster.answer) as cluster.model,
    ):
        cluster.address = server.address
        cluster.folder = tmp_path_factory.mktemp("cluster")
        cluster.url = cluster.postgres.new_database()
        cluster.workers = Workers(
            cluster.folder,
            address=cluster.address,
            store=cluster.url,
            model_url=cluster.model.base_url("openai-chat"),
            flags=[f"--takeover-after={TAKEOVER}", "--grace=3", "--progress-every=0.1"],
        )
        try:
            yield cluster
        finally:
            cluster.workers.close()


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.workers.keep(2)
    yield shared_cluster
    for worker in shared_cluster.workers.all[-3:]:
        print(worker.pid, worker.log[-3000:])
    assert shared_cluster.model.violations == []


@pytest.fixture
async def store(cluster):
    async with open_store(cluster.url) as store:
        yield store


@pytest.fixture
async def temporal(cluster, store):
    async with open_temporal(store, address=cluster.address, takeover_after=TAKEOVER) as temporal:
        yield temporal


@pytest.fixture
def chats(cluster, store, temporal, request):
    def new(*script, name=""):
        name = re.sub(r"\W", "_", name or request.node.name)[-50:]
        return Chat(cluster, store, temporal, f"{name}-{next(_numbers)}", script)

    return new


class Chat:
    """One conversation, with what the model, the tools and the journal saw of it."""

    def __init__(self, cluster, store, temporal, name, script):
        self.name = name
        self.requests = cluster.requests[name]
        self._cluster, self._store, self._temporal = cluster, store, temporal
        cluster.scripts[name] += script

    async def submit(self, prompt, **options):
        return await self._temporal.submit(self.name, prompt, **options)

    @property
    def notes(self):
        path = self._cluster.folder / f"{self.name}.notes"
        return path.read_text().split() if path.exists() else []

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


async def until_progress(turn, condition):
    async for progress in turn.follow():
        if condition(progress):
            return progress
    pytest.fail(f"the turn ended first: {await turn.output()}")


async def until_it_says(turn, text):
    await until_progress(turn, lambda progress: progress.text == text)

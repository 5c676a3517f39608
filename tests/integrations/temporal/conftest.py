"""One PostgreSQL, one Temporal, one model and two workers, which all of these tests share."""

import functools
import re

import pytest

from bareloop import open_store
from bareloop.integrations.temporal import open_temporal
from bareloop.testing import fault_server_in_thread
from tests.integrations.temporal.servers import Workers, run_temporal
from tests.postgres import run_postgres
from tests.runner.chats import Cluster, chat_maker, read_until, until

TAKEOVER = 3
# By default the server rounds a timer up to a second, and takes many to delete a workflow.
PROMPTLY = [
    'history.timerProcessorMaxTimeShift="100ms"',
    'history.transferProcessorUpdateAckInterval="1s"',
    'history.visibilityProcessorUpdateAckInterval="1s"',
]


@pytest.fixture(scope="package")
def shared_cluster(tmp_path_factory):
    cluster = Cluster()
    with (
        run_postgres(fsync="off") as cluster.postgres,
        run_temporal(*PROMPTLY) as server,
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
            flags=[f"--takeover-after={TAKEOVER}", "--grace=3"],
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
def runner(temporal):
    return temporal


@pytest.fixture
def open_another(cluster, store):
    return functools.partial(open_temporal, store, address=cluster.address, takeover_after=TAKEOVER)


@pytest.fixture
def chats(cluster, runner, request):
    return chat_maker(cluster, runner, request.node.name)


async def until_it_says(turn, text):
    async with turn.watch() as events:
        await read_until(events, text)


async def until_left(cluster, turn, why):
    """Until a worker has given the turn back to Temporal for this reason."""
    said = re.compile(f"{turn.session_id}/{turn.turn_id} is left: .*{why}")
    await until(lambda: any(said.search(each.log) for each in cluster.workers.alive))

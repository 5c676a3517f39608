import functools

import pytest

from bareloop import open_runner, open_store
from bareloop.testing import fault_server_in_thread
from tests.integrations.temporal import agent
from tests.postgres import postgres, postgres_url  # noqa: F401
from tests.runner.chats import Cluster, chat_maker


@pytest.fixture(scope="package")
def shared_cluster(tmp_path_factory):
    cluster = Cluster()
    cluster.folder = tmp_path_factory.mktemp("runner")
    with fault_server_in_thread(default=cluster.answer) as cluster.model:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    monkeypatch.setenv("AGENT_FOLDER", str(shared_cluster.folder))
    monkeypatch.setenv("AGENT_MODEL_URL", shared_cluster.model.base_url("openai-chat"))
    yield shared_cluster
    assert shared_cluster.model.violations == []


@pytest.fixture
async def store(tmp_path):
    async with open_store(tmp_path / "agent.db") as store:
        yield store


@pytest.fixture
async def make_loop(cluster):
    async with agent.factory() as make_loop:
        yield make_loop


@pytest.fixture
def open_another(store, make_loop):
    return functools.partial(open_runner, store, make_loop)


@pytest.fixture
async def runner(open_another):
    async with open_another(grace=0) as runner:
        yield runner


@pytest.fixture
def chats(cluster, runner, request):
    return chat_maker(cluster, runner, request.node.name)

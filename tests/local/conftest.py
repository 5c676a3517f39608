import pytest

from tests.local import tiny


@pytest.fixture(autouse=True)
def one_engine_thread(monkeypatch):
    monkeypatch.setenv("RAYON_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return str(tiny.save(tmp_path_factory.mktemp("tiny"), tiny.model_files()))

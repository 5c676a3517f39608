import pytest

from tests.integrations.local import tiny


@pytest.fixture(autouse=True, scope="module")
def engine_environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYON_NUM_THREADS", "1")
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Or each engine compiles anew.
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return str(tiny.save(tmp_path_factory.mktemp("tiny"), tiny.model_files()))

import pytest

from tests.postgres import postgres, postgres_url  # noqa: F401 (fixtures)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.db"


@pytest.fixture(params=["sqlite", "postgres"])
def location(request):
    return request.getfixturevalue("path" if request.param == "sqlite" else "postgres_url")

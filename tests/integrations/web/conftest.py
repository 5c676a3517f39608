import pytest


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine, a turn may take longer to begin or stop than a request waits for it."""
    monkeypatch.setattr("bareloop.integrations.web.actions._PATIENCE", 60)

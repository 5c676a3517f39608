import gc

import pytest
import trio


@pytest.fixture
def sockets(monkeypatch):
    """Every TCP socket that a client opens."""
    opened, open_tcp_stream = [], trio.open_tcp_stream

    async def spy(*args, **options):
        stream = await open_tcp_stream(*args, **options)
        opened.append(stream.socket)
        return stream

    monkeypatch.setattr(trio, "open_tcp_stream", spy)
    return opened


@pytest.fixture
def collected():
    """Whatever the test leaves to the garbage collector warns here, and so fails the test."""
    yield
    gc.collect()


@pytest.fixture(autouse=True)
def no_outside_certificates(monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)

import ssl
import sys
from contextlib import suppress

import pytest
import trustme

from bareloop import ConfigError
from bareloop.clients import environment
from bareloop.testing import Reset, open_fault_server
from tests.clients.support import (
    CA,
    SUBJECT_HASH,
    ask,
    client_tls,
    failure,
    open_tcp_server,
    server_tls,
    still_open,
)


async def test_an_untrusted_certificate_is_not_retryable(sockets):
    async with open_fault_server(tls=server_tls()) as server, server.client() as client:
        error = await failure(client)
        assert not still_open(sockets)
    assert (error.kind, error.retryable) == ("network", False)
    assert "SSL_CERT_FILE" in str(error)


@pytest.mark.parametrize("how", ["SSL_CERT_FILE", "SSL_CERT_DIR", "file", "folder"])
async def test_a_private_ca(how, tmp_path, monkeypatch):
    file = tmp_path / f"{SUBJECT_HASH}.0"
    CA.cert_pem.write_to_path(file)
    path = file if how.lower().endswith("file") else tmp_path
    if how.isupper():
        monkeypatch.setenv(how, str(path))
    async with (
        open_fault_server("Hello", tls=server_tls()) as server,
        server.client(verify=None if how.isupper() else path) as client,
    ):
        assert await ask(client) == "Hello"


@pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])
async def test_certificates_are_loaded_once_and_only_for_tls(tls, tmp_path, monkeypatch):
    CA.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    loads, create = [], ssl.create_default_context
    async with open_fault_server(default=Reset(), tls=server_tls() if tls else None) as server:
        monkeypatch.setattr(
            ssl, "create_default_context", lambda **kw: loads.append(kw) or create(**kw)
        )
        for _ in range(3):
            async with server.client() as client:
                await failure(client)
    assert (server.connections_made, len(loads)) == (3, int(tls))


@pytest.mark.parametrize("content", [None, "", "junk", "-----BEGIN CERTIFICATE-----\njunk"])
async def test_a_bad_file_of_cas_is_named(content, tmp_path, monkeypatch):
    if content is not None:
        (tmp_path / "ca.pem").write_text(content)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    async with open_fault_server(tls=server_tls()) as server:
        with pytest.raises(ConfigError, match=r"SSL_CERT_FILE must name .*ca\.pem"):
            async with server.client() as client:
                await ask(client)


async def test_a_file_of_cas_that_has_changed_is_read_again(tmp_path):
    file = tmp_path / "ca.pem"
    async with open_fault_server("Hello", tls=server_tls()) as server:
        trustme.CA().cert_pem.write_to_path(file)
        async with server.client(verify=file) as client:
            assert "is not trusted" in str(await failure(client))
        CA.cert_pem.write_to_path(file)
        async with server.client(verify=file) as client:
            assert await ask(client) == "Hello"


@pytest.mark.skipif(sys.platform == "darwin", reason="a test cannot add to the keychain")
async def test_the_systems_cas_are_trusted(monkeypatch, request):
    environment.system_context.cache_clear()
    request.addfinalizer(environment.system_context.cache_clear)
    async with open_fault_server("Hello", tls=server_tls()) as server:
        # OpenSSL's own paths are compiled in, so this stands for a CA installed there.
        monkeypatch.setattr(
            ssl.SSLContext, "set_default_verify_paths", lambda context: CA.configure_trust(context)
        )
        async with server.client() as client:
            assert await ask(client) == "Hello"


async def test_a_server_that_wants_a_client_certificate_says_so():
    async def demand(tcp):
        incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        tls = context.wrap_bio(incoming, outgoing, server_side=True)
        async for data in tcp:  # By hand, since trio would not send the alert.
            incoming.write(data)
            with suppress(ssl.SSLError):
                tls.do_handshake()
            await tcp.send_all(outgoing.read())

    context = server_tls()
    context.verify_mode = ssl.CERT_REQUIRED
    async with open_tcp_server(demand) as server:
        url = server.url.replace("http", "https")
        async with server.client(base_url=url, verify=client_tls()) as client:
            error = await failure(client)
    assert "wants a client certificate" in str(error) and not error.retryable

"""Servers and a proxy that we did not write. live/test_llama_server.py has one more."""

import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import trustme

from bareloop import BareLoop, TextDelta, open_client
from tests.clients.support import CA, ask, client_tls, failure, still_open
from tests.outside import kept_port, program

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    ssl_certificate server.pem; ssl_certificate_key server.pem; ssl_client_certificate ca.pem;
    server {{
        listen 127.0.0.1:{plain}; listen 127.0.0.1:{tls} ssl;
        ssl_verify_client optional;
        client_max_body_size 5m; client_body_buffer_size 5m;
        proxy_buffering off; proxy_http_version 1.1;
        location / {{ proxy_pass {model}; }}
        location /gzip {{ gzip on; gzip_types *; proxy_pass {model}; }}
        location /unframed {{ chunked_transfer_encoding off; proxy_pass {model}; }}
        location /brief {{ keepalive_timeout 1ms; proxy_pass {model}; }}
        location /old {{ return 308 /new; }}
        location /private {{
            if ($ssl_client_verify != SUCCESS) {{ return 403; }}
            proxy_pass {model};
        }}
    }}
}}
"""
TINYPROXY = "Listen 127.0.0.1\nPort {port}\nAllow 127.0.0.1\nBasicAuth me secret\nLogLevel Error\n"


@contextmanager
def running(command, port, folder):
    log = folder / f"{port}.log"
    with (
        log.open("wb") as out,
        subprocess.Popen(command, cwd=folder, stdout=out, stderr=out) as process,
    ):
        try:
            while not is_listening(port):
                assert process.poll() is None, log.read_text()
                time.sleep(0.02)
            yield
        finally:
            process.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers")
    CA.cert_pem.write_to_path(folder / "ca.pem")
    CA.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    names = ["uvicorn", "uvicorn mtls", "hypercorn", "hypercorn tls", "nginx", "nginx tls", "proxy"]
    here = Path(__file__).parent
    with ExitStack() as stack:
        ports = {name: stack.enter_context(kept_port()) for name in names}
        urls = {n: f"http{'s' * ('tls' in n)}://127.0.0.1:{port}" for n, port in ports.items()}
        (folder / "nginx.conf").write_text(
            NGINX.format(plain=ports["nginx"], tls=ports["nginx tls"], model=urls["uvicorn"])
        )
        (folder / "proxy.conf").write_text(TINYPROXY.format(port=ports["proxy"]))

        def start(name, command, options):
            options = options.format(port=ports[name]).split()
            stack.enter_context(running([*command, *options], ports[name], folder))

        uvicorn = [sys.executable, "-m", "uvicorn", "--app-dir", here, "asgi_model:app"]
        start("uvicorn", uvicorn, "--host 127.0.0.1 --port {port} --timeout-keep-alive 600")
        start(
            "uvicorn mtls",
            uvicorn,
            "--host 127.0.0.1 --port {port} --ssl-certfile server.pem --ssl-ca-certs ca.pem "
            "--ssl-cert-reqs 2",
        )
        start(
            "hypercorn",
            [sys.executable, "-m", "hypercorn", f"{here / 'asgi_model'}:app"],
            f"--insecure-bind 127.0.0.1:{{port}} --bind 127.0.0.1:{ports['hypercorn tls']} "
            "--certfile server.pem --keyfile server.pem --workers 0 --keep-alive 600",
        )
        start("nginx", [program("nginx"), "-p", folder], "-e stderr -c nginx.conf")
        start("proxy", [program("tinyproxy")], "-d -c proxy.conf")
        yield urls


@pytest.fixture(params=["direct", "tinyproxy"])
def proxied(request, urls, monkeypatch):
    if request.param == "tinyproxy":
        monkeypatch.setenv("ALL_PROXY", urls["proxy"].replace("//", "//me:secret@"))
    return request.param == "tinyproxy"


def connect(url, *, issuer=None, **options):
    context = client_tls()
    if issuer:
        issuer.issue_cert("client.test").configure_cert(context)
    return open_client("openai-chat:m", base_url=url, api_key="dummy", verify=context, **options)


@pytest.mark.parametrize("name", ["uvicorn", "hypercorn", "hypercorn tls", "nginx", "nginx tls"])
async def test_turns_share_a_connection_until_a_cancel(name, urls, proxied, sockets, mock_clock):
    async with connect(urls[name]) as client:
        for size in (1, 2_000_000, 70_000):
            assert (await BareLoop(client).turn("x" * size)).text.startswith(f"{size} ")
        # tinyproxy closes a connection after each response, except in a tunnel.
        assert len(sockets) == (3 if proxied and "tls" not in name else 1)
        async with BareLoop(client).turn_stream("Stall") as events:
            while not isinstance(await anext(events), TextDelta):
                pass
        assert not still_open(sockets)
        assert (await ask(client)).startswith("2 ")


@pytest.mark.parametrize("name", ["nginx", "nginx tls"])
@pytest.mark.parametrize("path", ["gzip", "unframed", "brief", "old"])
async def test_what_nginx_can_do_to_a_reply(name, path, urls, proxied):
    async with connect(f"{urls[name]}/{path}", headers={"accept-encoding": "gzip"}) as client:
        for _ in range(5):
            assert (await ask(client)).startswith("2 ")


@pytest.mark.parametrize("name", ["nginx", "nginx tls"])
async def test_nginx_refuses_a_large_request_before_it_has_come(name, urls):
    async with connect(urls[name]) as client:
        error = await failure(client, system="x" * 10_000_000)
        assert error.status == 413 and "Too Large" in str(error)
        assert (await ask(client)).startswith("2 ")


@pytest.mark.parametrize(("name", "path"), [("nginx tls", "/private"), ("uvicorn mtls", "")])
async def test_a_client_certificate(name, path, urls, proxied):
    async with connect(urls[name] + path, issuer=CA) as client:
        assert (await ask(client)).startswith("2 ")
    for issuer in None, trustme.CA():
        async with connect(urls[name] + path, issuer=issuer) as client:
            assert (await failure(client)).status in (None, 400, 403)


@pytest.mark.parametrize("name", ["nginx", "nginx tls"])
async def test_tinyproxy_refuses_a_request_without_a_login(name, urls, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", urls["proxy"])
    async with connect(urls[name]) as client:
        error = await failure(client)
    assert "the proxy at" in str(error) and "407" in str(error) and not error.retryable

"""What the machine says about reaching a server: which proxy to use and whom to trust."""

import functools
import importlib.util
import ipaddress
import os
import ssl
import sys
import urllib.request
from collections.abc import Callable
from pathlib import Path

import httpx

from bareloop.errors import ConfigError

Verify = ssl.SSLContext | str | os.PathLike[str] | None


def proxy_for(url: httpx.URL) -> httpx.Proxy | None:
    proxies = urllib.request.getproxies()
    scheme = url.scheme if proxies.get(url.scheme) else "all"
    address = proxies.get(scheme, "").strip()
    exempt = proxies.get("no", "").replace(",", " ").lower().split()
    if not address or any(_covers(entry, url) for entry in exempt):
        return None
    variable = f"{scheme.upper()}_PROXY"
    try:
        proxy = httpx.Proxy(address if "://" in address else f"http://{address}")
    except (ValueError, httpx.InvalidURL):
        proxy = None  # Raised below, since this error may quote a password.
    if proxy is None or not is_reachable(proxy.url):
        raise ConfigError(f"{variable} must be a URL such as http://proxy.example:3128")
    if proxy.url.scheme.startswith("socks") and importlib.util.find_spec("socksio") is None:
        raise ConfigError(f"{variable} names a SOCKS proxy; run: pip install 'httpx[socks]'")
    return proxy


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_reachable(url: httpx.URL) -> bool:
    """Whether a socket would take this host and port. httpx lets more through."""
    try:
        host = url.host and url.raw_host.decode("ascii").encode("idna")
    except UnicodeError:
        return False
    return bool(host) and b"%20" not in url.raw_host and (url.port is None or 0 < url.port < 65536)


def _covers(entry: str, url: httpx.URL) -> bool:
    """Whether one entry of NO_PROXY applies. One that makes no sense applies to nothing."""
    if entry == "*":
        return True
    name, colon, port = entry.rpartition(":")
    if colon and port.isdecimal() and (name.endswith("]") or ":" not in name):
        if int(port) != (url.port or (443 if url.scheme == "https" else 80)):
            return False
    else:
        name = entry
    try:
        network = ipaddress.ip_network(name.replace("[", "").replace("]", ""), strict=False)
        return ipaddress.ip_address(url.host) in network
    except ValueError:
        return f".{url.host.rstrip('.')}".endswith(f".{name.strip('*.')}")


def tls_context(verify: Verify) -> Callable[[], ssl.SSLContext]:
    """A function that gives the context.

    Loading the machine's CAs takes 30 ms, so it waits for a connection, and all clients share them.
    """
    if isinstance(verify, ssl.SSLContext):
        return lambda: verify
    if verify is not None:
        path = os.fspath(verify)
        places = (None, path) if os.path.isdir(path) else (path, None)
        context = _loader("verify", *places)()
        return lambda: context
    file, folder = os.environ.get("SSL_CERT_FILE") or None, os.environ.get("SSL_CERT_DIR") or None
    return _loader("SSL_CERT_FILE", file, folder) if file or folder else _system_context


def _loader(source: str, file: str | None, folder: str | None) -> Callable[[], ssl.SSLContext]:
    problem = f"{source} must name a PEM file of CA certificates, but {file!r} gave:"
    try:
        content = b"" if file is None else Path(file).read_bytes()
    except (OSError, ValueError) as error:
        raise ConfigError(f"{problem} {error}") from None

    @functools.cache
    def load() -> ssl.SSLContext:
        try:
            return _named_context(file, folder, content)
        except (ssl.SSLError, FileNotFoundError) as error:
            raise ConfigError(f"{problem} {error}") from None

    if file and b"CERTIFICATE-----" not in content:
        load()  # Refuse it now.
    return load


@functools.lru_cache(maxsize=8)
def _named_context(file: str | None, folder: str | None, content: bytes) -> ssl.SSLContext:
    """`content` is there so that a file that has changed is loaded again."""
    return ssl.create_default_context(cafile=file, capath=folder)


@functools.cache
def _system_context() -> ssl.SSLContext:
    if sys.platform == "darwin":  # OpenSSL cannot read the keychain.
        import truststore

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # On top of certifi's CAs, since a slim container has none of its own.
    context = httpx.create_ssl_context(trust_env=False)
    context.load_default_certs()
    return context

"""What the machine says about reaching a server: which proxy to use and whom to trust."""

import functools
import importlib.util
import ipaddress
import os
import ssl
import sys
import urllib.request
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


def port_of(url: httpx.URL) -> int:
    return url.port or {"http": 80, "https": 443}.get(url.scheme, 1080)  # The others are SOCKS.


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
        if int(port) != port_of(url):
            return False
    else:
        name = entry
    try:
        network = ipaddress.ip_network(name.replace("[", "").replace("]", ""), strict=False)
        return ipaddress.ip_address(url.host) in network
    except ValueError:
        return f".{url.host.rstrip('.')}".endswith(f".{name.strip('*.')}")


def chosen_context(verify: Verify) -> ssl.SSLContext | None:
    """The CAs that `verify` or the environment names, or None to trust the system's."""
    if isinstance(verify, ssl.SSLContext):
        return verify
    if verify is None:
        source = "SSL_CERT_FILE"
        file, folder = os.getenv(source) or None, os.getenv("SSL_CERT_DIR") or None
        if not (file or folder):
            return None
    else:
        source, path = "verify", os.fspath(verify)
        file, folder = (None, path) if os.path.isdir(path) else (path, None)
    try:
        return _named_context(file, folder, b"" if file is None else Path(file).read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{source} must name a PEM file of CA certificates, but {file!r} gave: {error}"
        ) from None


@functools.lru_cache(maxsize=8)
def _named_context(file: str | None, folder: str | None, content: bytes) -> ssl.SSLContext:
    """`content` is there so that a file that has changed is loaded again."""
    return ssl.create_default_context(cafile=file, capath=folder)


@functools.cache
def system_context() -> ssl.SSLContext:
    """Loading the CAs takes 30 ms, so it waits for a connection, and all clients share them."""
    if sys.platform == "darwin":  # OpenSSL cannot read the keychain.
        import truststore

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # Not truststore, which on Linux loads every CA again for each connection, in about 40 ms.
    # The system's CAs come on top of certifi's, since a slim container has none of its own.
    context = httpx.create_ssl_context(trust_env=False)
    context.load_default_certs()
    return context

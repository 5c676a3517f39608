"""What the machine says about reaching a server: which proxy to use and whom to trust."""

import functools
import importlib.util
import ipaddress
import os
import ssl
import urllib.request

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


def tls_context(verify: Verify) -> ssl.SSLContext:
    if isinstance(verify, ssl.SSLContext):
        return verify
    file: str | None
    folder: str | None
    if verify is None:
        source = "SSL_CERT_FILE"
        file, folder = os.environ.get(source) or None, os.environ.get("SSL_CERT_DIR") or None
        if not (file or folder):
            return _default_context()
    else:
        source, path = "verify", os.fspath(verify)
        file, folder = (None, path) if os.path.isdir(path) else (path, None)
    try:
        return ssl.create_default_context(cafile=file, capath=folder)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{source} must name a PEM file of CA certificates, but {file!r} gave: {error}"
        ) from None


@functools.cache
def _default_context() -> ssl.SSLContext:
    # Loading the bundle blocks for some 20 ms, so all clients share the result.
    return httpx.create_ssl_context(trust_env=False)

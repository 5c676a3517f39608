"""Who may talk to the app at all. `authorize` then says who may touch which chat."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Iterable
from urllib.parse import quote, urlsplit

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from bareloop import ConfigError
from bareloop.integrations.web.wording import Refused


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Guard:
    """Checks the host name, the peer, the origin and the token of each request.

    A proxy on this machine is believed about the caller, the host and the scheme. A page can send
    such headers too, so they never make a caller or a host count as local.
    """

    def __init__(
        self,
        *,
        token: str | None,
        has_authorize: bool,
        hosts: Iterable[str] | None,
        origins: Iterable[str],
    ) -> None:
        if isinstance(hosts, str) or isinstance(origins, str):
            raise ConfigError("hosts and origins each take a list, not one string")
        if token is not None and not (isinstance(token, str) and _is_plain(token)):
            raise ConfigError(
                "a token is ASCII text without spaces, such as secrets.token_urlsafe() gives"
            )
        self.origins = [each.lower().rstrip("/") for each in origins]
        if wrong := [each for each in self.origins if not _netloc(each) or urlsplit(each).path]:
            raise ConfigError(f"an origin looks like 'https://example.com', not {wrong[0]!r}")
        self._hosts = None if hosts is None else {_hostname(each) for each in hosts}
        self._has_login = has_authorize or token is not None
        self._secret = None if token is None else _hashed(token)
        # Cookies do not tell ports apart, so each token has a name of its own.
        self._cookie = f"bareloop-{_hashed(self._secret or '')[:8]}"

    def check(self, request: Request) -> Response | None:
        """Raises `Refused`, or gives the response that turns a link's token into a cookie."""
        host = request.headers.get("host", "").lower()
        public_hosts = _forwarded(request, "host") or [host]
        if not (is_loopback(_hostname(host)) or self._knows(host)) or not all(
            map(self._knows, public_hosts)
        ):
            raise Refused(403, "This server does not answer to that host name.")
        if not self._has_login and not _is_local(request):
            raise Refused(403, "Without a token or authorize, this server serves only its machine.")
        origin = request.headers.get("origin", "").lower()
        if origin and origin not in self.origins and _netloc(origin) not in (host, *public_hosts):
            raise Refused(403, "Requests from that page's origin are not allowed.")
        if self._secret is None:
            return None
        # People paste a token into the link as it is, also one with a +, & or % in it.
        pasted = request.scope["query_string"].decode("latin-1").partition("token=")[2]
        in_link = pasted, request.query_params.get("token", "").replace(" ", "+")
        if request.method == "GET" and any(map(self._is_token, in_link)):
            return self._log_in(request, self._secret)
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self._is_token(token.strip()):
            return None
        if hmac.compare_digest(ascii(request.cookies.get(self._cookie)), ascii(self._secret)):
            return None
        raise Refused(401, "This chat needs its token. Open the address with ?token=... in it.")

    def _knows(self, host: str) -> bool:
        name = _hostname(host)
        if self._hosts is not None:
            return name in self._hosts
        # A page that points its own name at this machine has no login to go with it.
        return self._has_login or is_loopback(name)

    def _is_token(self, given: str) -> bool:
        return hmac.compare_digest(_hashed(given), self._secret or "")

    def _log_in(self, request: Request, secret: str) -> Response:
        root = quote(request.scope.get("root_path", "").rstrip("/")) + "/"
        response = RedirectResponse(root, 303)
        secure = "https" in (request.scope["scheme"], *_forwarded(request, "proto"))
        response.set_cookie(self._cookie, secret, path=root, httponly=True, secure=secure)
        return response


def _is_plain(token: str) -> bool:
    return bool(token) and token.isascii() and token.isprintable() and " " not in token


def _forwarded(request: Request, field: str) -> list[str]:
    """What proxies say of the "for", "host" or "proto" of a request, if the last one is local."""
    # Uvicorn puts the caller in the place of a proxy that it trusts, with a port of 0.
    if request.client and request.client.port and _is_remote(request.client.host):
        return []
    headers = request.headers
    lines = headers.getlist(f"x-forwarded-{field}")
    lines += headers.getlist("x-real-ip") if field == "for" else []
    lines += re.findall(rf'(?i)\b{field}="?([^";,]*)', ",".join(headers.getlist("forwarded")))
    return [each.strip().lower() for line in lines for each in line.split(",")]


def _is_local(request: Request) -> bool:
    if request.client and _is_remote(request.client.host):
        return False
    callers = _forwarded(request, "for")
    return all(is_loopback(each) or is_loopback(_hostname(each)) for each in callers)


def _is_remote(peer: str) -> bool:
    """A peer that has no IP address, as on a Unix socket, is on this machine."""
    try:
        ipaddress.ip_address(peer)
    except ValueError:
        return False
    return not is_loopback(peer)


def _hashed(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()


def _netloc(url: str) -> str | None:
    try:
        return urlsplit(url).netloc.lower() or None
    except ValueError:
        return None


def _hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""

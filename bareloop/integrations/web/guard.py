"""Who may talk to the app at all. `authorize` then says who may touch which chat."""

import hashlib
import hmac
import ipaddress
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
        if not self._knows(_hostname(host)):
            raise Refused(403, "This server does not answer to that host name.")
        if not self._has_login and request.client and _is_remote(request.client.host):
            raise Refused(403, "Without a token or authorize, this server serves only its machine.")
        origin = request.headers.get("origin")
        if origin is not None and origin.lower() not in self.origins and _netloc(origin) != host:
            raise Refused(403, "Requests from that page's origin are not allowed.")
        if self._secret is None:
            return None
        if request.method == "GET" and self._is_token(request.query_params.get("token", "")):
            return self._log_in(request, self._secret)
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self._is_token(token.strip()):
            return None
        if hmac.compare_digest(ascii(request.cookies.get(self._cookie)), ascii(self._secret)):
            return None
        raise Refused(401, "This chat needs its token. Open its address with ?token=... added.")

    def _knows(self, name: str) -> bool:
        if self._hosts is not None:
            return name in self._hosts
        # A page that points its own name at this machine has no login to go with it.
        return self._has_login or is_loopback(name)

    def _is_token(self, given: str) -> bool:
        return hmac.compare_digest(_hashed(given), self._secret or "")

    def _log_in(self, request: Request, secret: str) -> Response:
        root = quote(request.scope.get("root_path", "").rstrip("/")) + "/"
        response = RedirectResponse(root, 303)
        secure = request.scope["scheme"] == "https"
        response.set_cookie(self._cookie, secret, path=root, httponly=True, secure=secure)
        return response


def _is_plain(token: str) -> bool:
    return bool(token) and token.isascii() and token.isprintable() and " " not in token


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

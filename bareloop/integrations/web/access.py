"""Who is let in. `Guard` says who may talk to the app at all, and `Visitor` to which chats."""

import hashlib
import hmac
import inspect
import ipaddress
import json
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any
from urllib.parse import quote, urlsplit

from attrs import frozen
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from bareloop import ConfigError, Store
from bareloop.integrations.bridge import on_asyncio
from bareloop.integrations.web.content import Json, digest

Authorize = Callable[[Request, str | None], bool | Awaitable[bool]]
Identify = Callable[[Request], str | Awaitable[str | None] | None]


@frozen
class Visitor:
    """Whoever made a request.

    `authorize` decides which chats they may use. Without it, a named user has the chats whose
    `owner` they are, and may begin one under an id that is free and has no colon.
    """

    request: Request
    name: str | None
    authorize: Authorize | None
    store: Store

    @classmethod
    async def of(
        cls, request: Request, user: Identify | None, authorize: Authorize | None, store: Store
    ) -> "Visitor":
        name = None if user is None else await _call(user, request)
        if not isinstance(name, str | None):
            raise TypeError(f"user must give a str or None, not a {type(name).__name__}")
        if user is not None and not name and authorize is None:
            raise HTTPException(401, "Sign in to use this chat.")
        return cls(request, name or None, authorize, store)

    @property
    def tag(self) -> Json:
        """Lets a page notice another user. Without a name, only the cookies can tell."""
        cookies = self.request.headers.get("cookie") if self.authorize else None
        return {"id": digest(self.name or cookies), "isUser": self.name is not None}

    async def may_see(self, session_id: str | None, metadata: Mapping[str, Any]) -> bool:
        if self.authorize is not None:
            return await _call(self.authorize, self.request, session_id) is True
        return self.name is None or session_id is None or metadata.get("owner") == self.name

    async def require(self, session_id: str | None) -> None:
        metadata: Mapping[str, Any] = {}
        if self._has_own_chats and session_id is not None:
            try:
                metadata = json.loads((await self.store.reader.find(session_id)).metadata)
            except ConfigError:
                metadata = {} if ":" in session_id else {"owner": self.name}
        if not await self.may_see(session_id, metadata):
            raise HTTPException(403, "You are not allowed to use this chat.")

    async def claim(self, session_id: str) -> None:
        """Become the owner of a chat that is about to get its first prompt."""
        if self._has_own_chats:
            async with self.store.open(session_id):  # Nobody else can begin it meanwhile.
                await self.require(session_id)
                await self.store.annotate(session_id, {"owner": self.name})

    @property
    def _has_own_chats(self) -> bool:
        return self.authorize is None and self.name is not None


@on_asyncio
async def _call(function: Callable[..., Any], *arguments: object) -> Any:
    answer = function(*arguments)
    return await answer if inspect.isawaitable(answer) else answer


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
        has_users: bool,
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
        self._has_login = has_users or token is not None
        self._secret = None if token is None else _hashed(token)
        # Cookies do not tell ports apart, so each token has a name of its own.
        self._cookie = f"bareloop-{_hashed(self._secret or '')[:8]}"

    def check(self, request: Request) -> Response | None:
        """Raises `HTTPException`, or gives the response that turns a link's token into a cookie."""
        host = request.headers.get("host", "").lower()
        public_hosts = _forwarded(request, "host") or [host]
        if not (is_loopback(_hostname(host)) or self._knows(host)) or not all(
            map(self._knows, public_hosts)
        ):
            raise HTTPException(403, "This server does not answer to that host name.")
        if not self._has_login and not _is_local(request):
            raise HTTPException(403, "Without a login, this server serves only its own machine.")
        origin = request.headers.get("origin", "").lower()
        if origin and origin not in self.origins and _netloc(origin) not in (host, *public_hosts):
            raise HTTPException(403, "Requests from that page's origin are not allowed.")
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
        text = "This chat needs its token. Open the address with ?token=... in it."
        raise HTTPException(401, text, {"www-authenticate": "Bearer"})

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

"""Where a client's requests go, what they show there, and keeping that out of every error."""

import base64
import inspect
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping

from bareloop.clients.addresses import address_of, gateway_of, may_get_key
from bareloop.clients.presets import PRESETS
from bareloop.errors import ApiError, ConfigError

ApiKey = str | Callable[[], str | Awaitable[str]]

_BEARER_VARIABLES = ("ANTHROPIC_AUTH_TOKEN",)
_SECRET_NAME = r"auth|key|token|secret|password|cookie|sig"
# Anything shorter is a placeholder, and hiding it would only garble the message.
_SHORTEST_SECRET = 6
# An echo may be cut or escaped, so a run of this many characters is hidden too.
_PIECE = 12


class Credentials:
    def __init__(
        self,
        provider: str,
        base_url: str | None,
        api_key: ApiKey | None,
        headers: Mapping[str, str] | None,
        *,
        has_auth: bool,
    ) -> None:
        """`has_auth` says that a borrowed HTTP client signs its requests itself."""
        preset = PRESETS[provider]
        url = address_of(provider, base_url)
        self.url = url.copy_with(username=None, password=None, fragment=None)
        self._headers = _checked_headers({} if headers is None else headers)
        if url.userinfo:
            login = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            self._headers.setdefault("authorization", f"Basic {login}")
        named = (*self._headers.items(), *url.params.multi_items())
        self._secrets = [url.password or url.username]
        self._secrets += [value for name, value in named if re.search(_SECRET_NAME, name, re.I)]

        source = "api_key"
        if api_key is None and (base_url is None or may_get_key(provider, self.url)):
            source = next(filter(os.environ.get, preset.key_variables), "")
            api_key = os.environ.get(source)
        # Microsoft's clouds take the tokens that expire as bearer tokens only.
        is_token = callable(api_key) and preset.cloud in ("azure", "foundry")
        is_bearer = is_token or source in _BEARER_VARIABLES
        self._key_header = "authorization" if is_bearer else preset.key_header
        self._key = api_key if callable(api_key) else _checked(source, api_key or "")

        has_auth = has_auth or not self._headers.keys().isdisjoint(
            {"authorization", preset.key_header}
        )
        is_own = base_url is not None or gateway_of(provider)
        if preset.key_required and not (is_own or self._key or has_auth):
            variables = " or ".join(preset.key_variables)
            raise ConfigError(
                f"{provider} needs a key: set {variables}, or pass api_key"
                if variables
                else f"{provider} needs an OAuth token: pass api_key, a function that returns one"
            )

    async def key(self) -> str:
        if isinstance(self._key, str):
            return self._key
        key = self._key()
        if inspect.isawaitable(key):
            key = await key
        if not (key := _checked("what the api_key function returns", key)):
            raise ConfigError("the api_key function returned an empty key")
        return key

    def headers(self, key: str) -> dict[str, str]:
        if not key:
            return self._headers
        if key.startswith("Bearer ") or self._key_header == "authorization":
            return {"authorization": f"Bearer {key.removeprefix('Bearer ')}", **self._headers}
        return {self._key_header: key, **self._headers}

    def scrub(self, error: ApiError, key: str) -> None:
        secrets = [each.split()[-1] for each in (key, *self._secrets) if each.strip()]
        error.args = (_hide(str(error), secrets),)
        error.code = error.code and _hide(error.code, secrets)
        error.request_id = error.request_id and _hide(error.request_id, secrets)
        # The exceptions behind it quote the server freely, and the message has their gist.
        error.__cause__ = error.__context__ = None


def _checked(source: str, value: object) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{source} must be a string, not a {type(value).__name__}")
    if not (value.isascii() and value.isprintable()):
        raise ConfigError(
            f"{source} holds a line break, a control character or one that is not ASCII, "
            "which an HTTP header cannot carry; remove it"
        )
    return value.strip()


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise ConfigError(f"headers must be a dict, not a {type(headers).__name__}")
    for name in headers:
        if not (isinstance(name, str) and re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII)):
            shown = re.split(r"[: ]", str(name))[0]  # The rest may be its value.
            raise ConfigError(f"the header name that begins {shown!r} is not a valid one")
        if name.lower() in ("content-length", "transfer-encoding"):
            raise ConfigError(f"the header {name} follows from the request; leave it out")
    return {name.lower(): _checked(f"the header {name}", headers[name]) for name in headers}


def _hide(text: str, secrets: Iterable[str]) -> str:
    hidden = bytearray(len(text))
    for secret in secrets:
        size = max(min(len(secret), _PIECE), _SHORTEST_SECRET)
        pieces = {secret[at : at + size] for at in range(len(secret) - size + 1)}
        for at in range(len(text)):
            if text[at : at + size] in pieces:
                hidden[at : at + size] = b"\1" * size
    runs = re.finditer(b"\0+|\1+", hidden)
    return "".join("[hidden]" if run[0][0] else text[run.start() : run.end()] for run in runs)

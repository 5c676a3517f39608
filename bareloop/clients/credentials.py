"""Where a client's requests go, which credentials they carry, and keeping those out of errors.

The address and the key are decided together: a key from a provider's environment variable is sent
only to an address that is known to be that provider's, or that the environment names too.
"""

import base64
import inspect
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping

import httpx

from bareloop.clients.environment import is_loopback, is_reachable
from bareloop.clients.presets import PRESETS
from bareloop.errors import ApiError, ConfigError, advised

ApiKey = str | Callable[[], str | Awaitable[str]]

_BEARER_VARIABLES = ("ANTHROPIC_AUTH_TOKEN",)
_SECRET_NAME = r"auth|key|token|secret|password|credential|cookie|sig|^code$"
# Anything shorter is a placeholder, and hiding it would only garble the message.
_SHORTEST_SECRET = 6
# An echo may be cut or escaped, so a run of this many characters is hidden too.
_PIECE = 12
# What fills in a preset's `url_template`: the variables that the clouds' own SDKs read.
_PARTS = {
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "project": ("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID"),
    "location": ("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION"),
    "resource": ("ANTHROPIC_FOUNDRY_RESOURCE",),
}
# Any look-alike server may be behind these names, so they do not say whose key it wants.
_PROTOCOL_NAMES = ("openai-chat", "openai-responses")


class Credentials:
    """A client's address, key and headers. They are checked once, when the client opens."""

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
        url = _address_of(provider, base_url)
        self.url = url.copy_with(username=None, password=None, fragment=None)
        self._headers = _checked_headers({} if headers is None else headers)
        if url.userinfo:
            self._headers.setdefault("authorization", _basic(url.username, url.password))
        as_sent = [field.partition("=")[::2] for field in url.query.decode().split("&")]
        named = (*self._headers.items(), *url.params.multi_items(), *as_sent)
        self._secrets = [url.password or url.username]
        self._secrets += [value for name, value in named if re.search(_SECRET_NAME, name, re.I)]

        source = "api_key"
        if api_key is None and (base_url is None or _may_get_key(provider, self.url)):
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
        has_own_address = base_url is not None or _gateway_of(provider)
        if preset.key_required and not (has_own_address or self._key or has_auth):
            variables = " or ".join(preset.key_variables)
            if variables:
                error = ConfigError(f"{provider} needs a key: set {variables}")
                raise advised(error, "api_key", "pass api_key", "{}, or {}")
            error = ConfigError(f"{provider} needs an OAuth token")
            raise advised(error, "api_key", "pass api_key, a function that returns one", "{}: {}")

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

    def scrub(self, error: ApiError, key: str, proxy: httpx.Proxy | None) -> None:
        """Hide every credential in an error, since a server may echo what it was sent."""
        values = [key, *self._secrets]
        if proxy and proxy.auth:
            values += proxy.auth[1], _basic(*proxy.auth)
        words = " ".join(values).split()
        secrets = [word for word in words if word.lower() not in ("bearer", "basic")]
        error.args = (_hide(str(error), secrets),)
        error.code = error.code and _hide(error.code, secrets)
        error.request_id = error.request_id and _hide(error.request_id, secrets)
        # The exceptions behind it quote the server freely, and the message has their gist.
        error.__cause__ = error.__context__ = None


def _basic(user: str, password: str) -> str:
    return f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"


def _address_of(provider: str, base_url: str | None) -> httpx.URL:
    preset = PRESETS[provider]
    if base_url is not None:
        return _parse_url("base_url", base_url)
    if gateway := _gateway_of(provider):
        return _parse_url(str(preset.url_variable), gateway)
    if preset.base_url:
        return httpx.URL(preset.base_url)
    if not preset.url_template:
        error = ConfigError(f"{provider} has an address for each account")
        raise advised(error, "base_url", "give it as base_url", "{}: {}")
    parts = {name: _part(provider, name) for name in _PARTS if f"{{{name}}}" in preset.url_template}
    url = preset.url_template.format(**parts, vertex_host=_vertex_host(parts.get("location")))
    return _parse_url(f"the address of {provider}", url)


def _gateway_of(provider: str) -> str:
    """The address that the environment puts in place of the provider's, if any."""
    variable = PRESETS[provider].url_variable
    return os.environ.get(variable, "").strip() if variable else ""


def _part(provider: str, name: str) -> str:
    variables = _PARTS[name]
    if PRESETS[provider].wire == "anthropic" and name in ("project", "location"):
        variables = variables[::-1]  # Claude may be in another place than Gemini.
    for variable in variables:
        if value := os.environ.get(variable, "").strip():
            # All but a project go into the host's name, and so decide who gets the key.
            if not re.fullmatch(r"[\w.:-]+" if name == "project" else r"[\w-]+", value, re.ASCII):
                raise ConfigError(
                    f"{variable} must be the bare name of a {name}, not a URL or path"
                )
            return value
    if name == "location":
        return "global"
    error = ConfigError(f"{provider} needs a {name}: set {variables[0]}")
    raise advised(error, "base_url", "pass base_url", "{}, or {}")


def _vertex_host(location: str | None) -> str:
    if location in ("us", "eu"):
        return f"aiplatform.{location}.rep.googleapis.com"
    return f"{location}-aiplatform.googleapis.com".removeprefix("global-")


def _parse_url(source: str, text: object) -> httpx.URL:
    try:
        url = httpx.URL(str(text).strip())
    except (httpx.InvalidURL, ValueError):
        url = None
    if url is None or url.scheme not in ("http", "https") or not is_reachable(url):
        shown = re.sub(r"(?s)(?:(?<=//)|^(?!.*//)).*@|(?<=\?).*", "...", str(text)[:2000])
        raise ConfigError(
            f"{source} must be an http or https URL such as 'http://localhost:8080/v1', "
            f"not {shown[:200]!r}"
        )
    return url


def is_providers_host(provider: str, url: httpx.URL) -> bool:
    """Whether this is the provider's own host, or a regional one under it."""
    home = httpx.URL(PRESETS[provider].base_url or "").host
    return url.scheme == "https" and f".{url.host}".endswith(f".{home}")


def _may_get_key(provider: str, url: httpx.URL) -> bool:
    """Whether the key in the provider's environment variable may go to a `base_url`."""
    if str(url).rstrip("/") == _gateway_of(provider).rstrip("/"):
        return True
    home = httpx.URL(PRESETS[provider].base_url or "").host
    if not home or is_loopback(home):
        # It has no address of its own, so any will do but another provider's.
        taken = (httpx.URL(each.base_url or "").host for each in PRESETS.values())
        return is_loopback(url.host) or url.host not in taken
    if is_loopback(url.host):
        return provider not in _PROTOCOL_NAMES
    return is_providers_host(provider, url)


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

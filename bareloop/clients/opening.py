"""From "provider:model" to a client."""

from __future__ import annotations

import importlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Protocol

from bareloop.clients.limits import ReplyLimits
from bareloop.clients.presets import PRESETS
from bareloop.errors import ConfigError
from bareloop.protocols import ApiClient
from bareloop.support import require_trio

if TYPE_CHECKING:
    import ssl

    import httpx

__all__ = ["open_client"]


class ModelClient(ApiClient, Protocol):
    @property
    def provider(self) -> str: ...

    @property
    def model(self) -> str: ...


@asynccontextmanager
async def open_client(
    model: str,
    *,
    base_url: str | None = None,
    api_key: str | Callable[[], str | Awaitable[str]] | None = None,
    headers: Mapping[str, str] | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    reasoning: str | int | bool | None = None,
    cache: bool = True,
    extra_body: Mapping[str, Any] | None = None,
    http_client: httpx.AsyncClient | None = None,
    verify: ssl.SSLContext | str | os.PathLike[str] | None = None,
    limits: ReplyLimits | None = None,
) -> AsyncIterator[ModelClient]:
    """Open a client for "provider:model". It serves any number of loops at once.

    `api_key` defaults to the provider's environment variable; a function is called for each
    request. `http_client` is used with its own settings, and left open. `verify` names the CAs
    to trust. `extra_body` is laid over each request.
    """
    require_trio()
    provider, name = _split(model)
    if provider == "local":
        _refuse(
            "a local: model runs in this program",
            base_url=base_url,
            api_key=api_key,
            headers=headers,
            reasoning=reasoning,
            extra_body=extra_body,
            http_client=http_client,
            verify=verify,
            limits=limits,
        )
        open_local = importlib.import_module("bareloop.integrations.local").open_local
        async with open_local(name, max_tokens=max_tokens, temperature=temperature) as client:
            yield client
        return

    # httpx takes longer to import than the whole of bareloop.
    import ssl

    import httpx

    from bareloop.clients.connections import open_connections
    from bareloop.clients.credentials import Credentials
    from bareloop.clients.http import HttpClient
    from bareloop.clients.wires import Settings, make_wire

    if not isinstance(limits, ReplyLimits | None):
        raise ConfigError(f"limits must be a ReplyLimits, not a {type(limits).__name__}")
    if not isinstance(verify, ssl.SSLContext | str | os.PathLike | None):
        raise ConfigError(f"verify must be an ssl.SSLContext or the path of CAs, not {verify!r}")
    if http_client is not None:
        if not isinstance(http_client, httpx.AsyncClient) or http_client.is_closed:
            raise ConfigError(f"http_client must be an open httpx.AsyncClient, not {http_client!r}")
        _refuse("an http_client has its own certificates", verify=verify)

    has_auth = http_client is not None and http_client.auth is not None
    credentials = Credentials(provider, base_url, api_key, headers, has_auth=has_auth)
    settings = Settings(
        max_tokens=max_tokens,
        temperature=temperature,
        reasoning=reasoning,
        extra_body=extra_body,
        cache=cache,
    )
    wire = make_wire(provider, PRESETS[provider], name, settings, base_url=str(credentials.url))
    async with open_connections(credentials.url, verify, http_client) as connections:
        yield HttpClient(provider, wire, credentials, connections, limits or ReplyLimits())


def _split(model: str) -> tuple[str, str]:
    if not (isinstance(model, str) and model.isprintable()):
        raise ConfigError(f"a model is named by one line of text, 'provider:model', not {model!r}")
    provider, colon, name = (part.strip() for part in model.partition(":"))
    if provider == "local":
        return provider, name or "default"
    if provider in PRESETS:
        if not name:
            raise ConfigError(f"{model!r} names no model; write it as '{provider}:MODEL'")
        return provider, name

    import difflib

    known = sorted([*PRESETS, "local"])
    problem = f"unknown provider {provider!r}" if colon else f"{model!r} is not 'provider:model'"
    near = " or ".join(map(repr, difflib.get_close_matches(provider.lower(), known, n=2)))
    raise ConfigError(
        f"{problem}{f' (did you mean {near}?)' if near else ''}; the providers are "
        f"{', '.join(known)}; for any other, use openai-chat with a base_url"
    )


def _refuse(reason: str, **options: object) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ConfigError(f"{reason}, so leave out {' and '.join(given)}")

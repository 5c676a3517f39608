"""From "provider:model" to a client."""

from __future__ import annotations

import importlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Protocol

from bareloop.clients.limits import ReplyLimits
from bareloop.clients.routes import split_model
from bareloop.errors import ConfigError
from bareloop.protocols import ApiClient
from bareloop.support import require_trio

if TYPE_CHECKING:
    import ssl

    import httpx
    import httpx2

    from bareloop.clients.models import ModelProfile
    from bareloop.conversation.messages import Message

__all__ = ["ModelClient", "open_client"]


class ModelClient(ApiClient, Protocol):
    """What `open_client` gives: an `ApiClient` for one model, with its settings."""

    @property
    def provider(self) -> str:
        """The provider's name, such as "anthropic"."""

    @property
    def model(self) -> str:
        """The model's name, without the provider's."""

    @property
    def context_window(self) -> int | None:
        """The model's window in tokens, or None if it is not known."""

    def check(self, message: Message, /) -> None:
        """Raise `ConfigError` if this prompt has a part that the model cannot be sent."""

    def using(self, model: str | None = None, **settings: Any) -> ModelClient:
        """A client with another model of this provider, or other settings. This one is unchanged.

        `settings` are `max_tokens`, `temperature`, `reasoning`, `cache`, `extra_body` and
        `profile`; each replaces the old value. Another model does not inherit `profile`. The new
        client shares this one's key and connections, and closes with it.
        """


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
    profile: ModelProfile | None = None,
    http_client: httpx.AsyncClient | httpx2.AsyncClient | None = None,
    verify: ssl.SSLContext | str | os.PathLike[str] | None = None,
    limits: ReplyLimits | None = None,
) -> AsyncIterator[ModelClient]:
    """Open a client for "provider:model". It serves any number of loops at once.

    `base_url` and `api_key` default to the provider's environment variables. A function as
    `api_key` is called for each request, and "" sends no key. `headers` go with each request, and
    replace ours of the same name, except that they add to `anthropic-beta`.

    `max_tokens` bounds each reply. `reasoning` is a level such as "low", a budget in tokens, or on
    or off. `cache` asks for prompt caching where that must be asked for. `extra_body` is laid over
    each request. `profile` corrects or adds to what is known about the model.

    `http_client` is used with its own settings, and left open. `verify` is the file, folder or
    context of the CAs to trust in place of the system's. `limits` bounds what a server may send.
    A bad argument is a `ConfigError`.
    """
    require_trio()
    provider, name = split_model(model)
    if provider == "local":
        _refuse(
            "a local: model runs in this program",
            base_url=base_url,
            api_key=api_key,
            headers=headers,
            reasoning=reasoning,
            extra_body=extra_body,
            profile=profile,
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

    from bareloop.clients.credentials import Credentials
    from bareloop.clients.http import HttpClient, open_transport
    from bareloop.clients.wires import ClientSettings

    if not isinstance(limits, ReplyLimits | None):
        raise ConfigError(f"limits must be a ReplyLimits, not a {type(limits).__name__}")
    if not isinstance(verify, ssl.SSLContext | str | os.PathLike | None):
        raise ConfigError(f"verify must be an ssl.SSLContext or the path of CAs, not {verify!r}")
    settings = ClientSettings(
        max_tokens=max_tokens,
        temperature=temperature,
        reasoning=reasoning,
        extra_body=extra_body,
        cache=cache,
        profile=profile,
    )
    has_auth = getattr(http_client, "auth", None) is not None
    credentials = Credentials(provider, base_url, api_key, headers, has_auth=has_auth)
    if http_client is not None:
        _refuse("an http_client has its own certificates", verify=verify)
    async with open_transport(credentials.url, http_client, verify) as transport:
        yield HttpClient(provider, name, settings, credentials, transport, limits or ReplyLimits())


def _refuse(reason: str, **options: object) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ConfigError(f"{reason}, so leave out {' and '.join(given)}")

"""Logins to hosted servers. The SDK runs OAuth, and this says where its tokens are kept.

They are in one private SQLite file, by the server's URL. The SDK takes a lock in that file and
reads the token again before it refreshes, so processes can share a token that works only once.
"""

import functools
from collections.abc import Awaitable, Callable
from pathlib import Path

import platformdirs
from mcp.client import oauth

from bareloop import ConfigError
from bareloop.integrations.mcp.config import ServerConfig


def _folder() -> Path:
    return platformdirs.user_data_path("bareloop", appauthor=False) / "mcp-logins"


def _auth(config: ServerConfig, handler: oauth.AuthorizationHandler | None) -> oauth.UserAuth:
    given, client = config.oauth, None
    try:
        if "clientid" in given and "issuer" in given:
            client = oauth.RegisteredClient(
                issuer=given["issuer"],
                client_id=given["clientid"],
                client_secret=given.get("clientsecret"),
            )
        settings = oauth.ServerSettings(
            client=client,
            scopes=given["scopes"].split() if "scopes" in given else None,
            redirect_uri=given.get("redirecturi"),
            allow_fixed_redirect_uri=client is not None,
        )
        app = oauth.OAuthApp(
            "bareloop",
            store=oauth.FileOAuthStore(_folder(), encryption_key=None),
            authorization_handler=handler,
            server_settings={config.url: settings},
        )
        return app.auth(config.url, user_id="local")
    except ValueError as error:
        raise ConfigError(config.scrub(f"cannot log in to {config.label}: {error}")) from None


async def stored_login(config: ServerConfig) -> oauth.UserAuth | None:
    """What adds and refreshes the token, if the user has logged in. It never opens a browser."""
    if not (config.can_log_in and _folder().exists()):
        return None
    auth = _auth(config, None)
    return auth if await auth.get_tokens() else None


async def log_in(config: ServerConfig, show_url: Callable[[str], Awaitable[object]] | None) -> None:
    _folder().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handler = functools.partial(oauth.authorize_in_browser, open_url=show_url)
    try:
        await _auth(config, handler).authorize()
    except oauth.PreRegistrationRequiredError as error:
        raise ConfigError(
            f"{config.label} takes only clients that are registered with {error.issuer}. Register "
            "one, and give its 'issuer', 'clientId', 'clientSecret' and 'redirectUri' under 'oauth'"
        ) from None
    except oauth.OAuthError as error:
        raise config.error(f"the login to {config.label} failed: {error}") from None


async def log_out(config: ServerConfig) -> bool:
    try:
        if auth := await stored_login(config):
            await auth.delete_tokens()
    except oauth.OAuthError as error:
        raise config.error(f"the logout from {config.label} failed: {error}") from None
    return auth is not None

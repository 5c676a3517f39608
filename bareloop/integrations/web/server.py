"""Serving the app on trio, under hypercorn."""

import logging
import socket
from typing import Any

import trio

from bareloop import ConfigError, Runner
from bareloop.adapters import open_plain_nursery, require_extra
from bareloop.integrations.web.app import create_app
from bareloop.integrations.web.guard import is_loopback

_BACKLOG = 2048
_DEAF_FOR_MS = 30_000


async def serve(
    runner: Runner,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    task_status: trio.TaskStatus[str] = trio.TASK_STATUS_IGNORED,
    **options: Any,
) -> None:
    """Serve `create_app(runner, **options)` until this is cancelled.

    A `host` that is not loopback needs a `token` or `authorize`. Port 0 takes any free one.
    `await nursery.start(serve, runner)` gives the page's address once it listens.
    """
    require_extra("web", "hypercorn")
    from hypercorn import Config
    from hypercorn.trio import serve as run

    app = create_app(runner, **options)
    if not (is_loopback(host) or options.get("token") or options.get("authorize")):
        raise ConfigError(
            f"on {host!r}, other machines could use this agent; give a token or authorize"
        )
    with _listen(host, port) as listener:
        port = listener.getsockname()[1]
        config = Config()
        config.bind, config.backlog = [f"fd://{listener.detach()}"], _BACKLOG
    config.errorlog = logging.getLogger("bareloop.web.server")
    config.include_server_header = False
    async with open_plain_nursery() as nursery:
        await nursery.start(run, app, config)
        task_status.started(f"http://{f'[{host}]' if ':' in host else host}:{port}/")


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError, TypeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        cause = cause.partition(" (while")[0]
        raise ConfigError(f"cannot listen on {host} port {port}: {cause}; use another") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Hypercorn's writes cannot be cancelled.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _DEAF_FOR_MS)
    return listener

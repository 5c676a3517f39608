"""Reaching Temporal, whose SDK is asyncio only."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import ParamSpec, TypeVar

import trio
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode

from bareloop import ConfigError, SessionError, SessionErrorKind
from bareloop.adapters import open_plain_nursery
from bareloop.integrations.bridge import on_asyncio
from bareloop.integrations.bridge.asyncio_calls import caller_loop

T = TypeVar("T")
P = ParamSpec("P")

DEFAULT_TASK_QUEUE = "bareloop"
_CONNECT_TIMEOUT = 15


async def connect(address: str | None, namespace: str | None) -> Client:
    """On asyncio. What is not given, TLS and a key included, comes from `TEMPORAL_*` variables."""
    for name, value in (("address", address), ("namespace", namespace)):
        if not isinstance(value, str | None):
            raise ConfigError(f"{name} is a string, not a {type(value).__name__}")
    try:
        config = ClientConfig.load_client_connect_config(disable_file=True)
    except (RuntimeError, OSError) as error:
        raise ConfigError(f"a TEMPORAL_* variable is invalid: {error}") from None
    config["target_host"] = where = address or config.get("target_host", "127.0.0.1:7233")
    config["namespace"] = namespace = namespace or config.get("namespace", "default")
    if "@" in where or "/" in where:  # Not quoted, since it may hold a password.
        raise ConfigError("Temporal's address is HOST:PORT; a key goes in TEMPORAL_API_KEY")
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            client = await Client.connect(**config)
    except ValueError as error:
        raise ConfigError(f"Temporal's address is HOST:PORT, not {where!r}: {error}") from None
    except (RuntimeError, TimeoutError) as error:
        raise SessionError(
            f"cannot reach Temporal at {where}; check the address, or start one with "
            f"`temporal server start-dev` ({str(error) or 'no answer'})",
            kind=SessionErrorKind.PROCESS,
        ) from None
    try:  # Any call checks the namespace, and this one needs no special rights.
        await client.get_workflow_handle("bareloop").describe()
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise refusal(error) from None
        if any(
            each.type_url.endswith("NamespaceNotFoundFailure") for each in error.grpc_status.details
        ):
            message = f"Temporal at {where} has no namespace {namespace!r}; create it first"
            raise ConfigError(message) from None
    return client


def refusal(error: RPCError) -> SessionError:
    message = f"a call to Temporal failed ({error.status.name}: {error}); check it, and try again"
    return SessionError(message, kind=SessionErrorKind.PROCESS)


class SdkThread:
    """An event loop for the SDK, in a program that may have none."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.closing = False

    async def call(
        self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        self._check_open()
        token = caller_loop.set(self.loop)
        try:
            return await on_asyncio(function)(*args, **kwargs)
        except RuntimeError:
            self._check_open()
            raise
        finally:
            caller_loop.reset(token)

    def _check_open(self) -> None:
        if self.closing:
            raise ConfigError("this Temporal client was closed when its `async with` block ended")

    def serve(self, stop: asyncio.Event) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(stop.wait())


@asynccontextmanager
async def open_sdk_thread() -> AsyncIterator[SdkThread]:
    thread, stop = SdkThread(), asyncio.Event()

    async def host() -> None:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(
                thread.serve, stop, thread_name="bareloop temporal", limiter=trio.CapacityLimiter(1)
            )

    async with open_plain_nursery() as nursery:
        nursery.start_soon(host)
        try:
            yield thread
        finally:
            thread.closing = True
            thread.loop.call_soon_threadsafe(stop.set)

"""Reaching Temporal, whose SDK is asyncio only."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import trio
from temporalio.client import Client
from temporalio.converter import (
    BinaryNullPayloadConverter,
    CompositePayloadConverter,
    DataConverter,
    JSONPlainPayloadConverter,
)
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode

from bareloop.errors import ConfigError, SessionError
from bareloop.integrations.bridge import on_asyncio
from bareloop.integrations.bridge.asyncio_calls import caller_loop
from bareloop.support import open_plain_nursery

_CONNECT_TIMEOUT = 15


class _OrderedEncoder(json.JSONEncoder):
    """Temporal asks for sorted keys, but a model fills in a schema's fields in their order."""

    def encode(self, value: Any) -> str:
        self.sort_keys = False
        return super().encode(value)


class _OrderedConverter(CompositePayloadConverter):
    def __init__(self) -> None:
        super().__init__(
            BinaryNullPayloadConverter(), JSONPlainPayloadConverter(encoder=_OrderedEncoder)
        )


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
    converter = DataConverter(payload_converter_class=_OrderedConverter)
    if "@" in where or "/" in where:  # Not quoted, since it may hold a password.
        raise ConfigError("Temporal's address is HOST:PORT; a key goes in TEMPORAL_API_KEY")
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            client = await Client.connect(**config, data_converter=converter)
    except ValueError as error:
        raise ConfigError(f"Temporal's address is HOST:PORT, not {where!r}: {error}") from None
    except (RuntimeError, TimeoutError) as error:
        raise SessionError(
            f"cannot reach Temporal at {where}; check the address, or start one with "
            f"`temporal server start-dev` ({str(error) or 'no answer'})",
            kind="process",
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
    return SessionError(message, kind="process")


@asynccontextmanager
async def open_sdk_thread() -> AsyncIterator[Callable[..., Awaitable[Any]]]:
    """An event loop for the SDK, in a program that may have none. Gives a way to call into it."""
    loop, stop, is_closed = asyncio.new_event_loop(), asyncio.Event(), False

    async def call(function: Callable[..., Awaitable[Any]], *args: object) -> Any:
        token = caller_loop.set(loop)
        try:
            if not is_closed:
                return await on_asyncio(function)(*args)
        except RuntimeError:
            if not is_closed:
                raise
        finally:
            caller_loop.reset(token)
        raise ConfigError("this Temporal client was closed when its `async with` block ended")

    def serve() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(stop.wait())

    async def host() -> None:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(
                serve, thread_name="bareloop temporal", limiter=trio.CapacityLimiter(1)
            )

    async with open_plain_nursery() as nursery:
        nursery.start_soon(host)
        try:
            yield call
        finally:
            is_closed = True
            loop.call_soon_threadsafe(stop.set)

import gc
import itertools
import os
import random
import socket
import tracemalloc
from collections import Counter

import httpx
import pytest
import trio
import trio.testing

from bareloop import BareLoop, ConfigError, TurnCancelled, open_client, tool
from bareloop.testing import Call, Raw, Reset, Say, Stall, open_fault_server
from tests.clients.support import (
    answer,
    answer_all,
    ask,
    client_tls,
    event,
    failure,
    hang_up_of,
    open_tcp_server,
    read_request,
    reset,
    server_tls,
    still_open,
    stream,
    until,
)
from tests.outside import kept_port

both_schemes = pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])


@pytest.mark.parametrize("wire", ["openai-chat", "openai-responses", "anthropic", "gemini"])
async def test_one_connection_serves_turn_after_turn(wire, mock_clock):
    async with open_fault_server(default="Hello") as server:
        async with server.client(wire) as client:
            for streamed in (True, False) * 3:
                assert await ask(client, stream=streamed) == "Hello"
        assert server.connections_made == 1
        await server.wait_until_closed()


@pytest.mark.parametrize("then", [Stall(), Reset()])
async def test_a_failed_drain_never_fails_the_reply(then, sockets, collected):
    async with open_fault_server(Raw(stream(), then=then)) as server, server.client() as client:
        assert await ask(client) == "Hello"
        assert len(sockets) == 1
        await server.wait_until_closed()


async def test_there_is_no_cap_on_connections():
    async with (
        open_fault_server(default=Say("a", then=Stall())) as server,
        server.client() as client,
        trio.open_nursery() as nursery,
    ):
        for _ in range(150):
            nursery.start_soon(ask, client)
        await server.wait_until_stalled(150)
        assert server.open_connections == 150
        nursery.cancel_scope.cancel()


@both_schemes
@pytest.mark.parametrize("how", ["idle", "close", "reset"])
async def test_a_kept_connection_that_the_server_closed_fails_no_turn(tls, how, mock_clock):
    async def first(peer):
        await answer(peer)
        if how != "idle":
            await read_request(peer)
        if how == "reset":
            reset(peer)
        else:
            await peer.aclose()

    async with (
        open_tcp_server(first, answer_all, tls=tls) as server,
        server.client(verify=client_tls()) as client,
    ):
        await ask(client)
        if how == "idle":
            await until(lambda: not server.open)
        assert await ask(client) == "Hello"
        assert server.made == 2


@both_schemes
@pytest.mark.parametrize("begun", [b"HTTP/1.1 2", b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n"])
async def test_a_request_that_had_begun_to_be_answered_is_not_sent_again(tls, begun, mock_clock):
    async def first(peer):
        await answer(peer)
        await read_request(peer)
        await peer.send_all(begun)

    async with (
        open_tcp_server(first, answer_all, tls=tls) as server,
        server.client(verify=client_tls()) as client,
    ):
        await ask(client)
        assert (await failure(client)).retryable
        assert server.made == 1


async def test_a_request_that_a_fresh_connection_failed_on_is_not_sent_again(mock_clock):
    async with (
        open_fault_server(Reset(), "Hello", Reset(), Reset(), default="never") as server,
        server.client() as client,
    ):
        assert (await failure(client)).kind == "network"
        assert len(server.requests) == 1
        await ask(client)
        assert (await failure(client)).kind == "network"
        assert len(server.requests) == 4


async def test_a_request_that_the_server_worked_on_is_not_sent_again(mock_clock):
    def late(request):
        mock_clock.jump(11)
        return Reset()

    async with open_fault_server("Hello", late, "never") as server, server.client() as client:
        await ask(client)
        assert (await failure(client)).kind == "network"
        assert (server.connections_made, len(server.requests)) == (1, 2)


async def test_an_idle_connection_expires(mock_clock, sockets):
    async with open_fault_server(default="Hello") as server, server.client() as client:
        for _ in range(3):
            await ask(client)
            mock_clock.jump(59)
            await trio.testing.wait_all_tasks_blocked()
        assert len(still_open(sockets)) == server.connections_made == 1
        mock_clock.jump(2)
        await server.wait_until_closed()
        assert await ask(client) == "Hello"


async def test_tcp_keep_alive_is_on(sockets, mock_clock):
    async with open_fault_server("Hello") as server, server.client() as client:
        await ask(client)
        assert sockets[0].getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        if hasattr(socket, "TCP_KEEPIDLE"):
            assert sockets[0].getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 30


@pytest.mark.parametrize("phase", ["handshake", "sending", "waiting", "streaming"])
async def test_a_cancel_closes_the_socket_at_once(phase, sockets, collected):
    reached = trio.Event()

    async def stall(peer):
        await (peer.receive_some(1) if phase in ("handshake", "sending") else read_request(peer))
        if phase == "streaming":
            await peer.send_all(b"HTTP/1.1 200 OK\r\n\r\n" + event("a"))
        reached.set()
        await trio.sleep_forever()

    async with open_tcp_server(stall) as server:
        url = server.url.replace("http", "https") if phase == "handshake" else server.url
        async with server.client(base_url=url, verify=client_tls()) as client:
            loop = BareLoop(client)
            async with loop.turn_stream("x" * (20_000_000 if phase == "sending" else 1)) as events:
                await reached.wait()
                await trio.testing.wait_all_tasks_blocked()
                assert still_open(sockets)
                await loop.interrupt()
                assert not still_open(sockets)
                with pytest.raises(TurnCancelled):
                    await events.collect()


async def test_leaving_with_chunks_unread_leaves_no_generator_behind(sockets, collected):
    async with (
        open_fault_server(Raw(event("a") * 5000, then=Stall()), split=100) as server,
        server.client() as client,
    ):
        async with BareLoop(client).turn_stream("Hi") as events:
            await until(events.snapshot)
            await trio.testing.wait_all_tasks_blocked()
        assert not still_open(sockets)
        gc.collect()


async def test_the_request_is_not_kept_while_the_reply_streams():
    async def stall(peer):
        await read_request(peer)
        await peer.send_all(b"HTTP/1.1 200 OK\r\n\r\n" + event("a"))
        await hang_up_of(peer)

    async with open_tcp_server(stall) as server, server.client() as client:
        loop = BareLoop(client, system="x" * 5_000_000)
        tracemalloc.start()
        try:
            async with loop.turn_stream("Hi") as events:
                await until(events.snapshot)
                held, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak > 5_000_000 > held


async def test_closing_the_client_ends_the_requests_in_flight(sockets):
    async def doomed(client):
        error = await failure(client)
        assert "client was closed" in str(error) and not error.retryable

    async with open_fault_server(Stall()) as server, trio.open_nursery() as nursery:
        async with server.client() as client:
            nursery.start_soon(doomed, client)
            await server.wait_until_stalled()
        assert not still_open(sockets)
        with pytest.raises(ConfigError, match="closed"):
            await ask(client)


async def test_an_error_in_the_block_arrives_as_itself():
    with pytest.raises(ZeroDivisionError):
        async with open_fault_server() as server, server.client():
            raise ZeroDivisionError


async def test_a_refused_connection_names_the_server_and_the_cause():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        async with open_client("anthropic:m", base_url=f"http://{address}") as client:
            error = await failure(client)
    assert (error.kind, error.retryable, error.phase) == ("network", True, "init")
    assert address in str(error) and "refused" in str(error)


@pytest.mark.parametrize("borrowed", [False, True])
async def test_a_name_is_looked_up_while_users_hold_every_thread(borrowed):
    limiter = trio.to_thread.current_default_thread_limiter()
    for _ in range(limiter.total_tokens):
        limiter.acquire_on_behalf_of_nowait(object())
    async with open_fault_server("Hello") as server, httpx.AsyncClient(verify=False) as http:
        url = server.base_url("openai-chat").replace("127.0.0.1", "localhost")
        async with server.client(base_url=url, http_client=http if borrowed else None) as client:
            assert await ask(client) == "Hello"


async def test_a_programs_own_resolver_is_used_and_each_of_its_addresses_is_tried():
    class Resolver(trio.abc.HostnameResolver):
        async def getaddrinfo(self, host, port, *args):
            ports = (refusing, port) if host == b"model.test" else ()
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", p)) for p in ports]

        getnameinfo = None

    trio.socket.set_custom_hostname_resolver(Resolver())
    with kept_port() as refusing:
        async with open_tcp_server(answer) as server:
            async with server.client(base_url=f"http://model.test:{server.port}") as client:
                assert await ask(client) == "Hello"
            async with server.client(base_url=f"http://other.test:{server.port}") as client:
                assert "could not connect to other.test" in str(await failure(client))


async def test_a_shielded_turn_goes_on_after_the_clients_block_is_cancelled():
    async with open_fault_server("Goodbye") as server:
        with trio.CancelScope() as scope:
            async with server.client() as client:
                scope.cancel()
                with trio.CancelScope(shield=True):
                    text = await ask(client)
    assert text == "Goodbye"


async def test_a_handshake_that_never_ends_times_out(mock_clock, sockets):
    async def stall(peer):
        await peer.receive_some()
        mock_clock.jump(31)
        await hang_up_of(peer)

    async with (
        open_tcp_server(stall) as server,
        server.client(base_url=server.url.replace("http", "https")) as client,
    ):
        assert "took too long" in str(await failure(client))
        assert not still_open(sockets)


@pytest.mark.timeout(900)
async def test_turns_over_tls_that_are_cancelled_at_random_leave_no_socket_open(sockets, collected):
    cancels = 5000 if os.environ.get("FULL_SWEEP") else 400

    @tool
    async def look(at: int) -> str:
        """Look."""
        await trio.lowlevel.checkpoint()
        return "seen"

    def reply(request):
        if request.messages[-1].role == "tool":
            return Say("All is well.")
        return Say("Let me look.", Call("look", {"at": 1}))

    endings, cancelled = Counter(), []

    async def turn(loop, done):
        try:
            endings[(await loop.turn("Hi")).stop_reason] += 1
        except TurnCancelled as stopped:
            endings[f"cancelled after {len(stopped.output.messages)}"] += 1
        done.cancel()

    async def user(client, rng):
        for number in itertools.count():
            if len(cancelled) >= cancels and endings["end_turn"]:
                return
            if number % 5 == 0:
                loop = BareLoop(client, tools=[look])
            async with trio.open_nursery() as nursery:
                with trio.CancelScope() as waiting:
                    nursery.start_soon(turn, loop, waiting)
                    # Scheduler ticks reach every phase, however slow the machine is.
                    for _ in range(int(rng.random() ** 4 * 110) + 2):
                        await trio.lowlevel.checkpoint()
                if not waiting.cancel_called:
                    cancelled.append(number)
                if rng.random() < 0.5:
                    loop.cancel()
                else:
                    nursery.cancel_scope.cancel()

    async with open_fault_server(default=reply, tls=server_tls()) as server:
        async with server.client(verify=client_tls()) as client:
            async with trio.open_nursery() as nursery:
                for seed in range(8):
                    nursery.start_soon(user, client, random.Random(seed))
            await server.wait_until_idle()
            assert len(still_open(sockets)) <= 8
            assert await ask(client, tools=[look]) == "All is well."
        assert not still_open(sockets)
        await server.wait_until_closed()
    assert not server.violations
    assert len(endings) >= 4, endings
    assert len(sockets) > cancels / 5 and len(server.requests) > cancels / 8

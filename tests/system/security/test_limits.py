"""The port's limits and protocols."""

import asyncio
import contextlib

import pytest
import uvloop
from aiohttp import web

import newsreel
from newsreel.broker.server import connection
from newsreel.client.journals import JournalClient
from newsreel.gateway.doors import Doorman
from newsreel.gateway.http.server import HttpServer
from newsreel.gateway.port import listener as port_module
from newsreel.gateway.port.listener import Port, bind
from newsreel.gateway.port.security import Security
from newsreel.model.errors import (
    InvalidInputError,
    LimitExceededError,
    UnauthenticatedError,
    UnavailableError,
)
from newsreel.server.broker import BrokerConfig, run_broker
from newsreel.testing import BrokerProcess, eventually
from newsreel.wire import messages as wire
from newsreel.wire.addresses import split_address
from newsreel.wire.auth.credentials import Credentials
from newsreel.wire.auth.tokens import MAX_TOKEN_BYTES, Capability, Keys, new_key
from newsreel.wire.frames import PREAMBLE
from newsreel.wire.link import Bearer, Link
from tests.support.journals import make_journal

MIB = 1 << 20
HTTP2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class Naming(asyncio.Protocol):
    """Answers a line with its own name and all that it was given."""

    def __init__(self, name):
        self._seen = name

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._seen += data
        if self._seen.endswith(b"$"):
            self._transport.write(self._seen)


@contextlib.asynccontextmanager
async def serving(secrets, tls, **protocols):
    security = Security(cert_file=secrets.cert_file, key_file=secrets.key_file)
    listener = bind("127.0.0.1", 0)
    address = listener.getsockname()
    port = Port(**protocols, tls=security.tls if tls else None)
    await port.open(listener)
    context = secrets.credentials().ssl_context() if tls else None
    writers = []

    async def connect():
        reader, writer = await asyncio.open_connection(*address, ssl=context)
        writers.append(writer)
        return reader, writer

    try:
        yield port, connect
    finally:
        for writer in writers:
            writer.transport.abort()
        await eventually(lambda: not port.connections)
        port.close()


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("tls", [False, True])
def test_the_port_tells_protocols_apart_however_their_bytes_are_cut(secrets, run, tls):
    async def main():
        protocols = {n: lambda n=n: Naming(n.encode()) for n in ("http", "grpc", "native")}
        async with serving(secrets, tls, **protocols) as (_, connect):
            for name, start in [(b"grpc", HTTP2), (b"http", b"PRI / "), (b"native", PREAMBLE)]:
                for cut in range(1, min(len(start), 16)):
                    reader, writer = await connect()
                    writer.write(start[:cut])
                    await asyncio.sleep(0.001)
                    writer.write(start[cut:] + b"$")
                    assert await reader.readuntil(b"$") == name + start + b"$"

    run(main())


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("tls", [False, True])
def test_only_an_admitted_request_keeps_a_connection_open(secrets, monkeypatch, run, tls):
    async def main():
        doorman = Doorman(Security(), loopback=True)
        admitted, release = asyncio.Event(), asyncio.Event()

        async def slow(request):
            async with doorman.admit(None, Capability.READ):
                admitted.set()
                await release.wait()
                return web.Response(text="at last")

        http = HttpServer(doorman, fallback=slow)
        async with serving(secrets, tls, http=http.protocol_factory) as (_, connect):
            # A stalled machine may take longer than the limit to admit it.
            while not admitted.is_set():
                busy, writer = await connect()
                writer.write(b"GET /slow HTTP/1.1\r\nHost: localhost\r\n\r\n")
                await eventually(lambda busy=busy: admitted.is_set() or busy.at_eof())
            monkeypatch.setattr(port_module, "GREETING_SECONDS", 0.3)
            idlers = []
            for start in (b"", b"PRI * HT", b"GET /never/finished HTTP/1.1\r\nHost: lo"):
                with contextlib.suppress(ConnectionError):
                    reader, writer = await connect()
                    writer.write(start)
                    idlers.append(reader)
            for reader in idlers:
                with contextlib.suppress(ConnectionError):
                    assert await reader.read() == b""
            release.set()
            assert (await busy.read()).endswith(b"at last")
        await http.close()

    monkeypatch.setattr(port_module, "IDLE_SECONDS", 0.3)
    run(asyncio.wait_for(main(), 60))


async def test_a_stranger_is_not_heard_out(client_with):
    specs = [
        newsreel.JournalSpec(f"{'n' * 200}/{n}") for n in range(connection.STRANGER_BYTES // 50)
    ]
    with pytest.raises(UnauthenticatedError, match="needs a token"):
        await client_with("").apply(*specs)


async def test_a_full_broker_refuses_at_once_and_recovers(tmp_path):
    limits = ["--max-connections=4", "--max-append=3MiB", "--max-staged=6MiB"]
    with BrokerProcess(tmp_path / "data", args=limits) as broker:
        async with JournalClient(broker.url) as client:
            name = await make_journal(client)
            with pytest.raises(LimitExceededError, match="at most 3"):
                await client.append(name, bytes(3 * MIB + 1))

            links = []
            with pytest.raises(UnavailableError, match="--max-connections"):  # noqa: PT012
                while True:
                    links.append(await Link.connect(broker.url))
                    await links[-1].call(wire.ListBrokers(0), object)
            assert 1 <= len(links) <= 4
            reader, writer = await asyncio.open_connection(*split_address(broker.url))
            writer.write(b"GET /aaaa HTTP/1.1\r\n\r\n")
            assert (await reader.read()).startswith(b"HTTP/1.1 503")
            writer.close()

            for stage in (1, 1, 1, 2, 2, 2):
                await links[0].call(wire.Stage(0, stage, bytes(MIB)), type(None))
            with pytest.raises(UnavailableError, match="--max-staged"):
                await links[0].call(wire.Stage(0, 3, b"x"), type(None))
            waiting = client.submit(name, bytes(3 * MIB))
            for link in links:
                link.close()
            assert (await waiting).end == 3 * MIB


async def test_a_native_connection_that_is_of_no_use_is_closed(tmp_path, secrets, monkeypatch):
    ready, stop = asyncio.Future(), asyncio.Event()
    config = BrokerConfig(
        data=tmp_path, listen="127.0.0.1:0", security=Security(auth_keys=secrets.key)
    )
    node = asyncio.create_task(run_broker(config, stop, ready.set_result))
    url, bearer = await ready, Bearer(secrets.credentials())
    stranger, known = await Link.connect(url), await Link.connect(url, bearer)
    monkeypatch.setattr(connection, "STRANGER_SECONDS", 0)
    await eventually(lambda: stranger.error)
    assert await known.call(wire.ListBrokers(0), object)
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0)
    await eventually(lambda: known.error)
    stop.set()
    await node


async def test_beyond_loopback_a_server_needs_keys(secrets):
    with pytest.raises(InvalidInputError, match="--auth-keys-file"):
        Security().check_listen(":8080", loopback=False)
    with pytest.raises(InvalidInputError, match="holds no key"):
        Security(auth_keys="", insecure=True).check_listen(":8080", loopback=False)
    Security(auth_keys=secrets.key).check_listen(":8080", loopback=False)
    Security(insecure=True).check_listen(":8080", loopback=False)


@pytest.mark.parametrize("size", [MAX_TOKEN_BYTES + 1, 9 * MIB])
async def test_a_token_that_is_too_long_is_told_so(newsreel_broker, size):
    token = "x.y.".ljust(size, "z")
    with pytest.raises(UnauthenticatedError, match="at most 8000 bytes"):
        Keys(new_key()).verify(token)
    async with JournalClient(newsreel_broker.url, credentials=Credentials(token=token)) as client:
        with pytest.raises(UnauthenticatedError, match="at most 8000 bytes"):
            await client.brokers()

"""What no stock gRPC client shows: odd requests, a shut window, and a client that hangs."""

import asyncio
import contextlib
import socket

import h2.connection
import h2.events
import pytest

from newsreel.gateway.gazette.messages import protocol
from newsreel.gateway.gazette.transport import http2
from newsreel.gateway.gazette.transport.calls import Service
from newsreel.gateway.gazette.transport.over_grpc import GrpcTransport

HEADERS = {":method": "POST", ":scheme": "http", ":path": "/protocol.Journal/Read"}
HEADERS |= {":authority": "localhost", "content-type": "application/grpc", "te": "trailers"}
# More than the 65,535 bytes that a client's window starts with.
RESPONSE = protocol.ReadResponse(content=bytes(range(256)) * 1000)


async def read(call):
    request = await call.receive()
    if request.block:
        await asyncio.Event().wait()
    await call.send(RESPONSE)


def framed(message):
    return message.ByteSize().to_bytes(5) + message.SerializeToString()


class Peer:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self.h2 = h2.connection.H2Connection()
        self.h2.initiate_connection()

    async def call(self, body, changes=None):
        """All headers and trailers, and the data."""
        stream, headers, data = self.h2.get_next_available_stream_id(), {}, b""
        self.h2.send_headers(stream, (HEADERS | (changes or {})).items())
        self.h2.send_data(stream, body, end_stream=True)
        while b"grpc-status" not in headers:
            self.writer.write(self.h2.data_to_send())
            received = await self.reader.read(1 << 16)
            assert received, "the server closed the connection"
            for event in self.h2.receive_data(received):
                headers |= dict(getattr(event, "headers", ()))
                if isinstance(event, h2.events.DataReceived):
                    data += event.data
                    self.h2.acknowledge_received_data(event.flow_controlled_length, stream)
        return headers, data


@contextlib.asynccontextmanager
async def connected():
    descriptor = protocol.DESCRIPTOR.services_by_name["Journal"]
    server = GrpcTransport(Service(descriptor, dict.fromkeys(descriptor.methods_by_name, read)))
    near, far = socket.socketpair()
    await asyncio.get_running_loop().connect_accepted_socket(server.protocol, far)
    peer = Peer(*await asyncio.open_connection(sock=near))
    try:
        yield peer
    finally:
        await server.close()
        peer.writer.close()


@pytest.mark.parametrize(
    ("body", "changes", "status", "code"),
    [
        (bytes(5), {":method": "GET"}, b"405", b"2"),
        (bytes(5), {"content-type": "text/plain"}, b"415", b"2"),
        (bytes(5), {":path": "/protocol.Journal/Nothing"}, b"200", b"12"),
        (bytes(5), {"grpc-timeout": "soon"}, b"200", b"2"),
        (framed(protocol.ReadRequest(block=True)), {"grpc-timeout": "1m"}, b"200", b"4"),
        (bytes(3), {}, b"200", b"2"),
        ((9).to_bytes(5) + b"short", {}, b"200", b"2"),
    ],
)
async def test_an_odd_call_fails_alone(body, changes, status, code, caplog):
    async with connected() as peer:
        headers, data = await peer.call(body, changes)
        assert (headers[b":status"], headers[b"grpc-status"], data) == (status, code, b"")
        headers, data = await peer.call(bytes(5))
        assert (headers[b"grpc-status"], data) == (b"0", framed(RESPONSE))
    assert not caplog.records


async def test_a_client_keeps_its_place_only_while_it_answers_pings(monkeypatch):
    monkeypatch.setattr(http2, "PING_EVERY_SECONDS", 0.001)
    async with connected() as peer:
        pings = 0
        while pings < 3:
            peer.writer.write(peer.h2.data_to_send())
            received = await peer.reader.read(1 << 16)
            assert received
            happened = peer.h2.receive_data(received)
            pings += sum(isinstance(event, h2.events.PingReceived) for event in happened)
        monkeypatch.setattr(http2, "PING_TIMEOUT_SECONDS", 0.001)
        peer.writer.write(peer.h2.data_to_send())
        async with asyncio.timeout(15):
            await peer.reader.read()
        assert peer.reader.at_eof()

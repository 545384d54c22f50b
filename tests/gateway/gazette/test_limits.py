"""A call past a limit fails alone, with its cause, and the connection's other calls go on."""

import itertools
import random
import socket
import urllib.parse

import grpc
import h2.connection
import h2.events
import pytest

import newsreel
from newsreel.gateway.gazette.messages import protocol
from newsreel.gateway.gazette.transport.http2 import FrameCutter
from newsreel.model.selector import MAX_TERMS
from tests.gateway.gazette.stubs import named, status


def many(count, value=""):
    return {"labels": [{"name": f"l{n:05}", "value": value} for n in range(count)]}


def test_each_refusal_names_its_limit_and_spares_a_read_under_way(stub, client, name):
    client.apply(newsreel.JournalSpec(name))
    client.append(name, b"a")
    tail = stub.Read(journal=name, block=True)
    contents = (frame.content for frame in tail if frame.content)
    assert next(contents) == b"a"
    refusals = {
        "at most 20,000 values": lambda: list(stub.List(selector={"include": many(MAX_TERMS + 1)})),
        "would exceed 16384": lambda: stub.append(
            name, b"x", union_registers=many(3000, "v" * 999)
        ),
        "at most 65536": lambda: stub.append(name, b"x", subtract_registers=many(9000)),
        "at most 262144": lambda: stub.upsert({"name": f"{name}2", "labels": many(999, "v" * 999)}),
        "Use 4 to 512 bytes": lambda: list(stub.Read(journal="x" * 3_000_000)),
        "at most 4,194,304": lambda: stub.append(name, bytes(5 << 20)),
    }
    for cause, call in refusals.items():
        with pytest.raises(grpc.RpcError) as refused:
            call()
        assert cause in refused.value.details()
    assert status(stub.append(name, b"b")) == "OK"
    assert next(contents) == b"b"
    tail.cancel()


def test_frames_are_told_apart_however_their_bytes_arrive():
    for seed in range(50):
        rng = random.Random(seed)
        sizes = rng.choices([0, 1, 5, 300], k=20)
        frames = [bytes(24), *(size.to_bytes(3) + rng.randbytes(6 + size) for size in sizes)]
        data, cutter, pieces, at = b"".join(frames), FrameCutter(), [], 0
        assert FrameCutter().cut(data) == frames
        while at < len(data):
            pieces += cutter.cut(data[at : (at := at + rng.choice([1, 2, 10, 500]))])
        assert b"".join(pieces) == data
        ends = set(itertools.accumulate(map(len, pieces)))
        assert ends >= set(itertools.accumulate(map(len, frames)))


def test_a_client_may_begin_many_calls_before_it_hears_the_limit(newsreel_broker):
    address = urllib.parse.urlsplit(newsreel_broker.url)
    session = h2.connection.H2Connection()
    session.initiate_connection()
    headers = {":method": "POST", ":scheme": "http", ":path": "/protocol.Journal/List"}
    headers |= {":authority": address.netloc, "content-type": "application/grpc", "te": "trailers"}
    request = protocol.ListRequest(selector=named("no/such")).SerializeToString()
    waiting = set(range(1, 300, 2))
    for stream in sorted(waiting):
        session.send_headers(stream, headers.items())
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        connection.sendall(session.data_to_send())
        for stream in waiting:
            session.send_data(stream, len(request).to_bytes(5) + request, end_stream=True)
        while waiting:
            connection.sendall(session.data_to_send())
            data = connection.recv(1 << 16)
            assert data, "the broker closed the connection"
            for event in session.receive_data(data):
                if isinstance(event, h2.events.TrailersReceived):
                    assert dict(event.headers)[b"grpc-status"] == b"0"
                    waiting.remove(event.stream_id)

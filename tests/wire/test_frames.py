import asyncio
import contextlib
import random
import struct

import msgspec
import pytest

from newsreel.client.journals import JournalClient
from newsreel.model.errors import InvalidInputError, ProtocolError, UnavailableError
from newsreel.model.registers import make_conditions
from newsreel.testing import free_port
from newsreel.wire import messages as wire
from newsreel.wire.addresses import parse_addresses, split_address
from newsreel.wire.frames import MAGIC, PREAMBLE, FrameReader, FrameWriter, encode_frame
from tests.support.journals import make_journal, read_all

MESSAGES = [
    wire.Ping(),
    wire.Open(1, "fuzz/journal"),
    wire.Append(2, "fuzz/journal", 7, 1, 0, 0, b"x" * 300, make_conditions(0, "ab=c", {"de": "f"})),
    wire.Stage(3, 9, b"piece"),
    wire.Read(4, "fuzz/journal", 0, 99, False, 1000),
    wire.Credit(4, 10),
    wire.ListFragments(5, "fuzz/journal", 0),
    wire.Cancel(4),
]
STREAM = PREAMBLE + b"".join(encode_frame(message) for message in MESSAGES)


def reader(kind=wire.ToBroker):
    return FrameReader(msgspec.msgpack.Decoder(kind))


@pytest.mark.parametrize("longest", [1, 2, 7, 100, 10_000])
def test_messages_arrive_whole_however_the_stream_is_cut(longest):
    rng, frames, received, at = random.Random(longest), reader(), [], 0
    while at < len(STREAM):
        size = rng.randint(1, longest)
        received += frames.feed(STREAM[at : at + size])
        at += size
    assert received == MESSAGES


def altered(rng):
    stream = bytearray(STREAM)
    for _ in range(rng.randint(1, 4)):
        stream[rng.randrange(len(PREAMBLE), len(stream))] = rng.randrange(256)
    return bytes(stream)


def test_any_damage_gives_messages_or_a_protocol_error():
    rng, refused = random.Random(0), 0
    for _ in range(5000):
        try:
            assert len(reader().feed(altered(rng))) <= len(MESSAGES)
        except ProtocolError:
            refused += 1
    assert 0 < refused < 5000


async def exchange(url, data):
    from_broker, to_broker = await asyncio.open_connection(*split_address(url))
    to_broker.write(data)
    to_broker.write_eof()
    answer = b""
    with contextlib.suppress(ConnectionError):
        answer = await from_broker.read()
    to_broker.close()
    return answer


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PREAMBLE + struct.pack("<I", 1 << 30), "the limit is 8388608"),
        (PREAMBLE + struct.pack("<I", 3) + b"\xc1\xc1\xc1", "malformed frame"),
        (PREAMBLE + struct.pack("<I", 0), "malformed frame"),
        (MAGIC + struct.pack("<I", 2) + PREAMBLE[8:], "speaks version 2"),
    ],
)
async def test_a_broker_explains_a_bad_frame(newsreel_broker, data, message):
    [failure] = reader(wire.FromBroker).feed(await exchange(newsreel_broker.url, data))
    assert failure.error == "ProtocolError"
    assert message in failure.message


async def test_a_broker_keeps_serving_through_damaged_streams(newsreel_broker):
    logged = len(newsreel_broker.output())
    async with JournalClient(newsreel_broker.url) as client:
        name = await make_journal(client)
        rng = random.Random(1)
        for number in range(300):
            await exchange(newsreel_broker.url, altered(rng))
            await client.append(name, b"%3d" % number)
        assert await read_all(client, name) == b"".join(b"%3d" % n for n in range(300))
    assert "Traceback" not in newsreel_broker.output()[logged:]


@pytest.mark.parametrize(
    ("greeting", "message"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "does not speak newsreel's protocol"),
        (MAGIC + struct.pack("<I", 9) + PREAMBLE[8:], "Upgrade the older"),
    ],
)
async def test_a_client_explains_a_wrong_server(greeting, message):
    def greet(_, writer):
        writer.write(greeting)
        writer.close()

    server = await asyncio.start_server(greet, "127.0.0.1", 0)
    async with server, JournalClient(f"127.0.0.1:{server.sockets[0].getsockname()[1]}") as client:
        with pytest.raises(ProtocolError, match=message):
            await client.journals()


async def test_a_client_goes_past_dead_addresses(newsreel_broker):
    dead = f"127.0.0.1:{free_port()}"
    async with JournalClient(f"{dead}, {newsreel_broker.url}") as client:
        assert len(await client.brokers()) == 1
    async with JournalClient(dead, timeout=0.2) as client:
        with pytest.raises(UnavailableError, match=f"{dead} .Connection refused"):
            await client.brokers()


def test_addresses_have_one_spelling():
    assert parse_addresses("Host, http://host:8080/,[::1]:9") == [
        "http://host:8080",
        "http://[::1]:9",
    ]
    for wrong in ("", "host:port", "ftp://host", "http://host/path"):
        with pytest.raises(InvalidInputError, match="not a broker's address"):
            parse_addresses(wrong)


class Sink:
    def __init__(self):
        self.writes, self.closing = [], False

    def write(self, data):
        self.writes.append(bytes(data))

    def is_closing(self):
        return self.closing


async def test_a_turns_first_frame_leaves_at_once_and_the_rest_together():
    writer = FrameWriter(sink := Sink())
    for frame in (b"a", b"b", b"c"):
        writer.write(frame)
    assert sink.writes == [b"a"]
    await asyncio.sleep(0)
    writer.write(b"d")
    assert sink.writes == [b"a", b"bc", b"d"]
    writer.write(b"e")
    sink.closing = True
    await asyncio.sleep(0)
    assert sink.writes == [b"a", b"bc", b"d"]


async def test_frames_of_any_size_leave_in_order():
    rng, writer, sent = random.Random(0), FrameWriter(sink := Sink()), []
    for _ in range(1000):
        sent.append(rng.randbytes(rng.choice([1, 100, 30_000, 70_000])))
        writer.write(sent[-1])
        if rng.random() < 0.2:
            await asyncio.sleep(0)
    await asyncio.sleep(0)
    assert b"".join(sink.writes) == b"".join(sent)
    assert max(map(len, sink.writes)) == 70_000


@pytest.mark.parametrize("size", [0, 1, 64 << 10, (64 << 10) + 1, 1 << 20])
@pytest.mark.parametrize("kind", [bytes, bytearray])
async def test_data_makes_the_same_frame_and_is_copied_if_it_could_change(size, kind):
    writer, content = FrameWriter(sink := Sink()), kind(random.Random(size).randbytes(size))
    message, received = wire.Data(300, 1 << 40, memoryview(content)), []
    sink.write = received.append
    writer.write_data(message)
    assert b"".join(received) == encode_frame(message)
    assert len(received) == (3 if kind is bytes and size > 64 << 10 else 1)

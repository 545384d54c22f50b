"""A record over the limit is one bad record, to every reader, and is never held whole."""

import itertools
import random
import struct

import pytest

from newsreel.formats import undecoded
from newsreel.formats.arrow.codec import decode_chunks
from newsreel.formats.avro.rows import SYNC
from newsreel.formats.errors import BadRecordError
from newsreel.formats.framing import Framing, content_type_of, framing_class, framing_for
from newsreel.formats.protobuf.rows import MAGIC
from newsreel.formats.uuids import ACK_TXN, CONTINUE_TXN, Producer
from newsreel.messages.subscribe.arrow_blocks import ArrowBlocks
from newsreel.messages.subscribe.assembler import Assembler
from newsreel.messages.subscribe.blocks import MessageBlocks, Owed
from newsreel.model.values import Chunk
from tests.support.journals import append_unchecked

SCHEMA = {"id": "bigint", "text": "string"}
LIMIT, KEPT = 300, 100
# What could be mistaken for the end of a record, and what ends one.
NEAR_ENDS = {
    "jsonl": ([b'"', b"\\n", b"}"], b"\n"),
    "csv": ([b',"a\nb"', b',""', b',"""\n"', b',x"y', b",", b',"a"b"'], b"\n"),
    "protobuf": ([MAGIC[:3], MAGIC[1:], b"\n"], b""),
    "avro": ([SYNC[:10], SYNC[1:], b"\n"], SYNC),
}


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(undecoded, "MAX_FRAME_BYTES", LIMIT)
    monkeypatch.setattr(undecoded, "KEPT_BYTES", KEPT)


def cut(data, rng):
    edges = [0]
    while edges[-1] < len(data):
        edges.append(edges[-1] + rng.choice([1, 2, 7, 90]))
    return [Chunk(begin, data[begin:end]) for begin, end in itertools.pairwise(edges)]


def assemble(blocks, chunks):
    assembler, batches = Assembler(blocks, 0), []
    for chunk in [*chunks, None]:
        if items := assembler.add(chunk).items:
            batches.append(blocks.deliver(Owed(items, [0] * len(items), None))[0])
        assert len(assembler._left.data) + sum(map(len, assembler._left.held)) <= LIMIT
    return batches


def as_messages(framing, chunks, on_bad):
    batches = assemble(MessageBlocks("a/bc", framing, on_bad), chunks)
    return [message.value["id"] for batch in batches for message in batch]


def as_arrow(framing, chunks, on_bad):
    batches = assemble(ArrowBlocks("a/bc", framing, on_bad, None), chunks)
    return [id for batch in batches for id in batch["id"].to_pylist()]


def as_rows(framing, chunks, on_bad):
    pieces = (chunk.data for chunk in chunks)
    found = decode_chunks(framing, pieces, journal="a/bc", offset=0, block_bytes=61)
    return [id for rows in found for id in rows.take(on_bad=on_bad)["id"].to_pylist()]


@pytest.mark.parametrize("read", [as_messages, as_arrow, as_rows])
@pytest.mark.parametrize("kind", NEAR_ENDS)
def test_the_rows_around_it_come_however_the_bytes_are_cut(small_limit, kind, read):
    framing, (near_ends, end) = framing_class(content_type_of(kind))(SCHEMA), NEAR_ENDS[kind]
    for seed in range(15):
        rng, data, expected = random.Random(seed), b"", []
        for id in range(3):
            large = b"x"
            while len(large) <= LIMIT + 4 + id * 200:
                large += rng.choice(near_ends) + (b"," if kind == "csv" else b"x")
            # The last one is cut short by the end of the input.
            large += end if id < 2 else b""
            data += framing.encode({"id": id, "text": "a\nb," * rng.choice([1, 40])})
            expected.append((len(data), large[:KEPT], f"a record of {len(large)} bytes"))
            data += large
        bad = []
        assert read(framing, cut(data, rng), bad.append) == [0, 1, 2]
        assert [(e.offset, e.data, e.reason.partition(" is ")[0]) for e in bad] == expected


@pytest.mark.parametrize("kind", NEAR_ENDS)
def test_a_long_row_is_searched_about_once_and_comes_with_its_last_byte(monkeypatch, kind):
    monkeypatch.setattr(undecoded, "KEPT_BYTES", KEPT)
    framing = framing_class(content_type_of(kind))(SCHEMA)
    row = {"id": 1, "text": 'a,"\n' * 5000}
    data, searched, split = framing.encode(row), [], framing.split
    monkeypatch.setattr(framing, "split", lambda part: searched.append(len(part)) or split(part))
    blocks, decoded = MessageBlocks("a/bc", framing, None), []
    decode = blocks.decode
    monkeypatch.setattr(blocks, "decode", lambda u, final: decoded.append(u) or decode(u, final))
    assembler = Assembler(blocks, 0)
    items = [item for chunk in cut(data, random.Random(0)) for item in assembler.add(chunk).items]
    assert [item.value for item in items] == [row]
    assert sum(searched) + sum(len(one.data) for one in decoded) < 5 * len(data)


def test_a_row_of_just_the_limit_is_read_and_a_longer_one_is_bad(small_limit):
    framing = framing_class(content_type_of("jsonl"))(SCHEMA)
    data = b'{"id":1}'.ljust(LIMIT - 1) + b"\n" + b'{"id":2}'.ljust(LIMIT) + b'\n{"id":3}\n'
    for seed in range(20):
        bad = []
        assert as_messages(framing, cut(data, random.Random(seed)), bad.append) == [1, 3]
        assert [error.offset for error in bad] == [LIMIT]


def test_without_on_bad_it_is_reported_before_it_ends(small_limit):
    assembler = Assembler(MessageBlocks("a/bc", framing_class("text/csv")(), None), 5)
    with pytest.raises(BadRecordError, match=r"offset 5 of 'a/bc'.*over the limit of 64 MiB"):
        assembler.add(Chunk(5, b'"' + b"1,2\n" * LIMIT))


class Sized(Framing):
    content_type = "application/x-sized"

    def encode(self, value, uuid=None):
        return struct.pack("<I", value["id"]) + bytes(value["id"])

    def acknowledgement(self, uuid):
        raise NotImplementedError

    def split(self, data):
        ends = [0]
        while len(size := data[ends[-1] : ends[-1] + 4]) == 4:
            ends.append(ends[-1] + 4 + int.from_bytes(size, "little"))
        return [end for end in ends[1:] if end <= len(data)]

    def decode(self, frame):
        return {"id": len(frame) - 4}, None


def test_a_framing_of_ones_own_passes_over_it_if_it_can_abridge(small_limit):
    class Abridging(Sized):
        def abridge(self, data):
            return struct.pack("<I", int.from_bytes(data[:4], "little") + 4 - len(data))

    data = b"".join(Sized().encode({"id": size}) for size in (1, 5 * LIMIT, 2))
    chunks, bad = cut(data, random.Random(0)), []
    assert as_messages(Abridging(), chunks, bad.append) == [1, 2]
    assert [error.offset for error in bad] == [5]
    with pytest.raises(BadRecordError, match="Sized has no `abridge`"):
        as_messages(Sized(), chunks, bad.append)


@pytest.mark.parametrize("arrow", [False, True])
def test_it_is_bad_only_once_its_transaction_commits(client, make_table, monkeypatch, arrow):
    monkeypatch.setattr(undecoded, "MAX_FRAME_BYTES", 1 << 20)
    table = make_table(SCHEMA)
    [journal] = table.journals
    framing, kept, dropped = framing_for(journal.spec), Producer(), Producer()
    client.append(journal.name, framing.encode({"id": 0}))
    offsets = [
        append_unchecked(
            client, journal.name, framing.encode(row, producer.next(CONTINUE_TXN))
        ).begin
        for producer in (dropped, kept)
        for row in ({"id": 1, "text": "x" * (3 << 20)}, {"id": 2})
    ]
    client.append(journal.name, framing.acknowledgement(kept.next(ACK_TXN)))
    # With the smaller buffer, the transaction is read again when it commits.
    for buffer_bytes in (16 << 20, 64 << 10):
        bad = []
        options = {"follow": False, "on_bad": bad.append, "buffer_bytes": buffer_bytes}
        subscription = client.subscribe(table.selector, **options)
        if arrow:
            ids = [id for batch in subscription.arrow() for id in batch["id"].to_pylist()]
        else:
            ids = [message.value["id"] for message in subscription]
        assert ids == [0, 2]
        assert [error.offset for error in bad] == [offsets[2]]

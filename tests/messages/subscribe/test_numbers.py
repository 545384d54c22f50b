"""Messages' numbers and times against the brokers' counting, and a plain reading of the bytes."""

import dataclasses
import itertools
import json
import random
import shutil

import msgspec
import pyarrow as pa
import pytest

import newsreel
from newsreel import JournalSpec, Last, Numbers, Position
from newsreel.client.blocking import inner
from newsreel.client.journals import seek
from newsreel.client.tables import framing_of
from newsreel.formats import uuids
from newsreel.formats.framing import NOTHING
from newsreel.formats.json.rows import JsonFraming
from newsreel.formats.uuids import ACK_TXN, CONTINUE_TXN
from newsreel.messages.options import SubscribeOptions
from newsreel.messages.position import JournalPosition
from newsreel.messages.subscribe.arrow_blocks import ArrowBlocks
from newsreel.messages.subscribe.blocks import MessageBlocks
from newsreel.messages.subscribe.cursor import Cursor
from newsreel.messages.subscribe.feed import Ports
from newsreel.messages.subscribe.poller import Poller
from newsreel.model.units import as_datetime
from newsreel.model.values import Chunk
from newsreel.testing import wait_until
from tests.records.histories import random_frames
from tests.records.test_sequencer import NOW, deliver, naive
from tests.support.journals import append_unchecked

SCHEMA = {"id": "bigint", "text": "string"}
ADDED = ["_partition", "_number", "_time"]


@dataclasses.dataclass
class Row:
    id: int


def write(client, table, seed):
    """Appends that end anywhere. Returns the id, number and time of each readable record."""
    chance, name = random.Random(seed), table.journal_names[0]
    framing = framing_of(client.journal(name))
    frames = random_frames(framing, chance, 120)
    data, ends = b"".join(frames), list(itertools.accumulate(map(len, frames)))
    cuts = {*chance.sample(range(1, len(data)), 8), *chance.sample(ends, 20), len(data)}
    for begin, end in itertools.pairwise([0, *sorted(cuts)]):
        append_unchecked(client, name, data[begin:end])
        if chance.random() < 0.1:
            client.flush(name)
    ids, stamps = [], []
    for frame in frames:
        try:
            value, uuid = framing.decode(frame)
        except ValueError:
            value, uuid = None, framing.uuid_of(frame)
        if value is not NOTHING:
            ids.append(value.get("id") if isinstance(value, dict) else None)
            stamps.append(uuids.parse(uuid or uuids.NIL))
    committed = [ids[place] for place in naive(stamps)]
    assert inner(client).call(seek, name).number == len(committed)
    return [
        (
            id,
            number,
            as_datetime(inner(client).call(lambda aio, n=number: seek(aio, name, number=n)).time),
        )
        for number, id in enumerate(committed)
        if id is not None
    ]


def subscribe(client, table, start="beginning", **options):
    return client.subscribe(table.selector, follow=False, start=start, on_bad=id, **options)


def triples(messages):
    found = [(msgspec.to_builtins(one.value).get("id"), one.number, one.time) for one in messages]
    return [one for one in found if one[0] is not None]


def arrow_triples(batches):
    rows = [row for batch in batches for row in batch.to_pylist()]
    return [(row["id"], row["_number"], row["_time"]) for row in rows if row["id"] is not None]


def as_saved_by_0_1_0(position):
    journals = json.loads(position.to_json())["journals"]
    for name, at in journals.items():
        owed = [{k: v for k, v in due.items() if k != "count"} for due in at.get("owed", [])]
        producers = [state[:4] for state in at.get("producers", [])]
        journals[name] = {"offset": at["offset"], "producers": producers, "owed": owed}
    return Position.from_json(json.dumps({"journals": journals, "version": 1}))


@pytest.mark.parametrize(
    ("framing", "seed"), [("jsonl", 1), ("csv", 2), ("protobuf", 3), ("avro", 4)]
)
def test_every_reader_and_start_agrees_with_the_brokers(client, make_table, framing, seed):
    table, chance = make_table(SCHEMA, content_type=framing), random.Random(seed)
    expected = write(client, table, seed)
    for options in ({}, {"type": Row}, {"buffer_bytes": 0}):
        assert triples(subscribe(client, table, **options)) == expected
    for size in (0, 1 << 20):
        batches = subscribe(client, table, buffer_bytes=size).arrow(["*", *ADDED])
        assert arrow_triples(batches) == expected
    total = inner(client).call(seek, table.journal_names[0]).number
    for _, number, time in chance.sample(expected, 6):
        later = [one for one in expected if one[1] >= number]
        assert triples(subscribe(client, table, Numbers(number))) == later
        assert triples(subscribe(client, table, Last(total - number))) == later
        batches = subscribe(client, table, Numbers(number)).arrow(["id", *ADDED])
        assert arrow_triples(batches) == later
        assert triples(subscribe(client, table, time)) == [
            one for one in expected if one[2] >= time
        ]


@pytest.mark.parametrize("seed", [10, *(pytest.param(n, marks=pytest.mark.long) for n in (11, 12))])
@pytest.mark.parametrize("is_old", [False, True])
def test_saved_positions_keep_them(client, make_table, seed, is_old):
    table, chance = make_table(SCHEMA), random.Random(seed)
    expected, found, start = write(client, table, seed), [], "beginning"
    while True:
        with subscribe(client, table, start, buffer_bytes=chance.choice([0, 1 << 20])) as reading:
            if not (some := list(itertools.islice(reading, chance.randint(1, 6)))):
                break
            start = Position.from_json(reading.position().to_json())
            assert start.numbers[some[-1].journal] > some[-1].number
        found += some
        start = as_saved_by_0_1_0(start) if is_old else start
    assert triples(found) == expected


def test_a_bucket_alone_gives_the_same(client, make_table, newsreel_broker, tmp_path):
    table = make_table(SCHEMA)
    expected = write(client, table, 20)
    client.flush(table.journal_names[0])
    shutil.copytree(newsreel_broker.store, tmp_path / "copy", copy_function=shutil.copy)
    with newsreel.connect(f"file://{tmp_path}/copy") as bucket:
        assert triples(subscribe(bucket, table)) == expected
        assert triples(subscribe(bucket, table, Numbers(expected[9][1]))) == expected[9:]


def test_a_row_that_fails_its_type_is_rolled_back_wherever_its_uuid_is(client, make_table):
    table, producer = make_table(), 1 << 40
    row = {"id": "text", "_uuid": uuids.to_text(uuids.build(producer, NOW + 16, CONTINUE_TXN))}
    rollback = JsonFraming().acknowledgement(uuids.build(producer, NOW, ACK_TXN))
    data = json.dumps(row).encode() + b"\n" + rollback + b'{"id":7}\n'
    append_unchecked(client, table.journal_names[0], data)
    [message] = client.subscribe(table.selector, follow=False, type=Row)
    assert (message.value, message.number) == (Row(7), 0)


def test_a_line_that_has_not_ended_is_read_whole_from_a_position(client, make_table):
    table = make_table()
    append_unchecked(client, table.journal_names[0], b'{"id":0}\n{"id":1}')
    first = subscribe(client, table)
    assert ([one.number for one in first], first.skipped) == ([0], 1)
    append_unchecked(client, table.journal_names[0], b'\n{"id":2}\n')
    rest = subscribe(client, table, first.position())
    assert [(one.value["id"], one.number) for one in rest] == [(1, 1), (2, 2)]


def test_arrow_has_the_columns_in_the_order_asked_and_a_tables_own_come_first(client, make_table):
    table = make_table({"id": "bigint", "_time": "string"})
    with client.publisher(table.selector) as publisher:
        publisher.publish({"id": 5, "_time": "own"})
    [batch] = subscribe(client, table).arrow(["_number", "_time", "_partition"])
    row = {"_number": 0, "_time": "own", "_partition": table.journal_names[0]}
    assert list(batch.to_pylist()[0].items()) == list(row.items())
    [batch] = subscribe(client, table).arrow(["_number"])
    assert batch.schema == pa.schema({"_number": pa.int64()})


class Words(newsreel.Framing):
    """Brokers lack it."""

    content_type = "text/x-words"

    def encode(self, value, uuid=None):
        return value.encode() + b" "

    def acknowledgement(self, uuid):
        raise NotImplementedError

    def split(self, data):
        return [place + 1 for place, byte in enumerate(data) if byte == 32]

    def decode(self, frame):
        return frame.decode().strip(), None


def test_a_framing_that_brokers_lack_has_times_and_is_counted_from_its_beginning(client):
    newsreel.register_framing(Words)
    client.apply(JournalSpec("words/all", labels={"content-type": Words.content_type}))
    for data in (b"one two ", b"three "):
        client.append("words/all", data)

    def read(start):
        return list(client.subscribe("name=words/all", follow=False, start=start))

    every = read("beginning")
    assert [(one.value, one.number) for one in every] == [("one", 0), ("two", 1), ("three", 2)]
    [last] = read(every[2].time)
    assert (last.value, last.number, last.time) == ("three", None, every[2].time)
    assert [one.value for one in read({"words/all": 4})] == ["two", "three"]
    assert read("head") == []
    assert read(Numbers(1)) == every[1:]
    with pytest.raises(newsreel.InvalidInputError, match="brokers lack its framing"):
        read(Last(1))


def test_partitions_come_and_go_while_it_runs(client, make_table):
    table = make_table(partitions=2)
    a, b = table.journal_names
    for name in (a, b):
        client.append(name, b"".join(b'{"id":%d}\n' % id for id in range(5)))
    ports = Ports(inner(client).aio, inner(client).thread.call_soon, lambda: None, False)
    poller = Poller(ports, table.selector, SubscribeOptions(), assigned={a: 1})
    inner(client).thread.wait(poller.open)

    def take(count):
        found = []
        while len(found) < count:
            poller.unseen = iter(wait_until(poller.poll))
            found += itertools.islice(poller.unseen, count - len(found))
        return sorted((one.journal, one.number) for one in found)

    assert take(2) == [(a, 1), (a, 2)]
    assert poller.numbers() == {a: 3}
    poller.assign({a: 0, b: 4})
    assert take(3) == [(a, 3), (a, 4), (b, 4)]
    poller.assign({b: None})
    poller.assign({a: 3, b: None})
    assert take(1) == [(a, 3)]
    poller.assign({b: None})
    client.append(b, b'{"id":5}\n')
    assert take(1) == [(b, 5)]
    assert poller.numbers() == {b: 6}
    poller.close()


@pytest.mark.parametrize("arrow", [False, True])
def test_records_that_a_sieve_takes_out_keep_their_numbers(arrow):
    framing, columns = JsonFraming({"id": "bigint"}), ["id", "_number"]
    blocks = ArrowBlocks("j", framing, id, columns) if arrow else MessageBlocks("j", framing, id)
    blocks.sieve = lambda *_: {9}
    cursor = Cursor(blocks, JournalPosition(0, number=0), 0, None, deliver)
    found = []
    for data in (b'{"id":0}\n{"id":1}\n\n{"id":2}\n', b'{"id":"bad"}\n{"id":4}\n'):
        cursor.add(Chunk(cursor.offset, data))
        for batch in cursor.drain():
            if arrow:
                found += zip(*batch.to_pydict().values(), strict=True)
            else:
                found += [(one.value["id"], one.number) for one in batch]
    assert found == [(0, 0), (2, 2), (4, 4)]

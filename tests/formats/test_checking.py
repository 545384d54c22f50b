"""Bytes are either refused whole, or are records that every reader of the table reads."""

import datetime
import decimal
import itertools
import random

import msgspec
import pytest

from newsreel import JournalSpec, RecordError
from newsreel.formats import checking, uuids
from newsreel.formats.arrow.codec import decode_batch
from newsreel.formats.checking import TableCheck, bytes_reader
from newsreel.formats.evolved import table_framing
from newsreel.formats.framing import AVRO, CSV, JSON_LINES, NOTHING, PROTOBUF, Unreadable
from newsreel.formats.json.values import dumps
from newsreel.formats.keys.table_key import TableKey
from newsreel.formats.lines import MAX_RENAMED_LINE_BYTES, mender_for
from newsreel.model.table_changes import Alteration, altered, from_specs

FRAMINGS = (JSON_LINES, CSV, PROTOBUF, AVRO)
SCHEMA = {
    "id": "bigint",
    "name": "string",
    "x": "double",
    "fare": "decimal(6,2)",
    "day": "date",
    "at": "timestamp",
    "stops": "array<struct<n:int>>",
    "doc": "json",
}
ACK = uuids.Producer(id=1 << 40).next(uuids.ACK_TXN)


class Stop(msgspec.Struct):
    n: int | None = None


class Row(msgspec.Struct):
    id: int | None = None
    name: str | None = None
    x: float | None = None
    day: datetime.date | None = None
    at: datetime.datetime | None = None
    stops: list[Stop | None] | None = None


def table(schema=SCHEMA, content_type=JSON_LINES, partitions=1, key=None):
    labels = {"table": "t", "content-type": content_type} | ({"key-column": key} if key else {})
    specs = [JournalSpec(f"t/part={n}", labels, schema=schema) for n in range(partitions)]
    return from_specs("t", specs, "id")


def check(record, *parts, journal="t/part=0"):
    read = bytes_reader(b"".join(parts))
    return list(TableCheck(record).steps(journal, read, list(map(len, parts))))


def random_row(rng):
    row = {
        "id": rng.randrange(-(10**12), 10**12),
        "name": rng.choice(["", "a,b", 'say "x"\n', "blå", "x" * 70]),
        "x": rng.choice([0.5, 1e300, 3.0]),
        "fare": decimal.Decimal(rng.randrange(10**5)) / 100,
        "day": datetime.date(2024, 1, rng.randint(1, 31)),
        "at": datetime.datetime(2024, 1, 31, rng.randrange(24), tzinfo=datetime.UTC),
        "stops": [{"n": n} for n in range(rng.randrange(3))],
        "doc": rng.choice([1.5, "x", {"a": [1]}]),
    }
    return {name: value for name, value in row.items() if rng.random() < 0.7}


def damaged(rng, data):
    at = rng.randrange(len(data))
    match rng.randrange(5):
        case 0:
            return data[:at]
        case 1:
            return data[at:]
        case 2:
            return data[:at] + data[at + rng.randint(1, 4) :]
        case 3:
            return data[:at] + rng.randbytes(1) + data[at + 1 :]
    noise = [b"\n", b"\r", b'"', b",", b".0", b"e9", b"9" * 20, b"\\ud800", b" ", b"-", b"\0"]
    return data[:at] + rng.choice(noise) + data[at:]


@pytest.mark.parametrize("schema", [SCHEMA, {name: SCHEMA[name] for name in ("id", "name", "at")}])
@pytest.mark.parametrize("content_type", FRAMINGS)
def test_any_bytes_are_refused_or_read_by_every_reader(content_type, schema, monkeypatch):
    record = table(schema, content_type)
    framing, typed = table_framing(record), table_framing(record, Row)
    rng, producer, refused = random.Random(content_type), uuids.Producer(id=1 << 40), 0
    following = framing.encode({"id": 7})
    for _ in range(500):
        monkeypatch.setattr(checking, "_PIECE_BYTES", rng.choice([1, 50, 4096]))
        rows = [{n: v for n, v in random_row(rng).items() if n in schema} for _ in range(3)]
        stamps = [None, None, producer.next(uuids.CONTINUE_TXN)]
        data = b"".join(map(framing.encode, rows, stamps)) + framing.acknowledgement(ACK)
        check(record, data)
        data = damaged(rng, data)
        try:
            check(record, data)
        except RecordError:
            refused += 1
            continue
        data += following
        for reader in (typed, framing):
            decoded = reader._decode_all(data)
            assert sum(decoded.sizes) == len(data)
            assert not any(isinstance(value, Unreadable) for value in decoded.values), data
        assert decoded.values[-1]["id"] == 7
        assert dumps([value for value in decoded.values if value is not NOTHING])
        assert not decode_batch(framing, data, journal="t", offset=0).bad, data
    assert 100 < refused < 500


@pytest.mark.parametrize("content_type", FRAMINGS)
def test_an_append_ends_where_a_record_does_whatever_follows(content_type):
    record, rng = table(content_type=content_type), random.Random(1)
    frames = [table_framing(record).encode(random_row(rng)) for _ in range(4)]
    data, ends = b"".join(frames), [0, *itertools.accumulate(map(len, frames))]
    for cut in range(len(data)):
        if cut in ends:
            check(record, data[:cut], data[cut:])
            continue
        with pytest.raises(RecordError) as refusal:
            check(record, data[:cut], data[cut:])
        assert refusal.value.number == sum(end < cut for end in ends)


@pytest.mark.parametrize(
    ("content_type", "data", "cause"),
    [
        (JSON_LINES, b'{"id":1}', "does not end with a newline"),
        (JSON_LINES, b" ", "cut short"),
        (JSON_LINES, b'{"id":1}{"id":2}\n', "trailing characters"),
        (JSON_LINES, b"[1]\n", "needs named columns"),
        (JSON_LINES, b'{"id":"three"}\n', "column 'id' takes bigint"),
        (JSON_LINES, b'{"id":9007199254740993.0}\n', "no point or exponent"),
        (JSON_LINES, b'{"stops":[{"n":1.0}]}\n', "'stops.n' takes int, so write"),
        (JSON_LINES, b'{"day":"20240131"}\n', "as in 2024-01-31"),
        (JSON_LINES, b'{"id":1,"nme":"x"}\n', "no column 'nme'. Did you mean 'name'"),
        (JSON_LINES, b'{"x":9007199254740993}\n', "would round"),
        (JSON_LINES, b'{"fare":1.00000000000000000001}\n', "takes decimal"),
        (JSON_LINES, b'{"doc":"\\ud800"}\n', "cannot be written as JSON"),
        (JSON_LINES, b'{"doc":%s}\n' % (b"[" * 256 + b"]" * 256), "more than 256 levels"),
        (JSON_LINES, b'{"_uuid":"mine"}\n', "not a UUID"),
        (JSON_LINES, b'{"_uuid":"6ba7b810-9dad-11d1-80b4-00c04fd430c8"}\n', "not the UUID of"),
        (JSON_LINES, '{"id":1}\n'.encode("utf-16"), "UTF-16"),
        (CSV, b"id,name\n", "takes bigint, which 'id' is not"),
        (CSV, b'1,"open\n', "closing quote"),
        (CSV, b"1,a,9007199254740993\n", "would round"),
        (CSV, b"1,,,,,,,,9\n", "9 fields"),
        (CSV, b'1,,,,,,"[{""m"":1}]"\n', "no column 'stops.m'"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_refusal_names_the_record_and_the_cause(content_type, data, cause):
    record = table(content_type=content_type)
    with pytest.raises(RecordError, match=f"^record 1,001 of .*{cause}"):
        check(record, table_framing(record).encode({"id": 1, "name": "x" * 30}) * 1000 + data)


@pytest.mark.parametrize("content_type", FRAMINGS)
def test_columns_that_the_table_lacks_or_has_dropped_are_refused(content_type):
    narrow = table({"id": "int", "name": "string"}, content_type)
    wide = altered(narrow, Alteration(add={"x": "int"}))
    check(wide, table_framing(narrow).encode({"id": 1, "name": "a"}))
    with pytest.raises(RecordError, match="schema"):
        check(narrow, table_framing(wide).encode({"id": 1, "x": 2}))
    later = altered(wide, Alteration(drop=("name",), rename={"x": "y"}))
    check(later, table_framing(later).encode({"id": 1, "y": 2}))
    with pytest.raises(RecordError, match="'name' has been dropped"):
        check(later, table_framing(wide).encode({"id": 1, "name": "a"}))


def test_a_row_of_csv_without_a_dropped_place_is_refused():
    record = table(dict.fromkeys("abcd", "int"), CSV)
    with pytest.raises(RecordError, match="number 2 of 4"):
        check(altered(record, Alteration(drop=("b",))), b"1,,5\n")


@pytest.mark.parametrize(
    ("content_type", "schema"), [*((one, SCHEMA) for one in FRAMINGS), (JSON_LINES, None)]
)
def test_a_row_is_taken_only_by_its_keys_partition(content_type, schema):
    record, column = table(schema, content_type, 3, "id"), "id"
    if schema:
        record, column = altered(record, Alteration(rename={"id": "key"})), "key"
    framing = table_framing(record)
    for value, journal in itertools.product([None, *range(6)], record.partitions):
        right = record.partitions[TableKey(record).partition_of({column: value})]
        check(record, framing.acknowledgement(ACK), journal=journal)
        if journal == right:
            check(record, framing.encode({column: value}), journal=journal)
        else:
            with pytest.raises(RecordError, match=f"belongs in '{right}'"):
                check(record, framing.encode({column: value}), journal=journal)


def test_gazettes_acknowledgement_is_a_blank_message_in_every_partition():
    record = table({"id": "int"}, partitions=2, key="id")
    line = b'{"id":0,"_uuid":"%s"}\n' % uuids.to_text(ACK).encode()
    assert [check(record, line, journal=one) for one in record.partitions] == [[], []]


@pytest.mark.parametrize("schema", [None, {"id": "int", "doc": "json"}])
@pytest.mark.parametrize("line", [b'{"id":1,"id":2}\n', b'{"doc":[{"id":"1:2","id":2}]}\n'])
def test_a_repeated_key_is_refused_but_reads_where_it_is_stored(schema, line):
    with pytest.raises(RecordError, match=r"record 2 .*the key 'id' twice"):
        check(table(schema), b'{"id":0}\n' + line)
    framing = table_framing(table(schema))
    assert "2" in str(framing._decode_all(line).values[0]).replace("1:2", "")
    assert "twice" in framing._strictly()._decode_all(line).values[0].reason


def test_a_table_with_no_schema_takes_any_json():
    check(table(None), b'1\n\n[NaN]\r\n{"a":1e999}\n' + b"[" * 256 + b"]" * 256 + b"\n")
    with pytest.raises(RecordError, match="record 2 "):
        check(table(None), b"1\nhello\n")


def test_memory_and_steps_are_small_but_for_a_long_record(monkeypatch):
    monkeypatch.setattr(checking, "MAX_RECORD_BYTES", 1 << 20)
    short, reads = b'{"id":1}\n' * 20_000, []

    def read(position, size):
        reads.append(size)
        return short[position : position + size]

    steps = list(TableCheck(table()).steps("t/part=0", read, [len(short)]))
    assert (len(steps) > 300, any(steps), max(reads)) == (True, False, 16 << 10)
    line = b'{"name":"%s"}\n' % (b"x" * ((1 << 20) - 12))
    assert any(check(table(), line + short))
    with pytest.raises(RecordError, match=r"record 2 .* over the limit of 1 MiB"):
        check(table(), line + b" " + line)


def mended(record, data, rng):
    mender = mender_for(record)
    cuts = sorted({0, len(data), *(rng.randint(0, len(data)) for _ in range(6))})
    pieces = [mender.feed(data[begin:end]) for begin, end in itertools.pairwise(cuts)]
    return b"".join(pieces) + mender.finish()


def test_lines_are_mended_alike_however_they_are_cut():
    plain, rng = table({"a": "int", "b": "string"}), random.Random(2)
    reused = altered(altered(plain, Alteration(drop=("a",))), Alteration(add={"a": "string"}))
    for _ in range(100):
        assert mended(plain, b'\xef\xbb\xbf{"a":1}\r\n{"a":2}', rng) == b'{"a":1}\r\n{"a":2}\n'
        assert [mended(plain, one, rng) for one in (b"", b"1", b"1\n")] == [b"", b"1\n", b"1\n"]
        lines = mended(reused, b'\xef\xbb\xbf{"a":"x"}\n{"b": "y"}\n7\n{oops\n{"a":"z"}', rng)
        assert lines == b'{"a__3":"x"}\n{"b": "y"}\n7\n{oops\n{"a__3":"z"}\n'
    with pytest.raises(RecordError, match="stored as 'a__3'"):
        check(reused, b'{"a":"x"}\n')
    long = b'{"a":"%s"}\n' % (b"x" * 8 * MAX_RENAMED_LINE_BYTES)
    assert mended(reused, long + b'{"a":""}', rng) == long + b'{"a__3":""}\n'

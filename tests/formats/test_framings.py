"""Every framing, a record at a time and in Arrow batches: exact values, known bytes, bad input."""

import dataclasses
import datetime
import decimal
import io
import itertools
import json
import math
import pickle
import random
import struct

import duckdb
import fastavro
import pyarrow as pa
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from newsreel.formats import uuids
from newsreel.formats.arrow import codec as arrow
from newsreel.formats.arrow.codec import decode_batch, decode_chunks, encode_batch, to_arrow_schema
from newsreel.formats.arrow.uuids import next_uuids
from newsreel.formats.avro import avro_header
from newsreel.formats.errors import BadRecordError, RecordError
from newsreel.formats.framing import (
    NOTHING,
    Framing,
    Unreadable,
    content_type_of,
    framing_for,
    register_framing,
)
from newsreel.model.errors import InvalidInputError
from newsreel.model.schema import DataType, row_type
from newsreel.model.spec import JournalSpec

FRAMINGS = ["jsonl", "csv", "protobuf", "avro"]
UUID_TEXT = "b4cc800a-a838-11ee-8001-0123456789ab"
UUID = uuids.from_text(UUID_TEXT)
ACK = uuids.build(0x0123456789AB, 0x1EEA838B4CC80140, uuids.ACK_TXN)
UTC = datetime.UTC


def make(name, schema=None, type=None, **labels):
    labels["content-type"] = content_type_of(name)
    return framing_for(JournalSpec("test/journal", labels, schema=schema), type)


def decode(framing, data, **options):
    return decode_batch(framing, data, journal="test/journal", offset=0, **options)


texts = st.text(max_size=6) | st.sampled_from(
    ['"', "\\", "\n", "\r", ",", " a", "\ufeff", "null", "NaN", UUID_TEXT, '"_uuid"', "\\."]
)
json_values = st.recursive(
    st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)
SCALARS = {
    "boolean": st.booleans(),
    "int": st.integers(-(2**31), 2**31 - 1),
    "bigint": st.integers(-(2**63), 2**63 - 1),
    "float": st.floats(width=32),
    "double": st.floats(),
    "string": texts,
    "binary": st.binary(max_size=5) | st.just(b"\x66\x33\x93\x36\xc3newsreel-avro\x00\x01"),
    "date": st.dates(),
    "timestamp": st.datetimes(timezones=st.just(UTC)),
    "timestamp_ntz": st.datetimes(),
    "json": json_values,
}
names = st.sampled_from(["a", "b", "odd name", 'q"`', "é", "1", "a.b"])
decimal_types = st.sampled_from([(38, 0), (38, 38), (38, 10), (5, 2), (1, 0)])
types = st.recursive(
    st.sampled_from(list(SCALARS)).map(DataType)
    | decimal_types.map(lambda digits: DataType("decimal", *digits)),
    lambda inner: (
        st.builds(
            lambda kind, e: DataType(kind, element=e), st.sampled_from(["array", "map"]), inner
        )
        | st.dictionaries(names, inner, min_size=1, max_size=2).map(
            lambda fields: DataType("struct", fields=tuple(fields.items()))
        )
    ),
    max_leaves=2,
)


def values_of(kind):
    if kind.kind == "struct":
        return st.fixed_dictionaries({n: st.none() | values_of(t) for n, t in kind.fields})
    if kind.kind == "array":
        return st.lists(st.none() | values_of(kind.element), max_size=2)
    if kind.kind == "map":
        return st.dictionaries(texts, st.none() | values_of(kind.element), max_size=2)
    if kind.kind == "decimal":
        limit = 10**kind.precision - 1
        return st.integers(-limit, limit).map(lambda n: decimal.Decimal(f"{n}e-{kind.scale}"))
    return SCALARS[kind.kind]


@st.composite
def tables(draw):
    fields = draw(st.dictionaries(names, types, min_size=1, max_size=4))
    schema = {name: str(kind) for name, kind in fields.items()}
    return schema, draw(st.lists(values_of(row_type(schema)), min_size=1, max_size=4))


def transform(kind, value, leaf):
    if value is None:
        return None
    if kind.kind == "struct":
        return {name: transform(field, value[name], leaf) for name, field in kind.fields}
    if kind.kind == "array":
        return [transform(kind.element, item, leaf) for item in value]
    if kind.kind == "map":
        return {key: transform(kind.element, item, leaf) for key, item in dict(value).items()}
    return leaf(kind.kind, value)


def to_batch(schema, rows):
    def leaf(kind, value):
        return json.dumps(value) if kind == "json" else value

    rows = [transform(row_type(schema), row, leaf) for row in rows]
    return pa.RecordBatch.from_pylist(rows, to_arrow_schema(schema))


def comparable(schema, batch):
    """Floats by their text, so that NaN equals itself and -0.0 differs from 0.0."""

    def leaf(kind, value):
        return (
            json.loads(value) if kind == "json" else repr(value) if type(value) is float else value
        )

    return [transform(row_type(schema), row, leaf) for row in batch.to_pylist()]


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@given(tables(), st.booleans())
@settings(
    max_examples=50,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
def test_any_table_survives_every_way_in_and_out(table, stamped):
    schema, rows = table
    batch = to_batch(schema, [rows[-1], *rows]).slice(1)
    expected = comparable(schema, batch)
    for name in FRAMINGS:
        framing = make(name, schema)
        stamps = next_uuids(uuids.Producer(), len(rows), 1) if stamped else None
        each = [stamp.tobytes() for stamp in stamps] if stamped else [None] * len(rows)
        for data in (
            encode_batch(framing, batch, stamps),
            b"".join(map(framing.encode, rows, each)),
        ):
            if name == "jsonl":
                [json.loads(line, parse_constant=refuse) for line in data.split(b"\n")[:-1]]
            decoded = decode(framing, data)
            assert decoded.take().schema == batch.schema
            assert comparable(schema, decoded.take()) == expected, (name, data)
            assert decoded.clocks.tolist() == [uuids.parse(u)[1] if u else 0 for u in each]
            assert decode(framing, data, columns=[]).clocks.tolist() == decoded.clocks.tolist()
            sizes, values, found, *_ = framing._decode_all(data)
            assert [0, *itertools.accumulate(sizes)] == [*decoded.offsets, len(data)]
            assert found == b"".join(filter(None, each))
            again = decode(framing, b"".join(map(framing.encode, values)))
            assert comparable(schema, again.take()) == expected, (name, data)


FLAT = {
    "id": "int",
    "ok": "boolean",
    "size": "double",
    "price": "decimal(6,2)",
    "name": "string",
    "day": "date",
    "at": "timestamp",
    "raw": "binary",
}
FLAT_ROWS = [
    {
        "id": -7,
        "ok": True,
        "size": 2.0,
        "price": decimal.Decimal("-1.50"),
        "name": 'a "b",\nç',
        "day": datetime.date(2024, 2, 29),
        "at": datetime.datetime(2024, 2, 29, 1, 2, 3, tzinfo=UTC),
        "raw": b"\xff",
    },
    dict.fromkeys(FLAT) | {"size": -math.inf, "name": ""},
]
NESTED = {"tags": "array<string>", "more": "map<string,json>", "at": "struct<x:float,y:date>"}
NESTED_ROWS = [{"tags": ["a", None], "more": {"k": [1.5, {}]}, "at": {"x": 0.5, "y": None}}] * 2


@pytest.mark.parametrize("name", FRAMINGS)
def test_well_formed_batches_never_go_a_record_at_a_time(name, monkeypatch):
    framing, batch = make(name, FLAT), to_batch(FLAT, FLAT_ROWS)
    for method in ("encode", "decode"):
        monkeypatch.setattr(type(framing), method, None)
    data = encode_batch(framing, batch, next_uuids(uuids.Producer(), 2, 1))
    data += framing.acknowledgement(ACK) + encode_batch(framing, batch)
    assert decode(framing, data).take().to_pylist() == FLAT_ROWS * 2
    assert decode(framing, data, columns=["at", "id"]).take().num_rows == 4


def mutate(generator, data):
    data = bytearray(data)
    for _ in range(generator.randint(1, 3)):
        at = generator.randrange(len(data))
        piece = generator.choice(
            [b"", b"", *(bytes([c]) for c in b'"\n\r,{}[\\-9ex\0\xff\x02\x80')]
        )
        data[at : at + generator.choice([0, 1, 1, 5])] = piece or generator.randbytes(at % 2)
    return bytes(data)


@pytest.mark.parametrize(("schema", "rows"), [(FLAT, FLAT_ROWS), (NESTED, NESTED_ROWS)])
@pytest.mark.parametrize("name", FRAMINGS)
def test_damaged_bytes_read_the_same_by_every_path(name, schema, rows, monkeypatch):
    framing, generator = make(name, schema), random.Random(name)
    sound = framing.encode(rows[0], UUID) + framing.acknowledgement(ACK) + framing.encode(rows[1])

    def outcome(parts):
        bad, good, stamps = [], [], []
        for part in parts:
            good += comparable(schema, part.take(on_bad=bad.append))
            stamps += zip(part.offsets.tolist(), part.clocks.tolist(), strict=True)
        return good, [error.offset for error in bad], stamps

    for _ in range(60):
        data = mutate(generator, sound)
        fast = outcome([decode(framing, data)])
        cut = generator.randrange(len(data))
        pieces = decode_chunks(
            framing, [data[:cut], data[cut:]], journal="j", offset=0, block_bytes=1
        )
        assert outcome(pieces) == fast, data
        sizes, values, *_ = framing._decode_all(data)
        assert len(sizes) == len(values)
        with monkeypatch.context() as patch:
            patch.setattr(arrow, "_READERS", {})
            assert outcome([decode(framing, data)]) == fast, data


@pytest.mark.parametrize(
    ("name", "record", "acknowledgement"),
    [
        ("jsonl", b'{"_uuid":"%s","id":300,"name":"a,b"}\n' % UUID_TEXT.encode(), b'"}\n'),
        ("csv", b'%s,300,"a,b"\n' % UUID_TEXT.encode(), b"89ab,,\n"),
        ("protobuf", b"f3\x936\x1a\0\0\0\x0a\x10" + UUID + b"\x10\xac\x02\x1a\x03a,b", ACK),
    ],
)
def test_the_bytes_are_gazettes(name, record, acknowledgement):
    framing = make(name, {"id": "bigint", "name": "string"})
    assert framing.encode({"id": 300, "name": "a,b"}, UUID) == record
    assert framing.acknowledgement(ACK).endswith(acknowledgement)
    assert pickle.loads(pickle.dumps(framing)).decode(record) == ({"id": 300, "name": "a,b"}, UUID)


def test_another_engine_reads_our_json_lines(tmp_path):
    (tmp_path / "rows.json").write_bytes(
        encode_batch(make("jsonl", FLAT), to_batch(FLAT, FLAT_ROWS))
    )
    columns = {"size": "double", "price": "decimal(6,2)", "name": "text", "day": "date"}
    query = "SELECT * FROM read_json(?, columns = ?)"
    rows = duckdb.execute(query, [str(tmp_path / "rows.json"), columns]).fetchall()
    assert rows == [tuple(row[name] for name in columns) for row in FLAT_ROWS]


def test_a_stock_reader_reads_the_avro_header_and_any_run_of_frames():
    framing = make("avro", FLAT | {"odd name": "int"})
    spec = JournalSpec("a/bc", {"content-type": "avro/binary"}, schema=framing.schema)
    header = avro_header(spec)
    with pytest.raises(InvalidInputError, match="does not hold Avro"):
        avro_header(JournalSpec("a/bc"))
    data = encode_batch(framing, to_batch(FLAT, FLAT_ROWS)) + framing.encode(FLAT_ROWS[0], UUID)
    assert list(fastavro.reader(io.BytesIO(header + data))) == [
        row | {"_uuid": uuid, "odd_name": None}
        for row, uuid in zip([*FLAT_ROWS, FLAT_ROWS[0]], [None, None, UUID], strict=True)
    ]


@pytest.mark.parametrize("name", ["protobuf", "avro"])
def test_reading_finds_the_next_frame_after_damage(name):
    framing, bad = make(name, {"id": "int"}), []
    first, second, third = (framing.encode({"id": id}) for id in range(3))
    rows = decode(framing, first + b"junk" + second[3:] + third)
    assert rows.take(on_bad=bad.append)["id"].to_pylist() == [0, 2]
    assert [error.offset for error in bad] == [len(first)]
    assert decode(framing, first + b"\n").take().num_rows == 1
    with pytest.raises(BadRecordError, match="cut short"):
        decode(framing, first + second[:-1]).take()


@pytest.mark.parametrize(
    "line",
    [
        b'{"id":"7"}',
        b'{"id":1.5}',
        b'{"id":2147483648}',
        b'{"id":1}{"id":2}',
        b'{"other":1}',
        b"[1]",
        b"null",
        b'{"name":"\xff"}',
        b'{"price":10000}',
        b'{"price":0.001}',
        b'{"price":1e400}',
        b'{"price":340282366920938463463374607431768211457}',
        b'{"size":1e999}',
        b'{"size":"1.5"}',
        b'{"at":"2024-01-01T00:00:00"}',
        b'{"at":"0001-01-01T00:00:00+01:00"}',
        b'{"day":"2023-02-29"}',
        b'{"raw":"a"}',
        b'{"_uuid":"soon","id":1}',
        b'{"id":' + b"[" * 5000 + b"]" * 5000 + b"}",
    ],
    ids=lambda line: repr(line[:30]),
)
def test_a_line_that_does_not_fit_is_never_a_row(line):
    bad = []
    rows = decode(make("jsonl", FLAT), b'{"id":1}\n' * 600 + line + b'\n{"id":2}\n')
    assert rows.take(on_bad=bad.append)["id"].to_pylist() == [1] * 600 + [2]
    assert [(error.offset, error.data) for error in bad] == [(5400, line + b"\n")]


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("jsonl", b'{"id":}\n'),
        ("jsonl", b'{"id":1}{"id":2}\n'),
        ("jsonl", b'{"stranger":1}\n'),
        ("csv", b"1,2,3\n"),
        ("protobuf", b"\x66\x33\x93\x36\x01\0\0\0\x10"),
    ],
)
@pytest.mark.parametrize("columns", [[], ["id"], ["n"]])
def test_a_broken_frame_is_bad_whichever_columns_are_read(name, broken, columns):
    framing, bad = make(name, {"id": "bigint", "n": "bigint"}), []
    sound = framing.encode({"id": 1, "n": 2})
    rows = decode(framing, sound + broken + sound, columns=columns)
    assert rows.take(on_bad=bad.append).num_rows == 2
    assert [error.data for error in bad] == [broken]


def test_a_count_does_not_check_the_values_of_any_column():
    rows = decode(make("jsonl", {"id": "bigint"}), b'{"id":"x"}\n{"id":1}\n', columns=[])
    assert rows.take().num_rows == 2


def test_lines_as_other_programs_write_them():
    data = (
        b'\xef\xbb\xbf{"id": 1, "size": NaN}\r\n\r\n  {"id": 2.0, "later": 1}\n'
        b'{"at": "2024-01-01T01:00:00.123456789+01:00", "price": "1.5", "_uuid": null}\n'
    )
    rows = decode(make("jsonl", FLAT), data).take().to_pydict()
    assert rows["id"] == [1, 2, None]
    assert math.isnan(rows["size"][0])
    assert rows["at"][2] == datetime.datetime(2024, 1, 1, 0, 0, 0, 123456, tzinfo=UTC)
    assert rows["price"][2] == decimal.Decimal("1.5")


@pytest.mark.parametrize("name", FRAMINGS)
def test_a_json_column_keeps_every_digit_by_either_path(name, monkeypatch):
    framing, text = (
        make(name, {"any": "json"}),
        "[0.12345678901234567890123,1E+400,18446744073709551617]",
    )
    data = encode_batch(framing, pa.table({"any": [text]}))
    assert decode(framing, data).take()["any"].to_pylist() == [text]
    monkeypatch.setattr(arrow, "_READERS", {})
    assert decode(framing, data).take()["any"].to_pylist() == [text]


@pytest.mark.parametrize("depth", [300, 900, 980, 2000])
def test_deep_nesting_is_a_value_or_a_bad_record_and_never_a_crash(depth):
    bad, data = [], b'\n{"any":' + b"[" * depth + b"]" * depth + b"}\n"
    assert decode(make("jsonl", {"any": "json"}), data).take(on_bad=bad.append).num_rows == 0
    assert len(bad) == 1


@pytest.mark.parametrize("name", FRAMINGS)
@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ({"id": "7"}, "'id' takes int"),
        ({"id": True}, "'id' takes int"),
        ({"id": 2**31}, "'id' takes int"),
        ({"nmae": "x"}, "Did you mean 'name'"),
        ({"name": "\ud800"}, "'name' takes string"),
        ({"price": 0.001}, r"'price' takes decimal\(6,2\)"),
        ({"at": datetime.datetime(2024, 1, 1)}, "needs a time zone"),
        ({"at": "0001-01-01T00:00:00+01:00"}, "'at' takes timestamp"),
        ({"day": datetime.datetime(2024, 1, 1)}, "'day' takes date"),
        ({"_uuid": UUID_TEXT}, "_uuid"),
        ([1], "named columns"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(name, value, reason):
    # Without the decimal column, JSON lines checks a record by its quick path first.
    schema = FLAT if "price" in value else {n: t for n, t in FLAT.items() if n != "price"}
    with pytest.raises(RecordError, match=reason):
        make(name, schema).encode(value)


@pytest.mark.parametrize(
    ("kind", "column"),
    [
        ("int", pa.array([1.5])),
        ("int", pa.array(["1"])),
        ("float", pa.array([1e300])),
        ("decimal(4,2)", pa.array([100])),
        ("decimal(4,2)", pa.array([0.001])),
        ("timestamp", pa.array([0], pa.timestamp("us"))),
        ("timestamp", pa.array([1], pa.timestamp("ns", "UTC"))),
        ("date", pa.array([3_000_000], pa.date32())),
        ("json", pa.array(['1,"forged":2'])),
        ("string", pa.array([b"\xff"]).view(pa.string())),
        ("struct<a:int>", pa.array([{"b": 1}])),
    ],
)
@pytest.mark.parametrize("name", FRAMINGS)
def test_a_column_that_would_change_is_refused(name, kind, column):
    with pytest.raises(RecordError):
        encode_batch(make(name, {"x": kind}), pa.table({"x": column}))


def test_other_arrow_types_are_cast():
    table = pa.table(
        {
            "small": pa.array([1], pa.uint8()),
            "huge": pa.array([2**64 - 1], pa.uint64()),
            "word": pa.array(["a"]).dictionary_encode(),
            "view": pa.array(["b"], pa.string_view()),
            "at": pa.array([1], pa.timestamp("s", "Europe/Oslo")),
            "pair": pa.array([[1, 2]], pa.list_(pa.int8(), 2)),
            "time": pa.array([datetime.time(1, 2)], pa.time32("s")),
            "none": pa.nulls(1),
        }
    )
    assert encode_batch(make("jsonl"), table) == (
        b'{"small":1,"huge":18446744073709551615,"word":"a","view":"b",'
        b'"at":"1970-01-01T00:00:01Z","pair":[1,2],"time":"01:02:00","none":null}\n'
    )


@pytest.mark.parametrize("name", ["jsonl", "csv"])
def test_old_rows_read_after_widening(name):
    old = make(name, {"a": "int", "b": "float", "c": "date", "d": "int", "e": "struct<x:int>"})
    data = old.encode({"a": 1, "b": 0.1, "c": "2024-01-02", "d": 3, "e": {"x": 4}})
    new = {"a": "double", "b": "double", "c": "timestamp_ntz", "d": "decimal(12,2)"}
    new |= {"e": "struct<x:bigint,y:int>", "f": "string"}
    assert list(decode(make(name, new), data).take().to_pylist()[0].values()) == (
        [1.0, 0.1, datetime.datetime(2024, 1, 2), 3, {"x": 4, "y": None}, None]
    )


def test_json_without_a_schema_loses_nothing_quietly():
    framing = make("jsonl")
    assert framing.encode({"a": [math.nan, None], "b": 2**70}) == (
        b'{"a":["NaN",null],"b":1180591620717411303424}\n'
    )
    assert framing._decode_all(framing.encode({}, UUID) + b"\n1 2\n").values == (
        [{}, NOTHING, Unreadable("JSON is malformed: trailing characters (byte 3)", b"1 2\n")]
    )
    for value, uuid in [(object(), None), ([1], UUID), ({"_uuid": UUID_TEXT}, None)]:
        with pytest.raises(RecordError):
            framing.encode(value, uuid)


def test_a_label_names_another_uuid_key():
    framing = make("jsonl", {"id": "int"}, **{"uuid-key": "UUID"})
    data = b'{"id":1,"UUID":"%s"}\n' % UUID_TEXT.encode()
    assert framing.decode(data) == ({"id": 1}, UUID)
    assert decode(framing, data, columns=[]).clocks.tolist() == [uuids.parse(UUID)[1]]


def test_csv_without_a_schema_holds_lists_or_typed_rows():
    @dataclasses.dataclass
    class Row:
        id: int
        note: str | None

    data = make("csv").encode(Row(1, None), UUID) + make("csv").encode([2, '5" pipe'])
    assert make("csv")._decode_all(data).values == [["1", ""], ["2", '5" pipe']]
    assert make("csv", type=Row)._decode_all(data).values == [Row(1, None), Row(2, '5" pipe')]
    assert make("csv")._decode_all(b'5" pipe,a\r\nb\n').values == [['5" pipe', "a"], ["b"]]
    with pytest.raises(RecordError, match="order"):
        make("csv").encode({"id": 1})


def protobuf_class(*fields):
    file = descriptor_pb2.FileDescriptorProto(name="ride.proto", syntax="proto3")
    message = file.message_type.add(name="Ride")
    for number, (name, kind) in enumerate(fields, 1):
        message.field.add(name=name, number=number, type=f"TYPE_{kind}", label="LABEL_OPTIONAL")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Ride"))


def test_protobuf_classes():
    ride_class = protobuf_class(("uuid", "BYTES"), ("id", "INT64"), ("city", "STRING"))
    ride, schema = ride_class(id=-5, city="Oslo"), {"id": "bigint", "city": "string"}
    frame = make("protobuf").encode(ride, UUID)
    assert ride_class.FromString(frame[8:]) == ride_class(uuid=UUID, id=-5, city="Oslo")
    assert make("protobuf", type=ride_class)._decode_all(frame).values == [ride]
    assert make("protobuf", schema).decode(frame) == ({"id": -5, "city": "Oslo"}, UUID)
    for name in FRAMINGS:
        framing = make(name, schema, ride_class)
        assert framing._decode_all(framing.encode(ride, UUID)).values == [ride]
    with pytest.raises(RecordError, match="field 1"):
        make("protobuf").encode(protobuf_class(("id", "INT64"))(id=1), UUID)


def test_a_framing_of_ones_own_works_with_arrow_too():
    @register_framing
    class Fixed(Framing):
        content_type = "application/x-test-fixed"

        def encode(self, value, uuid=None):
            return struct.pack("<16sq", uuid or uuids.NIL, value["id"])

        def acknowledgement(self, uuid):
            return self.encode({"id": 0}, uuid)

        def split(self, data):
            return range(24, len(data) + 1, 24)

        def decode(self, frame):
            uuid, id = struct.unpack("<16sq", frame)
            return {"id": id}, uuid

    framing = make(Fixed.content_type, {"id": "bigint"})
    data = encode_batch(framing, pa.table({"id": [1, 2]})) + framing.acknowledgement(ACK)
    assert decode(framing, data).take().to_pydict() == {"id": [1, 2]}
    with pytest.raises(InvalidInputError, match="register_framing"):
        make("application/x-unheard-of")


def test_an_installed_framing_is_found_by_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "plugged.py").write_text(
        "from newsreel.formats.json.rows import JsonFraming\n"
        "class Plugged(JsonFraming):\n"
        "    content_type = 'application/x-plugged'\n"
    )
    info = tmp_path / "plugged-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugged\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[newsreel.framings]\n"
        "application/x-plugged = plugged:Plugged\n"
        "application/x-unplugged = plugged:Gone\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    framing = make("application/x-plugged", {"id": "bigint"})
    assert type(framing).__name__ == "Plugged"
    assert decode(framing, framing.encode({"id": 7})).take().to_pylist() == [{"id": 7}]
    with pytest.raises(InvalidInputError, match="cannot load plugged:Gone"):
        make("application/x-unplugged")


@dataclasses.dataclass
class Payment:
    amount: decimal.Decimal
    rates: list[float]
    note: str


@pytest.mark.parametrize("uuid", [None, UUID])
@pytest.mark.parametrize("rate", [0.1, math.inf])
@pytest.mark.parametrize(
    "schema", [None, {"amount": "decimal(30,10)", "rates": "array<double>", "note": "string"}]
)
def test_typed_json_reads_back_long_decimals_and_infinities(schema, rate, uuid):
    payment = Payment(decimal.Decimal("12345678901234567890.1234567891"), [rate, 2.5], "12")
    framing = make("jsonl", schema, Payment)
    assert framing._decode_all(framing.encode(payment, uuid)).values == [payment]

"""Equal keys stay together, and values stay what they are, through every widening."""

import contextlib
import dataclasses
import datetime
import math
import random
import struct
import uuid
from decimal import Decimal

import msgspec
import pyarrow as pa
import pytest
from google.protobuf import descriptor_pb2

from newsreel.formats.arrow import codec
from newsreel.formats.arrow.keys import partitions_of, table_partitions
from newsreel.formats.digits import shortest_float
from newsreel.formats.errors import RecordError
from newsreel.formats.evolved import table_framing
from newsreel.formats.framing import AVRO, CSV, JSON_LINES, PROTOBUF
from newsreel.formats.json.values import dumps, loads
from newsreel.formats.keys.mapping import partition_of
from newsreel.formats.keys.table_key import TableKey
from newsreel.model.errors import InvalidInputError
from newsreel.model.schema import check_evolution
from newsreel.model.spec import JournalSpec
from newsreel.model.table_changes import Alteration, altered, check_keys_stay, from_specs

FRAMINGS = [JSON_LINES, CSV, PROTOBUF, AVRO]
JOURNALS = [f"t/part={index:03d}" for index in range(61)]
CHANCE = random.Random(1)
NOON = datetime.datetime(2024, 1, 2, 12, 0, 0, 500)
EAST = datetime.timezone(datetime.timedelta(hours=5, minutes=30))
SPECIAL = [0.1, 1.5, 7.0, -0.0, 0.0, 1e16, 1e23, 1e-7, math.nan, math.inf, -math.inf]
DAYS = [datetime.date(2024, 1, 2), datetime.date(999, 1, 1)]


def some(make):
    return [make(CHANCE) for _ in range(20)]


KEYS = {
    "boolean": [True, False],
    "int": [0, 7, -(2**31), *some(lambda r: r.randrange(2**31))],
    "bigint": [7, 2**53, -(2**53), *some(lambda r: r.randrange(2**53))],
    "float": [
        *map(shortest_float, SPECIAL),
        2.0**30,
        *some(lambda r: shortest_float(r.uniform(-1, 1) * 10 ** r.randint(-30, 30))),
    ],
    "double": [*SPECIAL, 5e-324, *some(lambda r: r.uniform(-1, 1) * 10.0 ** r.randint(-300, 300))],
    "decimal(30,2)": [Decimal("1.50"), Decimal("1E+3"), Decimal("-0.0"), Decimal(10**27 + 1)],
    "string": ["", "7", "1.50", "é\n", '"'],
    "binary": [b"", *some(lambda r: r.randbytes(r.randrange(9)))],
    "date": DAYS,
    "timestamp": [NOON.replace(tzinfo=EAST), NOON.replace(tzinfo=datetime.UTC)],
    "timestamp_ntz": [NOON, datetime.datetime(2024, 1, 2)],
    "array<int>": [[], [1, None, 2]],
    "array<float>": [[0.1, 0.33333334]],
    "array<date>": [DAYS],
    "array<array<binary>>": [[[b"a"], []]],
    "json": [7, 1.5, 1e23, "a", True, [1, "b", 2.0]],
}
WIDENINGS = [
    *(("int", wider) for wider in ("bigint", "double", "decimal(12,2)")),
    *(("bigint", wider) for wider in ("double", "decimal(22,3)")),
    ("decimal(30,2)", "decimal(38,2)"),
    ("decimal(30,2)", "decimal(38,10)"),
    ("date", "timestamp_ntz"),
    *(("array<int>", f"array<{wider}>") for wider in ("bigint", "double", "decimal(12,2)")),
    ("array<date>", "array<timestamp_ntz>"),
]


def table(content_type, kind):
    labels = {"table": "t", "content-type": content_type, "key-column": "k"}
    schema = kind and {"k": kind, "n": "int"}
    return from_specs("t", [JournalSpec(name, labels=labels, schema=schema) for name in JOURNALS])


def to_arrow(framing, data):
    return codec.decode_batch(framing, data, journal="t", offset=0).take()


def read_partitions(record, data):
    """As each kind of reader finds them."""
    key, framing = TableKey(record), table_framing(record)
    for reader in (framing, framing._exactly()):
        yield [key.partition_of(row) for row in reader._decode_all(data).values]
    if record.schema:
        yield table_partitions(key, to_arrow(framing, data)).tolist()


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("content_type", FRAMINGS)
def test_a_key_has_one_partition_however_it_is_given(content_type, kind):
    record = table(content_type, kind)
    key, framing = TableKey(record), table_framing(record)
    rows = [{"k": one, "n": 1} for one in [*KEYS[kind], None]] + [{"n": 1}]
    expected = list(map(key.partition_of, rows))
    for exact in (kind.startswith("decimal"), True):
        assert [key.partition_of(loads(dumps(row), exact)) for row in rows] == expected
    assert [key.partition_for(row.get("k")) for row in rows] == expected
    data = b"".join(map(framing.encode, rows))
    again = codec.encode_batch(framing, to_arrow(framing, data))
    for found in read_partitions(record, data + again):
        assert found == expected * 2
    if "float" not in kind:
        assert [partition_of(row.get("k"), JOURNALS) for row in rows] == expected


def test_a_float_key_stays_where_a_column_of_floats_always_went():
    singles = [struct.unpack("f", struct.pack("f", one))[0] for one in KEYS["float"]]
    expected = partitions_of(pa.array(singles, pa.float32()), JOURNALS).tolist()
    key = TableKey(table(JSON_LINES, "float"))
    assert list(map(key.partition_for, KEYS["float"])) == expected
    assert table_partitions(key, pa.table({"k": KEYS["float"]})).tolist() == expected
    assert key.partition_for(0.1) == partition_of(0.1, JOURNALS)


def is_allowed(content_type, kind, wider):
    with contextlib.suppress(InvalidInputError):
        check_evolution({"k": kind}, {"k": wider}, content_type)
        return True
    return False


@pytest.mark.parametrize(
    ("content_type", "kind", "wider"),
    [(one, *pair) for one in FRAMINGS for pair in WIDENINGS if is_allowed(one, *pair)],
)
def test_a_widening_moves_no_key_and_alters_no_value(content_type, kind, wider):
    record, rows = table(content_type, kind), [{"k": one} for one in KEYS[kind]]
    widened = altered(record, Alteration(widen={"k": wider}))
    check_keys_stay(record, widened)
    framing, after = table_framing(record), table_framing(widened)
    expected = list(map(TableKey(record).partition_of, rows))
    assert list(map(TableKey(widened).partition_of, rows)) == expected
    data = b"".join(map(framing.encode, rows))
    batch = to_arrow(framing, data)
    data += codec.encode_batch(framing, batch)
    assert table_partitions(TableKey(widened), batch).tolist() == expected
    for found in read_partitions(widened, data):
        assert found == expected * 2

    values = [at_midnight(row["k"]) for row in rows]
    assert to_arrow(after, data)["k"].to_pylist() == values * 2
    # Enough rows for the reader of uniform lines.
    assert to_arrow(after, data * 128)["k"].to_pylist() == values * 256
    assert to_arrow(after, codec.encode_batch(after, batch))["k"].to_pylist() == values
    python = {"big": int, "dou": float, "dec": Decimal, "tim": datetime.datetime}
    item = python[wider.removeprefix("array<")[:3]]
    row_type = msgspec.defstruct("Row", [("k", list[item | None] if "<" in wider else item)])
    assert table_framing(widened, row_type)._decode_all(data).values == [*map(row_type, values)] * 2


def at_midnight(value):
    if isinstance(value, list):
        return list(map(at_midnight, value))
    is_day = isinstance(value, datetime.date)
    return datetime.datetime.combine(value, datetime.time()) if is_day else value


@pytest.mark.parametrize("content_type", [JSON_LINES, CSV])
def test_floats_keep_their_digits_as_doubles(content_type):
    record = table(content_type, "float")
    framing, numbers = table_framing(record), [0.1, 1e16, -0.0, 3.4e38, 1e-45, math.inf]
    after = table_framing(altered(record, Alteration(widen={"k": "double"})))
    data = b"".join(framing.encode({"k": one}) for one in numbers)
    batch = to_arrow(framing, data)
    data += codec.encode_batch(framing, batch) + codec.encode_batch(after, batch)
    assert repr(to_arrow(after, data)["k"].to_pylist()) == repr(numbers * 3)
    assert repr([float(row["k"]) for row in after._decode_all(data).values]) == repr(numbers * 3)


@pytest.mark.parametrize("content_type", FRAMINGS)
@pytest.mark.parametrize(("kind", "limit"), [("double", 2**53), ("float", 2**24)])
def test_an_integer_is_not_rounded_on_its_way_in(content_type, kind, limit):
    framing = table_framing(table(content_type, kind))
    nested = table_framing(table(content_type, f"array<{kind}>"))
    refusal = f"column 'k' takes {kind}, which would round the integer -?{limit + 1}"
    for number in (limit + 1, -limit - 1, Decimal(limit + 1)):
        with pytest.raises(RecordError, match=refusal):
            framing.encode({"k": number})
        with pytest.raises(RecordError, match=refusal):
            nested.encode({"k": [number]})
    for source in (pa.int64(), pa.uint64(), pa.decimal128(20, 0)):
        with pytest.raises(RecordError, match=refusal):
            codec.encode_batch(framing, pa.table({"k": pa.array([1, None, limit + 1], source)}))
    held = [limit, limit + 2, -4 * limit]
    data = b"".join(framing.encode({"k": one}) for one in held)
    data += codec.encode_batch(framing, pa.table({"k": held}))
    assert to_arrow(framing, data)["k"].to_pylist() == held * 2


def test_with_no_schema_a_key_is_what_json_holds():
    record = table(JSON_LINES, None)
    key, framing = TableKey(record), table_framing(record)
    for kind, keys in KEYS.items():
        rows = [{"k": one} for one in [*keys, None]]
        expected = list(map(key.partition_of, rows))
        for found in read_partitions(record, b"".join(map(framing.encode, rows))):
            assert found == expected
        if kind != "json":
            batch = pa.Table.from_pylist(rows, codec.to_arrow_schema({"k": kind}))
            expected = table_partitions(key, batch).tolist()
            for found in read_partitions(record, codec.encode_batch(framing, batch)):
                assert found == expected
    for one in (7, "7", 1.5, Decimal("1.50"), DAYS[0], uuid.UUID(int=1), (1, "a"), True, None):
        assert key.partition_of({"k": one}) == partition_of(one, JOURNALS)
    for odd in (b'{"k": {}}', b'{"k": [{}]}', b"[1]"):
        with pytest.raises(RecordError, match="'k'"):
            key.partition_of(loads(odd))


def test_a_json_key_is_hashed_as_its_text_where_it_has_no_plainer_form():
    key, texts = TableKey(table(JSON_LINES, "json")), ['{"a":[1.5]}', "[1E+999999999]"]
    expected = [partition_of(text, JOURNALS) for text in texts]
    spaced = ['{"a": [1.50]}', "[1e999999999]"]
    assert [key.partition_of({"k": loads(text, exact=True)}) for text in spaced] == expected
    assert table_partitions(key, pa.table({"k": spaced})).tolist() == expected


def test_an_object_is_the_same_key_in_any_order():
    key = TableKey(table(JSON_LINES, "json"))
    texts = ['{"a":1,"b":[{"c":2,"d":3}]}', '{"b":[{"d":3,"c":2}],"a":1}']
    assert [key.hashed(loads(text)) for text in texts] == [texts[0].encode()] * 2


def test_a_stored_time_with_nanoseconds_is_read_as_it_is_hashed():
    record, row = table(JSON_LINES, "timestamp"), {"k": "2024-01-02T00:00:00.000000900Z"}
    for found in read_partitions(record, (dumps(row) + b"\n") * 2):
        assert found == [TableKey(record).partition_of(row)] * 2


def test_typed_rows_are_keyed_by_what_is_stored():
    class Renamed(msgspec.Struct, omit_defaults=True):
        key: int | msgspec.UnsetType = msgspec.field(name="k", default=msgspec.UNSET)

    @dataclasses.dataclass
    class Keyless:
        n: int

    for kind in ("int", None):
        key = TableKey(table(JSON_LINES, kind))
        assert key.partition_of(Renamed(7)) == key.partition_for(7)
        assert key.partition_of(Renamed()) == key.partition_for(None)
        with pytest.raises(RecordError, match="a Keyless has no such field"):
            key.partition_of(Keyless(1))
    record = altered(table(PROTOBUF, "int"), Alteration(rename={"k": "number"}))
    unset = descriptor_pb2.EnumValueDescriptorProto()
    assert TableKey(record).partition_of(unset) == partition_of(None, JOURNALS)


def test_a_key_that_contradicts_its_row_is_refused():
    key = TableKey(table(JSON_LINES, "decimal(9,2)"))
    assert {key.partition_of({"k": "1.50"}, same) for same in (1.5, "1.5", Decimal("1.500"))} == {
        partition_of(1.5, JOURNALS)
    }
    assert TableKey(table(CSV, "int")).partition_of({"k": 7}, "7") == partition_of(7, JOURNALS)
    for row in ({"k": 2}, {}):
        with pytest.raises(RecordError, match="the key 1 would put it in the wrong partition"):
            key.partition_of(row, 1)
    # Bytes say nothing of their key.
    assert TableKey(table(PROTOBUF, None)).partition_of(b"", 7) == partition_of(7, JOURNALS)


@pytest.mark.parametrize(
    ("kind", "wider", "fields", "is_refused"),
    [
        ("float", "double", {}, True),
        ("array<float>", "array<double>", {}, True),
        ("float", "double", {"partitions": ("t/part=000",)}, False),
        ("float", "double", {"key": "n"}, False),
        (None, "timestamp", {}, True),
        (None, "bigint", {}, False),
        ("int", "double", {"key": None, "latest_per": ("k",)}, True),
        ("int", "bigint", {"key": None, "latest_per": ("k",)}, False),
        ("int", "double", {"latest_per": ("k",)}, False),
    ],
)
def test_a_change_that_would_part_equal_keys_is_refused(kind, wider, fields, is_refused):
    record = msgspec.structs.replace(table(JSON_LINES, kind), **fields)
    changed = altered(record, Alteration(**{"widen" if kind else "add": {"k": wider}}))
    refusal = pytest.raises(InvalidInputError, match="would go to other partitions")
    with refusal if is_refused else contextlib.nullcontext():
        check_keys_stay(record, changed)

"""Rows follow their columns through adds, widenings, renames and drops, in every framing."""

import dataclasses
import datetime
import decimal
import io
import pickle
import random

import fastavro
import msgspec
import pyarrow as pa
import pytest
from google.protobuf import descriptor_pb2

from newsreel import avro_header
from newsreel.client.tables import Table, framing_of
from newsreel.formats import uuids
from newsreel.formats.arrow import codec
from newsreel.formats.errors import RecordError
from newsreel.formats.evolved import stored_lines, table_framing
from newsreel.formats.framing import AVRO, CSV, JSON_LINES, PROTOBUF, Framing, register_framing
from newsreel.formats.json.rows import JsonFraming
from newsreel.formats.json.stamping import drafts_for
from newsreel.formats.values import fitter
from newsreel.model.errors import InvalidInputError
from newsreel.model.schema import row_type
from newsreel.model.spec import JournalSpec
from newsreel.model.table_changes import Alteration, altered, from_specs
from newsreel.model.values import Journal


@register_framing
class Pickled(Framing):
    content_type = "application/x-pickled-hex"

    def encode(self, value, uuid=None):
        return pickle.dumps((self._fit_to_write(value), uuid)).hex().encode() + b"\n"

    def acknowledgement(self, uuid):
        return self.encode({}, uuid)

    def split(self, data):
        return JsonFraming().split(data)

    def decode(self, frame):
        return pickle.loads(bytes.fromhex(frame.decode()))


BUILT_IN = [JSON_LINES, CSV, PROTOBUF, AVRO]
NAMES = ["a", "A", "b", "c d", 'e"', "a__2", "f"]
VALUES = {
    "int": lambda r: r.randrange(-(2**31), 2**31),
    "bigint": lambda r: r.randrange(-(2**53), 2**53),
    "float": lambda r: r.choice([0.1, 2.5, -3e38, 16777216.0]),
    "double": lambda r: r.uniform(-1e9, 1e9),
    "decimal(12,2)": lambda r: decimal.Decimal(r.randrange(10**12)) / 100,
    "decimal(30,4)": lambda r: decimal.Decimal(r.randrange(10**25)) / 10000,
    "string": lambda r: r.choice(["", "x", 'a,"b"\n']),
    "date": lambda r: datetime.date(2024, 1, r.randint(1, 31)),
    "timestamp_ntz": lambda r: datetime.datetime(2024, 1, 1, r.randrange(24)),
    "array<int>": lambda r: [r.randrange(9)] * r.randrange(3),
    "array<bigint>": lambda r: [2**40],
    "struct<x:int>": lambda r: {"x": r.randrange(9)},
}
WIDER = {
    "int": ["bigint", "double", "decimal(12,2)"],
    "bigint": ["double", "decimal(30,4)"],
    "float": ["double"],
    "decimal(12,2)": ["decimal(30,4)"],
    "date": ["timestamp_ntz"],
    "array<int>": ["array<bigint>"],
}


def record_of(content_type, schema, *changes, name="t"):
    labels = {"table": name, "content-type": content_type}
    record = from_specs(name, [JournalSpec(f"{name}/part=000", labels=labels, schema=schema)], "1")
    for change in changes:
        record = altered(record, Alteration(**change))
    return record


def journal_of(record):
    spec = JournalSpec(record.partitions[0], labels={"table": record.name})
    return Journal(record.applied_to(spec), 1, table=record)


def to_arrow(framing, data, **options):
    return codec.decode_batch(framing, data, journal="t", offset=0, **options).take()


def random_change(chance, schema):
    one, other = chance.choice(list(schema)), chance.choice(list(schema))
    return chance.choice(
        [
            Alteration(add={chance.choice(NAMES): chance.choice(list(VALUES))}),
            Alteration(add={chance.choice(NAMES): chance.choice(list(VALUES))}),
            Alteration(widen={one: chance.choice(WIDER.get(schema[one], [schema[one]]))}),
            Alteration(rename={one: chance.choice(NAMES)}),
            Alteration(rename={one: other, other: one}),
            Alteration(drop=(one,)),
            Alteration(drop=(one,), add={one: chance.choice(list(VALUES))}),
        ]
    )


def write(chance, framing, rows):
    way, producer = chance.randrange(3), uuids.Producer()
    if way == 0:
        return b"".join(map(framing.encode, rows))
    if way == 1:
        batch = pa.RecordBatch.from_pylist(rows, codec.to_arrow_schema(framing.schema))
        return codec.encode_batch(framing, batch)
    drafts = drafts_for(framing, producer)
    for row in rows:
        drafts.add(row)
    return drafts.take() + framing.acknowledgement(producer.next(uuids.ACK_TXN))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("content_type", [*BUILT_IN, Pickled.content_type])
def test_rows_follow_random_changes(content_type, seed):
    chance = random.Random(seed)
    record, data, model = record_of(content_type, {"a": "int", "b": "date", "f": "float"}), b"", []
    for _ in range(16):
        change = random_change(chance, record.schema)
        try:
            record = altered(record, change)
        except InvalidInputError:
            continue
        model = [
            {change.rename.get(n, n): value for n, value in row.items() if n not in change.drop}
            for row in model
        ]
        framing = pickle.loads(pickle.dumps(framing_of(journal_of(record))))
        schema = record.schema
        assert framing.schema == schema
        rows = [
            {name: VALUES[kind](chance) for name, kind in schema.items() if chance.random() < 0.7}
            for _ in range(3)
        ]
        data += write(chance, framing, rows)
        model += rows

        fit = fitter(row_type(schema), writing=True)
        expected = [dict.fromkeys(schema) | fit(row) for row in model]
        in_arrow = pa.RecordBatch.from_pylist(expected, codec.to_arrow_schema(schema))
        assert to_arrow(framing, data).equals(in_arrow, check_metadata=True)
        some = chance.sample(list(schema), chance.randint(0, len(schema)))
        assert to_arrow(framing, data, columns=some).equals(in_arrow.select(some))
        for reader in (framing, framing._exactly()):
            _, values, found, *_ = reader._decode_all(data)
            stamps = (found[16 * at : 16 * at + 16] or None for at in range(len(values)))
            pairs = zip(values, stamps, strict=True)
            values = [fit(value) for value, uuid in pairs if not uuids.is_acknowledgement(uuid)]
            assert pa.RecordBatch.from_pylist(values, in_arrow.schema).equals(in_arrow)


CHANGES = [{"rename": {"n": "number"}, "drop": ("name",)}, {"add": {"name": "string"}}]
FIRST = {"name": "string", "n": "int"}


def old_and_new(content_type, type=None, count=1):
    before = table_framing(record_of(content_type, FIRST))
    framing = table_framing(record_of(content_type, FIRST, *CHANGES), type)
    old, new = before.encode({"name": "old", "n": 1}), framing.encode({"name": "new", "number": 2})
    return framing, old * count + new * count


@pytest.mark.parametrize("content_type", BUILT_IN)
def test_rows_are_typed_by_todays_names(content_type):
    @dataclasses.dataclass
    class Row:
        number: int
        name: str | None = None

    framing, data = old_and_new(content_type, Row)
    data += framing.encode(Row(3, "typed")) + (odd := framing.encode({"name": "no number"}))
    *rows, bad = framing._decode_all(data).values
    assert rows == [Row(1), Row(2, "new"), Row(3, "typed")]
    assert bad.data == odd
    assert "number" in bad.reason

    message = descriptor_pb2.EnumValueDescriptorProto
    framing, data = old_and_new(content_type, message)
    mine = message(name="mine", number=3)
    values = framing._decode_all(data + framing.encode(mine)).values
    assert values == [message(number=1), message(name="new", number=2), mine]


@pytest.mark.parametrize("content_type", BUILT_IN)
def test_old_names_are_refused_and_errors_have_todays(content_type):
    framing, _ = old_and_new(content_type)
    for row, reason in [
        ({"n": 1}, "no column 'n'"),
        ({"name__3": "x"}, "no column 'name__3'"),
        ({"name": 1}, "column 'name' takes string"),
        ({"number": "x"}, "column 'number' takes int"),
    ]:
        with pytest.raises(RecordError, match=reason):
            framing.encode(row)
        with pytest.raises(RecordError, match=reason):
            codec.encode_batch(framing, pa.Table.from_pylist([row]))


@pytest.mark.parametrize("content_type", BUILT_IN)
def test_a_changed_table_is_still_read_a_column_at_a_time(content_type, monkeypatch):
    framing, data = old_and_new(content_type, count=300)
    # CSV's parser wants rows of one width, so those around the change go one by one.
    half = data[: framing.split(data)[299]]
    monkeypatch.setattr(type(framing.reader), "decode", None)
    assert to_arrow(framing, half).to_pylist() == [{"number": 1, "name": None}] * 300
    assert to_arrow(framing, data[len(half) :]).to_pylist() == [{"number": 2, "name": "new"}] * 300


def test_a_stock_reader_reads_avro_across_a_rename_and_a_drop():
    journal = journal_of(record_of(AVRO, FIRST, CHANGES[0]))
    data = table_framing(record_of(AVRO, FIRST)).encode({"name": "old", "n": 1})
    data += framing_of(journal).encode({"number": 2})
    assert list(fastavro.reader(io.BytesIO(avro_header(journal) + data))) == [
        {"_uuid": None, "dropped_1": "old", "number": 1},
        {"_uuid": None, "dropped_1": None, "number": 2},
    ]
    with pytest.raises(InvalidInputError, match="Pass the journal itself"):
        avro_header(journal.spec)


def test_json_lines_with_several_names_of_a_column_or_none():
    framing, _ = old_and_new(JSON_LINES)
    data = b'{"n":1,"number":2}\n{"number":2,"n":1}\n{"number":null,"n":1}\n{"name":"old"}\n'
    assert framing._decode_all(data).values == [{"number": 2}, {"number": 2}, {"number": 1}, {}]
    assert to_arrow(framing, data)["number"].to_pylist() == [2, 2, 1, None]
    with pytest.raises(RecordError, match="no column 'other'"):
        to_arrow(framing, b'{"other":1}\n')
    with pytest.raises(RecordError, match="column 'number' takes int"):
        to_arrow(framing, b'{"n":"x"}\n')


def test_a_table_that_is_stored_as_named_has_a_plain_framing():
    record = record_of(JSON_LINES, FIRST, {"add": {"x": "int"}, "widen": {"n": "bigint"}})
    assert type(table_framing(record)) is type(framing_of(journal_of(record))) is JsonFraming


def test_a_doors_lines_change_only_where_a_name_was_used_again():
    data = b'{"number": 1.0}\r\n\n{"name": "a", "number": 1e0}\n\xef\xbb\xbf{"name":"b"}\n'
    assert stored_lines(record_of(JSON_LINES, FIRST, CHANGES[0]), data) is data
    record = record_of(JSON_LINES, FIRST, *CHANGES)
    moved = next(one for one in record.columns if not one.dropped_at and one.name != one.stored)
    for other in (moved.name, moved.stored):
        twice = f'{{"{moved.name}":1,"{other}":2}}\n'.encode()
        assert stored_lines(record, twice) is twice
    assert stored_lines(record, data) == (
        b'{"number": 1.0}\r\n\n{"name__3":"a","number":1e0}\n{"name__3":"b"}\n'
    )


@pytest.mark.parametrize(
    ("content_type", "other", "changes", "is_shared"),
    [
        (JSON_LINES, {"n": "bigint", "x": "int"}, [], True),
        (JSON_LINES, FIRST, CHANGES, False),
        (CSV, FIRST | {"x": "int"}, [], True),
        (CSV, {"n": "int", "name": "string"}, [], False),
        (AVRO, FIRST | {"n": "double"}, [], False),
    ],
)
def test_tables_are_read_together_only_if_stored_alike(content_type, other, changes, is_shared):
    records = [record_of(content_type, FIRST), record_of(content_type, other, *changes, name="u")]
    both = Table("t", list(map(journal_of, records)), "table")
    if is_shared:
        assert both.framing().schema == FIRST | other
    else:
        with pytest.raises(InvalidInputError, match="'t', 'u', which store their columns diff"):
            both.framing()
    twin = msgspec.structs.replace(records[1], name="v")
    assert Table("u", [journal_of(records[1]), journal_of(twin)], "table").framing().schema

"""Keys and headers in every framing: what comes back, how it is stored, and what is refused."""

import copy
import dataclasses
import datetime
import decimal
import io
import pickle
import random
import uuid

import fastavro
import msgspec
import pyarrow as pa
import pytest

from newsreel import Headers
from newsreel.formats import uuids
from newsreel.formats.arrow import codec
from newsreel.formats.arrow.uuids import next_uuids
from newsreel.formats.checking import bytes_reader, verdict_on
from newsreel.formats.enclosing import Encloser
from newsreel.formats.envelope import Envelope
from newsreel.formats.errors import RecordError
from newsreel.formats.evolved import table_framing
from newsreel.formats.framing import content_type_of, without_envelope
from newsreel.formats.json.stamping import drafts_for
from newsreel.model.errors import InvalidInputError, NewerFormatError
from newsreel.model.table import TableRecord
from newsreel.model.table_changes import Alteration, altered, first_columns
from newsreel.records.skimming import skim
from tests.formats.test_framings import FRAMINGS, UUID, UUID_TEXT, decode, make

SCHEMA = {"id": "bigint", "note": "string"}
TEXTS = ["", "oslo", 'a"b,\n\r\\', "é\u2028😀", "\0", '"_uuid"', '"_newsreel":', ", _newsreel:e30="]
BYTES = [b"", b"\xff\n", b"\x66\x33\x93\x36", b"\xc3newsreel-avro\x00\x01", bytes(range(256))]
KEYS = [
    *TEXTS,
    *BYTES,
    *("\ud800", 0, -7, 2**63, -(2**80), True, 1.0, 0.1, float("inf"), decimal.Decimal("1.10")),
    *(datetime.date(2024, 1, 31), datetime.datetime(2024, 1, 31), uuid.UUID(int=7)),
    *(datetime.datetime(2024, 1, 31, 1, 2, 3, 4, datetime.UTC), (), ("a", (1, b"x"), None), [1]),
]


@dataclasses.dataclass
class Row:
    id: int | None = None
    note: str | None = None


class StrictRow(msgspec.Struct, forbid_unknown_fields=True):
    id: int | None = None
    note: str | None = None


def record_of(name, schema=SCHEMA):
    columns, kind = first_columns(schema), content_type_of(name)
    return TableRecord(name="t", id="1", columns=columns, content_type=kind, partitions=("j",))


def refusal(record, data):
    return verdict_on(record, "j", bytes_reader(data), [len(data)]).misfit


def enclosed(framing, value, key=None, headers=None, stamp=None):
    return Encloser(framing).enclose(framing.encode(value, stamp), key, headers)


def carried(decoded):
    envelopes = decoded.envelopes or [Envelope()] * len(decoded.values)
    return repr([(one.key, one.headers.items()) for one in envelopes])


def random_records(chance):
    keys = chance.choice([KEYS + [None] * 9, TEXTS, [1, 2], [None]])
    most = chance.choice([0, 3])
    for number in range(chance.choice([1, 20, 300])):
        row = {"id": chance.choice([number, None]), "note": chance.choice([*TEXTS, None])}
        values = chance.choices([*TEXTS, *BYTES, None], k=chance.randint(0, most))
        yield row, chance.choice(keys), [(chance.choice(TEXTS[:4]), one) for one in values]


@pytest.mark.parametrize("name", FRAMINGS)
@pytest.mark.parametrize("seed", range(12))
def test_they_come_back_exactly_and_no_reader_shows_them(name, seed):
    chance, producer, record = random.Random(seed), uuids.Producer(), record_of(name)
    framing, records = table_framing(record), list(random_records(chance))
    share = chance.choice([0, 0.5, 1])
    stamps = [producer.next(1) if chance.random() < share else None for _ in records]
    frames = [enclosed(framing, *one, stamp) for one, stamp in zip(records, stamps, strict=True)]
    data, rows = b"".join(frames), [row for row, _, _ in records]
    wanted = repr([(key, headers) for _, key, headers in records])

    assert not refusal(record, data)
    assert [framing.uuid_of(frame) for frame in frames] == stamps
    assert [without_envelope(framing, one) for one in frames] == [
        *map(framing.encode, rows, stamps)
    ]
    assert skim(framing, data)[:3] == (frames, b"", framing._decode_all(data).uuids)
    for kind in (None, Row, StrictRow):
        decoded = table_framing(record, kind)._decode_all(data)
        assert decoded.sizes == list(map(len, frames))
        assert decoded.values == [kind(**row) if kind else row for row in rows]
        assert carried(decoded) == wanted
    assert carried(framing._strictly()._decode_all(data)) == wanted
    batch = decode(framing, data)
    assert batch.take().to_pylist() == rows
    assert list(batch.clocks) == [uuids.parse(one)[1] if one else 0 for one in stamps]

    later = altered(record, Alteration(add={"more": "string"}, rename={"note": "text"}))
    assert carried(table_framing(later)._decode_all(data)) == wanted
    assert decode(table_framing(later), data).take().to_pylist() == [
        {"id": row["id"], "text": row["note"], "more": None} for row in rows
    ]


@pytest.mark.parametrize("name", FRAMINGS)
def test_a_transactions_drafts_make_the_same_frames(name):
    framing, clock = make(name, None if name == "jsonl" else SCHEMA), 1 << 60
    drafts = drafts_for(framing, uuids.Producer(1 << 40, clock))
    records = [({}, "a", []), ({}, None, []), *random_records(random.Random(5))]
    for row, key, headers in records:
        drafts.add(row)
        drafts.enclose(key, headers)
    drafts.add({"id": 1})
    with pytest.raises(RecordError):
        drafts.enclose(None, {"a": 1})
    data = drafts.take()
    found = framing._decode_all(data).uuids
    stamps = [found[at : at + 16] for at in range(0, len(found), 16)]
    pairs = zip(records, stamps, strict=True)
    assert data == b"".join(enclosed(framing, *one, stamp) for one, stamp in pairs)


@pytest.mark.parametrize("name", FRAMINGS)
@pytest.mark.parametrize("schema", [SCHEMA, {"note": "string"}, {"list": "array<int>"}])
@pytest.mark.parametrize("stamped", [False, True])
def test_a_batch_gets_the_frames_that_its_rows_would(name, schema, stamped, monkeypatch):
    framing = make(name, schema)
    rows = [{"id": n, "note": None if n % 2 else "x", "list": [n]} for n in range(300)]
    rows = [{column: row[column] for column in schema} for row in rows]
    batch = pa.Table.from_pylist(rows, codec.to_arrow_schema(schema))
    for some in (TEXTS, BYTES, [1, -2], [datetime.date(2024, 1, 31)], [[1, 2]], []):
        keys = ([*some, None] * 300)[:300]
        stamps = next_uuids(uuids.Producer(), 300, 1) if stamped else None
        frames = codec.encode_frames(framing, batch, stamps, pa.array(keys)).to_pylist()
        each = [one.tobytes() for one in stamps] if stamped else [None] * 300
        triples = zip(rows, keys, each, strict=True)
        assert frames == [enclosed(framing, row, key, None, one) for row, key, one in triples]
        assert framing._decode_all(b"".join(frames)).values == rows
        if schema is SCHEMA:
            monkeypatch.setattr(codec._Decoder, "_add_each", None)  # It stays on the fast path.
        assert decode(framing, b"".join(frames)).take().to_pylist() == rows


def test_known_bytes():
    json, csv = make("jsonl"), make("csv")
    assert enclosed(json, {"id": 1}, None, {}) == b'{"id":1}\n'
    assert enclosed(json, {"id": 1}, "oslo") == b'{"_newsreel":{"v":1,"key":"oslo"},"id":1}\n'
    assert enclosed(json, {}, 7, [("a", b"\0")], UUID) == (
        b'{"_uuid":"%s","_newsreel":{"v":1,"key":7,"headers":[["a",{"bytes":"AA=="}]]}}\n'
        % UUID_TEXT.encode()
    )
    assert enclosed(csv, ["a"], 7) == b"a, _newsreel:eyJ2IjoxLCJrZXkiOjd9\n"
    assert enclosed(make("protobuf"), b"\x10\x01", 7)[8:] == (
        b'\xfa\xff\xff\xff\x0f\x0f{"v":1,"key":7}\x10\x01'
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("csv", one) for one in ([""], ["", ""], ["a", " _newsreel:eyJ2IjoxLCJrZXkiOjd9"])),
        *(("protobuf", one) for one in (b"", b"not a message")),
        ("jsonl", {}),
    ],
)
def test_values_with_no_schema(name, value):
    framing = make(name)
    assert framing._open(framing.encode(value)) == (value, None, Envelope())
    for stamp in (None, UUID):
        frame = enclosed(framing, value, "k", {"a": "b"}, stamp)
        assert framing._open(frame) == (value, stamp, Envelope("k", Headers({"a": "b"})))


def test_stock_avro_reads_the_columns():
    framing = make("avro", SCHEMA)
    row = {"id": 1, "note": "a"}
    data = framing.encode(row) + enclosed(framing, row, "k", None, UUID)
    assert list(fastavro.reader(io.BytesIO(framing.header() + data))) == [
        {"_uuid": None, **row},
        {"_uuid": {"uuid": UUID, "envelope": '{"v":1,"key":"k"}'}, **row},
    ]


def test_a_value_with_no_place_leaves_its_key_out_and_refuses_headers():
    assert enclosed(make("jsonl"), [1], "k") == enclosed(make("jsonl"), [1], b"k", {}) == b"[1]\n"
    with pytest.raises(RecordError, match="only a JSON object can hold headers"):
        enclosed(make("jsonl"), [1], "k", {"a": "b"})


@pytest.mark.parametrize("headers", ["ab", 5, ["ab"], {1: "a"}, {"a": 1}, {"a": "\ud800"}])
def test_bad_headers_are_refused(headers):
    with pytest.raises(RecordError, match="header"):
        enclosed(make("jsonl"), {}, None, headers)


def test_a_field_of_the_reserved_name_is_refused():
    own = msgspec.defstruct("Own", [("a", int)], rename={"a": "_newsreel"})
    evolved = table_framing(altered(record_of("jsonl"), Alteration(drop=("note",))))
    for framing in (make("jsonl"), make("jsonl", SCHEMA), evolved):
        for value in ({"_newsreel": 1}, {"_newsreel": None}, own(1)):
            for write in (framing.encode, drafts_for(framing, uuids.Producer()).add):
                with pytest.raises(RecordError, match="'_newsreel' is kept"):
                    write(value)
    with pytest.raises(RecordError, match="'_newsreel' is kept"):
        make("jsonl").encode(msgspec.Raw(b'{"_newsreel":1}'))
    with pytest.raises(RecordError, match="'_newsreel' is kept"):
        codec.encode_batch(make("jsonl"), pa.table({"_newsreel": [1]}))
    for change in (Alteration(add={"_newsreel": "int"}), Alteration(rename={"id": "_NewsReel"})):
        with pytest.raises(InvalidInputError, match="is kept"):
            altered(record_of("jsonl"), change)
    assert make("jsonl").encode({"a": {"_newsreel": 1}}) == b'{"a":{"_newsreel":1}}\n'


@pytest.mark.parametrize(
    "member",
    [
        *(5, None, {}, {"v": 1}, {"key": "a"}, {"v": True, "key": "a"}, {"v": 1, "other": 1}),
        *({"v": 1, "key": 1.5}, {"v": 1, "key": {"date": "x"}}, {"v": 1, "key": {"decimal": "x"}}),
        *({"v": 1, "headers": {"a": "b"}}, {"v": 1, "headers": [["a", {}]]}),
    ],
)
def test_a_member_that_is_no_envelope_is_refused_but_read_whole_where_stored(member):
    row = {"id": 1, "_newsreel": member}
    line = msgspec.json.encode(row) + b"\n"
    for schema in (None, SCHEMA):
        assert "'_newsreel' is kept" in refusal(record_of("jsonl", schema), line)
    data = line + enclosed(make("jsonl"), {"id": 2}, "k")
    decoded = make("jsonl")._decode_all(data)
    assert (decoded.values, carried(decoded)) == ([row, {"id": 2}], "[(None, []), ('k', [])]")
    column = decode(make("jsonl", {"id": "int", "_newsreel": "json"}), data).take()["_newsreel"]
    assert [one and msgspec.json.decode(one) for one in column.to_pylist()] == [member, None]


@pytest.mark.parametrize("name", FRAMINGS)
def test_malformed_and_later_envelopes(name):
    record = record_of(name)
    framing = table_framing(record)

    def frame(text):
        return framing._enclose(framing.encode({"id": 1}), framing._seal(text))

    assert "malformed" in refusal(record, frame(b'{"v":1,"headers":5}'))
    if name != "csv":  # Whose envelope stays text.
        assert len(decode(framing, frame(b'{"v":1,"key":"\xff"}')).bad) == (name != "protobuf")
    timed = frame(b'{"v":1,"ts":17}')
    assert (refusal(record, timed), framing._open(timed)[2].ts) == ("", 17)
    later = frame(b'{"v":2,"deleted":true}')
    assert "format version 2" in refusal(record, later)
    assert skim(framing, later).frames == [later]
    for read in (framing._decode_all, lambda data: decode(framing, data)):
        with pytest.raises(NewerFormatError):
            read(later)


def test_headers_are_like_a_dict_that_loses_nothing():
    pairs = [("a", "1"), ("b", b"2"), ("a", "3")]
    headers = Headers(pairs)
    assert (headers["a"], headers.get("c"), headers.get_all("a")) == ("3", None, ["1", "3"])
    assert (list(headers), headers.values(), len(headers)) == (["a", "b", "a"], ["1", b"2", "3"], 3)
    assert headers == pairs == headers.items()
    assert dict(headers) == {"a": "3", "b": b"2"} != headers
    assert (Headers(), bool(Headers()), Headers({"a": "1"})) == ({}, False, {"a": "1"})
    assert {pickle.loads(pickle.dumps(headers)), copy.deepcopy(headers)} == {Headers(headers)}

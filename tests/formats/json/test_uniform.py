"""The shortcuts for many JSON lines at once, against the parser and the per-record code."""

import datetime
import decimal
import json
import math
import random

import numpy as np
import pyarrow as pa
import pytest

from newsreel.formats import uuids
from newsreel.formats.arrow.codec import decode_batch, encode_batch, encode_frames, to_arrow_schema
from newsreel.formats.arrow.uuids import next_uuids
from newsreel.formats.framing import PARSE_ERRORS
from newsreel.formats.json import columns_in
from newsreel.formats.json.columns_in import cut_frames, parse_frames
from newsreel.formats.json.rows import JsonFraming
from newsreel.model.schema import row_type

STAMP = uuids.build(0x0123456789AB, 0x1EEA838B4CC80140, uuids.CONTINUE_TXN)
ACK = uuids.build(0x0123456789AB, 0x1EEA838B4CC80280, uuids.ACK_TXN)
ACK_LINE = JsonFraming().acknowledgement(ACK)
STAMP_TEXT = b'"%s"' % uuids.to_text(STAMP).encode()

SHORT = b"0 -0 7 -7 10 1234 -123 9999999 -9999999 10000000 99999999".split()
LONG = b"-10000000 100000000 2147483647 -2147483648".split()
PLAIN = {
    "boolean": [b"true", b"false"],
    "int": SHORT + LONG,
    "bigint": [*SHORT, b"9223372036854775807", b"-9223372036854775808"],
    "double": b"0 -0.0 1.5 -2E+3 1e-7 0.1 1.7976931348623157e308 5e-324 9007199254740993".split(),
    "string": [b'""', b'"null"', b'"a,b"', b'"}{: "', '"é\u2028😀\x7f"'.encode(), b'"ab"'],
    "binary": [b'""', b'"AA=="', b'"null"'],
    "date": [b'"0001-01-01"', b'"2024-02-29"', b'"9999-12-31"'],
    "timestamp": [b'"2024-02-29T23:59:59Z"', b'"1969-12-31T00:00:00.000001+02:00"'],
    "timestamp_ntz": [b'"2024-02-29T23:59:59"', b'"1969-12-31T00:00:00.25"'],
}
PARSED_ONLY = {
    "float": [b"0.1"],
    "decimal(5,2)": [b"1.25"],
    "json": [b"1", b'"a"'],
    "array<int>": [b"[1]"],
    "map<string,int>": [b'{"a":1}'],
    "struct<a:int>": [b'{"a":1}'],
}
ODD = [
    *b"- -- --1 +1 00 01 -00 -01 00000001 000000001 1- 1.0 1. .5 -.5 1e2 1e 0x10 1_0 / :".split(),
    *b"2147483648 -2147483649 9223372036854775808 -9223372036854775809 -0".split(),
    *b"1e308 1e309 -1e999 1e-999 1e4294967297 1e-4294967297 NaN Infinity inf".split(),
    *b'nul nulll -null Null True truefalse 1 true [] {} "1" "NaN" " "a a" "a"b" "a," ","'.split(),
    *rb'"\n" "\"" "\\" "\" "\u00e9" "\ud800" "\x" "a,\"b\":1" 1,"a":2 "x","a":"y"'.split(),
    *(b'"%s"' % text for text in (b"\xff", b"\xc3", b"\xc0\x80", b"\xed\xa0\x80", b"\t", b"\0")),
    *b'"2023-02-29" "0000-01-01" "2024-01-01T24:00:00Z" "2024-01-01T00:00:00" "A"'.split(),
    *(b"", b" 1", b"1 ", b"1\0", b"\x001", b"null\0", b"null\0\0\0\0", b"\0null", b"null "),
    *(b'1, "a":2', b"1" + b"0" * 30, b"1" + b"0" * 400, "\u0661".encode(), b"\xb1"),
]


def line(members):
    return b"{%s}\n" % b",".join(b'"%s":%s' % (name.encode(), text) for name, text in members)


def outcome(schema, count, columns, stamps):
    """Values by their text, so that -0.0 differs from 0.0."""
    batch = pa.record_batch(columns, names=list(schema))
    assert batch.schema.types == to_arrow_schema(schema).types
    batch.validate(full=True)
    return repr(batch.to_pylist()), uuids.NIL * count if stamps is None else stamps.tobytes()


def is_cut(schema, lines, columns=None):
    """Whether the shortcut takes these lines. If so, all three ways must read the same."""
    lines = [one + b"\n" for one in b"".join(lines).split(b"\n")[:-1]]
    framing, frames = JsonFraming(schema), pa.array([b"before\n", *lines], pa.large_binary())[1:]
    wanted = {name: schema[name] for name in columns or schema}
    try:
        cut = cut_frames(framing, row_type(wanted), frames)
    except PARSE_ERRORS:
        return False
    found = outcome(wanted, len(lines), *cut)
    parsed = parse_frames(framing, row_type(wanted), frames)
    assert found == outcome(wanted, len(lines), *parsed), lines
    values, stamps = zip(*map(framing.decode, lines), strict=True)
    rows = [{n: framing._fit_to_read[n](value.get(n)) for n in wanted} for value in values]
    expected = pa.RecordBatch.from_pylist(rows, to_arrow_schema(wanted))
    assert cut[0] == expected.columns, lines
    assert found[1] == b"".join(stamp or uuids.NIL for stamp in stamps), lines
    return True


@pytest.mark.parametrize("kind", PLAIN)
def test_plain_values_are_cut_wherever_they_lie(kind):
    schema = {"a": kind, "b": kind}
    for text in [*PLAIN[kind], b"null"]:
        # The first value of a block may end less than a word from its beginning.
        assert is_cut(schema, [line([("a", text)])]), text
        assert is_cut(schema, [line([("b", text), ("a", b"null")]), ACK_LINE] * 2), text
    assert is_cut(schema, [line([("a", one), ("b", one)]) for one in [*PLAIN[kind], b"null"]])


@pytest.mark.parametrize("kind", PLAIN)
def test_odd_values_are_read_alike_or_left_to_the_parser(kind):
    schema = {"before": "int", "a": kind}
    for text in ODD:
        is_cut(schema, [line([("before", b"1"), ("a", one)]) for one in (PLAIN[kind][0], text)])


@pytest.mark.parametrize(
    "odd",
    [
        b'{"a":1,"b":"x"}\r\n',
        b'{"a":1,"a":2}\n',
        b'{"a":1,"b":"x","a":2}\n',
        b'{"b":"x","a":1}\n',
        b'{"a":1,"c":"x"}\n',
        b'{"a":1}\n{"a":1,"b":"x","b":"y"}\n',
        b'{"a":1,"b":"x"}{"a":1,"b":"x"}\n\n',
        b'{"a":1\n,"b":"x"}\n',
        b"{}\n",
        b"\n",
        ACK_LINE.replace(b"-", b",", 1),
        ACK_LINE.replace(b"-", b"0", 1),
    ],
)
def test_a_line_of_another_shape_is_left_to_the_parser(odd):
    schema, usual = {"a": "int", "b": "string"}, b'{"a":1,"b":"x"}\n'
    assert is_cut(schema, [usual, usual])
    assert not is_cut(schema, [odd, usual])
    assert not is_cut(schema, [usual, odd])
    is_cut(schema, [odd, odd])


def test_random_blocks_with_a_byte_changed_are_read_alike_or_left_to_the_parser():
    texts, taken = PLAIN | PARSED_ONLY, 0
    for seed in range(700):
        generator = random.Random(seed)
        names = generator.sample(["a", "b", "é", "c,d", "a longer name"], generator.randint(1, 4))
        schema = {n: generator.choice([*PLAIN, "int", "bigint"] * 5 + list(texts)) for n in names}
        choices = {n: [*texts[schema[n]], b"null"] for n in names[: generator.randint(1, 4)]}
        if generator.random() < 0.4:
            choices = {"_uuid": [STAMP_TEXT, STAMP_TEXT.upper(), b"null"]} | choices
        lines = [
            line([(name, generator.choice(some)) for name, some in choices.items()])
            if generator.random() < 0.85
            else ACK_LINE
            for _ in range(generator.randint(1, 10))
        ]
        data = bytearray(b"".join(lines))
        if seed % 3:
            at = generator.randrange(len(data) - 1)
            byte = generator.choice([*b'\0\n\r ",:\\-019.e{}', generator.randrange(256)])
            data[at : at + generator.randint(0, 1)] = [byte] * generator.choice([0, 1, 1])
        columns = generator.sample(names, generator.randint(1, len(names)))
        taken += is_cut(schema, [bytes(data)], columns)
    assert 200 < taken < 500


def test_every_byte_in_every_place_of_a_short_integer():
    schema = {"number": "bigint"}
    for text in (b"-12", b"null"):
        for at in range(len(text) + 1):
            for byte in range(256):
                changed = text[:at] + bytes([byte]) + text[at + 1 :]
                is_cut(schema, [line([("number", b"1")]), line([("number", changed)])])


def test_what_publishers_write_needs_no_parser(monkeypatch):
    framing = JsonFraming({"id": "bigint", "city": "string", "fare": "double", "day": "date"})
    rows = [
        {"id": (-7) ** (n % 20), "city": f"Oslo, {n}", "fare": n / 7 if n % 5 else None, "day": day}
        for n, day in enumerate([datetime.date(2024, 2, 29), None] * 150)
    ]
    batch = pa.RecordBatch.from_pylist(rows, to_arrow_schema(framing.schema))
    stamps = next_uuids(uuids.Producer(), len(rows), uuids.CONTINUE_TXN)
    monkeypatch.delattr(columns_in, "parse_frames")
    for data in (
        b"".join(map(framing.encode, rows)),
        encode_batch(framing, batch),
        ACK_LINE + encode_batch(framing, batch, stamps) + ACK_LINE,
    ):
        assert decode_batch(framing, data, journal="j", offset=0).take() == batch


@pytest.mark.parametrize("count", [1, 300])
def test_a_zero_that_older_arrow_refuses_is_read(count):
    framing, data = JsonFraming({"n": "int", "a": "double"}), b'{"n":1,"a":0e999}\n' * count
    rows = decode_batch(framing, data, journal="j", offset=0)
    assert rows.take().to_pylist() == [{"n": 1, "a": 0.0}] * count


def test_a_bad_line_among_many_is_named():
    lines = [b'{"number":%d}\n' % n for n in range(300)]
    lines[200] = b'{"number":null\0}\n'
    rows = decode_batch(JsonFraming({"number": "int"}), b"".join(lines), journal="j", offset=0)
    assert list(rows.bad) == [200]


MOMENTS = [datetime.datetime(1969, 12, 31, 1, 2, 3), datetime.datetime(2024, 1, 1, 0, 0, 0, 250001)]
WRITTEN = {
    "boolean": [True, False],
    "int": [0, -1, 2**31 - 1],
    "bigint": [0, -(2**63), *range(500)],
    "float": [0.5, -math.inf],
    "double": [0.0, -0.0, 0.1, math.nan],
    "decimal(5,2)": [decimal.Decimal("-1.25")],
    "string": ["", "null", 'a,"b"\\', "\n\0é", *map(str, range(20))],
    "binary": [b"", b"\xff\0"],
    "date": [datetime.date.min, datetime.date(1970, 1, 1)],
    "timestamp": [moment.replace(tzinfo=datetime.UTC) for moment in MOMENTS],
    "timestamp_ntz": MOMENTS,
    "array<string>": [[], ['"', None]],
    "struct<a:int>": [{"a": 1}, {"a": None}],
}


@pytest.mark.parametrize("seed", range(12))
def test_many_rows_are_written_like_few_and_like_single_records(seed):
    generator = random.Random(seed)
    kinds = generator.sample(list(WRITTEN), [1, 3, len(WRITTEN)][seed % 3])
    schema = {f'"{at}': kind for at, kind in enumerate(kinds)}
    framing, nulls = JsonFraming(schema), {name: generator.choice([0, 0.3, 1]) for name in schema}
    rows = [
        {
            name: None if generator.random() < nulls[name] else generator.choice(WRITTEN[kind])
            for name, kind in schema.items()
        }
        for _ in range(300)
    ]
    first = generator.choice([0, 3, 44])
    batch, rows = pa.RecordBatch.from_pylist(rows, to_arrow_schema(schema))[first:], rows[first:]
    stamps = next_uuids(uuids.Producer(), len(rows), 1) if seed % 2 else None
    many = encode_frames(framing, batch, stamps).to_pylist()
    few = []
    for part in (slice(0, 200), slice(200, None)):
        few += encode_frames(framing, batch[part], None if stamps is None else stamps[part])
    assert many == [frame.as_py() for frame in few]
    each = [None] * len(rows) if stamps is None else map(np.ndarray.tobytes, stamps)
    single = map(framing.encode, rows, each)
    assert repr(list(map(json.loads, many))) == repr(list(map(json.loads, single)))


@pytest.mark.parametrize("count", [1, 256])
def test_a_batch_with_no_columns_is_rows_of_nulls(count):
    batch = pa.record_batch({"gone": pa.nulls(count)}).select([])
    framing = JsonFraming({"a": "int", "b": "string"})
    assert encode_batch(framing, batch) == b'{"a":null,"b":null}\n' * count

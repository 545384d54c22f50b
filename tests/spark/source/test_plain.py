"""Spark's own reader gets only lines that it reads exactly as ours does."""

import datetime
import decimal
import random
import struct

import pyarrow as pa
import pytest

import newsreel.spark
from newsreel.formats.arrow.codec import decode_batch, encode_batch, to_arrow_schema
from newsreel.formats.enclosing import Encloser
from newsreel.formats.json.rows import JsonFraming
from newsreel.spark.source.json_plain import is_plainly_spelled, may_be_plain
from tests.spark.support import make_table, store

SCHEMA = {
    "id": "bigint",
    "b": "boolean",
    "i": "int",
    "f": "float",
    "d": "double",
    "s": "string",
    "n": "decimal(38,9)",
    "x": "binary",
    "day": "date",
    "t": "timestamp",
    "ntz": "timestamp_ntz",
    "a": "array<double>",
    "é.`": "struct<k:array<string>,t:timestamp>",
    "_corrupt_record": "string",
}
FRAMING = JsonFraming(SCHEMA)
ODD_VALUES = rb"""
    true 0 -0 -0.0 -0e0 1.0 1e2 1E+2 1e-400 1e999 3.5e38 1e-46 16777217 1.00000005960464477539062501
    2147483648 9007199254740993 -9223372036854775808 9223372036854775808 0.1234567891 01 NaN
    12345678901234567890123456789.123456789 123456789012345678901234567890 "" " " "1" "1,000" "1e3"
    "NaN" "Infinity" "-Infinity" "+Infinity" "INF" "true" "\u0000" "\ud800" "\ud83d\ude00" "\/"
    "AP8=" "AP8" "AP9=" "AA==" "AB==" "0000-01-01" "0001-01-01" "1582-10-10" "2023-02-29" "2024-2-3"
    "20240131" "2024-01-31T24:00:00Z" "2024-01-31T23:59:60Z" "2024-01-31T12:00:00.1234567Z"
    "2024-01-31T12:00:00.1+17:59" "2024-01-31T12:00:00-23:00" "2024-01-31T12:00:00-00:00"
    "0001-01-01T00:00:00+01:00" "9999-12-31T23:59:59-01:00" "1582-10-10T00:00:00Z"
    "2024-01-31T12:00Z"
    "2013-03-10T02:30:00" "0000-01-01T00:00:00" "1500-02-29T00:00:00"
    'a' [] [null] [-0] [1,"NaN"] [[1]]
    {} {"k":["a",null]} {"k":[1]} {"z":1} {"t":"1969-12-31T23:59:59.999999Z"} {"k":[],"k":null}
""".split()


def is_plain(line):
    if not is_plainly_spelled(FRAMING, line):
        return False
    return not decode_batch(FRAMING, line, journal="", offset=0).bad


def random_row(chance):
    moment = datetime.datetime.min + datetime.timedelta(microseconds=chance.randrange(315 * 10**15))
    double = struct.unpack("d", chance.randbytes(8))[0]
    text = "".join(chr(chance.choice([*range(128), 0x85, 0x2028, 0xFEFF, 0x1F600])) for _ in "abcd")
    zoned = moment.replace(tzinfo=datetime.UTC)
    values = [
        *(chance.getrandbits(64) - 2**63, True, chance.getrandbits(32) - 2**31),
        *(struct.unpack("f", chance.randbytes(4))[0], double, text),
        decimal.Decimal(f"{chance.randrange(10 ** chance.randrange(38))}e-9"),
        *(chance.randbytes(chance.randrange(5)), moment.date(), zoned, moment),
        *([double, None, -0.0, float("inf")], {"k": [text], "t": zoned}, text),
    ]
    return {name: v for name, v in zip(SCHEMA, values, strict=True) if chance.random() < 0.9}


def test_both_readers_agree_on_all_that_is_plain(spark, client, name):
    chance = random.Random(5)
    rows = [random_row(chance) for _ in range(300)]
    written = encode_batch(FRAMING, pa.Table.from_pylist(rows, to_arrow_schema(SCHEMA)))
    written += b"".join(map(FRAMING.encode, rows))
    enclose, keys = Encloser(FRAMING).enclose, ("a", '"},', -7, b"\xff", None)
    for row in [{}, *rows[:99]]:
        written += enclose(FRAMING.encode(row), chance.choice(keys), {"id": "1", "s": b"\0"})
    assert is_plain(written)

    odd = [b'{"%s":%s}\n' % (key.encode(), value) for key in SCHEMA for value in ODD_VALUES]
    for line in chance.choices(written.split(b"\n")[:-1], k=1000):
        place = chance.randrange(len(line))
        change = chance.choice(
            [b"", b"0", b"9", b"-", b"e", b".", b" ", b'"', b"\\", b"\xff", b"\r"]
        )
        odd.append(line[:place] + change + line[place + chance.randrange(2) :] + b"\n")
    accepted = list(filter(is_plain, [*odd, b"{}\n", b'{"id": 1, "s": "a"}\r\n']))
    assert 200 < len(accepted) < len(odd) / 2

    [journal] = make_table(client, name, SCHEMA)
    store(client, journal, written + b"".join(accepted))
    theirs = newsreel.spark.table(spark, name, path_columns=False)
    ours = newsreel.spark.table(spark, name, path_columns=False, with_offsets=True)
    assert (len(theirs.inputFiles()), ours.inputFiles()) == (1, [])
    ours = ours.drop("_journal", "_offset")
    assert theirs.schema == ours.schema
    # As text, which tells -0.0 from 0.0, and holds years that Python cannot.
    texts = [frame.selectExpr("to_json(struct(*))").collect() for frame in (theirs, ours)]
    assert len(texts[0]) == 2 * len(rows) + 100 + len(accepted)
    assert [pair for pair in zip(*texts, strict=True) if pair[0] != pair[1]] == []


@pytest.mark.parametrize(
    "line",
    [
        *(b'{"other":1}', b'{"id":1,"id":2}', b'{"id":1}{"id":2}', b'[{"id":1}]', b'{"s":1}'),
        *(b'{"ID":1}', b'{"id":1}\r{"id":2}', b'\xef\xbb\xbf{"id":1}', b'{"id":1.0}', b"null"),
        b'{"_uuid":"2aa1c7a0-0000-1000-8002-010000000000"}',
        pytest.param(b'{"s":"%s"}' % (b"a" * 2**20), id="long"),
    ],
)
def test_what_spark_would_misread_is_not_plain(line):
    assert not is_plain(line + b"\n")


@pytest.mark.parametrize(
    "kind", ["json", "array<map<string,int>>", "array<" * 30 + "int" + ">" * 30]
)
def test_some_types_are_never_plain(kind):
    assert not may_be_plain(JsonFraming({"id": "bigint", "other": kind}))

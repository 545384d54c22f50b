"""Nanoseconds and long fractions are refused by name, and each way in works from every format."""

import io
import json
from decimal import Decimal

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from newsreel.model.errors import InvalidInputError

TICKS = [1704103200123456789, -1, None, 1704103200000001000]
ISO = [None if one is None else f"{np.datetime64(one, 'ns')}Z" for one in TICKS]
CUT = ["2024-01-01T10:00:00.123456Z", "1969-12-31T23:59:59.999999Z", None, ISO[3][:-4] + "Z"]
FORMATS = ["csv", "jsonl", "parquet", "int96", "strings", "avro"]


def parquet(column, **options):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pa.table({"t": column}), content, **options)
    return content.getvalue(), "a.parquet"


def int96(column):
    return parquet(column, use_deprecated_int96_timestamps=True, store_schema=False)


def avro(kind, values):
    content = io.BytesIO()
    schema = {"type": "record", "name": "R", "fields": [{"name": "t", "type": ["null", kind]}]}
    fastavro.writer(content, schema, [{"t": value} for value in values])
    return content.getvalue(), "a.avro"


NANOS = {"type": "long", "logicalType": "timestamp-nanos"}


def times(form, rows=slice(None)):
    texts, ticks = ISO[rows], TICKS[rows]
    typed = pa.array(ticks, pa.timestamp("ns", "UTC"))
    return {
        "csv": ("n,t\n" + "".join(f"1,{text or ''}\n" for text in texts), "a.csv"),
        "jsonl": ("".join(json.dumps({"t": text}) + "\n" for text in texts), "a.jsonl"),
        "parquet": parquet(typed),
        "int96": int96(typed),
        "strings": parquet(texts),
        "avro": avro(NANOS, ticks),
    }[form]


def as_read(form, texts):
    """INT96 does not say its zone."""
    return [text and text.rstrip("Z") for text in texts] if form == "int96" else texts


def make(table, kind, **options):
    table.client.create_table(table.name, schema={"t": kind}, **options)


@pytest.mark.parametrize("form", FORMATS)
def test_nanoseconds_are_refused_by_name_and_whole_microseconds_load(table, form):
    make(table, "timestamp_ntz" if form == "int96" else "timestamp")
    error = str(table.refuse(*times(form)))
    for words in ("123456789", "nanoseconds", "--type t=string", "--type t=bigint", "--round t"):
        assert words in error
    assert "zone" not in error
    table.load(*times(form, slice(3, 4)))
    assert table.column("t") == as_read(form, CUT[3:])


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("way", ["string", "bigint", "round"])
def test_each_way_in_for_nanoseconds(table, form, way):
    options = {"round": "T"} if way == "round" else {"types": {"t": way}}
    if (form, way) == ("strings", "round"):
        options["types"] = {"t": "timestamp"}
    table.load(*times(form), **options)
    expected = {"string": as_read(form, ISO), "bigint": TICKS, "round": as_read(form, CUT)}
    assert table.column("t") == expected[way]


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_text_with_nanoseconds_stays_text_in_a_new_table(table, form):
    [warning] = table.load(*times(form)).files[0].warnings
    assert "has nanoseconds" in warning
    assert "--round" in warning
    assert table.column("t") == ISO


@pytest.mark.parametrize("form", ["csv", "parquet", "int96", "avro"])
def test_only_the_rows_with_nanoseconds_are_set_aside(table, form):
    make(table, "timestamp_ntz" if form == "int96" else "timestamp")
    report = table.load(*times(form), bad_records="skip")
    assert (report.added, report.set_aside) == (2, 2)
    assert "123456789" in table.rows(f"{table.name}_dead_letters")[0]["reason"]


def test_times_are_not_added_to_a_bigint_of_unknown_unit(table):
    make(table, "bigint")
    assert "--type 't=bigint'" in str(table.refuse(*times("parquet")))
    table.refuse(*times("csv"))
    table.load(*times("avro"))  # It holds them as that very integer.
    assert table.column("t") == TICKS


@pytest.mark.parametrize("text", ["2262-04-12T00:00:00Z", "2024-01-01T10:00:00.1234567891Z"])
def test_a_time_that_is_no_count_of_nanoseconds(table, text):
    error = table.refuse(f"t\n{ISO[0]}\n{text}\n", types={"t": "bigint"})
    assert error.line == 3
    assert "whole nanoseconds in the years" in str(error)


def test_int96_has_nanoseconds_beside_any_year(table):
    far = np.array(["1500-01-01T00:00:00.000005", "9999-12-31T23:59:59.999999"], "M8[us]")
    content, name = parquet(
        pa.array(far), use_deprecated_int96_timestamps=True, compression="none", store_schema=False
    )
    # Arrow cannot write this, so the nanoseconds of the day are changed in place.
    last = (86400 * 10**9 - 1000).to_bytes(8, "little")
    content = content.replace(last, (86400 * 10**9 - 1).to_bytes(8, "little"))
    assert "9999-12-31T23:59:59.999999999" in str(table.refuse(content, name))
    table.load(content, name, types={"t": "string"})
    assert table.column("t") == ["1500-01-01T00:00:00.000005000", "9999-12-31T23:59:59.999999999"]


@pytest.mark.parametrize("form", ["jsonl", "parquet", "int96", "avro"])
@pytest.mark.parametrize("way", ["string", "round"])
def test_nested_nanoseconds(table, form, way):
    def nest(values):
        return [{"m": {"k": values}}, None]

    inner = pa.map_(pa.string(), pa.list_(pa.timestamp("ns", "UTC")))
    typed = pa.array(nest(TICKS), pa.struct([("m", inner)]))
    field = {"type": "map", "values": {"type": "array", "items": ["null", NANOS]}}
    file = {
        "jsonl": ("".join(json.dumps({"t": one}) + "\n" for one in nest(ISO)), "a.jsonl"),
        "parquet": parquet(typed),
        "int96": int96(typed),
        "avro": avro(
            {"type": "record", "name": "S", "fields": [{"name": "m", "type": field}]}, nest(TICKS)
        ),
    }[form]
    shape = "struct<m:map<string,array<%s>>>"
    timed = {"t": shape % ("timestamp_ntz" if form == "int96" else "timestamp")}
    assert "has nanoseconds" in str(table.refuse(*file, types=timed))
    if way == "round":
        table.load(*file, types=timed, round=["t"])
    else:
        table.load(*file, types={"t": shape % "string"})
    assert table.column("t") == nest(as_read(form, CUT if way == "round" else ISO))


def test_rows_with_nested_nanoseconds_are_told_apart_and_set_aside_whole(table):
    def file(ticks):
        return parquet(pa.array([[ticks]], pa.list_(pa.timestamp("ns"))))

    assert table.load(*file(1001), bad_records="skip").set_aside == 1
    [letter] = table.rows(f"{table.name}_dead_letters")
    assert letter["record"] == '[["1970-01-01T00:00:00.000001001"]]'
    assert table.load(file(2001)[0], "b.parquet", round="t").added == 1


def numbers(form, value):
    text = json.dumps({"t": value}, default=lambda one: f"<{one}>")
    return {
        "csv": (f"t\n{value}\n", "a.csv"),
        "jsonl": (text.replace('"<', "").replace('>"', ""), "a.jsonl"),
        "parquet": parquet([value]),
    }[form]


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("kind", "value", "nearest"),
    [
        ("double", Decimal("0.12345678901234567891"), "0.12345678901234568"),
        ("double", 2**53 + 1, 2**53),
        ("float", 0.1 + 0.2, "0.3"),
        ("float", 1e-60, 0),
        ("decimal(5,2)", Decimal("1.005"), "1.00"),
        ("bigint", 2.5, 2),
    ],
)
def test_a_number_is_rounded_only_on_request(table, form, kind, value, nearest):
    error = str(table.refuse(*numbers(form, value), types={"t": kind}))
    assert "would round" in error
    assert "--round t" in error
    table.load(*numbers(form, value), types={"t": kind}, round="t")
    assert table.column("t", exact=True) == [Decimal(nearest)]


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_a_nested_number_is_rounded_only_on_request(table, form):
    file, types = numbers(form, {"a": [0.25, 0.123456789]}), {"t": "struct<a:array<float>>"}
    assert "would round" in str(table.refuse(*file, types=types))
    table.load(*file, types=types, round="t")
    assert (
        np.float32(table.column("t")[0]["a"]).tolist() == np.float32([0.25, 0.123456789]).tolist()
    )


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_every_print_of_a_double_loads(table, form):
    make(table, "double")
    texts = ["0.10000000000000001", "1.000000000000000056e-01", "0.10000000000000000555"]
    texts += ["1234567890123456.8", "5e-324", "-0.0"]
    lines = ["t", *texts] if form == "csv" else [f'{{"t": {text}}}' for text in texts]
    table.load("\n".join(lines) + "\n", f"a.{form}")
    assert list(map(repr, table.column("t"))) == [repr(float(text)) for text in texts]


def test_rounding_allows_no_overflow_and_names_a_column(table):
    assert "does not fit" in str(table.refuse("t\n1e400\n", types={"t": "double"}, round="t"))
    with pytest.raises(InvalidInputError, match="--round names 'x'"):
        table.load("t\n1\n", round="x")


@pytest.mark.parametrize(
    ("kind", "text", "cause"),
    [
        ("timestamp", "2024-01-01 10:00:00", "needs a time zone"),
        ("timestamp", "2024-01-01", "needs a time zone"),
        ("timestamp", "2024-01-01T24:00:00Z", "hour 24"),
        ("timestamp", "2016-12-31T23:59:60Z", "leap second"),
        ("timestamp", "2024-01-01 10:00:00 CET", "Z or an offset"),
        ("timestamp", "0001-01-01T00:00:00+01:00", "outside the years"),
        ("timestamp_ntz", "2024-01-01T10:00:00+01:00", "has a time zone"),
        ("date", "2024-01-01T10:00:00", "time of day"),
    ],
)
def test_a_time_is_refused_for_its_true_cause(table, kind, text, cause):
    assert cause in str(table.refuse(f"t\n{text}\n", types={"t": kind}))


@pytest.mark.parametrize("ticks", [2**48, 2**60])
def test_a_time_beyond_the_calendar(table, ticks):
    assert "outside the years" in str(table.refuse(*parquet(pa.array([ticks], pa.timestamp("ms")))))


def test_an_offset_with_seconds(table):
    table.load("t\n1900-01-01 00:00:00+00:19:32\n1900-01-01 00:00:00-00:44:30\n")
    assert table.column("t") == ["1899-12-31T23:40:28Z", "1900-01-01T00:44:30Z"]


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ({"type": "long", "logicalType": "timestamp-millis"}, 2**50, "outside the years"),
        ({"type": "long", "logicalType": "timestamp-millis"}, 2**63 - 1, "outside the years"),
        (
            {"type": "fixed", "name": "D", "size": 12, "logicalType": "duration"},
            bytes(12),
            "duration",
        ),
    ],
)
def test_avro_that_no_table_holds_is_not_called_damaged(table, kind, value, cause):
    error = str(table.refuse(*avro(kind, [value])))
    assert cause in error
    assert "damaged" not in error

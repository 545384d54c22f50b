"""Ingest into a table that has a schema, a framing and partitions of its own."""

import decimal
import io
import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from newsreel.client.tables import find_table
from newsreel.formats.arrow.codec import decode_batch
from newsreel.formats.keys.mapping import partition_of
from newsreel.model.errors import InvalidInputError
from newsreel.tables.making import ensure_table

LONG = 2**53 + 1


def test_the_ledger_is_synced_though_its_table_is_not(table):
    ensure_table(table.client, table.name, {"id": "bigint"}, sync=False)
    table.load("id\n1\n")
    assert [spec.sync for spec in table.specs()] == [False]
    assert table.client.journal(f"newsreel-ingest/{table.name}").spec.sync


def test_columns_are_added_and_types_widened(table):
    table.load("id,n\n1,2\n", "1.csv")
    report = table.load("N,note,ID\n2.5,x,2\n", "2.csv")
    assert find_table(table.client, table.name).schema == report.schema
    assert report.schema == {"id": "bigint", "n": "double", "note": "string"}
    assert table.rows() == [{"id": 1, "n": 2}, {"id": 2, "n": 2.5, "note": "x"}]
    assert len(report.warnings) == 2


def test_values_are_read_as_the_table_s_types(table):
    schema = {"zip": "string", "n": "int", "at": "timestamp_ntz", "cost": "decimal(6,2)"}
    ensure_table(table.client, table.name, schema)
    assert table.load("zip,n,at,cost\n1.50,12.0,2024-01-31,NA\n0,1,,3.5\n").schema == schema
    assert table.rows()[0] == {"zip": "1.50", "n": 12, "at": "2024-01-31T00:00:00", "cost": None}


@pytest.mark.parametrize(
    ("kind", "name", "content"),
    [
        ("bigint", "a.csv", "k,v\nx,1\ny,007\n"),
        ("bigint", "a.csv", "k,v\nx,1\ny,99999999999999999999\n"),
        ("float", "a.csv", "k,v\nx,1\ny,1e300\n"),
        ("timestamp", "a.csv", "k,v\nx,2024-01-31T10:00:00Z\ny,2024-01-31T10:00:00\n"),
        ("json", "a.csv", 'k,v\nx,1\ny,"1,""k"":2"\n'),
        ("boolean", "a.jsonl", '\n{"v": true}\n{"v": 1}\n'),
        ("struct<a:int>", "a.jsonl", '\n{"v": {"a": 1}}\n{"v": {"A": 1}}\n'),
        ("array<int>", "a.jsonl", '\n{"v": [1]}\n{"v": ["x"]}\n'),
    ],
)
def test_a_value_that_does_not_fit_is_refused(table, kind, name, content):
    ensure_table(table.client, table.name, {"v": kind})
    error = table.refuse(content, name)
    assert (error.line, error.column) == (3, "v")


@pytest.mark.parametrize("digits", [19, 30])
@pytest.mark.parametrize(("name", "text"), [("a.csv", "v\n%s\n"), ("a.jsonl", '{"v": %s}\n')])
def test_rounding_to_the_table_s_double_is_refused(table, name, text, digits):
    ensure_table(table.client, table.name, {"v": "double"})
    assert "would round" in str(table.refuse(text % ("1" * digits + ".0"), name))
    assert "would round the integer" in str(table.refuse(text % ("1" * digits), f"b{name}"))
    assert table.load(text % 2**62, f"c{name}").added == 1


@pytest.mark.parametrize(
    ("kind", "value", "rounds"),
    [
        ("double", 12345, False),
        ("float", 1234567.89, True),
        ("float", 0.123456789, True),
        ("float", 0.25, False),
        ("array<float>", [1.0, 0.123456789], True),
        ("struct<a:float,b:bigint>", {"a": 0.123456789, "b": 1}, True),
        ("struct<a:double,b:bigint>", {"a": 1, "b": LONG}, False),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_rounding_is_refused_in_any_format_and_at_any_depth(table, name, kind, value, rounds):
    ensure_table(table.client, table.name, {"v": kind}, content_type="avro")
    path = table.write(json.dumps({"v": value}), name)
    if name == "a.parquet":
        pyarrow.parquet.write_table(pa.table({"v": [value]}), path)
    if rounds:
        assert "would round" in str(table.refuse(path.read_bytes(), name))
    assert table.ingest(path, round=["v"] * rounds).added == 1


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("double", LONG),
        ("float", 2**24 + 1),
        ("array<double>", [1, LONG]),
        ("struct<a:double>", {"a": LONG}),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_an_integer_is_never_rounded(table, name, kind, value):
    ensure_table(
        table.client, table.name, {"v": kind}, content_type="avro"
    )  # So that it cannot widen.
    content = io.BytesIO()
    if name == "a.parquet":
        pyarrow.parquet.write_table(pa.table({"v": [value]}), content)
    error = table.refuse(content.getvalue() or json.dumps({"v": value}), name)
    assert (error.line, error.column) == (1, "v")


@pytest.mark.parametrize(
    ("shape", "kind"), [("%s", "%s"), ("[%s]", "array<%s>"), ('{"a": %s}', "struct<a:%s>")]
)
def test_a_widening_that_would_round_stored_integers_is_refused(table, shape, kind):
    table.load(f'{{"v": {shape % LONG}}}\n', "1.jsonl")
    fraction = table.write(f'{{"v": {shape % 0.5}}}\n', "2.jsonl")
    for options in ({}, {"dry_run": True}, {"types": {"v": kind % "double"}}):
        with pytest.raises(InvalidInputError, match=f"would round the {LONG} .*--type"):
            table.ingest(fraction, **options)
    assert find_table(table.client, table.name).schema == {"v": kind % "bigint"}
    assert table.ingest(fraction, types={"v": kind % "decimal(38,10)"}).added == 1
    stored = [json.loads(shape % n, parse_float=decimal.Decimal) for n in (LONG, 0.5)]
    assert table.column("v", exact=True) == stored


def test_a_struct_gains_fields(table):
    table.load('{"v": {"a": 1}}\n', "1.jsonl")
    report = table.load('{"v": {"b": "x", "a": 1.5}}\n{"v": {"a": null}}\n', "2.jsonl")
    assert report.schema == {"v": "struct<a:double,b:string>"}


def test_a_file_with_none_of_the_columns_is_refused(table):
    table.load("a,b\n1,2\n", "1.csv")
    assert "none of the columns" in str(table.refuse("c,d\n1,2\n", "2.csv"))


def test_a_table_without_a_schema_gets_one_that_fits_its_rows(table):
    [journal] = ensure_table(table.client, table.name, None).journal_names
    table.client.append(journal, b'{"n": 1.5, "old": "x"}\n')
    assert table.load("n\n2\n").schema == {"n": "double", "old": "string"}


@pytest.mark.parametrize("framing", ["csv", "protobuf", "avro"])
def test_the_table_s_framing_is_honoured(table, framing):
    table.load("n,s\n1,a\n", "1.csv", framing=framing)
    table.load('{"s": "b\\nc", "n": null, "new": true}\n', "2.jsonl")
    found = find_table(table.client, table.name)
    [journal] = found.journal_names
    data = b"".join(chunk.data for chunk in table.client.read(journal))
    assert framing in found.content_type
    assert decode_batch(found.framing(), data, journal=journal, offset=0).take().to_pylist() == [
        {"n": 1, "s": "a", "new": None},
        {"n": None, "s": "b\nc", "new": True},
    ]


def test_keys_go_where_a_publisher_sends_them(table):
    table.load("k,n\n" + "".join(f"key{n % 20},{n}\n" for n in range(100)), key="K", partitions=3)
    journals = find_table(table.client, table.name).journal_names
    by_journal = table.rows_by_journal()
    assert sorted(table.column("n")) == list(range(100))
    for index, rows in enumerate(by_journal):
        assert {partition_of(row["k"], journals) for row in rows} == {index}
        assert rows == sorted(rows, key=lambda row: row["n"])


def test_a_dry_run_writes_nothing(table):
    report = table.load("n\n1\n", dry_run=True)
    assert (report.schema, report.added) == ({"n": "bigint"}, 1)
    assert not [journal for journal in table.client.journals() if table.name in journal.name]


@pytest.mark.parametrize("dry_run", [True, False])
def test_another_framing_is_refused(table, dry_run):
    table.load("id\n1\n", "1.csv", partitions=2)
    with pytest.raises(InvalidInputError, match="Leave --framing out"):
        table.load("id\n2\n", "2.csv", dry_run=dry_run, framing="csv")
    assert table.load("id\n2\n", "2.csv", dry_run=dry_run, partitions=3, framing="jsonl").added == 1

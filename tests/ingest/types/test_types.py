"""Which type a column gets, and that its values stay what they were."""

import csv
import datetime
import io
import json
import uuid
from decimal import Decimal

import fastavro
import pyarrow as pa
import pyarrow.parquet
import pytest

SAME = None
TEXT_COLUMNS = [
    (["0", "-12", " 7 "], "bigint", [0, -12, 7]),
    (["9223372036854775807"], "bigint", [2**63 - 1]),
    (["9223372036854775808"], "string", SAME),
    (["1", "02"], "string", SAME),
    (["+4712345678"], "string", SAME),
    (["+47", "+1"], "string", SAME),
    (["+4", "-1"], "bigint", [4, -1]),
    (["912 345 678"], "string", SAME),
    (["192.168.100.200"], "string", SAME),
    (["0x10"], "string", SAME),
    (["1e999"], "string", SAME),
    (["49018e16", "12345678", "7203e114"], "string", SAME),
    (["0E0"], "string", SAME),
    (["1e5", "2.5"], "double", [100000, Decimal("2.5")]),
    (["1e-05", "2e+3"], "double", [Decimal("0.00001"), 2000]),
    (["nan", "inf", "Infinity"], "string", SAME),
    (["NaN"], "double", SAME),
    (["1_000"], "string", SAME),
    (["1.1", "1.10"], "string", SAME),
    (["3.8", "3.10", "3.11"], "string", SAME),
    (["1.10", "1.25"], "double", [Decimal("1.1"), Decimal("1.25")]),
    (["1.1", "1.10", "1.05"], "double", [Decimal("1.1"), Decimal("1.1"), Decimal("1.05")]),
    (["1.0", "2"], "double", [1, 2]),
    (["1.234", ".5"], "double", [Decimal("1.234"), Decimal("0.5")]),
    (["1", "NaN", "-inf"], "double", [1, "NaN", "-Infinity"]),
    (["0.30000000000000004"], "double", [Decimal("0.30000000000000004")]),
    (["9007199254740993", "0.5"], "decimal(17,1)", [9007199254740993, Decimal("0.5")]),
    (["0.1234567890123456789"], "decimal(19,19)", [Decimal("0.1234567890123456789")]),
    (["1,234", "5"], "string", SAME),
    (["1,234", "1,234,567"], "bigint", [1234, 1234567]),
    (["1,234", "0,5"], "double", [Decimal("1.234"), Decimal("0.5")]),
    (["TRUE", "false"], "boolean", [True, False]),
    (["NO", "NA"], "string", SAME),
    (["1", "NA", "n/a", "-"], "bigint", [1, None, None, None]),
    (["2024-02-29"], "date", SAME),
    (["2024-02-28", "2024-02-30"], "string", SAME),
    (["01/02/2024"], "string", SAME),
    (["01/01/2024"], "date", ["2024-01-01"]),
    (["01.02.2024"], "date", ["2024-02-01"]),
    (["13/02/2024", "02/13/2024"], "string", SAME),
    (
        ["2024-01-31", "2024-01-31 5:07"],
        "timestamp_ntz",
        ["2024-01-31T00:00:00", "2024-01-31T05:07:00"],
    ),
    (
        ["1/31/2024 12:05 AM", "2/1/2024 12:05:01 pm"],
        "timestamp_ntz",
        ["2024-01-31T00:05:00", "2024-02-01T12:05:01"],
    ),
    (
        ["2024-01-31 00:30:00+01:00", "2024-01-31 10:00:00.5000000 -0130"],
        "timestamp",
        ["2024-01-30T23:30:00Z", "2024-01-31T11:30:00.500000Z"],
    ),
    (["2024-01-31T10:00:00Z", "2024-01-31T10:00:00"], "string", SAME),
    (["0001-01-01T00:00:00+01:00"], "string", SAME),
    (["9999-12-31T23:00:00-01:00"], "string", SAME),
    (["9999-12-31T23:59:59Z"], "timestamp", SAME),
    (["Nan"], "string", SAME),
    (["2024-01-31T10:00:00.123456789Z"], "string", SAME),
    ([' say "hi"\r\n,\0 '], "string", SAME),
]


@pytest.mark.parametrize(("cells", "kind", "values"), TEXT_COLUMNS, ids=lambda v: str(v)[:30])
def test_text_column(table, cells, kind, values):
    out = io.StringIO()
    csv.writer(out).writerows([("k", "v"), *(("x", cell) for cell in cells)])
    report = table.load(out.getvalue())
    assert report.schema["v"] == kind
    assert table.column("v", exact=True) == (values or cells)


JSON_COLUMNS = [
    ("1 null -0", "bigint"),
    ("1 2.5 1E2", "double"),
    ("123456789012345678901234567890", "json"),
    ("9007199254740993 0.5", "decimal(17,1)"),
    ('"12" "NA" "" "\\u0000\\"\\\\"', "string"),
    ('"2024-01-31T10:00:00Z"', "timestamp"),
    ('1 "one" [true] {}', "json"),
    ("[] [1] [null,2.5]", "array<double>"),
    ("[[]]", "array<array<json>>"),
    ('{"a":{"b.c":[1]},"d":null}', "struct<a:struct<`b.c`:array<bigint>>,d:json>"),
    ('{"a":1,"A":2}', "json"),
    ('{"":1}', "json"),
    ("{}", "json"),
    ("[" * 100 + "]" * 100, "array<" * 16 + "json" + ">" * 16),
    (json.dumps({f"k{i}": i for i in range(300)}, separators=",:"), "json"),
]


@pytest.mark.parametrize(("texts", "kind"), JSON_COLUMNS, ids=lambda v: str(v)[:30])
def test_json_column(table, texts, kind):
    report = table.load("".join(f'{{"v": {text}}}\n' for text in texts.split()), "data.jsonl")
    assert report.schema == {"v": kind}
    values = [json.loads(text, parse_float=Decimal) for text in texts.split()]
    assert table.column("v", exact=True) == values


def test_python_s_bare_nan_is_a_number(table):
    report = table.load('{"v": NaN, "s": "NaN \\" NaN"}\n{"v": 1, "s": "x"}\n', "data.jsonl")
    assert report.schema["v"] == "double"
    assert table.rows()[0] == {"v": "NaN", "s": 'NaN " NaN'}


def test_an_array_of_plain_values_is_one_column(table):
    table.load("[1, 2]", "data.json")
    assert table.rows() == [{"value": 1}, {"value": 2}]


def test_a_type_holds_for_the_whole_file(table):
    filler = f"1,1,01/02/2024,{'x' * 1000}\n" * 3000
    report = table.load(f"a,b,day,pad\n{filler}0.5,n.d.,02/13/2024,x\n")
    assert report.schema == {"a": "double", "b": "string", "day": "date", "pad": "string"}
    assert "line 3002 has 'n.d.'" in report.files[0].warnings[0]
    assert table.column("day")[0] == "2024-01-02"


def test_a_type_holds_for_all_files(table):
    first = table.write("a,b,c\n1,9007199254740993,\n", "1.csv")
    second = table.write("a,b,c\nx,0.5,2\n", "2.csv")
    assert table.ingest(first, second).schema["c"] == "bigint"
    assert table.column("a") == ["1", "x"]
    assert [Decimal(b) for b in table.column("b", exact=True)] == [9007199254740993, Decimal("0.5")]


@pytest.mark.parametrize(
    ("cell", "flag", "options", "value"),
    [
        ("01/02/2024", "--date-order", {"date_order": "dmy"}, "2024-02-01"),
        ("1,234", "--decimal", {"decimal": "comma"}, 1.234),
        ("1.234", "--decimal", {"decimal": "comma"}, 1234),
    ],
)
def test_two_readings_keep_the_text_and_name_the_flag(table, cell, flag, options, value):
    text = f"k;v\nx;{cell}\n"
    report = table.load(text, dry_run=True)
    assert report.schema["v"] == "string"
    assert flag in report.files[0].warnings[0]
    table.load(text, **options)
    assert table.column("v") == [value]
    assert flag in str(table.refuse(text.replace("x", "y"), "other.csv"))


def test_a_clear_column_settles_an_unclear_one(table):
    table.load("from,to\n01/02/2024,13/02/2024\n")
    assert table.column("from") == ["2024-02-01"]


def test_a_marker_among_text_is_missing_only_if_the_flag_says_so(table):
    report = table.load("n,land\nNA,NA\n1,NO\n")
    assert "'land' keeps NA as text (--null)" in map(str, report.files[0].guesses)
    table.load("n,land\n2,NA\n", "other.csv", null="NA")
    assert table.column("land") == ["NA", "NO", None]


def test_an_id_does_not_widen_a_column_of_integers(table):
    table.load("k,commit\nx,12345678\n")
    assert table.refuse("k,commit\ny,49018e16\n", "other.csv").column == "commit"


def test_null_replaces_the_usual_markers(table):
    table.load("n,land\n-999,NA\n1,NO\n", null=("-999",))
    assert table.rows() == [{"n": None, "land": "NA"}, {"n": 1, "land": "NO"}]


def test_all_text_keeps_every_cell(table):
    table.load("a,b,c\n1,,NA\n", all_text=True)
    assert table.rows() == [{"a": "1", "b": "", "c": "NA"}]


def test_type_overrides_the_values(table):
    types = {"A": "int", "b": "string", "c": "decimal(5,2)", "d": "array<int>"}
    report = table.load('a,b,c,d\n007,1.50,1.5,"[1, 2]"\n', types=types)
    assert list(report.schema.values()) == list(types.values())
    assert table.rows() == [{"a": 7, "b": "1.50", "c": 1.5, "d": [1, 2]}]


def test_one_column_with_decimal_commas_is_not_split(table):
    table.load("price\n1,5\n2,25\n")
    assert table.rows() == [{"price": 1.5}, {"price": 2.25}]


def test_years_can_name_columns(table):
    table.load("land,2023,2024\nNO,1,2\n")
    assert table.rows() == [{"land": "NO", "2023": 1, "2024": 2}]


def test_parquet_types(table):
    moment = datetime.datetime(2024, 1, 31, 10, tzinfo=datetime.UTC)
    columns = {
        "small": (pa.array([1], pa.int8()), "int", 1),
        "huge": (pa.array([2**64 - 1], pa.uint64()), "decimal(20,0)", 2**64 - 1),
        "at": (pa.array([moment], pa.timestamp("ns", "UTC")), "timestamp", "2024-01-31T10:00:00Z"),
        "kind": (pa.array(["a"]).dictionary_encode(), "string", "a"),
        "raw": (pa.array([b"\xff"]), "binary", "/w=="),
        "id": (pa.array([uuid.UUID(int=1).bytes], pa.uuid()), "string", str(uuid.UUID(int=1))),
        "deep": (pa.array([{"a": [1.5]}]), "struct<a:array<double>>", {"a": [1.5]}),
        "map": (
            pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int64())),
            "map<string,bigint>",
            {"k": 1},
        ),
    }
    path = table.folder / "data.parquet"
    pyarrow.parquet.write_table(pa.table({name: c[0] for name, c in columns.items()}), path)
    assert table.ingest(path).schema == {name: c[1] for name, c in columns.items()}
    assert table.rows() == [{name: c[2] for name, c in columns.items()}]


def test_nanoseconds_are_not_dropped_silently(table):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pa.table({"at": pa.array([0, 1], pa.timestamp("ns"))}), buffer)
    error = table.refuse(buffer.getvalue(), "data.parquet")
    assert (error.line, error.column) == (2, "at")


def test_avro_types(table):
    money = {"type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2}
    link = {"type": "record", "name": "Link", "fields": [{"name": "to", "type": ["null", "Link"]}]}
    columns = {
        "money": (money, Decimal("1.50"), "decimal(5,2)"),
        "either": (["int", "string"], "x", "json"),
        "suit": ({"type": "enum", "name": "Suit", "symbols": ["A"]}, "A", "string"),
        "again": ("Suit", "A", "string"),
        "tags": ({"type": "map", "values": "int"}, {"k": 1}, "map<string,int>"),
        "chain": (link, {"to": {"to": None}}, "struct<to:json>"),
    }
    fields = [{"name": name, "type": column[0]} for name, column in columns.items()]
    record = {name: column[1] for name, column in columns.items()}
    buffer = io.BytesIO()
    fastavro.writer(buffer, {"type": "record", "name": "a.Row", "fields": fields}, [record])
    report = table.load(buffer.getvalue(), "data.avro")
    assert report.schema == {name: column[2] for name, column in columns.items()}
    assert table.rows(exact=True) == [record]


def test_a_column_s_name_tells_prices_from_versions(table):
    report = table.load("unitPrice,app_version,other\n3.10,3.10,3.10\n3.9,3.11,3.9\n")
    assert report.schema == {"unitPrice": "double", "app_version": "string", "other": "string"}


def test_a_file_with_only_nan_follows_the_numbers_of_others(table):
    for name, value in zip("abc", ("nan", "1", "inf"), strict=True):
        table.write(f"k,v\n{name},{value}\n", f"{name}.csv")
    assert table.ingest(table.folder).schema["v"] == "double"
    assert table.column("v") == ["NaN", 1, "Infinity"]


def test_an_id_in_a_column_of_integers_is_not_blamed_on_rounding(table):
    table.load("n\n1\n")
    assert "may be an id" in str(table.refuse("n\n12e3\n", "b.csv"))
    table.load("n\n12e3\n", "b.csv", round="n")
    assert table.column("n") == [1, 12000]

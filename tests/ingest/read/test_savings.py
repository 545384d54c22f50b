"""One small table, saved in many ways, always reads the same."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import zipfile

import fastavro
import pyarrow as pa
import pyarrow.parquet
import pytest

SCHEMA = {"id": "string", "name": "string", "day": "date", "price": "double", "count": "bigint"}
ROWS = [
    {"id": "007", "name": "Åse", "day": "2024-02-13", "price": 1234.5, "count": 3},
    {"id": "008", "name": "Bø", "day": "2024-02-01", "price": 2.25, "count": None},
    {"id": "123", "name": "Cy", "day": "2024-03-04", "price": -3.0, "count": 1200},
]
CSV = """id,name,day,price,count
007,Åse,2024-02-13,1234.5,3
008,Bø,2024-02-01,2.25,
123,Cy,2024-03-04,-3,1200
"""
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TYPED = [row | {"day": datetime.date.fromisoformat(row["day"])} for row in ROWS]
EUROPEAN = CSV.replace(",", ";").replace(".", ",")


def with_days(*days):
    text = CSV
    for row, day in zip(ROWS, days, strict=True):
        text = text.replace(row["day"], day)
    return text


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def parquet():
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pa.Table.from_pylist(TYPED), buffer, row_group_size=2)
    return buffer.getvalue()


def avro():
    types = ["string", "string", {"type": "int", "logicalType": "date"}, "double", ["null", "long"]]
    fields = [{"name": name, "type": kind} for name, kind in zip(SCHEMA, types, strict=True)]
    buffer = io.BytesIO()
    fastavro.writer(buffer, {"type": "record", "name": "Row", "fields": fields}, TYPED, "deflate")
    return buffer.getvalue()


SAVINGS = {
    "plain.csv": CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "doubled-cr.csv": CSV.replace("\n", "\r\r\n"),
    "no-last-newline.CSV": CSV.rstrip(),
    "blank-lines.csv": CSV.replace("\n008", "\n\n  \n008") + "\n\n",
    "tabs.tsv": CSV.replace(",", "\t"),
    "bars.txt": CSV.replace(",", "|"),
    "quoted.csv": "".join('"' + line.replace(",", '","') + '"\n' for line in CSV.splitlines()),
    "padded.csv": CSV.replace(",", ", ").replace("Bø", '"Bø"'),
    "last-separator.csv": CSV.replace("\n", ",\n"),
    "last-separator-in-rows.csv": CSV.replace("3\n", "3,\n"),
    "sep-line.csv": "sep=;\n" + CSV.replace(",", ";"),
    "title.csv": "Sales in spring\n\n" + CSV,
    "padded-title.csv": "Sales in spring,,,,\n,,,,\n" + CSV,
    "details.csv": "Exported,2024-05-01\nBy,Kim\n\n" + CSV,
    "comments.csv": "# made by a logger\n# version 2\n" + CSV,
    "fenced.csv": f"```csv\n{CSV}```\n",
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf-16.tsv": CSV.replace(",", "\t").encode("utf-16"),
    "utf-32.csv": CSV.encode("utf-32"),
    "marker.csv": CSV.replace("2.25,", "2.25,NA"),
    "mysql-marker.csv": CSV.replace("2.25,", "2.25,\\N"),
    "exponent.csv": CSV.replace("1234.5", "1.2345E+03"),
    "minus-sign.csv": CSV.replace(",-3", ",\u22123"),
    "thousands.csv": CSV.replace("1234.5", '"1,234.5"').replace("1200", '"1,200"'),
    "decimal-comma.csv": EUROPEAN,
    "thousands-points.csv": EUROPEAN.replace("1234", "1.234").replace("1200", "1.200"),
    "thousands-spaces.csv": EUROPEAN.replace("1234", "1\u00a0234"),
    "day-first.csv": with_days("13/02/2024", "01/02/2024", "04/03/2024"),
    "month-first.csv": with_days("2/13/2024", "2/1/2024", "3/4/2024"),
    "dots.csv": with_days("13.02.2024", "01.02.2024", "04.03.2024"),
    "year-slashes.csv": with_days("2024/02/13", "2024/2/1", "2024/03/04"),
    "month-names.csv": with_days("13 Feb 2024", "01-FEB-2024", "4 March 2024"),
    "month-names-first.csv": with_days('"Feb 13, 2024"', "February 1 2024", '"Mar. 4, 2024"'),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "two-members.csv.gz": gzip.compress(CSV[:30].encode()) + gzip.compress(CSV[30:].encode()),
    "packed.csv.zst": pa.compress(CSV.encode(), "zstd", asbytes=True),
    "packed.csv.bz2": bz2.compress(CSV.encode()),
    "packed.csv.xz": lzma.compress(CSV.encode()),
    "packed-but-not-named-so.csv": gzip.compress(CSV.encode()),
    "mac.zip": zipped({"a/s.csv": CSV, "__MACOSX/a/._s.csv": "\0", "README.md": "Hello"}),
    "gzip-inside.zip": zipped({"s.jsonl.gz": gzip.compress(LINES.encode())}),
    "lines.jsonl": LINES,
    "lines-named.json": LINES,
    "lines-unnamed": LINES,
    "windows.jsonl": ("\r\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "array.json": json.dumps(ROWS),
    "array-named.jsonl": json.dumps(ROWS),
    "powershell.json": json.dumps(ROWS, indent=4).replace("\n", "\r\n").encode("utf-16"),
    "last-comma.json": json.dumps(ROWS)[:-1] + ",]",
    "inside.json": json.dumps({"bbox": [1, 2], "data": {"items": ROWS}, "total": 3}, indent=1),
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "typed.parquet": parquet(),
    "parquet-unnamed": parquet(),
    "typed.avro": avro(),
}


@pytest.mark.parametrize("name", SAVINGS)
def test_reads_the_same(table, name):
    report = table.load(SAVINGS[name], name)
    assert (report.schema, report.added) == (SCHEMA, 3)
    assert table.rows() == ROWS


FLAGGED = {
    "empty": (CSV + ",,,,\n", "--empty-rows skip", {"empty_rows": "skip"}),
    "total": (CSV + "Total,,,1233.75,1203\n", "--footer-rows 1", {"footer_rows": 1}),
    "units": (CSV.replace("\n007", "\n,,,EUR,pcs\n007"), "--units-rows 1", {"units_rows": 1}),
    "groups": ("Who,,When,How much,\n" + CSV, "--skip-rows 1", {"skip_rows": 1}),
}


@pytest.mark.parametrize(("text", "hint", "options"), FLAGGED.values(), ids=FLAGGED)
def test_asks_for_a_flag_and_then_reads_the_same(table, text, hint, options):
    assert hint in str(table.refuse(text))
    table.load(text, **options)
    assert table.rows() == ROWS


@pytest.mark.parametrize(
    ("encoding", "word", "line"),
    [
        ("cp1252", "Bø", 2),
        ("cp1250", "Dvořák", 2),
        ("shift_jis", "東京", 2),
        ("utf-16-le", "plain", 1),
        ("utf-16-be", "plain", 1),
    ],
)
def test_no_encoding_is_guessed(table, encoding, word, line):
    content = f"n,word\n1,{word}\n2,x\n".encode(encoding)
    for bad_records in ("stop", "skip"):
        error = table.refuse(content, bad_records=bad_records)
        assert error.line == line
        assert "--encoding" in str(error)
    table.load(content, encoding=encoding)
    assert table.column("word") == [word, "x"]


def test_a_line_that_waits_may_end_in_half_a_character(table):
    table.load("word\nø\nå".encode()[:-1], last_line="wait")
    assert table.column("word") == ["ø"]


def test_a_byte_order_mark_outranks_the_flag(table):
    table.load("word\nDvořák\n".encode("utf-8-sig"), encoding="cp1250")
    assert table.rows() == [{"word": "Dvořák"}]


def test_every_guess_is_reported_with_its_flag(table):
    text = "Title\n\nday;price\n13/02/2024;1,5\n01/02/2024;NA\nNA;2\n"
    [file] = table.load(text.encode("utf-16")).files
    assert list(map(str, file.guesses)) == [
        "format csv (--format)",
        "separator ';' (--separator)",
        "header on line 3 (--skip-rows, --no-header)",
        "'day' has the day before the month (--date-order)",
        "'price' has a decimal comma (--decimal)",
        "NA for missing values (--null)",
    ]
    assert "skipped 2 lines above the header, starting with 'Title'" in file.warnings[0]


def test_nothing_is_guessed_that_a_flag_says(table):
    flags = {"encoding": "utf-8", "format": "csv", "separator": "space", "header": False}
    report = table.load(
        "1,5 01/02/2024 x\n", decimal="comma", date_order="mdy", null=("x",), **flags
    )
    assert report.files[0].guesses == []
    assert table.rows() == [{"column_1": 1.5, "column_2": "2024-01-02", "column_3": None}]


def test_folders_and_globs(table):
    table.write("n\n1\n", "in [x]/a.csv")
    table.write(gzip.compress(b'{"n": 2}\n'), "in [x]/deeper/b.jsonl.gz")
    for name in ("_SUCCESS", ".a.csv.crc", "notes.md", "empty.csv"):
        table.write("", f"in [x]/{name}")
    table.write("n\n3\n", "more/c.csv")
    report = table.ingest(table.folder / "in [x]", table.folder / "m*" / "*.csv")
    assert table.column("n") == [1, 2, 3]
    assert "notes.md" in report.warnings[0]


def test_each_member_of_an_archive_is_a_file(table):
    report = table.load(zipped({"a.csv": "n\n1\n", "b.csv": "N;m\n2,5;x\n"}), "both.zip")
    assert [file.name.rpartition("/")[2] for file in report.files] == ["a.csv", "b.csv"]
    assert table.rows() == [{"n": 1, "m": None}, {"n": 2.5, "m": "x"}]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.parquet", "a.avro", "a.xls", "a.csv.gz"])
def test_csv_under_the_name_of_another_format(table, name):
    table.load("id,city\n1,Oslo\n", name)
    assert table.rows() == [{"id": 1, "city": "Oslo"}]


def test_a_first_row_of_dashes_is_warned_of(table):
    path = table.write("id,size\n-,-\n1,2\n3,4\n")
    [warning] = table.ingest(path, dry_run=True).files[0].warnings
    assert "line 2" in warning
    assert "--units-rows 1" in warning
    assert table.ingest(path, units_rows=1).files[0].warnings == []
    assert table.column("id") == [1, 3]

"""A refused file appends nothing, and the message says where the fault is."""

import gzip
import json
import zipfile

import pytest

from newsreel.formats.json.inference import MAX_COLUMNS
from newsreel.ingest import RefusedFileError
from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.limits import MAX_RECORD_BYTES
from newsreel.model.errors import InvalidInputError

FAULTS = {
    "long.csv": ('a,b\n1,"x\ny"\n2,y,z\n', 4, 3, "3 fields"),
    "short.csv": ("a,b,c\r\n1,2,3\r\n\r\n4,5", 4, 3, "2 fields"),
    "no-title.csv": ("a,b\nx,y,z\nu,v,w\n", 2, 3, "3 fields"),
    "open-quote.csv": ('a,b\n1,x\n2,"y\n3,z\n', 3, 2, "not closed"),
    "inner-quote.csv": ('a,b\n"say "hi"",1\n', 2, 1, "after its closing quote"),
    "half-emoji.jsonl": ('{"a":"\\ud83d"}\n', 1, 15, "surrogate pair"),
    "header-quote.csv": ('a,"b\n1,2\n', 1, 1, "not closed"),
    "damaged.csv": ("a,b\né,å\nø,".encode() + b"\xff\n", 3, 3, "--encoding"),
    "no-header.csv": ("x,1\ny,2\n", 1, 2, "--no-header"),
    "two-separators.csv": ("name;price, EUR\nx;1,5\n", None, None, "--separator"),
    "title-or-header.csv": ("name\nSmith, J\nDoe, A\n", 1, 1, "--skip-rows 1"),
    "wide.csv": (",".join(["c"] * (MAX_COLUMNS + 1)), 1, MAX_COLUMNS + 1, "limit"),
    "syntax.jsonl": ('{"a": 1}\n\n{"é": oops}\n', 3, 7, "not valid JSON"),
    "cut.jsonl": ('{"a": 1}\n{"a": 2', 2, 8, "truncated"),
    "two-on-a-line.jsonl": ('{"a": 1}\n{"a": 2}{"a": 3}\n', 2, 10, "trailing"),
    "not-an-object.jsonl": ('{"a": 1}\n[2]\n', 2, 1, "not an object"),
    "surrogate.jsonl": ('{"a": "x"}\n{"a": "\\ud800 "}\n', 2, ..., "not valid JSON"),
    "deep.jsonl": ('{"a": 1}\n{"a": ' + "[" * 200 + "]" * 200 + "}\n", 2, 1, "limit of 128"),
    "deep.json": ("[" * 100_000, 1, 257, "limit of 128"),
    "element.json": ('[{"a": 1}, {"a": 2,}]', 1, 20, "trailing comma"),
    "indented.json": ('[\n {"a": 1},\n {\n  "a": x\n }\n]', 4, 8, "not valid JSON"),
    "outside.json": ('{"rows": [{"a": 1}],\n "n": oops}', 2, 7, "not valid JSON"),
    "lost-quote.json": ('[{"a": "x"},\n {"a": "y},\n {"a": "z"}]', 2, ..., "not valid JSON"),
    "cut.json": ('{"rows": [{"a": 1}, {"a"', 1, 10, "never closed"),
    "two-arrays.json": ('{"a": [{"x": 1}], "b": [{"y": 2}]}', None, None, "--rows-at"),
    "empty.csv": ("", None, None, "empty"),
    "blank.csv": ("\n \n", None, None, "no header"),
    "cut.csv.gz": (gzip.compress(b"a,b\n1,2\n" * 100)[:-9], None, None, "cannot unpack"),
    "damaged.zip": (b"PK\x03\x04 and no more", None, None, "cannot unpack"),
    "cut.parquet": (b"PAR1\x15\x04", None, None, "cannot read it as Parquet"),
    "cut.avro": (b"Obj\x01\x04", None, None, "cannot read it as Avro"),
    "download.csv": ("<!DOCTYPE html>\n<p>Not found</p>", None, None, "HTML"),
    "picture": (b"\x89\0\0PNG", None, None, "--"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_refusal(table, name):
    content, line, column, words = FAULTS[name]
    error = table.refuse(content, name)
    assert error.file.endswith(name)
    assert words in str(error)
    if line:
        assert error.line == line
        assert column in (..., error.column)
        assert f"{name}, line {line}, column {error.column}: " in str(error)


def test_a_fault_far_into_the_last_file_stops_all_files(table):
    good = table.write("a,b\n1,2\n", "good.csv")
    bad = table.write("a,b\n" + f'1,"two\n{"x" * 1000}"\n' * 3000 + "3\n", "bad.csv")
    with pytest.raises(RefusedFileError, match=r"bad\.csv, line 6002, column 2"):
        table.ingest(good, bad)
    assert table.rows() == []


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.csv", 'a,b\n1,"'), ("a.jsonl", '{"a": 1}\n{"a": "'), ("a.json", '[{"a": 1},\n"')],
)
def test_a_record_past_the_limit(table, name, start):
    error = table.refuse(start + "x" * (MAX_RECORD_BYTES + 9) + '"]', name)
    assert "limit of 16.0 MiB" in str(error)


def test_a_record_of_several_blocks_is_read(table):
    text = "line\n" * 1_000_000
    table.load(f'a,b\n1,"{text}"\n2,x\n')
    assert table.column("b") == [text, "x"]


def test_a_file_that_unpacks_past_the_limit(table):
    text = b"a,b\n" + b"1,2\n" * 10_000
    assert "--max-size" in str(table.refuse(gzip.compress(text), "a.gz", max_size=len(text) - 1))
    assert table.load(gzip.compress(text), "a.gz", max_size=len(text)).added == 10_000


def test_packing_is_limited_in_depth(table):
    content = b"a\n1\n"
    for _ in range(4):
        content = gzip.compress(content)
    assert "more than 3 times" in str(table.refuse(content, "a.gz"))


def test_a_workbook_is_named_as_such(table):
    with zipfile.ZipFile(table.folder / "a.xlsx", "w") as archive:
        archive.writestr("[Content_Types].xml", "<Types/>")
    with pytest.raises(RefusedFileError, match="Save it as CSV"):
        table.ingest(table.folder / "a.xlsx")


def test_wrong_names_get_the_nearest(table):
    path = table.write("carrier,n\nUA,1\n", "flights.csv")
    with pytest.raises(RefusedFileError, match=r"Did you mean 'flights\.csv'"):
        table.ingest(table.folder / "flight.csv")
    with pytest.raises(InvalidInputError, match="Did you mean 'carrier'"):
        table.ingest(path, key="carier")
    with pytest.raises(InvalidInputError, match="Did you mean 'carrier'"):
        table.ingest(path, types={"carier": "string"})
    assert table.rows() == []


@pytest.mark.parametrize(
    "options",
    [{"separator": ";;"}, {"encoding": "rot13"}, {"format": "xml"}, {"skip_rows": -1}],
)
def test_bad_options(options):
    with pytest.raises(InvalidInputError, match=f"--{next(iter(options)).replace('_', '-')}"):
        IngestOptions(**options)


def test_records_chooses_the_array(table):
    table.load('{"a": [{"x": 1}], "b": {"c": [{"y": 2}]}}', "data.json", rows_at="b.c")
    assert table.rows() == [{"y": 2}]


def test_bad_rows_are_set_aside_once(table):
    bad = f"{table.name}_bad"
    text = 'n,s\n1,a\n2,b,c\nthree,c\n4,"d\n5,e\n'
    report = table.load(text, bad_rows=bad, types={"n": "int"}, partitions=2)
    assert (report.added, report.set_aside) == (2, 3)
    assert report.summary().endswith(f"3 bad records set aside in {bad}.")
    assert table.load(text + "6,f\n7\n", bad_rows=bad).set_aside == 1
    assert sorted(table.column("n")) == [1, 5, 6]
    assert [(row["line"], row["column_name"], row["record"]) for row in table.rows(bad)] == [
        (3, "3", "2,b,c"),
        (4, "n", "three,c"),
        (5, "2", '4,"d'),
        (8, "2", "7"),
    ]


def test_bad_json_is_set_aside(table):
    bad = f"{table.name}_bad"
    content = '{"a": "é"}\n{"a": \n'.encode() + b'{"a": "\xff"}\n'
    table.load(content, "data.jsonl", bad_rows=bad, encoding="utf-8")
    assert table.rows() == [{"a": "é"}]
    assert [row["record"] for row in table.rows(bad)] == ['{"a":', '{"a": "\\xff"}']


def test_too_many_keys(table):
    lines = "".join(json.dumps({f"k{i}": 1}) + "\n" for i in range(2 * MAX_COLUMNS))
    assert "different keys" in str(table.refuse(lines, "data.jsonl"))

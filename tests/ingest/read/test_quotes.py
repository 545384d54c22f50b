"""What quotes say, and which rows of a CSV file are the table's."""

import pytest

from newsreel.ingest.read.blocks import Cells
from newsreel.ingest.read.csv_layout import CsvDialect, CsvLayout
from newsreel.ingest.read.csv_reader import CsvReader
from newsreel.ingest.types.columns import Column, convert
from tests.ingest.read.test_fuzz import content_of

COLUMNS = {
    "postgres": ('i,v\n1,\n2,""\n3,x\n', {}, [None, "", "x"]),
    "r": ('"i","v"\nNA,"NA"\n2,"SE"\n', {}, ["NA", "SE"]),
    "r, with its marker": ('"i","v"\n1,"NA"\n2,NA\n', {"null": "NA"}, ["NA", None]),
    "r, missing text": ('"i","v"\n1,"NA"\n2,NA\n3,"SE"\n', {}, ["NA", None, "SE"]),
    "r, only markers": ('"i","v"\n1,"NA"\n2,NA\n', {}, ["NA", None]),
    "r, all missing": ('"k","v"\n"a",NA\n', {}, [None]),
    "r, all text": ('"k","v"\n"a","12"\n"b",NA\n', {}, ["12", None]),
    "bare among bare text": ('"k","v"\n"a",SE\n"b",NA\n', {}, ["SE", "NA"]),
    "bare beside a needed quote": ('i,v\nNA,"a, b"\n2,NA\n', {}, ["a, b", "NA"]),
    "all but NULL": ('"i","v"\n"1","2.5"\n"2",NULL\n', {}, [2.5, None]),
    "all but NULL, text": ('"i","v"\n"1","x"\n"2",NULL\n"3","NULL"\n', {}, ["x", None, "NULL"]),
    "quoted numbers": ('i,v\n1,"12"\n2,\n', {}, ["12", None]),
    "padded": ('i, v\n1, "12"\n2, ""\n', {}, ["12", ""]),
    "quoted marker": ('i,v\n1,5\n2,"NA"\n', {}, ["5", "NA"]),
    "quoted marker, named": ('i,v\n1,5\n2,"NA"\n', {"null": "NA"}, [5, None]),
    "empty among numbers": ('"i","v"\n1,5\n2,""\n', {}, [5, None]),
    "empty among numbers, as text": ('i,v\n1,5\n2,""\n', {"quoted": "text"}, ["5", ""]),
    "quoted for their commas": ('i,v\n1,"1,234.5"\n', {}, [1234.5]),
    "all quoted": ('"i","v"\n"1","2.5"\n"2",""\n"3","NA"\n', {}, [2.5, None, None]),
    "all quoted, text": ('"i","v"\n"1","x"\n"2",""\n', {}, ["x", None]),
    "all but nulls": ('"i","v"\n"1","2.5"\n"2",\n', {}, [2.5, None]),
    "all but nulls, text": ('"i","v"\n"1",""\n"2",\n', {}, ["", None]),
    "flag for text": ('"i","v"\n"1","2"\n"2",""\n', {"quoted": "text"}, ["2", ""]),
    "flag for types": ('i,v\n1,"2"\n2,""\n', {"quoted": "typed"}, [2, None]),
    "a type": ('i,v\n1,"2"\n2,""\n', {"types": {"v": "int"}}, [2, None]),
    "null row": ('"i","v"\n,\n1,2\n', {}, [None, 2]),
    "unnamed index": (",v\na,x\nb,y\n", {}, ["x", "y"]),
}


@pytest.mark.parametrize(("text", "options", "values"), COLUMNS.values(), ids=COLUMNS)
def test_column(table, text, options, values):
    table.load(text, **options)
    assert table.column("v") == values


def test_a_quoted_marker_is_no_number(table):
    table.load("i,v\n1,5\n")
    assert "--null" in str(table.refuse('i,v\n2,NA\n3,"NA"\n', "other.csv"))


@pytest.mark.parametrize("text", ["v\n1\n\n2\n", "i,v\n1,1\n,\n2,2\n", '"v"\n"1"\n""\n"2"\n'])
@pytest.mark.parametrize(("choice", "values"), [("keep", [1, None, 2]), ("skip", [1, 2])])
def test_an_empty_row_has_two_readings(table, text, choice, values):
    error = table.refuse(text, bad_records="skip")
    assert (error.line, f"--empty-rows {choice}" in str(error)) == (3, True)
    table.load(text, empty_rows=choice)
    assert table.column("v") == values


def test_with_no_header_the_first_row_may_be_null(table):
    table.load(",\n1,2\n", header=False, empty_rows="keep")
    assert table.column("column_1") == [None, 1]


@pytest.mark.parametrize(
    ("text", "flag"),
    [
        ("full name\nSmith, J\nDoe, A\n", "--skip-rows"),
        ("note\nhello\nwell, then\n", "--skip-rows"),
        ("a,,\nx,y,z\nu,v,w\n", "--skip-rows"),
        ("1,2\n3,4\n\nx,y\n5,6\n", "--skip-rows"),
        ("1,x\n,y\n3,z\n", "--no-header"),
        ('"1","x"\n"2","y"\n', "--no-header"),
        ('"k","v"\n"a",1\n"Total",1\n', "--footer-rows"),
    ],
)
def test_what_may_be_a_row_is_not_taken_for_something_else(table, text, flag):
    assert flag in str(table.refuse(text))


def test_a_column_of_an_earlier_release_reads_quoted_markers_as_missing():
    data = b'"",1\n"NA",2\n'
    column = Column("0", "v", "string", Cells.TEXT, None, ("", "NA"), True)
    with content_of(data) as content:
        [block] = CsvReader(content, CsvLayout(CsvDialect(",", '"'), ["v", "i"], 0, len(data), 1))
    assert convert(block, [column])[0]["v"].to_pylist() == [None, None]


@pytest.mark.parametrize("text", ["n\n1\n\n\n", "n,k\r\n1,a\r\n,\r\n,\r\n", "n;k\n1;a\n;\n"])
def test_what_editors_and_spreadsheets_leave_at_the_end_is_no_row(table, text):
    table.load(text)
    assert table.column("n") == [1]
    table.load(text.replace("1", "2"), "kept.csv", empty_rows="keep")
    assert table.column("n")[:3] == [1, 2, None]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("header", ["k,v", '"k","v"'])
def test_a_header_among_the_rows_has_two_readings(table, header, mark):
    text = f"{mark}{header}\na,1\n{mark}{header}\nb,2\n"
    error = table.refuse(text, bad_records="skip")
    assert (error.line, "--repeated-headers skip" in str(error)) == (3, True)
    assert table.load(text, repeated_headers="keep", dry_run=True).added == 3
    table.load(text, repeated_headers="skip")
    assert table.column("v") == [1, 2]


def test_a_header_in_another_order_is_never_skipped(table):
    assert "another order" in str(table.refuse("k,v\na,b\nv,k\nc,d\n", repeated_headers="skip"))
    assert table.load('k,v\nk,k\n"k","v"\n').added == 2


@pytest.mark.parametrize("cell", [r'"say \"hi\""', r'"a\",b"'])
def test_spark_s_backslash_is_named_as_the_cause(table, cell):
    assert 'option("escape"' in str(table.refuse(f"i,v\n1,{cell}\n"))

"""A table that changes under a load gets each row once, with its key's other rows."""

import contextlib
import functools
import gzip
import json

import pytest
from msgspec.structs import replace

from newsreel import Change, ConflictError, InvalidInputError, RecordError
from newsreel.client.blocking import inner
from newsreel.client.journals import deleted_journals
from newsreel.formats.keys.mapping import partition_of
from newsreel.ingest.read import csv_table
from newsreel.ingest.read.csv_reader import CsvReader
from tests.ingest.load.test_exactly_once import InterruptError, meddled

COUNT = 40
TEXT = "n,k,x\n" + "".join(f"{n},k{n % 7},x{n}\n" for n in range(COUNT))


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(csv_table, "CsvReader", functools.partial(CsvReader, block_bytes=64))


def messages(table):
    return list(table.client.subscribe(f"table={table.name}", follow=False))


def numbers(table):
    return sorted(message.value["n"] for message in messages(table))


def interrupted(table, at=6, text=TEXT, **options):
    with pytest.raises(InterruptError):
        meddled(table, at).load(text, **options)
    for journal in table.client.table(table.name).journals:
        table.client.append(journal, b"")
    assert 0 < len(messages(table)) < COUNT


@pytest.mark.parametrize("key", ["k", None])
@pytest.mark.parametrize("how", ["running", "interrupted", "overtaken"])
@pytest.mark.parametrize("at", [1, 2, 5, 8])
def test_growth_renames_and_drops_at_any_moment(table, at, how, key):
    heads = {}

    def change():
        client = table.client
        for journal in client.table(table.name).journals:
            heads[journal] = client.append(journal, b"").end
        client.alter_table(
            table.name, partitions=3, rename={"k": "x"}, drop="x", add={"k": "string"}
        )
        if how == "interrupted":
            raise InterruptError
        if how == "overtaken" and at > 1:
            table.load(TEXT)

    with pytest.raises(InterruptError) if how == "interrupted" else contextlib.nullcontext():
        report = meddled(table, at, change).load(TEXT, key=key, partitions=2)
        assert report.added == COUNT or how == "overtaken"
    if how == "interrupted" and at == 1:
        # No load was begun, so the file is matched with today's names.
        return
    table.ingest(table.write(gzip.compress(TEXT.encode()), "data.csv.gz"))
    found = table.client.table(table.name)
    assert found.schema == {"n": "bigint", "x": "string", "k": "string"}
    assert numbers(table) == list(range(COUNT))
    last = {}
    for message in sorted(messages(table), key=lambda m: m.offset >= heads.get(m.journal, 0)):
        n = message.value["n"]
        assert (message.value["x"], message.value.get("k")) == (f"k{n % 7}", None)
        if key:
            is_late = message.offset >= heads.get(message.journal, 0)
            journals = found.journals[: 2 + is_late]
            assert message.journal == journals[partition_of(f"k{n % 7}", journals)]
            assert last.get(n % 7, -1) < n
            last[n % 7] = n


def test_a_load_is_dealt_anew_each_time_and_sets_each_bad_row_aside_once(table):
    text = TEXT.replace("\n1,", "\n1,too,").replace("\n38,", "\n38,too,")
    flags = {"key": "k", "dead_letters": f"{table.name}_bad"}
    for partitions in (2, 3, 5):
        interrupted(table, 5, text, partitions=partitions, **flags)
        table.client.alter_table(table.name, partitions=partitions + 1)
    table.load(text, **flags)
    assert numbers(table) == [n for n in range(COUNT) if n not in (1, 38)]
    assert len(table.rows(flags["dead_letters"])) == 2
    table.load("n,k\n" + "".join(f"{n},{n}\n" for n in range(100, 150)), "next.csv")
    for journal in table.client.table(table.name).journals:
        assert sum("ingest/load" in name for name in table.client.head(journal).registers) == 1


def test_a_deleted_table_of_bad_rows_is_made_again(table):
    text, letters = TEXT.replace("\n1,", "\n1,too,"), f"{table.name}_bad"
    interrupted(table, text=text, dead_letters=letters)
    table.client.delete_table(letters)
    with pytest.raises(InvalidInputError):
        table.load(text)
    table.load(text, dead_letters=letters)
    assert (len(numbers(table)), len(table.rows(letters))) == (COUNT - 1, 1)


def test_a_load_of_release_0_1_0_follows_too(table):
    interrupted(table, key="k", partitions=2)
    ledger = f"newsreel-ingest/{table.name}"
    entry = json.loads(b"".join(chunk.data for chunk in table.client.read(ledger)))
    old = {k: v for k, v in entry.items() if k not in ("table", "named_at", "dealt_at", "earlier")}
    table.client.append(ledger, json.dumps(old).encode() + b"\n")
    table.client.alter_table(table.name, partitions=3, rename={"k": "key"})
    table.load(TEXT)
    rows = sorted((one.value["n"], one.value["key"]) for one in messages(table))
    assert rows == [(n, f"k{n % 7}") for n in range(COUNT)]


def test_a_change_while_the_files_are_read_stops_the_run(table):
    table.client.create_table(table.name, schema={"n": "bigint", "k": "string", "x": "string"})

    def drop(*_):
        if "x" in table.client.table(table.name).schema:
            table.client.alter_table(table.name, drop="x")

    with pytest.raises(ConflictError, match=r"'x' .* renamed or dropped"):
        table.load(TEXT, progress=drop)
    assert (list(table.client.table(table.name).schema), messages(table)) == (["n", "k"], [])


def test_a_widening_under_a_load_rounds_none_of_its_rows(table):
    text = f"{TEXT}{2**53 + 1},k,x\n"
    interrupted(table, 4, text)
    table.client.alter_table(table.name, widen={"n": "double"})
    with pytest.raises(RecordError, match=f"types have changed.*{2**53 + 1}"):
        table.load(text)


def test_files_go_by_todays_names(table):
    table.load("a,b,c\n1,2,3\n", "1.csv", key="a", partitions=2, framing="csv")
    table.client.alter_table(table.name, rename={"a": "id"}, drop="b")
    assert table.load("c,b,id\n6,five,4\n", "2.csv").schema == {
        "id": "bigint",
        "c": "bigint",
        "b": "string",
    }
    rows = sorted([one.value.get(name) for name in ("id", "b", "c")] for one in messages(table))
    assert rows == [[1, None, 3], [4, "five", 6]]


def values(table, *names):
    return sorted([one.value.get(name) for name in names] for one in messages(table))


def test_a_file_with_an_old_name_fills_the_renamed_column(table):
    table.load("a,b\n1,2\n", "1.csv", key="a", partitions=2)
    table.client.alter_table(table.name, rename={"a": "id", "b": "x"})
    table.client.alter_table(table.name, rename={"x": "c"})
    report = table.load("B,a\n4,3\n", "2.csv")
    assert list(report.schema) == ["id", "c"]
    assert "the column 'B' is named 'c'." in report.files[0].warnings
    table.load("id,b,c\n5,7,6\n", "3.csv")
    table.load("id,b\n8,9\n", "4.csv")
    assert values(table, "id", "c", "b") == [[1, 2, None], [3, 4, None], [5, 6, 7], [8, None, 9]]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"rename": {"a": "b", "b": "a"}}, {"b": ["A"] * 3, "a": ["B"] * 3}),
        ({"rename": {"a": "z"}, "add": {"a": "string"}}, {"z": ["A"] * 3, "a": [None] * 3}),
        ({"rename": {"b": "a"}, "drop": "a"}, {"a": ["B"] * 3, "a_2": [None, "A", "A"]}),
    ],
)
def test_a_file_that_grows_keeps_its_columns(table, change, expected):
    table.load("n,a,b\n1,A,B\n")
    table.client.alter_table(table.name, **change)
    table.load("n,a,b\n1,A,B\n2,A,B\n")
    table.load("n,a,b\n1,A,B\n2,A,B\n3,A,B\n")
    assert {name: [one.value.get(name) for one in messages(table)] for name in expected} == expected


def test_the_flags_that_made_a_table_still_serve_once_it_has_grown(table):
    table.load("n\n1\n", "1.csv", key="n", partitions=2)
    table.client.alter_table(table.name, partitions=3)
    report = table.load("n\n2\n", "2.csv", key="n", partitions=2)
    assert report.warnings == [f"{table.name} has 3 partitions, and keeps them."]
    assert (table.client.table(table.name).partitions, numbers(table)) == (3, [1, 2])


def unlist(table):
    journals = table.client.table(table.name).journals
    table.client.apply(*(Change(journal, None) for journal in journals))


def erase(table):
    table.client.delete_table(table.name)


def prune_and_apply_again(table):
    specs = table.specs()
    for spec in specs:
        table.client.flush(spec.name)
        table.client.prune(spec.name, end=table.client.head(spec.name).offset)
    unlist(table)
    for spec in specs:
        inner(table.client).call(deleted_journals, spec.name)  # Waits until it is closed.
    table.client.apply(*specs)


@pytest.mark.parametrize("delete", [unlist, erase, prune_and_apply_again])
@pytest.mark.parametrize("is_finished", [True, False])
def test_a_table_that_is_made_again_takes_the_file_again(table, delete, is_finished):
    table.load(TEXT, partitions=2) if is_finished else interrupted(table, partitions=2)
    delete(table)
    report = table.load(TEXT)
    assert (report.added, report.warnings) == (COUNT, [])
    assert table.load(TEXT).added == 0
    assert numbers(table) == list(range(COUNT))


@pytest.mark.parametrize("is_remade", [True, False])
def test_a_run_stops_if_its_table_is_deleted(table, is_remade):
    def delete():
        unlist(table)
        if is_remade:
            table.client.create_table(table.name)

    with pytest.raises(ConflictError, match="was deleted while this ran"):
        meddled(table, 5, delete).load(TEXT)
    assert table.load(TEXT).added == len(messages(table)) == COUNT


def test_a_table_that_gets_a_new_record_keeps_what_was_loaded(table):
    table.load(TEXT)
    old, [spec] = table.client.table(table.name), table.specs()
    table.client.apply(replace(spec, labels={}))
    table.client.apply(spec)
    assert table.client.table(table.name).id != old.id
    assert table.load(TEXT).added == 0

"""Other programs read an export by its folder, and get the table's values."""

import datetime
import itertools
import json
import random
import sys
import unicodedata

import duckdb
import pandas
import polars
import pyarrow.parquet as pq
import pytest

from newsreel.export import export
from newsreel.ingest import ingest
from newsreel.lake.export.partitions import PartitionKey
from newsreel.lake.export.place import open_place
from newsreel.model.errors import InvalidInputError
from newsreel.store.backends.folder import FolderStore
from newsreel.tables.latest import latest_label
from newsreel.tables.making import ensure_table
from tests.lake.export.exports import (
    READERS,
    REFUSALS,
    TEXTS,
    assert_all_read,
    counted,
    killed_after,
    publish,
    row_files,
)

VALUES = {
    "string": TEXTS,
    "int": [None, 0, -1, 2**31 - 1],
    "bigint": [None, 7, 2**53 + 1, -(2**63)],
    "boolean": [None, True, False],
    "date": [None, datetime.date.min, datetime.date(2024, 1, 31), datetime.date.max],
    "timestamp_ntz": [None, datetime.datetime(1969, 12, 31, 23), datetime.datetime(2024, 2, 29)],
}
NAMES = ["p", "p_part", "P_day", "_p", ".p", "__", "a/b=c%41", " a b", "a.b", "å", "n" * 300, "7"]
UNITS = ["year", "month", "day", "hour"]


@pytest.mark.parametrize("seed", range(12))
def test_any_partitioning_is_read_back_exactly(local, name, out, seed):
    chance = random.Random(seed)
    schema = {column: chance.choice(["string", *VALUES]) for column in chance.sample(NAMES, 4)}
    columns = chance.sample(list(schema), chance.choice([0, 1, 1, 2, 3]))
    by = [
        f"{chance.choice(UNITS)}({column})"
        if schema[column] == "timestamp_ntz" or (schema[column] == "date" and seed % 2)
        else column
        for column in columns
    ]
    is_latest = seed % 3 == 0 and columns
    labels = latest_label(columns) if is_latest else {}
    ensure_table(local, name, {**schema, "id": "int"}, labels=labels)
    # Engines guess from all the labels, so a few of them mislead more than many.
    pools = {column: chance.sample(VALUES[kind], 3) for column, kind in schema.items()}
    rows = {}
    for ids in (range(1), range(1, 8), range(8, 16)):
        new = [{c: chance.choice(pool) for c, pool in pools.items()} | {"id": id} for id in ids]
        publish(local, name, new)
        rows |= {tuple(map(row.get, columns)) if is_latest else row["id"]: row for row in new}
        export(local, name, out, partition_by=by)
        assert_all_read(out, list(rows.values()))


@pytest.mark.parametrize("latest", [False, True], ids=["rows", "latest rows"])
@pytest.mark.parametrize("folds", [False, True], ids=["linux", "names folded as on macOS"])
def test_no_two_values_share_a_file(local, name, out, monkeypatch, latest, folds):
    def folded(store, path):
        """Each name takes the spelling that it was first made with."""
        place = store.root
        for part in path.split("/"):
            key = place, unicodedata.normalize("NFD", part).casefold()
            place /= spellings.setdefault(key, part)
        return place

    spellings = {}
    if folds:
        monkeypatch.setattr(FolderStore, "_place", folded)
    labels = latest_label(["p"]) if latest else {}
    ensure_table(local, name, {"id": "int", "p": "string"}, labels=labels)
    rows = []
    for id in range(2):
        publish(local, name, new := [{"id": id, "p": text} for text in TEXTS])
        rows = new if latest else rows + new
        assert export(local, name, out, partition_by="p").missing == []
    assert_all_read(out, rows)
    assert len({file.name for file in row_files(out)}) == len(rows)
    assert (len(list(out.glob("p_part=*"))) < len(TEXTS)) == folds


def test_an_export_loads_back_equal(local, name, out, tmp_path):
    def loaded(folder):
        ingest(local, [str(folder)], table := f"{name}_{folder.name}")
        batches = local.subscribe(f"table={table}", follow=False).arrow()
        return sorted((row for one in batches for row in one.to_pylist()), key=lambda r: r["id"])

    ensure_table(local, name, {"id": "bigint", "p": "string", "t": "date"})
    texts, day = [None, "", "007", "a/b"], datetime.date(2024, 1, 31)
    publish(local, name, rows := [{"id": id, "p": p, "t": day} for id, p in enumerate(texts)])
    export(local, name, out, partition_by=["p", "day(t)"])
    assert loaded(out) == rows
    # In another program's copy, the folder may be all that holds the value.
    copy = pq.read_table(out, columns=["id", "t_day"])
    pq.write_to_dataset(copy, tmp_path / "copy", partition_cols=["t_day"])
    assert loaded(tmp_path / "copy") == [{"id": id, "t_day": day} for id in range(4)]


def test_labels_are_the_values_unless_a_guess_would_change_them():
    labels = {
        **{text: text for text in ("Oslo", "Tromsø", "7", "-7", "true", "2024-01-31", "a b")},
        **{text: f"%27{text}%27" for text in ("", "007", "1.0", "NULL", "NaN", "True", "_a")},
        None: "NULL",
        "a/b": "a%2Fb",
    }
    assert {text: PartitionKey("p").label(text) for text in labels} == labels


def test_folders_let_engines_skip_files(local, name, out):
    ensure_table(local, name, {"id": "int", "city": "string", "t": "date"})
    days = [datetime.date(2024, 1, 31), datetime.date(2024, 2, 1), None]
    places = itertools.product(["Oslo", "Bergen"], days)
    publish(local, name, [{"id": id, "city": c, "t": t} for id, (c, t) in enumerate(places)])
    export(local, name, out, partition_by=["city", "day(t)"])
    for file in row_files(out):
        assert json.loads(pq.read_metadata(file).metadata[b"newsreel.folder_keys"]) == [
            "city_part",
            "t_day",
        ]
        if file.parent != out / "city_part=Oslo/t_day=2024-02-01":
            file.write_text("not to be read")
    where = "city_part = 'Oslo' AND t_day > DATE '2024-01-31'"
    assert duckdb.sql(f"SELECT id FROM '{out}/**/*.parquet' WHERE {where}").fetchall() == [(1,)]


@pytest.mark.parametrize("by", [[], ["p", "day(t)"]])
def test_an_empty_table_has_its_columns(local, name, out, by):
    ensure_table(local, name, {"p": "string", "t": "date"})
    export(local, name, out, partition_by=by)
    local.alter_table(name, add={"n": "int"})
    export(local, name, out)
    assert [read(out) for read in READERS.values()] == [[]] * len(READERS)
    for frame in (pandas.read_parquet(out), polars.read_parquet(out)):
        assert list(frame.columns)[:3] == ["p", "t", "n"]
    publish(local, name, rows := [{"p": "a", "t": None, "n": 1}])
    export(local, name, out)
    assert_all_read(out, rows)
    assert len(row_files(out)) == 1


def test_a_killed_export_can_be_read(local, name, out, monkeypatch):
    ensure_table(local, name, {"id": "int", "p": "string"})
    export(local, name, out, partition_by="p")
    publish(local, name, rows := [{"id": id, "p": text} for id, text in enumerate(TEXTS[:3])])
    for writes in itertools.count():
        with killed_after(writes, monkeypatch) as kills:
            export(local, name, out)
        if not kills:
            break
        for read in READERS.values():
            assert counted(read(out), rows[0]) <= counted(rows, rows[0])
    assert writes > 3
    assert_all_read(out, rows)


def test_no_half_written_file_is_seen(local, name, out):
    def pieces():
        yield bytes(1 << 20)
        if sys.platform == "linux":
            assert_all_read(out, rows)

    ensure_table(local, name, {"id": "int"})
    publish(local, name, rows := [{"id": 1}])
    export(local, name, out)
    open_place(out).put(".newsreel/partial/.partial-left-by-a-kill", pieces())
    export(local, name, out)
    assert_all_read(out, rows)


@pytest.mark.parametrize("rebuild", [False, True])
def test_no_reader_mixes_old_names_and_new(local, name, tmp_path, monkeypatch, rebuild):
    ensure_table(local, name, {"p": "int", "a": "int", "b": "int"})
    publish(local, name, rows := [{"p": p, "a": 1, "b": 2} for p in range(2)])
    refusals = 0
    for writes in itertools.count():
        export(local, name, out := tmp_path / str(writes), partition_by="p")
        local.alter_table(name, rename={"a": "b", "b": "a"})
        before, rows = rows, [{**row, "a": row["b"], "b": row["a"]} for row in rows]
        with killed_after(writes, monkeypatch) as kills:
            export(local, name, out, rebuild=rebuild)
        for read in READERS.values():
            try:
                found = counted(read(out), "pab")
            except REFUSALS:
                refusals += 1
            else:
                assert found == counted(before, "pab") or found <= counted(rows, "pab")
        export(local, name, out)
        assert_all_read(out, rows)
        if not kills:
            break
    assert refusals


def test_a_folder_that_would_replace_a_column_is_refused(local, name, tmp_path):
    ensure_table(local, name, {"day": "date"})
    with pytest.raises(InvalidInputError, match=r"the folder 'Day=1' .* the column 'day'"):
        export(local, name, tmp_path / "Day=1/out")
    export(local, name, tmp_path / "run=1/out")

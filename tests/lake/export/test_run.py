"""`tables export`, read back by DuckDB. Spark reads one in tests/spark/sql."""

import contextlib
import fcntl
import itertools
import json
import random

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

import newsreel
from newsreel.export import export
from newsreel.lake.export import run as export_run
from newsreel.model.errors import ConflictError, NewerFormatError
from newsreel.store.urls import open_store
from newsreel.tables.latest import latest_label
from newsreel.tables.making import ensure_table
from tests.lake.export.exports import (
    export_as_the_first_release,
    killed_after,
    manifest_file,
    manifest_of,
    row_files,
)
from tests.support.journals import append_unchecked
from tests.system.buckets.history import noted

SCHEMA = {"id": "int", "city": "string"}


def publish(client, name, rows):
    with client.publisher(f"table={name}") as publisher, publisher.transaction():
        for row in rows:
            publisher.publish(row, key=row["id"])


def query(folder, columns="id", where="true"):
    if not any(folder.rglob("*.parquet")):
        return []
    with duckdb.connect() as db:
        text = f"SELECT {columns} FROM read_parquet(?) WHERE {where} ORDER BY ALL"
        rows = db.execute(text, [f"{folder}/**/*.parquet"]).fetchall()
    return [row[0] if len(row) == 1 else row for row in rows]


@pytest.fixture
def run(command, local, name, out):
    def run(*flags, fails=False):
        printed = command(local.url, "tables", "export", name, out, *flags, fails=fails)
        return printed.err + printed.out

    return run


def test_only_committed_rows_are_exported_and_each_once(run, local, name, out):
    ensure_table(local, name, SCHEMA, partitions=2)
    publish(local, name, [{"id": 1}, {"id": 2}])
    with local.publisher(f"table={name}") as publisher:
        with contextlib.suppress(KeyError), publisher.transaction():
            publisher.publish({"id": -1})
            publisher.flush()
            raise KeyError
        with publisher.transaction():
            publisher.publish({"id": 3})
            publisher.flush()
            assert run() == "Exported 2 new rows in 1 file.\n"
            assert query(out) == [1, 2]
    assert run() == "Exported 1 new row in 1 file.\n"
    assert run() == "Exported 0 new rows in 0 files.\n"
    assert query(out) == [1, 2, 3]


def test_folders_follow_values_and_times(run, local, name, out):
    cities = ["Oslo", "Tromsø", "../a/b=c%20", "a b:c\n", None]
    ensure_table(local, name, {**SCHEMA, "at": "timestamp"})
    at = "2024-02-29T23:30:00-01:00"
    publish(local, name, [{"id": id, "city": city, "at": at} for id, city in enumerate(cities)])
    run("--partition-by", "city", "--partition-by", "day(at)")
    publish(local, name, [{"id": 5, "city": "Oslo"}])
    run()
    assert query(out, "id, city") == list(enumerate([*cities, "Oslo"]))
    assert query(out, where="at_day = '2024-03-01' AND city = 'Oslo'") == [0]
    assert (out / "city_part=Tromsø/at_day=2024-03-01").is_dir()
    assert "is partitioned by city, day(at)" in run("--partition-by", "id", fails=True)
    run("--partition-by", "id", "--rebuild")
    assert sorted(path.name for path in out.glob("*=*")) == [f"id_part={id}" for id in range(6)]


@pytest.mark.parametrize("latest", [False, True], ids=["rows", "latest rows"])
def test_an_export_killed_at_any_write_never_repeats_a_row(local, name, out, monkeypatch, latest):
    monkeypatch.setattr(export_run, "STEP_BYTES", 1)
    labels = latest_label(["id"]) if latest else {}
    ensure_table(local, name, {"id": "int", "n": "int"}, partitions=2, labels=labels)
    chance, numbers, published = random.Random(3), itertools.count(), []

    kills = 0
    for survives in [*range(12), *chance.choices(range(12), k=8), 10**6]:
        rows = [{"id": chance.randrange(4), "n": next(numbers)} for _ in range(4)]
        publish(local, name, rows)
        published += [(row["id"], row["n"]) for row in rows]
        with killed_after(survives, monkeypatch) as killed:
            export(local, name, out, partition_by=["id"])
        kills += len(killed)
        found = query(out, "id, n")
        assert len(found) == len(dict(found) if latest else set(found))
    assert kills > 5
    assert found == sorted(dict(published).items() if latest else published)


def test_old_files_get_new_columns_even_after_retention(run, local, name, out):
    [journal] = ensure_table(local, name, {"id": "int", "tags": "map<string,int>"}).journal_names
    publish(local, name, [{"id": 1, "tags": {"a": 1}}])
    run()
    local.flush(journal)
    local.prune(journal, end=local.head(journal).offset)
    ensure_table(local, name, {"id": "double", "tags": "map<string,bigint>", "doc": "json"})
    publish(local, name, [{"id": 2.5, "doc": {"a": [1]}}])
    assert run().startswith("Rewrote 1 file with the table's new columns.")
    assert query(out, "id, tags, doc") == [(1.0, {"a": 1}, None), (2.5, None, '{"a":[1]}')]
    assert len({pq.read_schema(file) for file in out.glob("*.parquet")}) == 1


def test_a_rebuilt_table_is_not_added_to_its_old_rows(run, local, name, out):
    [journal] = ensure_table(local, name, SCHEMA).journals
    publish(local, name, [{"id": 1}])
    run()
    local.delete(journal.name)
    local.apply(replace(journal.spec, name=f"{name}/build=2/part=000"))
    publish(local, name, [{"id": 10}])
    for flags in ([], ["--skip-gaps"]):
        assert "was rebuilt or changed since this export" in run(*flags, fails=True)
    assert query(out) == [1]
    run("--rebuild")
    assert query(out) == [10]


def test_no_loss_is_silent(run, local, name, out):
    [journal] = ensure_table(local, name, SCHEMA).journal_names
    local.append(journal, b'{"id":1}\n')
    run()
    local.append(journal, b'{"id":2}\n')
    local.flush(journal)
    local.prune(journal, end=18)
    append_unchecked(local, journal, b'{"id":"x"}\n{"id":3}\n')
    assert "offsets 9 to 18" in run(fails=True)
    assert "offset 18 of" in run("--skip-gaps", fails=True)
    assert "skipped 1 bad record" in run("--skip-gaps", "--skip-bad")
    assert query(out) == [1, 3]
    min(out.glob("*.parquet")).unlink()
    assert "the export lacks 1 file" in run()


def test_mistakes_are_refused(run, command, local, name, out):
    ensure_table(local, name, {**SCHEMA, "at": "timestamp"}, labels=latest_label(["id"]))
    for by, message in {
        "cty": "Did you mean 'city'?",
        "id,city": "Repeat the flag",
        "at": "'day(time)'",
        "day(id)": "that column is a int",
        "city": "Partition by id.",
    }.items():
        assert message in run("--partition-by", by, fails=True)
    assert not out.exists()

    out.mkdir()
    (out / "notes.txt").touch()
    assert "holds 'notes.txt', and no record of an export" in run("--rebuild", fails=True)
    (out / "notes.txt").unlink()
    run()
    with (out / ".newsreel/export.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another export is writing" in run(fails=True)
    ensure_table(local, f"{name}b", SCHEMA)
    with pytest.raises(ConflictError, match="holds an export of"):
        export(local, f"{name}b", out)


@pytest.mark.parametrize("rebuild", [False, True])
@pytest.mark.parametrize("part", ["manifest", "position"])
def test_a_later_releases_export_is_left_as_it_is(local, name, out, part, rebuild):
    def contents():
        return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}

    ensure_table(local, name, SCHEMA)
    publish(local, name, [{"id": 1}])
    export(local, name, out)
    newer = {"version": 3}
    if part == "position":
        newer = manifest_of(out)
        newer["value"]["position"] = '{"version": 99}'
    footer = {"newsreel.export": json.dumps(newer)}
    pq.write_table(pa.table({"id": [1]}, metadata=footer), manifest_file(out))
    before = contents()
    with pytest.raises(NewerFormatError, match="Upgrade newsreel"):
        export(local, name, out, rebuild=rebuild)
    assert contents() == before


def test_a_damaged_manifest_takes_a_rebuild(run, local, name, out):
    ensure_table(local, name, SCHEMA)
    publish(local, name, [{"id": 1}])
    export(local, name, out, partition_by="city")
    manifest_file(out).write_text("{")
    assert "export them all again with --rebuild" in run(fails=True)
    run("--rebuild")
    assert query(out) == [1]


def test_the_later_of_two_exports_to_a_bucket_wins(s3, local, name):
    ensure_table(local, name, SCHEMA)
    publish(local, name, [{"id": 1}, {"id": 2}])
    url = s3.new_url()
    with pytest.raises(ConflictError, match="taken over"):
        export(local, name, url, progress=lambda _: export(local, name, url))
    publish(local, name, [{"id": 3}])
    assert export(local, name, url).rows == 1
    store = open_store(url)
    files = [b"".join(store.get(b.path)) for b in store.list("") if b.path.endswith(".parquet")]
    ids = [id for file in files for id in pq.read_table(pa.BufferReader(file))["id"].to_pylist()]
    assert sorted(ids) == [1, 2, 3]


def test_a_store_is_exported_with_no_broker(command, local, name, out, newsreel_broker):
    [journal] = ensure_table(local, name, SCHEMA).journal_names
    publish(local, name, [{"id": 1}])
    local.flush(journal)
    with newsreel.connect(newsreel_broker.store.as_uri()) as bucket:
        noted(bucket, journal)
    command(bucket.url, "tables", "export", name, out)
    assert query(out) == [1]


def everything(out):
    tables = [pq.ParquetFile(file).read() for file in row_files(out)]
    assert all(one.schema == tables[0].schema for one in tables)
    rows = pa.concat_tables(tables).sort_by("id")
    return rows.select([name for name in rows.column_names if name != "p"]).to_pylist()


@pytest.mark.parametrize("has_ids", [True, False])
def test_files_follow_columns_by_id_even_if_killed(local, name, out, monkeypatch, has_ids):
    [journal] = ensure_table(
        local, name, {**SCHEMA, "a": "int", "b": "int", "p": "string"}
    ).journal_names
    publish(
        local, name, [{"id": id, "city": "Oslo", "a": 1, "b": 2, "p": "xy"[id]} for id in range(2)]
    )
    if has_ids:
        export(local, name, out, partition_by="p")
    else:
        export_as_the_first_release(local, name, out, "p")
    local.flush(journal)
    local.prune(journal, end=local.head(journal).offset)

    def killed_after_one_file(writes=3):
        with killed_after(writes, monkeypatch) as kills:
            export(local, name, out)
        assert kills

    swap = {"a": "b", "b": "a"}
    local.alter_table(name, rename=swap)
    killed_after_one_file(3 if has_ids else 10)  # Seven more move the files.
    local.alter_table(name, rename=swap)
    export(local, name, out)
    assert everything(out) == [{"id": id, "city": "Oslo", "a": 1, "b": 2} for id in range(2)]

    local.alter_table(name, rename=swap, drop=("city",), add={"city": "string"})
    publish(local, name, [{"id": 2, "city": "Bergen", "a": 3}])
    killed_after_one_file()
    assert export(local, name, out).rewritten == 2
    assert everything(out) == [
        *({"id": id, "city": None, "a": 2, "b": 1} for id in range(2)),
        {"id": 2, "city": "Bergen", "a": 3, "b": None},
    ]
    assert export(local, name, out).rewritten == 0


def test_columns_may_change_while_an_export_runs(local, name, out):
    ensure_table(local, name, {"id": "int", "a": "int", "b": "int"})
    publish(local, name, [{"id": 1, "a": 1, "b": 2}])
    changes = [{"a": "b", "b": "a"}]

    def change(_):
        if changes:
            local.alter_table(name, rename=changes.pop())

    assert export(local, name, out, progress=change).rows == 1
    assert everything(out) == [{"id": 1, "a": 2, "b": 1}]


def test_folders_cannot_follow_their_column_without_a_rebuild(run, local, name, out):
    ensure_table(local, name, SCHEMA)
    publish(local, name, [{"id": 1, "city": "Oslo"}])
    run("--partition-by", "city")
    local.alter_table(name, rename={"city": "town"}, add={"city": "string"})
    assert "their folders are named after 'city'. Export to a new place" in run(fails=True)
    run("--rebuild")
    assert [file.parent.name for file in row_files(out)] == ["town_part=Oslo"]
    local.alter_table(name, drop=("town",))
    run("--rebuild")
    assert [file.parent for file in row_files(out)] == [out]


def test_a_table_made_again_is_another_table(run, command, local, name, out):
    ensure_table(local, name, SCHEMA)
    publish(local, name, [{"id": 1}])
    run()
    command(local.url, "tables", "delete", name, "--yes")
    ensure_table(local, name, SCHEMA)
    publish(local, name, [{"id": id} for id in range(10, 15)])
    for flags in ([], ["--skip-gaps"]):
        assert "another table of the same name" in run(*flags, fails=True)
    assert query(out) == [1]
    run("--rebuild")
    assert query(out) == list(range(10, 15))


def test_latest_rows_hold_across_growth_and_a_renamed_key(local, name, out):
    def update(n, key="k"):
        with local.publisher(f"table={name}") as publisher:
            for k in range(20):
                publisher.publish({key: k, "n": n})

    labels = latest_label(["k"])
    ensure_table(local, name, {"k": "int", "n": "int"}, partitions=2, labels=labels, key="k")
    update(0)
    export(local, name, out)
    for n, partitions in enumerate([2, 3, 5], 1):
        ensure_table(local, name, None, partitions=partitions)
        update(n)
    for rebuild in (False, True):
        export(local, name, out, rebuild=rebuild)
        assert query(out, "k, n") == [(k, 3) for k in range(20)]
    local.alter_table(name, rename={"k": "id"})
    update(4, "id")
    export(local, name, out)
    assert query(out, "id, n") == [(k, 4) for k in range(20)]

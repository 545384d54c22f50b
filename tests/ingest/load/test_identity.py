"""Equal rows do not make two files one, and a file is not new because it has changed."""

import json
import shutil
import zipfile

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from newsreel.ingest import RefusedFileError
from newsreel.spark.pipeline.definition.file import read_pipeline
from newsreel.testing import wait_until
from tests.ingest.load.test_exactly_once import InterruptError, meddled, numbers

MONDAY, TUESDAY = "item,n\ntea,1\n", "item,n\ntea,1\ncake,2\n"


def asks(table, *paths, **options):
    before = table.rows()
    with pytest.raises(RefusedFileError, match=r"--repeats skip.*--repeats add") as caught:
        table.ingest(*paths, **options)
    assert table.rows() == before
    return str(caught.value)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("at_once", [True, False])
def test_files_that_begin_alike_both_count(table, order, at_once):
    paths = [table.write(MONDAY, "monday.csv"), table.write(TUESDAY, "tuesday.csv")][::order]
    for files in [paths] if at_once else [paths[:1], paths[1:]]:
        table.ingest(*files)
    assert table.ingest(table.folder).added == 0
    assert sorted(table.column("n")) == [1, 1, 2]


@pytest.mark.parametrize(("answer", "rows"), [("skip", [1]), ("add", [1, 1])])
def test_equal_files_are_asked_about_once(table, answer, rows):
    table.write(MONDAY, "a.csv")
    table.write(MONDAY, "b.csv")
    assert "same rows as" in asks(table, table.folder)
    assert table.ingest(table.folder, repeats=answer, dry_run=True).added == len(rows)
    for options in ({"repeats": answer}, {"repeats": answer}, {}):
        table.ingest(table.folder, **options)
    assert table.column("n") == rows


def test_a_file_that_begins_like_one_that_is_gone_may_be_that_one_or_the_next(table):
    monday = table.write(MONDAY, "monday.csv")
    table.ingest(monday)
    monday.unlink()
    assert "begins with the 1 row" in asks(table, table.write(TUESDAY, "tuesday.csv"))


def test_short_exports_that_each_have_the_last_are_a_series_once_that_is_said(table):
    table.load(numbers(0, 1), "1.csv")
    table.load(numbers(0, 2), "2.csv", repeats="skip")
    asks(table, table.write(numbers(0, 3), "3.csv"))
    table.ingest(table.folder, repeats="skip")
    assert table.column("n") == [0, 1, 2]


def reversed_rows(text):
    header, *rows = text.splitlines(keepends=True)
    return header + "".join(reversed(rows))


@pytest.mark.parametrize(
    ("other", "added"),
    [
        (numbers(0, 3000), 1000),
        (numbers(0, 300), 0),
        (numbers(0, 300) + "5000,k\n", 1),
        (reversed_rows(numbers(0, 2001)), 1),
        (numbers(1000, 3000), 1000),
    ],
    ids=["longer", "shorter", "diverged", "sorted", "sliding"],
)
def test_a_changed_copy_is_asked_about(table, other, added):
    table.load(numbers(0, 2000), partitions=3)
    path = table.write(other, "other.csv")
    asks(table, path)
    assert table.ingest(path, repeats="skip").added == added
    assert table.ingest(table.folder).added == 0
    assert len(set(table.column("n"))) == len(table.rows()) == 2000 + added


def test_rows_that_recur_by_nature_raise_no_doubt(table):
    for day in (3, 7):
        table.load(
            "shop,n\n" + "".join(f"shop {n * day % 200},1\n" for n in range(900)), f"{day}.csv"
        )
    assert len(table.rows()) == 1800


def test_a_copy_that_follows_its_original_adds_nothing_twice(table):
    table.load(numbers(0, 3), "a.csv")
    table.load(numbers(0, 3), "b.csv", repeats="skip")
    table.load(numbers(0, 9), "a.csv")
    for end in (5, 9):
        asks(table, table.write(numbers(0, end), "b.csv"))
        table.ingest(table.folder, repeats="skip")
    table.load(numbers(0, 10), "b.csv")
    assert table.column("n") == list(range(10))


EXPORTS = {
    "a row on top": ("i,v\n3,30\n1,10\n2,20\n", 1),
    "a new column": ("i,v,w\n1,10,\n2,20,\n3,30,x\n", 1),
    "columns in another order": ("v,i\n10,1\n20,2\n30,3\n", 1),
    "fractions": ("i,v\n1,10.0\n2,20.0\n3,2.5\n", 1),
    "another format": (json.dumps([{"i": n, "v": n * 10} for n in (1, 2, 3)], indent=2), 1),
    "a row twice": ("i,v\n2,20\n1,10\n2,20\n", 1),
    "an edited first row": ("i,v\n1,11\n2,20\n", 1),
    "every row edited": ("i,v\n1,11\n2,21\n", 2),
    "a row less": ("i,v\n2,20\n", 0),
}


@pytest.mark.parametrize("change", EXPORTS)
def test_a_new_export_over_the_old_is_asked_about(table, change):
    text, added = EXPORTS[change]
    table.load("i,v\n1,10\n2,20\n", "export")
    path = table.write(text, "export")
    with pytest.raises(RefusedFileError, match=r"has changed.*--repeats skip"):
        table.ingest(path)
    assert table.ingest(path, repeats="skip").added == added
    assert table.ingest(path).added == 0


@pytest.mark.parametrize("framing", ["jsonl", "csv", "avro", "protobuf"])
def test_export_after_export_adds_each_row_once(table, framing):
    for count in range(1, 6):
        text = reversed_rows(numbers(0, count))
        wide = text.replace("\n", ",w\n") if count > 2 else text
        table.load(wide, repeats="skip", partitions=2, framing=framing)
    messages = table.client.subscribe(f"table={table.name}", follow=False)
    assert sorted(message.value["n"] for message in messages) == list(range(5))


def test_an_interrupted_load_leaves_out_the_same_rows(table):
    table.load(numbers(0, 5), partitions=2)
    with pytest.raises(InterruptError):
        meddled(table, 3).load(reversed_rows(numbers(0, 9)), repeats="skip")
    table.ingest(table.folder)
    assert sorted(table.column("n")) == list(range(9))


def test_a_changed_file_whose_earlier_rows_are_pruned_is_not_taken_for_new(table):
    table.load(numbers(0, 3))
    [spec] = table.specs()
    table.client.flush(spec.name)
    table.client.prune(spec.name, end=table.client.head(spec.name).offset)
    path = table.write(numbers(3, 5))
    assert "not all of which are there" in asks(table, path)
    with pytest.raises(RefusedFileError, match="pruned"):
        table.ingest(path, repeats="skip")
    assert table.ingest(path, repeats="add").added == 2


def rename(path, name):
    path.rename(path.with_name(name))


def test_a_file_that_is_moved_to_another_file_system_loads_once(table):
    path = table.write(MONDAY, "inbox/a.csv")
    table.ingest(path)
    (table.folder / "archive").mkdir()
    shutil.copy2(path, table.folder / "archive")
    path.unlink()
    assert table.ingest(table.folder).added == 0
    shutil.rmtree(table.folder / "archive")
    asks(table, table.write(MONDAY, "next/a.csv"))


def test_a_dataset_that_is_written_again_under_new_names_is_asked_about(table):
    def write(*ns):
        rows = pa.table({"n": ns, "odd": [n % 2 for n in ns]})
        how = {"partition_cols": ["odd"], "existing_data_behavior": "delete_matching"}
        pq.write_to_dataset(rows, table.folder, **how)

    write(1, 2, 3, 4)
    table.ingest(table.folder)
    write(0, 5, 1, 2, 3, 4)
    asks(table, table.folder)
    table.ingest(table.folder, repeats="skip")
    write(6, 7)
    table.ingest(table.folder)
    assert sorted(table.column("n")) == list(range(8))


def test_links_to_folders_are_followed_once(table):
    table.write(numbers(0, 1), "data/a.csv")
    table.write(numbers(1, 2), "elsewhere/b.csv")
    for link, target in {"b": "../elsewhere", "c": "../elsewhere", "up": "..", "here": "."}.items():
        (table.folder / "data" / link).symlink_to(target)
    assert len(table.ingest(table.folder / "data").files) == 2
    assert table.column("n") == [0, 1]


@pytest.mark.parametrize("take", [shutil.copytree, shutil.move])
def test_files_go_with_the_folder_of_their_pipeline(table, take):
    def run(project):
        [files] = read_pipeline(table.folder / project / "pipeline.yaml").tables.values()
        return files.ingest(table.client).added

    table.write(f"tables:\n  {table.name}: {{files: [data]}}\n", "one/pipeline.yaml")
    table.write(numbers(0, 2), "one/data/a.csv")
    run("one")
    take(table.folder / "one", table.folder / "two")
    assert run("two") == 0
    take(table.folder / "two", table.folder / "three")
    table.write(numbers(0, 3), "three/data/a.csv")
    assert run("three") == 1


def interrupted(table, name):
    with pytest.raises(InterruptError):
        meddled(table, 3).load(numbers(0, 300), name, partitions=2)
    wait_until(lambda: len(table.rows()) == 150)


@pytest.mark.parametrize("name", ["a.csv", "z.csv"])
def test_a_copy_of_a_file_that_is_half_loaded_waits_for_the_rest(table, name):
    interrupted(table, name)
    error = table.refuse(reversed_rows(numbers(0, 301)), "m.csv", repeats="skip")
    assert "under way or was interrupted" in str(error)
    table.ingest(table.folder, repeats="skip")
    assert sorted(table.column("n")) == list(range(301))


def test_a_dry_run_counts_what_an_interrupted_one_left(table):
    interrupted(table, "data.csv")
    report = table.load(numbers(0, 301), dry_run=True)
    assert (report.added, report.already_there) == (151, 150)


def test_a_load_whose_file_was_replaced_is_abandoned_when_asked(table):
    interrupted(table, "data.csv")
    path = table.write(reversed_rows(numbers(9, 305)))
    assert "--allow-changed" in str(table.refuse(path.read_text(), repeats="skip"))
    assert not table.ingest(path, repeats="skip", allow_changed=True).warnings
    old = table.write(numbers(0, 300), "old.csv")
    asks(table, old)
    table.ingest(old, repeats="skip")
    assert sorted(table.column("n")) == list(range(305))


def test_a_file_that_is_moved_and_grows_loads_once(table):
    path = table.write(numbers(0, 1))
    for end in (2, 3):
        table.ingest(path)
        path = path.rename(table.folder / f"moved-{end}.csv")
        table.ingest(path)
        path.write_text(numbers(0, end))
    table.ingest(path)
    assert table.column("n") == [0, 1, 2]


def test_a_file_that_is_fetched_again_into_another_folder_loads_once(table):
    table.load(numbers(0, 300), "first/data.csv")
    shutil.rmtree(table.folder / "first")
    table.load(numbers(0, 310), "second/data.csv")
    assert table.column("n") == list(range(310))


def test_links_and_reruns_write_nothing_to_the_ledger(table):
    table.load(numbers(0, 2))
    (table.folder / "link.csv").symlink_to("data.csv")
    ledger = f"newsreel-ingest/{table.name}"
    end = table.client.head(ledger).offset
    assert table.ingest(table.folder).added == 0
    assert table.client.head(ledger).offset == end


def test_members_of_an_archive_are_files_of_their_own(table):
    with zipfile.ZipFile(table.folder / "week.zip", "w") as archive:
        archive.writestr("monday.csv", MONDAY)
        archive.writestr("tuesday.csv", TUESDAY)
    table.ingest(table.folder)
    rename(table.folder / "week.zip", "done.zip")
    table.ingest(table.folder)
    table.load(MONDAY + "jam,3\n", "wednesday.csv")
    assert table.column("n") == [1, 1, 2, 1, 3]


def test_a_run_that_read_the_file_before_it_grew_adds_nothing(table):
    meddled(table, 1, lambda: table.load(numbers(0, 9))).load(numbers(0, 5))
    assert table.column("n") == list(range(9))


def test_standard_input(table, monkeypatch):
    def pipe(text, **options):
        with table.write(text).open() as file:
            monkeypatch.setattr("sys.stdin", file)
            return table.ingest("-", **options).added

    assert [pipe(MONDAY), pipe(MONDAY), pipe(MONDAY, repeats="add")] == [1, 0, 1]
    with pytest.raises(RefusedFileError, match="--repeats"):
        pipe(TUESDAY)
    assert [pipe(numbers(0, 300)), pipe(numbers(0, 310))] == [300, 10]


def as_first_release(table):
    """Rewrite the ledger with only what release 0.1.0 recorded."""
    kept = "entry id origin size bytes_digest first_row rows first_row_digest rows_digest "
    kept += "whole_rows_digest columns key journals bad_rows_journal heads"
    ledger = f"newsreel-ingest/{table.name}"
    lines = b"".join(chunk.data for chunk in table.client.read(ledger)).splitlines()
    table.client.append(ledger, b'{"entry":"restart","version":1}\n')
    for entry in map(json.loads, lines):
        old = {key: entry[key] for key in kept.split() if key in entry} | {"version": 1}
        table.client.append(ledger, msgspec.json.encode(old) + b"\n")


def test_files_that_the_first_release_loaded_go_on(table):
    table.load(numbers(0, 2), "a.csv")
    table.load(numbers(0, 3), "a.csv")
    table.load(numbers(10, 12), "b.csv")
    table.load(numbers(20, 22), "c.csv")
    as_first_release(table)
    rename(table.folder / "c.csv", "moved.csv")
    table.write(numbers(0, 4), "a.csv")
    assert table.ingest(table.folder).added == 1
    path = table.write(reversed_rows(numbers(10, 13)) + "20,k6\n", "b.csv")
    asks(table, path)
    assert table.ingest(path, repeats="skip").added == 2

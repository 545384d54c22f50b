"""Equal rows do not make two files one, and a file is not new because it has changed."""

import gzip
import json
import shutil
import zipfile

import msgspec
import pytest

from newsreel.ingest import RefusedFileError
from newsreel.ingest.load.places import is_rotation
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


def log(*ns):
    return "".join(json.dumps({"n": n}) + "\n" for n in ns)


def rename(path, name):
    path.rename(path.with_name(name))


def compress(path, name):
    path.with_name(name + ".gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()


def copy_and_truncate(path, name):
    shutil.copy(path, path.with_name(name))
    path.write_text("")


@pytest.mark.parametrize("put_aside", [rename, compress, copy_and_truncate])
@pytest.mark.parametrize("name", ["app.log.{}", "app.log-2024010{}", "app-2024-01-0{}.log"])
def test_a_rotated_log_loads_once_though_each_begins_with_the_same_line(table, put_aside, name):
    path, expected = table.folder / "app.log", []
    for day in (1, 2, 3):
        path.write_text(log(0, day * 10))
        table.ingest(table.folder / "app*")
        path.write_text(log(0, day * 10, day * 10 + 1))
        put_aside(path, name.format(day))
        expected += [0, day * 10, day * 10 + 1]
    path.touch()
    table.ingest(table.folder / "app*")
    assert sorted(table.column("n")) == sorted(expected)


def test_logs_whose_numbers_shift_load_once(table):
    for day in (1, 2, 3, 4):
        for number in (3, 2):
            if (old := table.folder / f"app.log.{number}.gz").exists():
                rename(old, f"app.log.{number + 1}.gz")
        if day > 2:
            compress(table.folder / "app.log.1", "app.log.2")
        if day > 1:
            rename(table.folder / "app.log", "app.log.1")
        table.write(log(0, day), "app.log")
        table.ingest(table.folder / "app*")
    assert sorted(table.column("n")) == [0, 0, 0, 0, 1, 2, 3, 4]


def test_a_log_is_known_to_be_rotated_even_if_only_the_new_one_is_named(table):
    table.load(log(0, 1), "app.log")
    compress(table.folder / "app.log", "app.log.1")
    table.load(log(0, 2), "app.log")
    assert table.column("n") == [0, 1, 0, 2]


def test_an_export_whose_old_form_was_put_aside_is_still_asked_about(table):
    table.load(numbers(0, 2))
    rename(table.folder / "data.csv", "data.csv.bak")
    asks(table, table.write(numbers(0, 3)))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("/a/syslog", "/a/syslog.1", True),
        ("/a/app.log.1", "/a/app.log.2.gz", True),
        ("/a/app.log", "/b/app.log.1", False),
        ("/a/sales.csv", "/a/sales-2.csv", False),
        ("/a/sales-1.csv", "/a/sales-2.csv", False),
    ],
)
def test_names_of_rotated_logs(old, new, expected):
    assert is_rotation(old, new) == expected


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

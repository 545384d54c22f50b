"""A log loads once and in order, however it is rotated and whichever of its files are named."""

import gzip
import json
import shutil

import pytest

from newsreel.ingest.read.rotation import is_rotation
from tests.ingest.load.test_exactly_once import numbers
from tests.ingest.load.test_identity import asks, rename


def log(*ns):
    return "".join(json.dumps({"n": n}) + "\n" for n in ns)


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


@pytest.mark.parametrize("put_aside", [rename, compress, copy_and_truncate])
@pytest.mark.parametrize(
    ("log_name", "named"),
    [("app.log", "."), ("app.jsonl", "."), ("app.log", "app*"), ("app.log", "app.log")],
)
def test_rows_that_were_written_just_before_a_rotation_load_in_order(
    table, put_aside, log_name, named
):
    path = table.write(log(0), log_name)
    table.ingest(table.folder / named)
    for day, rows in enumerate([(0, 1), (2,), (3,)]):
        path.write_text(log(*rows))
        put_aside(path, f"{log_name}-2024010{day}")
        path.touch()
        if day == 0:
            assert table.ingest(table.folder / named).added == 1
    path.write_text(log(4))
    for _ in range(2):
        table.ingest(table.folder / named)
    assert table.column("n") == [0, 1, 2, 3, 4]


def test_logs_that_were_rotated_before_the_first_run_are_read_only_if_named(table):
    table.write(log(0), "app.log.2")
    table.load(log(1), "app.log")
    rename(table.folder / "app.log", "app.log.1")
    table.load(log(2), "app.log")
    assert table.column("n") == [1, 2]


def test_the_copy_of_a_log_that_was_then_emptied_is_known_when_it_moves_on(table):
    table.load(log(0), "app.log")
    copy_and_truncate(table.folder / "app.log", "app.log.1")
    table.load(log(1), "app.log")
    rename(table.folder / "app.log.1", "done.log")
    assert table.ingest(table.folder / "*").added == 0


def test_dated_copies_of_a_file_add_nothing_to_it(table):
    for day in (1, 2, 3):
        path = table.write(log(day), "app.log")
        shutil.copy(path, table.folder / f"app-2024-01-0{day}.log")
        table.ingest(path)
    assert table.column("n") == [1, 2, 3]


@pytest.mark.parametrize("named", [".", "app.log"])
def test_a_log_may_be_put_aside_in_another_folder(table, named):
    path = table.write(log(0), "app.log")
    table.ingest(table.folder)
    table.write(gzip.compress(log(0, 1).encode()), "old/app.log.1.gz")
    path.write_text(log(2))
    table.ingest(table.folder / named)
    assert table.column("n") == [0, 1, 2]


def test_logs_that_only_format_makes_data_stay_so_when_one_is_compressed(table):
    table.write(log(1), "a.log")
    table.write(gzip.compress(log(0).encode()), "a.log.1.gz")
    table.write(log(2), "b.log")
    table.ingest(table.folder, format="jsonl")
    assert table.column("n") == [0, 1, 2]


def test_numbered_parts_are_no_rotations_that_would_make_other_files_data(table):
    table.write(gzip.compress(log(0).encode()), "part-0.gz")
    table.write("Some notes", "README")
    assert table.ingest(table.folder, format="jsonl").added == 1


@pytest.mark.parametrize(
    ("old", "new", "present", "expected"),
    [
        ("syslog", "syslog.1", "other", True),
        ("app.log.1", "app.log.2.gz", "app.log", True),
        ("batch.1", "batch.2", "other", False),
        ("app.log", "old/app.log.1", "other", True),
        ("a/app.log", "b/app.log.1", "b/app.log", False),
        ("sales.csv", "sales-2.csv", "other", False),
        ("sales-1.csv", "sales-2.csv", "sales-1.csv", False),
    ],
)
def test_names_of_rotated_logs(table, old, new, present, expected):
    table.write("", present)
    assert is_rotation(str(table.folder / old), str(table.folder / new)) == expected

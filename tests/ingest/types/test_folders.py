import shutil

import pyarrow as pa
import pyarrow.parquet
import pytest

from newsreel.ingest import RefusedFileError


def test_a_folder_that_pyarrow_partitioned_loads_whole(table):
    shops = ["north", "south", "a/b=c d%", "NA", "", "Tromsø", None]
    rows = [{"sold": 1, "year": year, "shop": shop} for year in (2023, 2024) for shop in shops]
    pyarrow.parquet.write_to_dataset(pa.Table.from_pylist(rows), table.folder, ["year", "shop"])
    report = table.ingest(table.folder)
    assert report.schema == {"sold": "bigint", "year": "bigint", "shop": "string"}
    assert sorted(table.rows(), key=str) == sorted(rows, key=str)
    assert table.ingest(table.folder).added == 0


@pytest.mark.parametrize(
    "named", ["", "day=2024-01-31", "*/*/*.csv", "day=2024-01-31/shop=007/a.csv"]
)
def test_a_file_has_the_same_columns_however_it_is_named(table, named):
    table.write("n\n1\n", "day=2024-01-31/shop=007/a.csv")
    report = table.ingest(table.folder / named, key="shop")
    assert report.schema == {"n": "bigint", "day": "date", "shop": "string"}
    assert table.rows() == [{"n": 1, "day": "2024-01-31", "shop": "007"}]


def test_folders_above_the_data_are_no_columns(table):
    table.write("n\n1\n", "run=5/sales/shop=north/raw/a.csv")
    table.ingest(table.folder / "run=5/sales")
    table.load("n\n2\n", "shop=south/a.csv", folder_columns=False)
    assert table.column("shop") == ["north", None]
    assert list(table.rows()[0]) == ["n", "shop"]


@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", "Month,n\n1,5\n"), ("a.jsonl", '{"month":1,"n":5}\n')]
)
def test_a_column_of_the_file_must_agree_with_its_folder(table, name, text):
    assert "--no-folder-columns" in str(table.refuse(text, f"month=02/{name}"))
    assert len(table.load(text, f"month=01/{name}").schema) == 2


def test_a_file_that_moves_to_another_value_is_asked_about(table):
    table.load("n\n1\n", "state=new/a.csv")
    shutil.move(table.folder / "state=new", table.folder / "state=done")
    with pytest.raises(RefusedFileError, match="in other folders"):
        table.ingest(table.folder)
    assert table.ingest(table.folder, repeats="skip").added == 0
    assert table.ingest(table.folder).added == 0


@pytest.mark.parametrize("name", ["_delta_log/0.json", "t/metadata/v1.metadata.json", ".hoodie/a"])
def test_the_folder_of_another_lakes_table_is_refused(table, name):
    table.write("n\n1\n")
    table.write("{}", name)
    with pytest.raises(RefusedFileError, match="rows that were deleted"):
        table.ingest(table.folder)


@pytest.mark.parametrize("values", [("1.1", "1.10", "5"), ("1,5", "2"), (" 1", "1")])
def test_two_folders_never_become_one_value(table, values):
    for value in values:
        table.write("n\n1\n", f"k={value}/a.csv")
    table.ingest(table.folder)
    assert sorted(table.column("k")) == sorted(values)


def test_january_follows_december(table):
    table.load("n\n1\n", "month=12/a.csv")
    table.load("n\n2\n", "month=01/a.csv")
    assert table.column("month") == [12, 1]
    assert table.refuse("n\n3\n", "month=007/a.csv").column == "month"


@pytest.mark.parametrize(
    ("own", "folder"), [("True", "true"), ("nan", "NaN"), ("NA", "__HIVE_DEFAULT_PARTITION__")]
)
def test_a_file_may_spell_its_folder_s_value_otherwise(table, own, folder):
    assert table.load(f"n,k\n1,{own}\n", f"k={folder}/a.csv").added == 1


def test_long_ids_are_compared_with_their_folder_exactly(table):
    assert table.refuse(f"k\n{2**53}\n", f"k={2**53 + 1}/a.csv").column == "k"

"""Nothing in a Parquet or Avro file is dropped or changed unasked."""

import io
import uuid

import duckdb
import fastavro
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest

from newsreel.formats.errors import RecordError
from newsreel.ingest.read.digests import RowDigests

FRAME = pd.DataFrame({"id": [10, 20, 30], "s": ["x", "y", "x"]})
ROWS = FRAME.to_dict("records")
MAP = pa.map_(pa.string(), pa.int64())


def parquet(rows, **options):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(rows), buffer, **options)
    return buffer.getvalue()


def avro(types, *records):
    buffer = io.BytesIO()
    fields = [{"name": name, "type": kind} for name, kind in types]
    fastavro.writer(buffer, {"type": "record", "name": "a.Row", "fields": fields}, records)
    return buffer.getvalue()


def beside(name, values):
    return [{**row, name: value} for row, value in zip(ROWS, values, strict=True)]


@pytest.mark.parametrize(
    ("frame", "rows"),
    [
        (FRAME, ROWS),
        (FRAME.rename_axis("n"), beside("n", [0, 1, 2])),
        (FRAME.set_axis(pd.RangeIndex(9, 0, -3, name=7)), beside("7", [9, 6, 3])),
        (FRAME.set_index("id"), ROWS),
        (FRAME.set_index(["s", "id"]), ROWS),
        (FRAME.rename_axis("id"), beside("__index_level_0__", [0, 1, 2])),
        (FRAME.set_axis(list("pqr")), beside("__index_level_0__", "pqr")),
        (FRAME.astype("category").set_index("s"), ROWS),
    ],
)
def test_the_index_of_a_data_frame(table, frame, rows):
    table.load(frame.to_parquet(row_group_size=2), "a.parquet")
    assert table.rows() == rows


def test_an_index_goes_to_one_column_whether_or_not_it_is_stored(table):
    uneven = pd.DataFrame({"id": [1, 2, 40], "s": ["a", "b", "c"]})
    many = pd.DataFrame({"id": range(100, 20_100), "s": "z"})
    for number, frame in enumerate([FRAME, uneven, many]):
        table.load(frame.set_index("id").to_parquet(), f"{number}.parquet")
    assert table.column("id") == [10, 20, 30, 1, 2, 40, *range(100, 20_100)]


def test_an_index_that_its_writer_lost_is_reported_and_not_made_up(table):
    part = pa.table(FRAME.rename_axis("n")).slice(1)
    assert "index=True" in table.load(parquet(part), "a.parquet").files[0].warnings[0]
    assert table.rows() == ROWS[1:]


def test_a_publisher_keeps_a_named_range(table):
    table.client.create_table(table.name, schema={"id": "bigint", "s": "string"})
    with table.client.publisher(f"table={table.name}") as publisher:
        publisher.publish_batch(FRAME.set_index("id"))
    assert table.rows() == ROWS


def test_periods_are_not_taken_for_integers(table):
    frame = pd.DataFrame({"month": pd.period_range("2024-01", periods=2, freq="M")})
    assert "periods" in str(table.refuse(frame.to_parquet(), "a.parquet"))


def test_columns_of_one_name_are_all_kept(table):
    table.load(parquet(pa.table([[1], [2], ["x"]], names=["a", "a", "A"])), "a.parquet")
    assert table.rows() == [{"a": 1, "a_2": 2, "A_3": "x"}]
    assert "two fields 'a'" in str(table.refuse(avro([("a", "int")] * 2, {"a": 1}), "a.avro"))


ONCE, TWICE = [("k", 1), ("j", 2)], [("k", 1), ("k", 2)]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([ONCE, None, TWICE], MAP),
        pa.array([[ONCE, ONCE], [], [None, TWICE]], pa.list_(MAP)),
        pa.array([{"m": ONCE}, None, {"m": TWICE}], pa.struct({"m": MAP})),
        pa.array([[("k", ONCE)], [], [("j", TWICE)]], pa.map_(pa.string(), MAP)),
        pa.array(['{"k": 1}', None, '[{"k": 1, "k": 2}]'], pa.json_()),
    ],
    ids=lambda column: str(column.type),
)
def test_a_repeated_key_in_parquet_is_a_bad_row(table, column):
    error = table.refuse(parquet({"m": column}), "a.parquet")
    assert (error.line, error.column) == (3, "m")
    assert "'k' is repeated" in str(error)
    assert table.load(parquet({"m": column}), "a.parquet", bad_records="skip").added == 2
    [letter] = table.rows(f"{table.name}_dead_letters")
    assert letter["record"].count('"k"') == 2


def test_a_publisher_refuses_a_repeated_key(table):
    table.client.create_table(table.name, schema={"m": "map<string,bigint>"})
    with table.client.publisher(f"table={table.name}") as publisher:
        with pytest.raises(RecordError, match="'k' twice"):
            publisher.publish_batch(pa.table({"m": pa.array([ONCE, TWICE], MAP)}))
        publisher.publish_batch(pa.table({"m": pa.array([TWICE, ONCE], MAP)}).slice(1))
    assert table.rows() == [{"m": dict(ONCE)}]


def test_text_that_is_not_json_refuses_its_file_before_any_row_is_added(table):
    column = pa.array(["1", "{oops"], pa.json_())
    assert table.refuse(parquet({"j": column}), "a.parquet").line == 2


def test_a_repeated_key_in_avro_is_a_bad_row(table):
    suit = {"type": "enum", "name": "Suit", "symbols": ["A"]}
    maps = {"type": "array", "items": ["null", {"type": "map", "values": "Suit"}]}
    records = [{"s": "A", "m": [None, {"key1": "A", key: "A"}]} for key in ("key3", "key2")]
    data = avro([("s", suit), ("m", maps)], *records).replace(b"key2", b"key1")
    error = table.refuse(data, "a.avro")
    assert error.line == 2
    assert "'key1' is repeated" in str(error)
    assert table.load(data, "a.avro", repeated_keys="last").added == 2


def test_a_uuid_in_sixteen_bytes_of_avro(table):
    kind = {"type": "fixed", "name": "Id", "size": 16, "logicalType": "uuid"}
    one = uuid.UUID(int=1 << 100)
    types = [("a", kind), ("b", {"type": "array", "items": "Id"})]
    table.load(avro(types, {"a": one.bytes, "b": [one.bytes]}), "a.avro")
    assert table.rows() == [{"a": str(one), "b": [str(one)]}]


def test_a_file_that_differs_only_in_its_range_index_has_other_rows(table):
    for start in (0, 2):
        frame = pd.DataFrame({"n": [5, 5]}, pd.RangeIndex(start, start + 2, name="id"))
        assert table.load(frame.to_parquet(), "a.parquet").added == 2
    assert table.column("id") == [0, 1, 2, 3]


def test_a_file_whose_digest_lacks_its_range_index_is_still_known(table, monkeypatch):
    data = pd.DataFrame({"n": [5]}, pd.RangeIndex(1, name="id")).to_parquet()
    with monkeypatch.context() as old:
        old.setattr("newsreel.ingest.read.scan.RowDigests", lambda h, s: RowDigests(h[:-1], s))
        table.load(data, "a.parquet")
    assert table.load(data, "a.parquet", allow_changed=True).added == 0


@pytest.mark.parametrize(
    ("value", "cause"), [("interval 1 day", "is an interval"), ("'infinity'::date", "9999")]
)
def test_what_duckdb_writes_and_no_table_holds_is_refused(table, value, cause):
    duckdb.sql(f"select {value} as v").write_parquet(str(path := table.folder / "made"))
    error = str(table.refuse(path.read_bytes(), "a.parquet"))
    assert cause in error
    assert "--null" not in error


def test_a_type_that_arrow_lacks_is_not_called_damage(table):
    pl.DataFrame({"v": pl.Series([1], dtype=pl.Int128)}).write_parquet(path := table.folder / "a")
    assert "plainer types" in str(table.refuse(path.read_bytes(), "a.parquet"))

"""The sink, when its table changes between planning and commit."""

import pyarrow as pa
import pytest
from pyspark.sql.types import LongType, StructField, StructType

from newsreel.client.tables import find_table
from newsreel.formats.keys.table_key import TableKey
from newsreel.model.errors import InvalidInputError, TableChangedError
from newsreel.spark.options import SinkOptions
from newsreel.spark.sink import commit_log, destination
from newsreel.spark.sink.commit_log import Batch, CommitLog
from newsreel.spark.sink.destination import Destination
from tests.spark.sink.test_writing import Crash, open_transactions, visible
from tests.spark.support import Stream, alter_table, make_table, read_table, remake

COLUMNS = StructType([StructField("id", LongType()), StructField("v", LongType())])


def planned(client, name, **options):
    given = options or {"table": name, "key": "id", "partitions": "2"}
    return Destination.open(SinkOptions.parse(given, client.url), COLUMNS)


def rows(v, ids=range(20)):
    return pa.record_batch({"id": list(ids), "v": [v] * len(ids)})


def around(change):
    yield rows(1)
    change()
    yield rows(2)


@pytest.mark.parametrize("moment", ["before", "during"])
def test_a_task_writes_its_rows_again_when_the_table_has_grown(client, name, moment):
    log = CommitLog(client, name)
    plan = planned(client, name).in_batch(log, 0)
    if moment == "before":
        alter_table(client, name, 3)
    written, count = plan.write(around(lambda: alter_table(client, name, 3)))
    assert log.commit(written, Batch("q", 0))
    found = read_table(client, name, withOffsets="true")
    assert count == len(found) == 40
    key = TableKey(find_table(client, name).record)
    assert all(key.partitions[key.partition_for(row["id"])] == row["_journal"] for row in found)
    assert [row["v"] for row in found if row["id"] == 7] == [1, 2]
    assert open_transactions(client, name) == 0
    assert len(planned(client, name).table.journals) == 3


def test_a_task_too_large_to_write_again_fails_and_its_retry_succeeds(client, name, monkeypatch):
    def batches():
        yield from (rows(0), rows(1))
        alter_table(client, name, 3)
        yield rows(2)

    monkeypatch.setattr(destination, "MAX_REWRITTEN_BYTES", 1)
    plan = planned(client, name)
    with pytest.raises(TableChangedError, match="none of them was committed"):
        plan.write(batches())
    assert (visible(client, name), open_transactions(client, name)) == ([], 0)
    CommitLog(client, name).commit(plan.write(map(rows, range(3)))[0])
    assert len(visible(client, name)) == 60


@pytest.mark.parametrize("crashes", [False, True])
def test_rows_that_commit_beyond_a_cut_still_come_before_the_next(
    client, name, monkeypatch, crashes
):
    def crash(*_):
        raise Crash

    log = CommitLog(client, name)
    written = planned(client, name).write([rows(1)])[0]
    alter_table(client, name, 3)
    if crashes:
        monkeypatch.setattr(commit_log, "_send", crash)
        with pytest.raises(Crash):
            log.commit(written, Batch("q", 0))
        monkeypatch.undo()
        # The batch is run again, as Spark does.
        written = planned(client, name).write([rows(1)])[0]
    assert log.commit(written, Batch("q", 0)) != crashes
    assert log.commit(planned(client, name).write([rows(2)])[0], Batch("q", 1))
    batches = filter(None, iter(Stream(client, name).next_batch, None))
    assert [[row["v"] for row in batch] for batch in batches] == [[1] * 20, [2] * 20]


@pytest.mark.parametrize(
    ("change", "fate"), [({"drop": ("v",)}, "dropped"), ({"rename": {"v": "w"}}, "renamed to 'w'")]
)
def test_a_column_that_moves_is_neither_written_nor_brought_back(client, name, change, fate):
    with pytest.raises(TableChangedError, match=f"'v' of .* was {fate} while"):
        planned(client, name).write(around(lambda: alter_table(client, name, **change)))
    assert (visible(client, name), open_transactions(client, name)) == ([], 0)
    with pytest.raises(InvalidInputError, match=f"was {fate}, and the query writes it"):
        planned(client, name)
    alter_table(client, name, add={"v": "bigint"})
    CommitLog(client, name).commit(planned(client, name).write([rows(5, [1])])[0])
    assert [row["v"] for row in read_table(client, name)] == [5]


def test_rows_that_landed_before_a_rename_commit_under_the_new_name(client, name):
    written = planned(client, name).write([rows(5, [1])])[0]
    alter_table(client, name, rename={"v": "w"})
    assert CommitLog(client, name).commit(written)
    assert read_table(client, name) == [{"id": 1, "w": 5}]


def test_a_batch_does_not_commit_to_a_table_that_was_made_again(client, name):
    log, plan = CommitLog(client, name), planned(client, name)
    written = plan.in_batch(log, 0).write([rows(1)])[0]
    remake(client, name, {"id": "bigint", "v": "bigint"}, content_type="csv")
    with pytest.raises(TableChangedError, match="was deleted"):
        log.commit(written, Batch("q", 0))
    with pytest.raises(TableChangedError, match="was deleted while"):
        plan.write([rows(1)])
    assert log.commit(planned(client, name).write([rows(1)])[0], Batch("q", 0))
    assert visible(client, name) == list(range(20))


def test_a_key_is_not_written_to_another_partition_than_its_own(client, name):
    first, _ = make_table(client, name, {"id": "bigint", "v": "bigint"}, key="id", partitions=2)
    with pytest.raises(InvalidInputError, match="which the selector does not match"):
        planned(client, name, selector=f"name={first}").write([rows(1)])
    assert visible(client, name) == []


@pytest.mark.parametrize("options", [{}, {"key": "id", "mapping": "rendezvous"}])
def test_a_key_that_is_no_key_column_is_noted_in_the_tables_record(client, name, options):
    planned(client, name, table=name, **options).write([rows(1)])
    record = find_table(client, name).record
    assert (record.key, record.has_keys) == (None, bool(options))

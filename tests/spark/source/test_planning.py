"""What a plan costs the driver, and where a stream starts and stands."""

import datetime
import os

import pytest

import newsreel.spark
from newsreel.formats.uuids import CONTINUE_TXN
from newsreel.model.errors import DamagedDataError, InvalidInputError
from newsreel.model.spec import FragmentSpec, JournalSpec
from newsreel.spark.source import block_index, journal_bytes, readers, summaries
from newsreel.spark.workers.connections import client_for
from tests.spark.support import (
    Stream,
    batch_reader,
    ids,
    lines,
    make_table,
    read_table,
    run_tasks,
    stamped,
    store,
)
from tests.support.journals import append_unchecked


@pytest.fixture
def blind_driver(spark, monkeypatch):
    """This process plans, and can read no byte of a journal while it does."""
    monkeypatch.setattr(block_index, "DRIVER_BYTES", 0)
    monkeypatch.setattr(journal_bytes.JournalBytes, "read", None)
    return monkeypatch


def test_executors_read_what_a_plan_needs(spark, client, name, blind_driver):
    client.apply(JournalSpec(journal := f"{name}/part=000", {"table": name}))
    store(client, journal, lines([1]), stamped(1, 5, CONTINUE_TXN, 99))
    client.append(journal, lines([2]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("newsreel.messages.inference.InferredSchema._scan", None)
        stream = Stream(client, name)
        assert ids(newsreel.spark.table(spark, name).collect()) == [1, 2]
    end = stream.reader.latestOffset(stream.offset, stream.reader.getDefaultReadLimit())
    stream.restart()
    tasks = stream.reader.partitions(stream.offset, end)
    blind_driver.undo()
    assert ids(run_tasks(stream.reader, tasks)) == [1, 2]


def test_sparks_planning_process_starts_such_jobs_and_progress_has_the_lag(
    spark, client, name, tmp_path
):
    [journal] = make_table(client, name)
    half = lines(range(100_000, 200_000))
    client.append(journal, half + half)
    jobs = spark.sparkContext.statusTracker()
    before = set(jobs.getJobIdsForGroup())
    stream = spark.readStream.format("newsreel").option("maxBytesPerTrigger", len(half)).load(name)
    writer = stream.writeStream.format("noop").option("checkpointLocation", str(tmp_path))
    query = writer.trigger(availableNow=True).start()
    query.awaitTermination()
    assert [progress.numInputRows for progress in query.recentProgress] == [100_000] * 2
    assert list(map(newsreel.spark.lag, query.recentProgress)) == [len(half), 0]
    behind, done = query.recentProgress
    # A busy broker may not count them in time.
    assert newsreel.spark.lag(behind, "records") in (100_000, None)
    assert newsreel.spark.lag(behind, "seconds") != 0
    assert newsreel.spark.lag(done, "records") == newsreel.spark.lag(done, "seconds") == 0
    assert newsreel.spark.lag(None) is None
    with pytest.raises(InvalidInputError, match="bytes, records or seconds"):
        newsreel.spark.lag(done, "rows")
    # The query's own jobs are in a group.
    assert len(set(jobs.getJobIdsForGroup()) - before) == 2


def test_a_batch_costs_the_same_however_long_the_history(client, name, monkeypatch):
    """Even with a transaction that has been open from the start, and a backlog ahead."""
    [journal] = make_table(client, name)
    client.append(journal, stamped(1, 5, CONTINUE_TXN, 1))
    store(client, journal, *(lines([id]) for id in range(100, 160)))
    stream, planner = Stream(client, name, maxBytesPerTrigger="100"), client_for(client.url)
    stream.next_batch()
    stream.next_batch()  # This one also sees that the journal is still the same.
    listed, loaded = [], []
    fragments, load = planner.fragments, block_index.load_summary

    def count_listed(*arguments, **options):
        listed.extend(page := fragments(*arguments, **options))
        return page

    monkeypatch.setattr(planner, "fragments", count_listed)
    monkeypatch.setattr(block_index, "load_summary", lambda *a: loaded.append(a) or load(*a))
    for _ in range(4):
        assert len(stream.next_batch()) == 9
        assert len(listed) <= 16
        assert len(loaded) == 10
        listed.clear()
        loaded.clear()


def test_limited_batches_end_at_blocks_so_that_a_large_file_is_scanned_once(
    client, name, monkeypatch
):
    monkeypatch.setattr(summaries, "BLOCK_BYTES", 1000)
    [journal] = make_table(client, name)
    store(client, journal, lines(range(1000)))
    scans, read = [], summaries.Scan._read
    monkeypatch.setattr(summaries.Scan, "_read", lambda *a: scans.append(a) or read(*a))
    batches = list(iter(Stream(client, name, maxBytesPerTrigger="2500").next_batch, None))
    assert len(batches) > 4
    assert ids(row for batch in batches for row in batch) == list(range(1000))
    assert len(scans) == 1


def test_a_task_stops_at_its_own_end_of_a_large_file_yet_notices_damage(
    client, name, newsreel_broker, monkeypatch
):
    monkeypatch.setattr(summaries, "BLOCK_BYTES", 1000)
    [journal] = make_table(client, name, fragment=FragmentSpec(compression_codec="NONE"))
    [file] = store(client, journal, lines(range(1000)))
    reader = batch_reader(client, name, taskBytes="3000")
    *earlier, last = reader.partitions()
    path = newsreel_broker.store / file.path
    path.chmod(0o644)
    path.write_bytes(lines([*range(999), 998]))
    assert len(run_tasks(reader, earlier)) > 500
    with pytest.raises(DamagedDataError, match=file.path):
        run_tasks(reader, [last])


def test_a_file_lost_after_it_was_summarised_can_be_skipped(client, name, newsreel_broker):
    [journal] = make_table(client, name)
    lost, _ = store(client, journal, lines([1]), lines([2]))
    assert ids(read_table(client, name)) == [1, 2]
    os.unlink(newsreel_broker.store / lost.path)
    assert ids(read_table(client, name, skipGaps="true")) == [2]


def test_half_a_record_is_looked_at_once_until_more_comes(client, name, monkeypatch):
    [journal] = make_table(client, name)
    append_unchecked(client, journal, b'{"id":')
    stream = Stream(client, name)
    assert stream.drain() == []
    with monkeypatch.context() as patch:
        patch.setattr(readers, "JournalPlanner", None)
        stream.reader._verified.add(journal)
        assert stream.drain() == []
    assert stream.reader.reportLatestOffset()["lagBytes"] == 6
    append_unchecked(client, journal, b"1}\n")
    assert ids(stream.drain()) == [1]


def test_a_table_starts_where_a_subscription_would(spark, client, name):
    def read(start):
        return ids(newsreel.spark.table(spark, name, start=start).collect())

    [journal] = make_table(client, name)
    store(client, journal, lines([1]), lines([2]))
    assert read({journal: len(lines([1]))}) == [2]
    assert read(datetime.datetime(2000, 1, 1, tzinfo=datetime.UTC)) == [1, 2]
    assert read("head") == []

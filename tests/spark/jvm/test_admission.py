"""Triggers in a real Spark. In 4.1 they are newsreel's own work: see test_older_releases.py."""

import pytest

from newsreel.spark import SparkError
from newsreel.spark.jvm.errors import plain_errors
from newsreel.spark.jvm.release import is_older_than
from tests.spark.support import alter_table, lines, make_table, publish

pytestmark = pytest.mark.long


def batches_of(stream, checkpoint, during=lambda: None, **trigger):
    """The ids in each batch of one run."""

    def note(batch, _):
        batches.append(sorted(row.id for row in batch.collect()))
        during()

    batches = []
    writer = stream.writeStream.foreachBatch(note).option("checkpointLocation", str(checkpoint))
    writer.trigger(**trigger).start().awaitTermination()
    return batches


def test_available_now_goes_past_cuts_and_ends_though_rows_keep_coming(
    spark, client, name, tmp_path
):
    make_table(client, name, key="id")
    for era in range(3):
        alter_table(client, name, era + 1)
        publish(client, name, ({"id": 10 * era + n} for n in range(2)))

    def add():
        publish(client, name, [{"id": 99}])

    stream = spark.readStream.format("newsreel").load(name)
    assert batches_of(stream, tmp_path, add, availableNow=True) == [[0, 1], [10, 11], [20, 21]]
    assert batches_of(stream, tmp_path, availableNow=True) == [[99] * 3]


def test_a_start_at_the_head_is_taken_once_and_a_single_batch_has_no_limit(
    spark, client, name, tmp_path
):
    [journal] = make_table(client, name)
    client.append(journal, lines([1]))
    stream = spark.readStream.load(
        format="newsreel", table=name, start="head", maxBytesPerTrigger=9
    )
    assert batches_of(stream, tmp_path, availableNow=True) == [[]]
    client.append(journal, lines([2, 3]))
    assert batches_of(stream, tmp_path, once=True) == [[2, 3]]


def test_each_source_of_a_query_keeps_its_own_limit(spark, client, name, tmp_path):
    [journal] = make_table(client, name)
    client.append(journal, lines([1, 2, 3]))
    (files := tmp_path / "files").mkdir()
    for file in "ab":
        (files / file).write_bytes(lines([50]))
    ours = spark.readStream.load(format="newsreel", table=name, maxBytesPerTrigger=9)
    theirs = spark.readStream.schema("id bigint").option("maxFilesPerTrigger", 1).json(str(files))
    both = ours.union(theirs).union(ours)
    batches = batches_of(both, tmp_path / "checkpoint", availableNow=True)
    assert batches == [[1, 1, 50], [2, 2, 50], [3, 3]]


def test_a_stream_that_spark_would_misplace_is_refused(spark, client, name, tmp_path):
    """With this setting, 4.1 asks for an offset before it has said where the checkpoint is."""
    client.append(*make_table(client, name), lines([1]))
    stream = spark.readStream.format("newsreel").load(name)
    spark.conf.set(setting := "spark.sql.streaming.triggerAvailableNowWrapper.enabled", "true")
    try:
        if is_older_than("4.2"):
            with pytest.raises(SparkError, match=f"leave .* {setting} at"), plain_errors():
                batches_of(stream, tmp_path, availableNow=True)
        else:
            assert batches_of(stream, tmp_path, availableNow=True) == [[1]]
    finally:
        spark.conf.unset(setting)

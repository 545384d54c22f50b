"""The format "newsreel" in a real Spark."""

import gc

import psutil
import pytest
from pyspark import TaskContext
from pyspark.sql import functions

import newsreel
from newsreel.client.folder import USERS
from newsreel.formats.errors import BadRecordError
from newsreel.model.errors import InvalidInputError
from newsreel.spark import BatchWriter, SparkError, register
from newsreel.spark.jvm.errors import plain_errors
from newsreel.spark.workers import process
from tests.spark.support import ids, lines, make_table, read_table
from tests.support.journals import append_unchecked

EVERY_TYPE = """
    SELECT true b, 1 i, 9007199254740993L l, 0.1F f, double('NaN') nan, -0.0D zero,
      12345678901234567890.123456789BD d, 'é\\n"' s, X'00ff' bytes, DATE'0001-01-01' day,
      TIMESTAMP'2013-01-01 05:00:00.000001' t, TIMESTAMP_NTZ'2013-03-10 02:30:00' ntz,
      array(1, null) a, map('k', array(1.5D)) m, named_struct('x y', 1, 'z', string(null)) `r.s`
"""


def run_to_the_end(writer, checkpoint):
    writer = writer.option("checkpointLocation", str(checkpoint)).trigger(availableNow=True)
    query = writer.start()
    query.awaitTermination()
    return query


def test_a_filter_does_not_outlive_its_scan(spark, client, name):
    [journal] = make_table(client, name)
    client.append(journal, lines(range(10)))
    spark.conf.set("spark.sql.python.filterPushdown.enabled", "true")
    try:
        frame = spark.read.format("newsreel").option("selector", f"table={name}").load()
        assert frame.where("id > 7").count() == 2
        assert frame.count() == 10
    finally:
        spark.conf.unset("spark.sql.python.filterPushdown.enabled")


def test_every_type_makes_the_round_trip(spark, name):
    frame = spark.sql(EVERY_TYPE)
    frame.write.format("newsreel").mode("append").save(name)
    back = spark.read.format("newsreel").load(name)
    assert back.dtypes == frame.dtypes
    text = functions.expr("string(struct(*))")
    assert back.select(text).collect() == frame.select(text).collect()


def test_json_values_stay_values_through_a_query(spark, client, name):
    [journal] = make_table(client, name, {"id": "bigint", "doc": "json"})
    client.append(journal, b'{"id":1,"doc":{"a":[1,"x"]}}\n')
    frame = spark.read.format("newsreel").load(name).selectExpr("doc AS kept", "doc || '' AS text")
    frame.write.format("newsreel").mode("append").save(f"{name}_out")
    stored = b"".join(chunk.data for chunk in client.read(f"{name}_out/part=000"))
    assert rb'"kept":{"a":[1,"x"]},"text":"{\"a\":[1,\"x\"]}"' in stored


def test_a_task_that_fails_after_it_wrote_leaves_each_row_once(spark, client, name):
    def fail_first_attempt(batches):
        yield from batches
        if TaskContext.get().attemptNumber() == 0:
            wait_until_written()
            raise RuntimeError("the first attempt fails")

    def wait_until_written(url=client.url):
        from newsreel.spark.workers.connections import client_for

        next(client_for(url).read(f"{name}/part=000", follow=True))

    frame = spark.range(0, 50_000, numPartitions=1).mapInArrow(fail_first_attempt, "id long")
    frame.write.format("newsreel").mode("append").save(name)
    stored = b"".join(chunk.data for chunk in client.read(f"{name}/part=000"))
    assert stored.count(b'"id":0}') == 2
    assert ids(read_table(client, name)) == list(range(50_000))


def test_a_stream_writes_each_row_once_through_a_replay_and_empty_batches(
    spark, client, name, tmp_path
):
    [journal] = make_table(client, name)
    client.append(journal, lines([0, 1, 2, 3, 4, 5]))
    stream = spark.readStream.format("newsreel").option("maxBytesPerTrigger", 18).load(name)
    writer = stream.where("id NOT IN (2, 3)").writeStream.format("newsreel")
    writer = writer.option("table", f"{name}_out").option("partitions", 2).option("key", "id")
    query = run_to_the_end(writer, tmp_path)
    assert [progress.numInputRows for progress in query.recentProgress] == [2, 2, 2]

    # This is what a driver leaves if it dies between the sink's commit and its own.
    for file in (tmp_path / "commits").glob("*2*"):
        file.unlink()
    client.append(journal, lines([6]))
    query = run_to_the_end(writer, tmp_path)
    assert [progress.batchId for progress in query.recentProgress] == [2, 3]
    assert ids(read_table(client, f"{name}_out")) == [0, 1, 4, 5, 6]
    # Files follow the journal's settings, not the triggers.
    assert len(client.fragments(f"{name}_out/part=000")) == 1


@pytest.mark.long
def test_a_stream_starts_though_pyspark_is_slow_to_import(spark, client, name, tmp_path):
    """Spark allows its process ten seconds to connect."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time\n"
        "def delay(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'pyspark':\n"
        f"        open({str(tmp_path / 'delayed')!r}, 'w').close()\n"
        "        time.sleep(11)\n"
        "if 'streaming_source' in sys.orig_argv[-1]:\n"
        "    sys.addaudithook(delay)\n"
    )
    client.append(*make_table(client, name), lines([1]))
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(spark.sparkContext.environment, "PYTHONPATH", str(tmp_path))
            register(spark, client.url)
        writer = spark.readStream.format("newsreel").load(name).writeStream.format("noop")
        query = run_to_the_end(writer, tmp_path / "checkpoint")
    finally:
        register(spark, client.url)
    assert query.lastProgress.numInputRows == 1
    assert (tmp_path / "delayed").exists()


def test_an_empty_table_reads_and_writes(spark, client, name):
    make_table(client, name)
    spark.read.format("newsreel").load(name).write.format("newsreel").mode("append").save(name)
    assert client.head(f"{name}/part=000").offset == 0


def test_errors_in_workers_come_back_typed_and_short(spark, client, name):
    [journal] = make_table(client, name)
    append_unchecked(client, journal, lines([1]) + b'{"id": "two"}\n')
    frame = spark.read.format("newsreel").load(name)
    with pytest.raises(BadRecordError, match=f"^cannot read .* 9 of '{journal}'"), plain_errors():
        frame.collect()
    with pytest.raises(InvalidInputError, match=r"^a table only grows"), plain_errors():
        spark.range(1).write.format("newsreel").mode("overwrite").save(name)
    with pytest.raises(InvalidInputError, match="only inside foreachBatch"):
        BatchWriter(client.url, table=name)(spark.range(1), 0)
    with pytest.raises(SparkError, match=r"^ZeroDivisionError: [^\n]*$"), plain_errors():
        spark.range(1).select(functions.udf(lambda id: 1 // id, "long")("id")).collect()


def test_only_workers_exempt_their_imports_from_garbage_collection(spark):
    def frozen(_):
        gc.unfreeze()
        process._frozen_modules = 0
        process.freeze_imports()
        first, _newer = gc.get_freeze_count(), [[] for _ in range(1000)]
        process.freeze_imports()
        return first, gc.get_freeze_count()

    [(first, second)] = spark.sparkContext.parallelize([0], 1).map(frozen).collect()
    assert 0 < second <= first
    before = gc.get_freeze_count()
    process.freeze_imports()
    assert gc.get_freeze_count() <= before


def test_without_a_broker_the_data_folder_is_used(spark, client, name, tmp_path, monkeypatch):
    monkeypatch.delenv("NEWSREEL_BROKER", raising=False)
    monkeypatch.setenv("NEWSREEL_DATA", str(tmp_path))
    try:
        register(spark)
        register(spark)
        held = [file.path for file in psutil.Process().open_files()]
        assert held.count(str(tmp_path / USERS)) == 1
        spark.range(3).write.format("newsreel").mode("append").save(name)
    finally:
        register(spark, client.url)
    with newsreel.connect() as embedded:
        assert ids(read_table(embedded, name)) == [0, 1, 2]
    assert client.journals(f"table={name}") == []

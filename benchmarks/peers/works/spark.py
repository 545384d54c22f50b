"""Spark writes flights to a table or a topic, and reads them back twice.

Both sides have a warm local session with the same settings, and four partitions of uncompressed
JSON, keyed by aircraft, and not synced. newsreel's sink still syncs its log of commits.
The write starts from rows that Spark holds in memory. Kafka's sink gets
`to_json` and is done when all is acknowledged; newsreel's is done when all is committed, exactly
once. Each read makes a new DataFrame, with `from_json` on Kafka's source, and sums a hash of
every column of every row, which must equal that of the rows written.

newsreel's first read of a file also summarises it, so first and later reads are shown apart.
Before them the table's tail goes to the store, untimed, as it does by itself within ten minutes.
The format is measured, as the counterpart of Kafka's. SQL may also check new files for Spark's own
reader, at a cost that `benchmarks.spark` measures.
"""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import flights
from benchmarks.peers import jars
from benchmarks.peers.lasting import lasting
from benchmarks.peers.work import OURS, Contender, Goal, Measure, Samples, Venue, Work
from newsreel.programs.tools import cache_folder, java_home

FLIGHTS = 400_000
PARTITIONS = 4
_KEY = "tailnum"
_SETTINGS = {"spark.driver.memory": "2g"}
# The connector's other jars are PySpark's too, some in other versions.
_CONNECTOR = ("spark-sql-kafka", "spark-token-provider-kafka", "kafka-clients", "commons-pool2")
_KAFKA_WRITES = {
    "kafka.acks": "all",
    "kafka.linger.ms": 20,
    "kafka.batch.size": 1_000_000,
    "kafka.buffer.memory": 128 << 20,
    "kafka.send.buffer.bytes": -1,
}
_KAFKA_READS = {
    "kafka.max.poll.records": 10_000,
    "kafka.max.partition.fetch.bytes": 8 << 20,
    "kafka.receive.buffer.bytes": -1,
}


def prepare() -> None:
    java_home()
    jars.folder_of(jars.SPARK_KAFKA)


@functools.cache
def _session(*, with_kafka: bool) -> Any:
    from newsreel.spark.jvm.driver import start_spark

    settings = dict(_SETTINGS)
    if with_kafka:
        found = jars.folder_of(jars.SPARK_KAFKA).iterdir()
        needed = [str(jar) for jar in found if jar.name.startswith(_CONNECTOR)]
        settings["spark.driver.extraClassPath"] = ":".join(needed)
    logs = cache_folder() / "logs"
    return lasting(start_spark(logs, java_home=java_home(), conf=settings, end_on_ctrl_c=False))


def _digest(frame: Any) -> tuple[int, int]:
    return tuple(frame.selectExpr("count(*)", "sum(xxhash64(*) >> 24)").first())


@functools.cache
def _cached_flights(spark: Any, count: int) -> tuple[Any, tuple[int, int]]:
    import pyarrow.parquet

    with tempfile.TemporaryDirectory() as folder:
        table, share = flights.table(count), -(-count // PARTITIONS)
        for first in range(0, count, share):
            pyarrow.parquet.write_table(table[first : first + share], Path(folder, f"{first}"))
        frame = spark.read.parquet(folder).localCheckpoint()
        return frame, _digest(frame)


def _write_and_read(
    venue: Venue,
    spark: Any,
    write: Callable[[Any], object],
    read: Callable[[Any], Any],
    between: Callable[[], object] = lambda: None,
) -> Samples:
    count = venue.scaled(FLIGHTS)
    rows, digest = _cached_flights(spark, count)
    with venue.meter() as meter:
        write(rows)
    samples = {"spark_write": meter.rate(count)}
    between()
    for measure in ("spark_first_read", "spark_read"):
        with venue.meter() as meter:
            found = _digest(read(rows.schema))
        if found != digest:
            raise AssertionError(f"wrote rows with the count and hash {digest}, but read {found}")
        samples[measure] = meter.rate(count)
    return samples


def on_newsreel(venue: Venue) -> Samples:
    import newsreel
    import newsreel.spark
    from benchmarks.peers.clients.newsreel import remove_journals
    from newsreel.formats.arrow.codec import from_arrow_schema
    from newsreel.tables.making import ensure_table

    spark, name = _session(with_kafka=False), venue.name
    newsreel.spark.register(spark, venue.address)
    with newsreel.connect(venue.address) as client:
        table = ensure_table(
            client,
            name,
            from_arrow_schema(flights.table(1).schema),
            partitions=PARTITIONS,
            fragment=newsreel.FragmentSpec(compression_codec=newsreel.Codec.NONE),
            sync=False,
        )
        samples = _write_and_read(
            venue,
            spark,
            lambda rows: rows.write.format("newsreel").save(name, mode="append", key=_KEY),
            lambda _: spark.read.format("newsreel").load(name),
            lambda: [client.flush(journal) for journal in table.journal_names],
        )
    remove_journals(venue)
    return samples


def on_kafka(venue: Venue) -> Samples:
    from pyspark.sql import functions

    from benchmarks.peers.clients import kafka

    spark = _session(with_kafka=True)
    servers = {"kafka.bootstrap.servers": venue.address}

    def write(rows: Any) -> None:
        records = rows.selectExpr(f"{_KEY} AS key", "to_json(struct(*)) AS value")
        records.write.format("kafka").save(topic=venue.name, **servers, **_KAFKA_WRITES)

    def read(schema: Any) -> Any:
        records = spark.read.format("kafka").load(subscribe=venue.name, **servers, **_KAFKA_READS)
        row = functions.from_json(records["value"].cast("string"), schema)
        return records.select(row.alias("row")).select("row.*")

    with kafka.topic(venue, PARTITIONS):
        return _write_and_read(venue, spark, write, read)


WORK = Work(
    measures=(
        Measure("spark_first_read", "Spark reading a table for the first time", "rows/s"),
        Measure("spark_read", "Spark reading a table again", "rows/s"),
        Measure("spark_write", "Spark writing a table", "rows/s"),
    ),
    contenders=(Contender(OURS, "newsreel", on_newsreel), Contender("Kafka", "kafka", on_kafka)),
    goals=(
        Goal("spark_first_read", "Kafka", 1, headline=True),
        Goal("spark_read", "Kafka", 1),
        Goal("spark_write", "Kafka", 0.8),
    ),
    rounds=3,
)

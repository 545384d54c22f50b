"""The Spark source and sink against Spark's own JSON files: `python -m benchmarks.spark [--quick]`.

Scans read the same gzipped files, and include their planning. Writers write the same rows, which
Spark holds in memory; the sink's time ends when the store has its files. Times are medians of
interleaved runs, after one that is not counted.
"""

import contextlib
import ctypes
import itertools
import os
import statistics
import struct
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

import newsreel
import newsreel.spark
from newsreel.client.blocking import BlockingJournalClient
from newsreel.formats.arrow.codec import encode_batch, from_arrow_schema
from newsreel.model.fragment import fragment_path
from newsreel.spark.sql.files import SETTING
from newsreel.tables.making import ensure_table
from newsreel.testing import BrokerProcess
from tests.spark.support import Stream, lines
from tests.support.journals import append_unchecked

FILES = 8
TWO_COLUMNS = ["station", "seconds"]
_IN_OPEN, _IN_ISDIR = 0x20, 0x40000000


def _rows(first: int, count: int) -> pa.Table:
    chance = np.random.default_rng(first)

    def words(prefix: str, distinct: int) -> pa.Array:
        known = pa.array([f"{prefix}-{number}" for number in range(distinct)])
        return known.take(chance.integers(distinct, size=count))

    began = (1_700_000_000 + first + np.arange(count)) * 1_000_000
    return pa.table(
        {
            "id": np.arange(first, first + count),
            "began": pa.array(began, pa.timestamp("us", "UTC")),
            "station": words("station", 900),
            "destination": words("station", 900),
            "rider": words("rider", 50_000),
            "seconds": chance.integers(4000, size=count),
            "metres": chance.integers(20_000, size=count),
            "fare": chance.integers(3000, size=count) / 100,
            "member": chance.random(count) < 0.7,
        }
    )


def _fill(client: BlockingJournalClient, name: str, rows: int) -> list[newsreel.Fragment]:
    """A journal of several files, each in a path partition of its own."""
    plan = newsreel.FragmentSpec(path_postfix_template="at={{ .Spool.Begin }}")
    table = ensure_table(client, name, from_arrow_schema(_rows(0, 1).schema), fragment=plan)
    [journal] = table.journal_names
    for first in range(0, rows, rows // FILES):
        append_unchecked(
            client, journal, encode_batch(table.framing(), _rows(first, rows // FILES))
        )
        client.flush(journal)
    return client.fragments(journal)


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _medians(ways: list[Callable[[], object]], trials: int) -> list[float]:
    runs = [list(map(_seconds, ways)) for _ in range(trials + 1)]
    return list(map(statistics.median, zip(*runs[1:], strict=True)))


def _consume(frame: DataFrame) -> None:
    frame.write.format("noop").mode("append").save()


def scans(spark: SparkSession, paths: list[str], rows: int, trials: int) -> None:
    schema = spark.sql("SELECT * FROM rides").schema

    def ours(columns: list[str], files: str) -> DataFrame:
        spark.conf.set(SETTING, files)
        try:
            return spark.sql(f"SELECT {', '.join(columns)} FROM rides")
        finally:
            spark.conf.unset(SETTING)

    for label, columns in (("all columns", schema.names), ("two columns", TWO_COLUMNS)):
        frames = [
            lambda columns=columns: spark.read.json(paths, schema).select(columns),
            lambda columns=columns: ours(columns, "file:///"),
            lambda columns=columns: ours(columns, "none"),
        ]
        check = "count(*)", "bit_xor(xxhash64(*))"
        if len({tuple(frame().selectExpr(*check).first()) for frame in frames}) > 1:
            raise AssertionError("the readers gave different rows")
        spark_s, table, own = _medians([lambda f=f: _consume(f()) for f in frames], trials)
        print(f"Scan of {label}: Spark's JSON reader {rows / spark_s:,.0f} rows/s")
        print(f"  a table's plain files: {spark_s / table:.0%} of that (target 80%)")
        print(f"  through our own reader: {spark_s / own:.0%}")


@contextlib.contextmanager
def _opened_in(folders: list[Path]) -> Iterator[set[bytes]]:
    """The names of the files that any process opens meanwhile."""
    libc, names = ctypes.CDLL(None), set()
    watch = libc.inotify_init1(os.O_NONBLOCK)
    for folder in folders:
        if libc.inotify_add_watch(watch, bytes(folder), _IN_OPEN) < 0:
            raise OSError(f"cannot watch {folder}")
    yield names
    events = os.read(watch, 1 << 20)
    os.close(watch)
    while events:
        _, mask, _, size = struct.unpack_from("iIII", events)
        if not mask & _IN_ISDIR:
            names.add(events[16 : 16 + size])
        events = events[16 + size :]


def filter_on_a_path(spark: SparkSession, store: Path, files: list[newsreel.Fragment]) -> None:
    with _opened_in([(store / file.path).parent for file in files]) as opened:
        spark.sql(f"SELECT max(fare) FROM rides WHERE at = {files[2].begin}").collect()
    print(f"A filter on one path partition opened {len(opened)} of {len(files)} files (target 1)")


def writes(
    spark: SparkSession, client: BlockingJournalClient, folder: Path, rows: int, trials: int
) -> None:
    frame = spark.sql("SELECT * FROM rides").cache()
    frame.count()
    numbers = itertools.count()

    def to_files() -> None:
        frame.write.json(str(folder / f"json{next(numbers)}"), compression="gzip")

    def to_table() -> None:
        name = f"copy{next(numbers)}"
        frame.write.format("newsreel").mode("append").save(name)
        client.flush(f"{name}/part=000")

    spark_s, sink = _medians([to_files, to_table], trials)
    frame.unpersist()
    print(f"Write: Spark's gzipped JSON writer {rows / spark_s:,.0f} rows/s")
    print(f"  the sink: {spark_s / sink:.0%} of that (target 50%)")


def planning(client: BlockingJournalClient, store: Path, lengths: list[int], trials: int) -> None:
    streams = {}
    for length in lengths:
        name = f"history{length}"
        [journal] = ensure_table(client, name, {"id": "bigint"}).journal_names
        append_unchecked(client, journal, b"\n" * length)
        client.flush(journal)
        # Only the names of the history's files matter, since a stream at the head opens none.
        [whole] = (store / journal).iterdir()
        whole.unlink()
        for begin in range(length):
            path = fragment_path(journal, "", begin, begin + 1, "0" * 40, newsreel.Codec.NONE)
            (store / path).touch()
        # Another store makes the broker list them anew.
        plan = newsreel.FragmentSpec(stores=(store.as_uri(), (store.parent / "more").as_uri()))
        labels, schema = {"table": name}, {"id": "bigint"}
        client.apply(newsreel.JournalSpec(journal, labels, schema=schema, fragment=plan))
        if len(client.fragments(journal)) != length:
            raise AssertionError("the broker does not list the whole history")
        streams[journal] = Stream(client, name, start="head")
        streams[journal].drain()
    times: dict[str, list[float]] = {journal: [] for journal in streams}
    for _, (journal, stream) in itertools.product(range(trials), streams.items()):
        client.append(journal, lines(range(1000)))
        began, reader = time.perf_counter(), stream.reader
        end = reader.latestOffset(stream.offset, reader.getDefaultReadLimit())
        tasks = reader.partitions(stream.offset, end)
        times[journal].append(time.perf_counter() - began)
        stream.offset = end
        if not tasks:
            raise AssertionError("the batch is empty")
    print("Planning a batch of 1,000 rows (target: the same after any history)")
    for length, each in zip(lengths, times.values(), strict=True):
        print(f"  after {length:>7,} files: {statistics.median(each) * 1000:.1f} ms")


def main() -> None:
    quick = "--quick" in sys.argv[1:]
    rows, trials, history = (80_000, 1, 2_000) if quick else (1_600_000, 3, 50_000)
    with (
        tempfile.TemporaryDirectory() as folder,
        BrokerProcess(Path(folder, "broker")) as broker,
        BlockingJournalClient(broker.url) as client,
    ):
        planning(client, broker.store, [10, history], 30 * trials)
        files = _fill(client, "rides", rows)
        print(f"{rows:,} rows, {files[-1].end >> 20} MiB of JSON in {len(files)} gzipped files")
        spark = newsreel.spark.session(broker.url)
        filter_on_a_path(spark, broker.store, files)
        checking = _seconds(lambda: spark.sql(f"SELECT {', '.join(TWO_COLUMNS)} FROM rides"))
        speed = rows * (FILES - 1) / FILES / checking
        print(f"The first query of few columns checks new files, once: {speed:,.0f} rows/s")
        scans(spark, [str(broker.store / file.path) for file in files], rows, trials)
        writes(spark, client, Path(folder), rows, trials)


if __name__ == "__main__":
    main()

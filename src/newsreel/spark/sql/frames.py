"""A table as a batch DataFrame: plain files through Spark's reader, and all else through ours."""

import functools
import logging
import pickle
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession, functions
from pyspark.sql.types import BooleanType, StructField, StructType

from newsreel.client.tables import Table
from newsreel.formats.bad_records import log_skipped
from newsreel.spark.jvm.frames import arrow_schema, one_a_partition
from newsreel.spark.options import SourceOptions
from newsreel.spark.schemas import is_of_record
from newsreel.spark.source.batch_plan import BatchPlan, Choose, plan_batch
from newsreel.spark.source.block_index import BlockIndex
from newsreel.spark.source.bounds import EVERY_ROW, Edges, Narrowing, edges_of
from newsreel.spark.source.columns import framing_for, source_columns
from newsreel.spark.source.journal_bytes import heads_of
from newsreel.spark.source.path_columns import has_postfixes
from newsreel.spark.source.tasks import Task, bad_records_in, read_task
from newsreel.spark.sql.files import FileReader
from newsreel.spark.workers.connections import client_for
from newsreel.spark.workers.driver import run_job

log = logging.getLogger(__name__)

_MOST_NAMED = 100
_NOT_READ = "a column is used that the SQL query did not select. Select it there."


def columns_of(spark: SparkSession, table: Table, options: SourceOptions) -> StructType:
    return source_columns(table, options, functools.partial(run_job, spark))


def batch_frame(
    spark: SparkSession,
    table: Table,
    options: SourceOptions,
    columns: StructType | None = None,
    *,
    needed: Collection[str] | None = None,
    choose: Choose | None = None,
    narrowing: Narrowing = EVERY_ROW,
    edges: Edges | None = None,
) -> DataFrame:
    """The rows committed so far. Using a column that is not `needed` is an error.

    Raises TableChangedError if `table` is out of date.
    """
    if columns is None:
        columns = columns_of(spark, table, options)
    framing = framing_for(table, options, columns)
    files = FileReader(spark, framing)
    client = client_for(options.broker)
    found = edges or edges_of(client, table, options, heads_of(client, table))
    read = [name for name in columns.names if needed is None or name in needed]

    def planned(*, with_files: bool) -> BatchPlan:
        index = BlockIndex(
            options.broker,
            framing,
            functools.partial(run_job, spark),
            journals=table.journals,
            judge_as=files.judge_as if with_files else lambda _: "",
            # Spark's reader repays the check only by the columns that it skips.
            judges_in_jobs=needed is None or 2 * len(needed) <= len(columns),
            probe=options.skip_gaps,
            postfixes=options.path_columns and has_postfixes(table),
        )
        return plan_batch(index, table, options, found, read, choose, narrowing)

    # Spark's reader cannot tell where a row is.
    plan = planned(with_files=not (options.added_fields or any(map(is_of_record, columns))))
    if files.are_scattered(plan.files, columns):
        plan = planned(with_files=False)
    if plan.tasks and options.bad_records == "skip":
        _report_skipped(spark, table, plan.tasks)
    frames = files.frames(plan.files, columns)
    if plan.tasks or not frames:
        frames.append(_our_frame(spark, plan.tasks, columns, needed, options.bad_records))
    return _union(frames)


def _report_skipped(spark: SparkSession, table: Table, tasks: Sequence[Task]) -> None:
    """By a job of its own: a query's tasks tell only Spark's log, and may run twice or end early.

    Plain files hold no bad record.
    """
    found = run_job(spark, [[functools.partial(bad_records_in, one, _MOST_NAMED)] for one in tasks])
    for record in sorted(record for _, first in found for record in first)[:_MOST_NAMED]:
        log_skipped(*record)
    if total := sum(count for count, _ in found):
        plural = "" if total == 1 else "s"
        log.warning("skipped %s bad record%s of %r.", f"{total:,}", plural, table.name)


def _our_frame(
    spark: SparkSession,
    tasks: Sequence[Task],
    columns: StructType,
    needed: Collection[str] | None,
    bad_records: str,
) -> DataFrame:
    """Unlike the format, this starts no process to plan what is planned already."""
    fields = [field for field in columns if needed is None or field.name in needed]
    target = arrow_schema(StructType(fields))
    # mapInArrow parses each name, and so trips over a dot or a backtick. It needs one column.
    numbered = {field.name: f"c{place}" for place, field in enumerate(fields)}
    result = [StructField(numbered[field.name], field.dataType) for field in fields]
    names = list(numbered.values())

    def read(batches: Iterable[Any]) -> Iterator[Any]:
        for pickled in (each for batch in batches for each in batch.column(0).to_pylist()):
            for rows in read_task(pickle.loads(pickled), target, bad_records):
                if names:
                    yield rows.rename_columns(names)
                else:
                    yield pa.record_batch({"c": pa.nulls(rows.num_rows, pa.bool_())})

    frame = one_a_partition(spark, list(map(pickle.dumps, tasks))).mapInArrow(
        read, StructType(result or [StructField("c", BooleanType())])
    )
    unread = functions.raise_error(_NOT_READ)
    return frame.select(
        [
            (
                frame[numbered[field.name]]
                if field.name in numbered
                else unread.cast(field.dataType)
            ).alias(field.name, metadata=field.metadata)
            for field in columns
        ]
    )


def _union(frames: Sequence[DataFrame]) -> DataFrame:
    """In halves, since Spark analyses the whole plan again at every step."""
    if len(frames) == 1:
        return frames[0]
    middle = len(frames) // 2
    return _union(frames[:middle]).union(_union(frames[middle:]))

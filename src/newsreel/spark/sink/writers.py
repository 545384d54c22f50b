"""The exactly-once writers, for batch queries, streaming queries and `foreachBatch`."""

import dataclasses
import hashlib
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.datasource import (
    DataSourceArrowWriter,
    DataSourceStreamArrowWriter,
    WriterCommitMessage,
)
from pyspark.sql.types import StructType

from newsreel.model.errors import InvalidInputError
from newsreel.spark.jvm.streaming import batch_of_task, query_id
from newsreel.spark.options import SinkOptions
from newsreel.spark.sink.commit_log import Batch, CommitLog, Written
from newsreel.spark.sink.destination import Destination
from newsreel.spark.workers.connections import client_for

T = TypeVar("T")


@dataclasses.dataclass
class TaskResult(WriterCommitMessage):
    """Only tasks are told the query's id, so they pass it on to the process that commits."""

    written: list[Written]
    rows: int
    query: str = ""


class _Writer:
    """It has no `abort`, because Spark also calls that after the commit point."""

    def __init__(self, options: SinkOptions, schema: StructType, overwrite: bool) -> None:
        if overwrite:
            raise InvalidInputError(
                "a table only grows, so it cannot be overwritten. Write in append mode. "
                "For an aggregate, use `newsreel run`, or update mode with a BatchWriter."
            )
        self._destination = Destination.open(options, schema)


class FrameWriter(_Writer, DataSourceArrowWriter):
    def write(self, iterator: Iterator[Any]) -> TaskResult:
        return TaskResult(*self._destination.write(iterator))

    def commit(self, messages: list[WriterCommitMessage | None]) -> None:
        # Writes to one table share a log, so each completes any that a crash left half visible.
        log = _log(self._destination, "writes")
        if written := _written(_results(messages)):
            log.commit(written)


class StreamWriter(_Writer, DataSourceStreamArrowWriter):
    def __init__(self, options: SinkOptions, schema: StructType, overwrite: bool) -> None:
        super().__init__(options, schema, overwrite)
        logs = _log(self._destination, "queries/").journal
        self._destination = self._destination.with_logs(f"prefix={logs}")

    def write(self, iterator: Iterator[Any]) -> TaskResult:
        query, number = batch_of_task()
        log = _log(self._destination, f"queries/{query}")
        return TaskResult(*self._destination.in_batch(log, number).write(iterator), query)

    def commit(self, messages: list[WriterCommitMessage | None], batchId: int) -> None:  # noqa: N803
        if results := _results(messages):
            query = results[0].query
            log = _log(self._destination, f"queries/{query}")
            log.commit(_written(results), Batch(query, batchId))


class BatchWriter:
    """An exactly-once sink for `foreachBatch`, which unlike a format also takes update mode.

        counts.writeStream.outputMode("update").foreachBatch(BatchWriter(url, table="counts"))

    `broker` is the URL that `register` returns, and the keywords are the format's options. A
    query may call several, each once a batch and for a table of its own.
    """

    def __init__(
        self,
        broker: str,
        *,
        table: str | None = None,
        selector: str | None = None,
        key: str | None = None,
        mapping: Literal["modulo", "rendezvous"] = "modulo",
        partitions: int | None = None,
        framing: str | None = None,
    ) -> None:
        given = {
            "table": table,
            "selector": selector,
            "key": key,
            "mapping": mapping,
            "partitions": partitions,
            "framing": framing,
        }
        self._options = SinkOptions.parse(given, broker)
        self._rows = 0

    @property
    def rows(self) -> int:
        """How many it has committed."""
        return self._rows

    def __call__(self, frame: DataFrame, batch_id: int) -> None:
        """Write a batch, unless the query has committed it before."""
        query = query_id(frame)
        if not query:
            raise InvalidInputError(
                "a BatchWriter works only inside foreachBatch. Elsewhere, write with "
                '.write.format("newsreel").'
            )
        destination = Destination.open(self._options, frame.schema)
        log = _log(destination, f"batches/{query}")
        outcomes = run_tasks(frame, destination.in_batch(log, batch_id).write)
        results = [TaskResult(*outcome) for outcome in outcomes]
        if log.commit(_written(results), Batch(query, batch_id)):
            self._rows += sum(result.rows for result in results)


def run_tasks(frame: DataFrame, task: Callable[[Iterable[Any]], T]) -> list[T]:
    """What `task` makes of each partition's Arrow batches, in the one attempt that Spark keeps."""
    names = frame.columns

    def run(batches: Iterable[Any]) -> Iterator[Any]:
        result = task(batch.rename_columns(names) for batch in batches)
        yield pa.record_batch({"result": [pickle.dumps(result)]})

    # mapInArrow parses each name, and so trips over a dot or a backtick.
    plain = frame.toDF(*(f"c{place}" for place in range(len(names))))
    return [pickle.loads(row.result) for row in plain.mapInArrow(run, "result binary").collect()]


def _results(messages: Iterable[WriterCommitMessage | None]) -> list[TaskResult]:
    results = [message for message in messages if isinstance(message, TaskResult)]
    assert len(results) == len(list(messages)), "Spark commits only when every task has succeeded"
    return results


def _written(results: Sequence[TaskResult]) -> list[Written]:
    return [written for result in results for written in result.written]


def _log(destination: Destination, name: str) -> CommitLog:
    """All logs of a table share a prefix, so that a token can cover them."""
    options = destination.options
    return CommitLog(client_for(options.broker), f"sinks/{_short_name(options.selector)}/{name}")


def _short_name(selector: str) -> str:
    if table := re.fullmatch(r"table=(\w[\w.-]*)", selector):
        return table[1]
    return "selector=" + hashlib.sha256(selector.encode()).hexdigest()[:16]

"""A running streaming query and its batch, of which PySpark shows too little, or too slowly."""

import json
from collections.abc import Iterator
from typing import Any

from pyspark import TaskContext
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.streaming.query import StreamingQuery

_QUERY_ID = "sql.streaming.queryId"
_BATCH_ID = "streaming.sql.batchId"


def await_termination(query: StreamingQuery, seconds: float) -> bool:
    """Whether it has ended, after up to this long. Raises what ended it, if that was an error."""
    return bool(query._jsq.awaitTermination(int(seconds * 1000)))


def has_failed(query: StreamingQuery) -> bool:
    return bool(query._jsq.exception().isDefined())


def has_reported(query: StreamingQuery) -> bool:
    return query._jsq.lastProgress() is not None


def query_id(frame: DataFrame) -> str | None:
    """The streaming query whose batch this is."""
    return frame.sparkSession.sparkContext.getLocalProperty(_QUERY_ID)


def batch_of_task() -> tuple[str, int]:
    """The id of the streaming query that runs this task, and the number of its batch."""
    context = TaskContext.get()
    assert context is not None
    query, number = map(context.getLocalProperty, (_QUERY_ID, _BATCH_ID))
    assert query, "Spark did not tell its tasks the id of their query"
    assert number, "Spark did not tell its tasks the number of their batch"
    return query, int(number)


class MicroBatch:
    """The batch that a query of `spark` has under way. Use it inside `foreachBatch`."""

    def __init__(self, spark: SparkSession, query: str) -> None:
        self._stream = spark._jsparkSession.streams().get(query).streamingQuery()

    def end_offsets(self) -> Iterator[dict[str, Any]]:
        """For each source, the offset at which the batch ends."""
        ends = self._stream.availableOffsets().valuesIterator()
        while ends.hasNext():
            yield json.loads(ends.next().json())

    def watermark(self) -> float | None:
        """The Unix time that the batch runs by, if the query has a watermark yet."""
        return self._stream.lastExecution().offsetSeqMetadata().batchWatermarkMs() / 1000 or None

    def rows_in(self) -> int:
        """The rows that its scans of streams gave, once the batch has run."""
        return _rows_scanned(self._stream.lastExecution().executedPlan())

    def observed_count(self, name: str) -> int | None:
        """What `observe` counted under this name, once the batch has run.

        It is None if Spark dropped the count with a part of its plan that turned out empty.
        """
        row = self._stream.lastExecution().observedMetrics().get(name)
        return int(row.get().getLong(0)) if row.isDefined() else None

    def scans(self, spark: SparkSession) -> Iterator[DataFrame]:
        """The rows of each scan of a stream, which are read again when they are used."""
        leaves = self._stream.lastExecution().sparkPlan().collectLeaves()
        for leaf in map(leaves.apply, range(leaves.size())):
            if leaf.nodeName() == "MicroBatchScan":
                rows = spark._jsparkSession.internalCreateDataFrame(
                    leaf.inputRDD(), leaf.schema(), False
                )
                yield DataFrame(rows, spark)


def _rows_scanned(plan: Any) -> int:
    leaves, rows = plan.collectLeaves(), 0
    for leaf in map(leaves.apply, range(leaves.size())):
        name = leaf.nodeName()
        if name == "MicroBatchScan":
            rows += leaf.metrics().apply("numOutputRows").value()
        # An adaptive plan and its stages pass for leaves.
        elif name == "AdaptiveSparkPlan":
            rows += _rows_scanned(leaf.executedPlan())
        elif name.endswith("QueryStage"):
            rows += _rows_scanned(leaf.plan())
    return rows

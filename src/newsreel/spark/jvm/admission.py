"""Admission control and `Trigger.AvailableNow` for a Python source, which Spark 4.1 lacks.

There a reader is asked for its latest offset with no word of where the query is, and
`availableNow` runs one batch, however little that took. So `adapted` follows the query's place,
and a listener tells it the trigger and lets the query run until a batch finds nothing.
"""

import dataclasses
import json
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from pyspark.java_gateway import ensure_callback_server_started
from pyspark.sql import SparkSession
from pyspark.sql.datasource import DataSourceStreamReader, InputPartition

from newsreel.spark.errors import SparkError
from newsreel.spark.jvm import release
from newsreel.spark.jvm.catalyst import items
from newsreel.spark.jvm.errors import SLOW_START, SPARK_FAILURES, explain
from newsreel.spark.jvm.sessions import session_id

__all__ = [
    "ReadAllAvailable",
    "ReadLimit",
    "ReadMaxBytes",
    "SupportsTriggerAvailableNow",
    "adapted",
    "watch_queries",
]

_IS_BUILT_IN = not release.is_older_than("4.2")
_TRIGGER, _FAILURE = "trigger", "failure"
_AVAILABLE_NOW, _ONCE = "AvailableNowTrigger", "OneTimeTrigger"
_START_ATTEMPTS = 5
_UNWATCHED = (
    "Spark 4.1 started this stream without newsreel's listener. Call newsreel.spark.register on "
    "the query's own session, and leave PYSPARK_PIN_THREAD and "
    "spark.sql.streaming.triggerAvailableNowWrapper.enabled at their defaults."
)

_watched: set[str] = set()

if TYPE_CHECKING or _IS_BUILT_IN:
    from pyspark.sql.streaming.datasource import (
        ReadAllAvailable,
        ReadLimit,
        ReadMaxBytes,
        SupportsTriggerAvailableNow,
    )
else:

    class ReadLimit:
        pass

    class ReadAllAvailable(ReadLimit):
        pass

    @dataclasses.dataclass
    class ReadMaxBytes(ReadLimit):
        max_bytes: int

    class SupportsTriggerAvailableNow:
        pass


def adapted(reader: DataSourceStreamReader, reported: Collection[str]) -> DataSourceStreamReader:
    """As this Spark can drive it. Progress shows the `reported` keys of its latest offset."""
    return reader if _IS_BUILT_IN else _Adapter(reader, reported)


def watch_queries(spark: SparkSession, source: str) -> None:
    """Let the session's queries drive the adapted readers of the format `source`."""
    if _IS_BUILT_IN or session_id(spark) in _watched:
        return
    gateway: Any = spark.sparkContext._gateway
    ensure_callback_server_started(gateway)  # type: ignore[no-untyped-call]
    wrapper = gateway.jvm.org.apache.spark.sql.streaming.PythonStreamingQueryListenerWrapper
    spark._jsparkSession.streams().addListener(wrapper(_Listener(spark, source)))
    _watched.add(session_id(spark))


class _Adapter(DataSourceStreamReader):
    """Spark makes a batch of every new offset that it is given, so the last is where it is."""

    def __init__(self, reader: Any, reported: Collection[str]) -> None:
        self._reader = reader
        self._reported = reported
        self._place: dict[str, Any] = reader.initialOffset()
        self._trigger: str | None = None
        self._failure = _UNWATCHED
        self._limit: ReadLimit | None = None

    def initialOffset(self) -> dict[str, Any]:  # noqa: N802
        return dict(self._reader.initialOffset())

    def latestOffset(self) -> dict[str, Any]:  # type: ignore[override]  # noqa: N802
        reader = self._reader
        if self._trigger is None:
            raise SparkError(self._failure)
        if self._limit is None:
            if self._trigger == _AVAILABLE_NOW:
                reader.prepareForTriggerAvailableNow()
            is_once = self._trigger == _ONCE
            self._limit = ReadAllAvailable() if is_once else reader.getDefaultReadLimit()
        end = reader.latestOffset(self._place, self._limit)
        if end != self._place:
            # The end of a batch is all that this Spark reports as the latest offset.
            latest = reader.reportLatestOffset()
            self._place = end | {key: latest[key] for key in self._reported}
        return self._place

    def partitions(self, start: dict[str, Any], end: dict[str, Any]) -> Sequence[InputPartition]:
        # A query that starts from a checkpoint first plans an empty batch at its last offset.
        if self._limit is None:
            self._place = end
        return list(self._reader.partitions(start, end))

    def commit(self, end: dict[str, Any]) -> None:
        # No other call takes a value and changes nothing in the JVM, so the listener uses this.
        self._trigger = end.get(_TRIGGER, self._trigger)
        self._failure = end.get(_FAILURE, self._failure)

    def read(self, partition: InputPartition) -> Iterator[Any]:
        yield from self._reader.read(partition)


class _Listener:
    """Spark calls `onQueryStarted` on the query's own thread, before it makes the sources."""

    def __init__(self, spark: SparkSession, source: str) -> None:
        self._queries = spark._jsparkSession.streams()
        self._jvm: Any = spark._jvm
        self._source = source

    def onQueryStarted(self, event: Any) -> None:  # noqa: N802
        query = self._queries.get(event.id()).streamingQuery()
        leaves = items(query.analyzedPlan().collectLeaves())
        if not any(self._is_ours(leaf) for leaf in leaves if _is(leaf, "StreamingRelationV2")):
            return
        for _ in range(_START_ATTEMPTS):
            try:
                plan = query.logicalPlan()
            except SPARK_FAILURES as error:
                # Spark then makes them itself, and fails the query with the same error.
                if SLOW_START not in str(error):
                    return
            else:
                self._drive(query, plan)
                return

    def _drive(self, query: Any, plan: Any) -> None:
        leaves = items(plan.collectLeaves())
        scans = [leaf for leaf in leaves if _is(leaf, "StreamingDataSourceV2ScanRelation")]
        ours = [scan.stream() for scan in scans if self._is_ours(scan.relation())]
        told = {_TRIGGER: query.trigger().toString()}
        try:
            if told[_TRIGGER] == _AVAILABLE_NOW and not self._run_to_the_end(query, ours):
                told = {_TRIGGER: _ONCE}  # As later releases do.
        except SPARK_FAILURES as error:
            told = {_FAILURE: str(explain(error))}  # Spark only logs what a listener raises.
        python = self._jvm.org.apache.spark.sql.execution.datasources.v2.python
        for stream in ours:
            stream.commit(python.PythonStreamingSourceOffset(json.dumps(told)))

    def _run_to_the_end(self, query: Any, ours: list[Any]) -> bool:
        """False if another of its sources cannot."""
        sql = self._jvm.org.apache.spark.sql
        others = [each for each in items(query.sources().distinct()) if each not in ours]
        able = sql.connector.read.streaming.SupportsTriggerAvailableNow._java_lang_class
        if not all(map(able.isInstance, others)):
            return False
        limits = query.uniqueSources()
        for source in others:
            source.prepareForTriggerAvailableNow()
            limits = limits.updated(source, source.getDefaultReadLimit())
        getattr(query, "uniqueSources_$eq")(limits)
        getattr(query, "triggerExecutor_$eq")(sql.execution.streaming.runtime.MultiBatchExecutor())
        return True

    def _is_ours(self, relation: Any) -> bool:
        table = relation.table()
        is_python = table.getClass().getSimpleName() == "PythonTable"
        return bool(is_python and table.name().lower() == self._source)

    def _ignore(self, event: Any) -> None:
        pass

    onQueryProgress = onQueryIdle = onQueryTerminated = _ignore  # noqa: N815

    class Java:
        implements = ("org.apache.spark.sql.streaming.PythonStreamingQueryListener",)


def _is(node: Any, kind: str) -> bool:
    return bool(node.nodeName() == kind)

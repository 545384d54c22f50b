"""The gates and watermarks in the plan of a batch that is under way."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from newsreel.spark.jvm.catalyst import items
from newsreel.spark.jvm.gates import ASIDE, CLOCK_CELL, GATE, WATERMARK_CELL, Gated

_DROPPED = "numRowsDroppedByWatermark"


class GatedBatch:
    """Make it inside `foreachBatch`, before the batch runs. Times are in microseconds.

    A row is late if its time, or the end of its window, is not after `watermark`.
    """

    def __init__(self, spark: SparkSession, query: str, gated: Gated) -> None:
        stream = spark._jsparkSession.streams().get(query).streamingQuery()
        execution = stream.lastExecution()
        self._plan = execution.executedPlan()
        self._ids = gated.watermarks
        self._nodes = self._found()
        jvm: Any = spark._jvm
        stateful = jvm.org.apache.spark.sql.execution.streaming.operators.stateful
        is_judge = stateful.WatermarkSupport._java_lang_class.isInstance
        self._judges = [
            node
            for name, node in self._nodes
            if name == "StreamingSymmetricHashJoin" or is_judge(node)
        ]
        # It is that of the batch before. A step after a join may have an earlier one.
        marks = (node.eventTimeWatermarkForLateEvents() for node in self._judges)
        self.watermark: int = max((m.get() for m in marks if m.isDefined()), default=0) * 1000
        gated.cells.set(WATERMARK_CELL, self.watermark)
        gated.cells.set(CLOCK_CELL, execution.offsetSeqMetadata().batchTimestampMs() * 1000)

    def dropped_by_spark(self) -> int:
        metrics = (node.metrics().get(_DROPPED) for node in self._judges)
        return sum(each.get().value() for each in metrics if each.isDefined())

    def latest_times(self) -> dict[int, int]:
        """Once it has run, that of the rows which count, by the place of their watermark."""
        latest: dict[int, int] = {}
        for gate in self._gates():
            row = gate.collectedMetrics()
            for field, name in list(enumerate(row.schema().fieldNames()))[1:]:
                if (time := row.get(field)) is not None:
                    place = self._ids.index(name.partition(" ")[0])
                    latest[place] = max(time, latest.get(place, time))
        return latest

    def set_aside(self, spark: SparkSession) -> list[DataFrame]:
        """What each gate took out, if any. Use them within `uncounted`.

        A Spark stream has one output, so they run the steps below the gate a second time. Those
        keep no state, and have the batch's own clock, seeds and whole tables.
        """
        found = []
        for gate in self._gates():
            if gate.collectedMetrics().getLong(0):
                below = gate.child()
                rows = spark._jsparkSession.internalCreateDataFrame(
                    below.execute(), below.schema(), False
                )
                found.append(DataFrame(rows, spark).dropna(subset=ASIDE).select(f"{ASIDE}.*"))
        return found

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """Rows that are read again meanwhile do not count as the batch's input."""
        counts = [scan.metrics().apply("numOutputRows") for scan in self._named("MicroBatchScan")]
        before = [count.value() for count in counts]
        yield
        for count, value in zip(counts, before, strict=True):
            count.set(value)

    def advance(self, times: Mapping[int, int]) -> None:
        """Let Spark take these for the latest times that it has read. Call this last."""
        for node in self._named("EventTimeWatermark"):
            seen = node.eventTimeStats()
            seen.reset()
            if (time := times.get(self._ids.index(node.nodeId().toString()))) is not None:
                seen.add(time // 1000)

    def _gates(self) -> list[Any]:
        return [node for node in self._named("CollectMetrics") if node.name().startswith(GATE)]

    def _named(self, wanted: str) -> list[Any]:
        # An adaptive plan changes as it runs.
        nodes = self._found() if self._plan.nodeName() == "AdaptiveSparkPlan" else self._nodes
        return [node for name, node in nodes if name == wanted]

    def _found(self) -> list[tuple[str, Any]]:
        found, waiting = [], [self._plan]
        while waiting:
            node = waiting.pop()
            found.append((name := node.nodeName(), node))
            if name == "AdaptiveSparkPlan":
                waiting.append(node.executedPlan())
            else:
                waiting += [node.plan()] if name.endswith("QueryStage") else items(node.children())
        return found

"""The batch and streaming readers.

Neither has `pushFilters`: Spark reuses a filtered reader for later scans of the same DataFrame,
which then lose rows.
"""

import logging
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace
from pyspark.sql.datasource import DataSourceReader, DataSourceStreamReader, InputPartition
from pyspark.sql.streaming.datasource import (
    ReadAllAvailable,
    ReadLimit,
    ReadMaxBytes,
    SupportsTriggerAvailableNow,
)
from pyspark.sql.types import StructType

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import Table, select_table
from newsreel.formats.undecoded import MAX_FRAME_BYTES
from newsreel.model.errors import GapError
from newsreel.spark.jvm.frames import arrow_schema
from newsreel.spark.options import SourceOptions
from newsreel.spark.source.batch_plan import plan_batch
from newsreel.spark.source.block_index import BlockIndex, JournalSpan
from newsreel.spark.source.columns import framing_for, source_columns
from newsreel.spark.source.journal_bytes import HOW_TO_SKIP, heads_of
from newsreel.spark.source.journal_plan import JournalPlanner, first_position, first_positions
from newsreel.spark.source.offsets import LAG, JournalOffset, StreamOffset
from newsreel.spark.source.path_columns import has_postfixes
from newsreel.spark.source.tasks import Step, Task, pack, read_task
from newsreel.spark.workers.connections import brokers_at, client_for
from newsreel.spark.workers.driver import RunJob

log = logging.getLogger(__name__)


def source_schema(options: SourceOptions) -> StructType:
    table = select_table(client_for(options.broker), options.selector)
    return source_columns(table, options, _jobs(options))


def _jobs(options: SourceOptions) -> RunJob | None:
    driver = brokers_at(options.broker).driver
    return driver.run_job if driver and driver.is_near else None


class _Reader:
    def __init__(self, options: SourceOptions, schema: StructType) -> None:
        self._options = options
        self._schema = schema

    def read(self, partition: InputPartition) -> Iterator[Any]:
        # Spark stands in a partition of its own when a plan has none.
        if isinstance(partition, Task):
            target = arrow_schema(self._schema)
            yield from read_task(partition, target, self._options.bad_records)

    @property
    def _client(self) -> BlockingJournalClient:
        return client_for(self._options.broker)

    def _table(self) -> Table:
        return select_table(self._client, self._options.selector)

    def _index(self, table: Table) -> BlockIndex:
        options = self._options
        return BlockIndex(
            options.broker,
            framing_for(table, options, self._schema),
            _jobs(options),
            probe=options.skip_gaps,
            postfixes=options.path_columns and has_postfixes(table),
        )


class BatchReader(_Reader, DataSourceReader):
    def partitions(self) -> list[Task]:
        table = self._table()
        heads = heads_of(self._client, table)
        return plan_batch(self._index(table), table, self._options, heads).tasks


class StreamReader(_Reader, DataSourceStreamReader, SupportsTriggerAvailableNow):
    """A batch delivers the rows that commit between its offsets, wherever they were written."""

    def __init__(self, options: SourceOptions, schema: StructType) -> None:
        super().__init__(options, schema)
        self._final_heads: dict[str, int] | None = None
        self._latest: dict[str, Any] | None = None
        self._verified: set[str] = set()
        self._planned: dict[str, tuple[JournalOffset, JournalOffset, list[Step]]] = {}
        self._stuck: dict[str, JournalSpan] = {}

    def initialOffset(self) -> dict[str, Any]:  # noqa: N802
        # Spark asks again when it replays the first batch, so this cannot depend on the heads.
        return StreamOffset().saved()

    def getDefaultReadLimit(self) -> ReadLimit:  # noqa: N802
        limit = self._options.max_bytes_per_trigger
        return ReadAllAvailable() if limit is None else ReadMaxBytes(limit)

    def prepareForTriggerAvailableNow(self) -> None:  # noqa: N802
        self._final_heads = heads_of(self._client, self._table())

    def reportLatestOffset(self) -> dict[str, Any] | None:  # noqa: N802
        return self._latest

    def latestOffset(self, start: dict[str, Any], limit: ReadLimit) -> dict[str, Any]:  # noqa: N802
        before = StreamOffset.load(start).journals
        table = self._table()
        heads = self._final_heads or heads_of(self._client, table)
        index = self._index(table)
        if before:
            positions = self._resume(before, heads, index)
        else:
            positions = first_positions(self._client, self._options, heads)
        waiting = [JournalSpan(name, positions[name].offset, head) for name, head in heads.items()]
        waiting = [s for s in waiting if s.begin < s.end and self._stuck.get(s.journal) != s]
        shares = _shares(waiting, limit)
        index.summarise_files(shares)
        shares = list(map(index.at_block, shares))
        index.prepare(shares)
        for share in shares:
            name = share.journal
            positions[name] = self._advance(index, share, positions[name], heads[name])
        latest = StreamOffset(journals={name: JournalOffset(head) for name, head in heads.items()})
        behind = sum(head - positions[name].offset for name, head in heads.items())
        self._latest = latest.saved() | {LAG: behind}
        return start if positions == before else StreamOffset(journals=positions).saved()

    def partitions(self, start: dict[str, Any], end: dict[str, Any]) -> list[Task]:
        before = StreamOffset.load(start).journals
        index = self._index(self._table())
        steps: list[Step] = []
        replays = {}
        for name, last in StreamOffset.load(end).journals.items():
            first = before.get(name)
            if first is None or first.restarts != last.restarts:
                first = JournalOffset(last.first, last.first, restarts=last.restarts)
            if self._planned.get(name, ())[:2] == (first, last):
                steps += self._planned[name][2]
            elif first.offset < last.offset and self._may_replay(index, name, last):
                replays[JournalSpan(name, first.offset, last.offset)] = first
        index.prepare(list(replays))
        for span, first in replays.items():
            steps += self._planner(index, span.journal, first).plan(span.end)[0]
        return pack(self._options.broker, index.framing, steps, self._options.task_bytes)

    def _planner(self, index: BlockIndex, journal: str, start: JournalOffset) -> JournalPlanner:
        return JournalPlanner(index, journal, start, skip_gaps=self._options.skip_gaps)

    def _advance(
        self, index: BlockIndex, share: JournalSpan, start: JournalOffset, head: int
    ) -> JournalOffset:
        planner = self._planner(index, share.journal, start)
        size = share.end - share.begin
        while True:
            steps, end = planner.plan(min(head, start.offset + size))
            if end != start or start.offset + size >= head:
                break
            size *= 4  # A record is never split, however small the limit.
        if end == start:
            # A running stream waits for the rest of a record. One that ends here must not hide
            # it. Nor may it pass for a bad record, since it would come again once it is whole.
            is_hopeless = head - start.offset > MAX_FRAME_BYTES
            if (self._final_heads or is_hopeless) and self._options.bad_records == "stop":
                planner.check_finished(start.offset, head)
            self._stuck[share.journal] = share._replace(end=head)
        self._planned[share.journal] = (start, end, steps)
        return end

    def _may_replay(self, index: BlockIndex, journal: str, last: JournalOffset) -> bool:
        """For a batch that an earlier run of the query began."""
        if self._continues(index, journal, last, self._client.head(journal).offset):
            return True
        self._report_loss(journal, last, "was deleted and made again")
        return False

    def _resume(
        self, before: dict[str, JournalOffset], heads: dict[str, int], index: BlockIndex
    ) -> dict[str, JournalOffset]:
        for name in before.keys() - heads.keys():
            self._report_loss(name, before[name], "was deleted, or no longer matches the selector")
        positions = {}
        for name, head in heads.items():
            position = before.get(name) or first_position(self._client, name)
            if not self._continues(index, name, position, head):
                self._report_loss(name, position, "was deleted and made again")
                restarts = position.restarts + 1
                position = replace(first_position(self._client, name), restarts=restarts)
            positions[name] = position
        return positions

    def _continues(
        self, index: BlockIndex, journal: str, position: JournalOffset, head: int
    ) -> bool:
        """Whether this is still the journal that was read up to `position`."""
        if head < position.offset:
            return False
        if journal not in self._verified:
            if not self._planner(index, journal, position).has_same_history():
                return False
            self._verified.add(journal)
        return True

    def _report_loss(self, journal: str, position: JournalOffset, fate: str) -> None:
        loss = (
            f"the query has read offsets {position.first} to {position.offset} of {journal!r}, "
            f"but that journal {fate}."
        )
        if not self._options.skip_gaps:
            raise GapError(
                f"{loss} Restore it, start again with a new checkpoint (--rebuild in a "
                f"pipeline), or go on with what there is: {HOW_TO_SKIP}.",
                journal=journal,
                begin=position.first,
                end=position.offset,
                reason="lost",
            )
        log.warning("%s", loss)


def _shares(waiting: list[JournalSpan], limit: ReadLimit) -> list[JournalSpan]:
    """Each journal's part of one batch, in proportion to what waits in it."""
    total = sum(span.end - span.begin for span in waiting)
    budget = min(limit.max_bytes, total) if isinstance(limit, ReadMaxBytes) else total
    return [
        span._replace(end=span.begin + max(1, (span.end - span.begin) * budget // total))
        for span in waiting
    ]

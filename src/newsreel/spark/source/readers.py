"""The batch and streaming readers.

Neither has `pushFilters`: Spark reuses a filtered reader for later scans of the same DataFrame,
which then lose rows.
"""

import logging
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace
from pyspark.sql.datasource import DataSourceReader, DataSourceStreamReader, InputPartition
from pyspark.sql.types import StructType

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.counts import Lag
from newsreel.client.tables import Table, select_table
from newsreel.formats.undecoded import MAX_FRAME_BYTES
from newsreel.model.errors import GapError, TableChangedError
from newsreel.model.labels import TABLE
from newsreel.model.units import as_datetime
from newsreel.spark.changes import (
    UNKNOWN,
    among,
    describe,
    despite_changes,
    difference,
    is_remade,
    moved_names,
    records_of,
    stamps_of,
)
from newsreel.spark.errors import CheckpointError
from newsreel.spark.jvm import release
from newsreel.spark.jvm.admission import (
    ReadAllAvailable,
    ReadLimit,
    ReadMaxBytes,
    SupportsTriggerAvailableNow,
)
from newsreel.spark.jvm.frames import arrow_schema
from newsreel.spark.options import BEGINNING, SourceOptions
from newsreel.spark.source.batch_plan import plan_batch
from newsreel.spark.source.block_index import BlockIndex, JournalSpan
from newsreel.spark.source.bounds import edges_of, ends_of, starts_at
from newsreel.spark.source.columns import framing_for, new_field, source_columns
from newsreel.spark.source.journal_bytes import HOW_TO_SKIP, heads_of
from newsreel.spark.source.journal_plan import JournalPlanner, Plan
from newsreel.spark.source.lags import lag_of, reported
from newsreel.spark.source.offsets import JournalOffset, StreamOffset
from newsreel.spark.source.path_columns import has_postfixes
from newsreel.spark.source.seeks import mark_at
from newsreel.spark.source.tasks import Step, Task, pack, read_task
from newsreel.spark.source.whole_ends import make_whole
from newsreel.spark.workers.connections import brokers_at, client_for
from newsreel.spark.workers.driver import RunJob

log = logging.getLogger(__name__)


def load(options: SourceOptions) -> tuple[Table, StructType]:
    """The table as it is now, and the columns that the source gives for it."""
    table = select_table(client_for(options.broker), options.selector)
    # Spark sends this to every task, and one journal of each table says what is needed.
    alike = {(one.spec.label(TABLE), repr(one.spec.schema)): one for one in table.journals}
    loaded = Table(table.name, list(alike.values()), table.selector)
    return loaded, source_columns(table, options, _jobs(options))


def _jobs(options: SourceOptions) -> RunJob | None:
    driver = brokers_at(options.broker).driver
    return driver.run_job if driver and driver.is_near else None


class _Reader:
    """`loaded` is None if the user chose the columns. They are then those of the first look."""

    def __init__(self, options: SourceOptions, schema: StructType, loaded: Table | None) -> None:
        self._options = options
        self._schema = schema
        self._loaded = loaded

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

    def _table_and_heads(self) -> tuple[Table, dict[str, int]]:
        def look() -> tuple[Table, dict[str, int]]:
            return (table := self._table()), heads_of(self._client, table)

        return despite_changes(look)

    def _difference(self, table: Table) -> str:
        self._loaded = self._loaded or table
        return difference(self._loaded, table, self._schema.names)

    def _index(self, table: Table) -> BlockIndex:
        options = self._options
        return BlockIndex(
            options.broker,
            framing_for(table, options, self._schema),
            _jobs(options),
            journals=table.journals,
            probe=options.skip_gaps,
            postfixes=options.path_columns and has_postfixes(table),
        )


class BatchReader(_Reader, DataSourceReader):
    def partitions(self) -> list[Task]:
        table, heads = self._table_and_heads()
        if cause := self._difference(table):
            raise TableChangedError(
                f"{cause} since this DataFrame was made. Load the table again.",
                journal=table.journal_names[0],
            )
        edges = edges_of(self._client, table, self._options, heads)
        return plan_batch(self._index(table), table, self._options, edges, self._schema.names).tasks


class StreamReader(_Reader, DataSourceStreamReader, SupportsTriggerAvailableNow):
    """A batch delivers the rows that commit between its offsets, wherever they were written.

    No batch reaches across a cut, since Spark runs a batch's tasks in any order.
    """

    def __init__(self, options: SourceOptions, schema: StructType, loaded: Table | None) -> None:
        super().__init__(options, schema, loaded)
        self._gives_every_column = loaded is not None
        self._final_heads: dict[str, int] | None = None
        self._latest: dict[str, Any] | None = None
        self._verified: set[str] = set()
        self._planned: dict[str, tuple[JournalOffset, Plan]] = {}
        self._stuck: dict[str, JournalSpan] = {}

    def initialOffset(self) -> dict[str, Any]:  # noqa: N802
        # Spark asks again when it replays the first batch, so this cannot depend on the heads.
        return StreamOffset(spark=release.line()).saved()

    def getDefaultReadLimit(self) -> ReadLimit:  # noqa: N802
        limit = self._options.max_bytes_per_trigger
        return ReadAllAvailable() if limit is None else ReadMaxBytes(limit)

    def prepareForTriggerAvailableNow(self) -> None:  # noqa: N802
        self._final_heads = self._table_and_heads()[1]

    def reportLatestOffset(self) -> dict[str, Any] | None:  # noqa: N802
        return self._latest

    def latestOffset(self, start: dict[str, Any], limit: ReadLimit) -> dict[str, Any]:  # noqa: N802
        offset = StreamOffset.load(start)
        final = self._final_heads
        table, heads = (self._table(), final) if final else self._table_and_heads()
        self._check(table, offset)
        index = self._index(table)
        saved = {name: one.as_start() for name, one in offset.journals.items()}
        if saved:
            starts = self._resume(replace(offset, journals=saved), table, heads, index)
        else:
            starts = edges_of(self._client, table, self._options, heads, follow=True).starts
        ends = self._ends(starts, heads)
        positions, whole = self._next_batch(table, index, starts, ends, limit)
        is_beyond = any(positions[name].offset > head for name, head in heads.items())
        if is_beyond and stamps_of(self._table()) != stamps_of(table):
            return self.latestOffset(start, limit)
        if positions != starts:
            self._check_fields(table, index, starts, positions)
        heads = {name: max(end, positions[name].offset) for name, end in ends.items()}
        if final:
            self._final_heads = {name: max(final[name], head) for name, head in heads.items()}
        self._latest = self._report(table, positions, heads, has_read=positions != starts)
        if positions == saved:
            return start
        # What is left of a journal that was asked for whole is a record that has no end yet.
        is_partial = any(
            each.journal not in whole for each in self._waiting(table, positions, heads)[0]
        )
        for name, origin in starts.items():
            if origin != _implied_start(saved.get(name), positions[name]):
                positions[name] = replace(positions[name], origin=origin)
        tables = offset.tables | stamps_of(table)
        return StreamOffset(
            journals=positions, tables=tables, spark=release.line(), is_partial=is_partial
        ).saved()

    def partitions(self, start: dict[str, Any], end: dict[str, Any]) -> list[Task]:
        before = StreamOffset.load(start).journals
        table = self._table()
        self._check(table, StreamOffset.load(end))
        index = self._index(table)
        steps: list[Step] = []
        replays = {}
        for name, last in StreamOffset.load(end).journals.items():
            first = last.origin or _implied_start(before.get(name), last)
            last = replace(last, origin=None)
            known = self._planned.get(name)
            if known and (known[0], known[1].end) == (first, last):
                steps += known[1].steps
            elif first.offset < max(last.offset, last.ahead) and self._may_replay(
                index, name, last
            ):
                replays[JournalSpan(name, first.offset, last.offset)] = first, last
        index.prepare([span for span in replays if span.begin < span.end])
        for span, (first, last) in replays.items():
            planner = self._planner(index, span.journal, first)
            plan = planner.plan(last.offset)
            steps += (planner.ahead(plan, last.ahead, last.hidden) if last.ahead else plan).steps
        return pack(self._options.broker, index.framing, steps, self._options.task_bytes)

    def _report(
        self,
        table: Table,
        positions: dict[str, JournalOffset],
        heads: dict[str, int],
        *,
        has_read: bool,
    ) -> dict[str, Any]:
        spans = (JournalSpan(name, positions[name].offset, head) for name, head in heads.items())
        unread = [span for span in spans if span.begin < span.end]
        # If nothing could be read, what is left has no end yet, and so is no record.
        behind = Lag(sum(span.end - span.begin for span in unread))
        if unread and has_read:
            behind = lag_of(self._client, table, unread)
        at_heads = {name: JournalOffset(head) for name, head in heads.items()}
        return StreamOffset(journals=at_heads, spark=release.line()).saved() | reported(behind)

    def _next_batch(
        self,
        table: Table,
        index: BlockIndex,
        starts: dict[str, JournalOffset],
        heads: dict[str, int],
        limit: ReadLimit,
    ) -> tuple[dict[str, JournalOffset], set[str]]:
        """Where it ends, and the journals of which it asked for all that there is."""

        def plan_to(name: str, end: int) -> Plan:
            return self._planner(index, name, starts[name]).plan(end)

        while (unread := self._waiting(table, starts, heads))[0]:
            waiting, cuts = unread
            shares = _shares(waiting, limit)
            index.summarise_files(shares)
            shares = list(map(index.at_block, shares))
            index.prepare(shares)
            plans = {name: Plan([], start, []) for name, start in starts.items()}
            for share, (name, _, end) in zip(shares, waiting, strict=True):
                plans[name] = self._advance(index, share, starts[name], end, heads[name])
            if any(starts[name] != plan.end for name, plan in plans.items()):
                for name, late in make_whole(index, plans, plan_to, cuts).items():
                    plans[name] = self._planner(index, name, starts[name]).ahead(plans[name], *late)
                self._planned = {name: (starts[name], plan) for name, plan in plans.items()}
                whole = {share.journal for share in shares if share.end == heads[share.journal]}
                return {name: plan.end for name, plan in plans.items()}, whole
        return dict(starts), set()

    def _check(self, table: Table, offset: StreamOffset) -> None:
        """Refuse to go on from `offset` if the query's columns or its past do not fit `table`."""
        # An older Spark ignores the settings by which a newer one laid out its state.
        if release.is_older_than(offset.spark):
            raise CheckpointError(
                f"Spark {offset.spark} wrote this checkpoint, and Spark {release.line()} could "
                f"misread it. Run the query on Spark {offset.spark} or later, or start again with "
                "a new checkpoint (--rebuild in a pipeline)."
            )
        records = records_of(table)
        for name, record in records.items():
            stamp = offset.tables.get(name, UNKNOWN)
            if is_remade(record, stamp) or _has_left(offset, table):
                raise CheckpointError(
                    f"the table {name!r} was deleted and made again since the query read it, so "
                    "its rows cannot be added to those results. Start again with a new checkpoint "
                    "(--rebuild in a pipeline)."
                )
        cause = self._difference(table)
        added = [name for name in table.schema or () if name not in self._schema.names]
        if added and self._gives_every_column:
            cause = cause or f"{table.name!r} has gained the column {added[0]!r}"
        if cause:
            raise _outdated(table, cause)
        if self._options.reused_names == "read":
            return
        for name, record in records.items():
            if name in offset.tables or not set(record.partitions).isdisjoint(offset.journals):
                moved = moved_names(record, offset.tables.get(name, UNKNOWN)[1])
                if reused := among(among(moved, self._schema.names), record.schema or ()):
                    raise CheckpointError(
                        f"since the query's last batch, {describe(record, reused)}, so its results "
                        "would mix the two. Start again with a new checkpoint, or set the option "
                        "reusedNames to read."
                    )

    def _check_fields(
        self,
        table: Table,
        index: BlockIndex,
        starts: dict[str, JournalOffset],
        ends: dict[str, JournalOffset],
    ) -> None:
        """Only its records say that a table with no schema has gained a column."""
        if self._gives_every_column and not table.schema:
            spans = [JournalSpan(name, starts[name].offset, ends[name].offset) for name in ends]
            spans = [span for span in spans if span.begin < span.end]
            if field := new_field(spans, index.framing, self._options.broker, _jobs(self._options)):
                raise _outdated(table, f"{table.name!r} has gained the field {field!r}")

    def _waiting(
        self, table: Table, positions: dict[str, JournalOffset], heads: dict[str, int]
    ) -> tuple[list[JournalSpan], dict[str, int]]:
        """What is unread of each table, up to the first cut that has unread rows before it.

        With where that cut is in each of the table's journals.
        """

        def unread(names: list[str], ends: dict[str, int]) -> list[JournalSpan]:
            spans = (
                JournalSpan(name, positions[name].offset, min(heads[name], ends.get(name, 0)))
                for name in names
            )
            return [span for span in spans if span.begin < span.end and not self._is_stuck(span)]

        waiting: list[JournalSpan] = []
        cuts: dict[str, int] = {}
        for record in records_of(table).values():
            names = [name for name in record.partitions if name in heads]
            for cut in record.cuts:
                if spans := unread(names, cut.offsets):
                    waiting += spans
                    cuts |= {name: cut.offsets.get(name, 0) for name in names}
                    break
        return waiting + unread([name for name in heads if name not in cuts], heads), cuts

    def _ends(self, starts: dict[str, JournalOffset], heads: dict[str, int]) -> dict[str, int]:
        """How far the query may read now. A journal whose start has yet to come has nothing."""
        ends = ends_of(self._client, self._options, heads)
        return {
            name: start.offset if start.since else max(start.offset, ends[name])
            for name, start in starts.items()
        }

    def _is_stuck(self, span: JournalSpan) -> bool:
        known = self._stuck.get(span.journal)
        return known is not None and known.begin == span.begin and known.end >= span.end

    def _planner(self, index: BlockIndex, journal: str, start: JournalOffset) -> JournalPlanner:
        return JournalPlanner(index, journal, start, self._options.skip_gaps, self._schema.names)

    def _advance(
        self, index: BlockIndex, share: JournalSpan, start: JournalOffset, stop: int, head: int
    ) -> Plan:
        """By the `share`, or by one record if that ends before `stop`."""
        planner = self._planner(index, share.journal, start)
        size = share.end - share.begin
        while True:
            plan = planner.plan(min(stop, start.offset + size))
            if plan.end != start or start.offset + size >= stop:
                break
            size *= 4  # A record is never split, however small the limit.
        if plan.end == start:
            # A running stream waits for the rest of a record. One that ends here must not hide
            # it. Nor may it pass for a bad record, since it would come again once it is whole.
            is_hopeless = head - start.offset > MAX_FRAME_BYTES
            is_last = stop == head and (self._final_heads or is_hopeless)
            if is_last and self._options.bad_records == "stop":
                planner.check_finished(start.offset, head)
            self._stuck[share.journal] = share._replace(end=stop)
        return plan

    def _may_replay(self, index: BlockIndex, journal: str, last: JournalOffset) -> bool:
        """For a batch that an earlier run of the query began."""
        if self._continues(index, journal, last, self._client.head(journal).offset):
            return True
        self._report_loss(journal, last, "was deleted and made again")
        return False

    def _resume(
        self, offset: StreamOffset, table: Table, heads: dict[str, int], index: BlockIndex
    ) -> dict[str, JournalOffset]:
        since = min(position.since for position in offset.journals.values())
        # All of a new partition is unread, so whatever was pruned of it is a gap.
        grown = (record for name, record in records_of(table).items() if name in offset.tables)
        new = {name for record in grown for name in record.partitions if name in heads}
        before = dict.fromkeys(new, JournalOffset(0, since=since)) | offset.journals
        for name in before.keys() - heads.keys():
            self._report_loss(name, before[name], "was deleted, or no longer matches the selector")
        positions, journals = {}, {one.name: one for one in table.journals}

        def beginning(name: str) -> JournalOffset:
            found = starts_at(self._client, [journals[name]], BEGINNING)[name]
            return replace(found, since=since)

        for name, head in heads.items():
            position = before.get(name) or beginning(name)
            if not self._continues(index, name, position, head):
                self._report_loss(name, position, "was deleted and made again")
                position = replace(beginning(name), restarts=position.restarts + 1)
            positions[name] = position
        return self._once_due(table, positions, heads)

    def _once_due(
        self, table: Table, positions: dict[str, JournalOffset], heads: dict[str, int]
    ) -> dict[str, JournalOffset]:
        """Look again for the start in the journals that had no record of its time yet."""
        due = {name: one for name, one in positions.items() if one.since}
        if not any(one.offset < heads[name] for name, one in due.items()):
            return positions
        since = as_datetime(max(one.since for one in due.values()))
        found = starts_at(self._client, table.journals, since)
        for journal in (one for one in table.journals if one.name in due):
            old, new = due[journal.name], found[journal.name]
            is_pruned = old.offset < new.offset <= journal.first
            if is_pruned and mark_at(self._client, journal.name, offset=0).last_time >= old.since:
                new = replace(old, since=0)  # Its read meets the gap.
            due[journal.name] = replace(new, restarts=old.restarts)
        return positions | due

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


def _implied_start(before: JournalOffset | None, last: JournalOffset) -> JournalOffset:
    """Where a batch that ends at `last` begins, unless that has an origin."""
    if before is None or before.restarts != last.restarts:
        return JournalOffset(last.first, last.first, restarts=last.restarts)
    return before.as_start()


def _outdated(table: Table, cause: str) -> TableChangedError:
    return TableChangedError(
        f"{cause} since the stream was loaded, and Spark cannot change a stream's columns. "
        "Load the table again, and start the query with the same checkpoint.",
        journal=table.journal_names[0],
    )


def _has_left(offset: StreamOffset, table: Table) -> bool:
    """For an offset with no ids: a table is another one once it has none of its journals."""
    is_unnamed = bool(offset.journals) and not offset.tables
    return is_unnamed and offset.journals.keys().isdisjoint(table.journal_names)


def _shares(waiting: list[JournalSpan], limit: ReadLimit) -> list[JournalSpan]:
    """Each journal's part of one batch, in proportion to what waits in it."""
    total = sum(span.end - span.begin for span in waiting)
    budget = min(limit.max_bytes, total) if isinstance(limit, ReadMaxBytes) else total
    return [
        span._replace(end=span.begin + max(1, (span.end - span.begin) * budget // total))
        for span in waiting
    ]

"""Writing one batch of a query: its rows, judged by its expectations, and its dead letters.

All is counted in the tasks that write, so a count is of exactly the attempts that commit.
"""

import collections
import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterable
from typing import Any

import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, SparkSession, functions

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import table_named
from newsreel.formats.errors import RecordError
from newsreel.model.errors import TableChangedError
from newsreel.model.labels import TABLE
from newsreel.model.table import Stamp, table_changed
from newsreel.spark.changes import UNKNOWN, is_remade
from newsreel.spark.errors import CheckpointError
from newsreel.spark.jvm.streaming import MicroBatch, query_id
from newsreel.spark.options import SinkOptions
from newsreel.spark.pipeline import dead_letters
from newsreel.spark.pipeline.definition.tables import DROP, FAIL
from newsreel.spark.pipeline.running.snapshots import Snapshot
from newsreel.spark.pipeline.state.builds import Build
from newsreel.spark.schemas import spark_schema
from newsreel.spark.sink.commit_log import Batch, Written, roll_back
from newsreel.spark.sink.destination import (
    SHOWN_CHARACTERS,
    Attempt,
    Destination,
    refuse_row,
    row_text,
)
from newsreel.spark.sink.writers import run_tasks
from newsreel.spark.source.offsets import StreamOffset
from newsreel.tables.dead_letters import SCHEMA
from newsreel.tables.pipeline_status import Progress, Totals

HOW_TO_SET_ASIDE = "To set such records aside and go on, give the table `dead_letters: NAME`."


class ExpectationError(RecordError):
    """A row broke an expectation that says `fail`. Nothing of its batch was committed."""


@dataclasses.dataclass
class Tally:
    """`broken` has the number of rows that broke each expectation, by its name."""

    rows: int = 0
    dead_letters: int = 0
    broken: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def add(self, other: "Tally") -> None:
        self.rows += other.rows
        self.dead_letters += other.dead_letters
        self.broken += other.broken


@dataclasses.dataclass
class _Result:
    """A `refusal` is returned and not raised, because Spark would only try the task again."""

    written: list[Written] = dataclasses.field(default_factory=list)
    tally: Tally = dataclasses.field(default_factory=Tally)
    refusal: RecordError | TableChangedError | None = None


class QueryOutput:
    """The `foreachBatch` of a query. `tally` counts what it has committed."""

    def __init__(self, spark: SparkSession, client: BlockingJournalClient, build: Build) -> None:
        self.tally = Tally()
        self.snapshot: Snapshot | None = None
        self._spark = spark
        self._client = client
        self._build = build
        self._table = build.query.table
        self._unanswered: int | None = None

    def write(self, frame: DataFrame, number: int) -> None:
        self._build.save_checkpoint()
        query = query_id(frame)
        assert query is not None
        running = MicroBatch(self._spark, query)
        if self.snapshot is not None:
            self.snapshot.check(_offsets(running))
        self._check_table()
        task = self._task(frame, number)
        self._check_table()  # Now with the columns that the batch has added.
        stamps = dict(self._build.stamps)
        checks = (_holds(each.check) for each in self._table.expectations)
        results = run_tasks(frame.select("*", *checks), task.write_rows)
        for refusal in filter(None, (result.refusal for result in results)):
            roll_back(self._client, [each for result in results for each in result.written])
            raise refusal
        if task.letters is not None:
            streams = self._build.query.streams
            bad = dead_letters.bad_records(frame, running, streams)
            results += [] if bad is None else run_tasks(bad, task.write_letters)
        written = [each for result in results for each in result.written]
        progress = self._progress(running, stamps, results)
        # A commit that an outage left unanswered may have landed, and is not yet counted.
        is_ours, self._unanswered = self._unanswered == number, number
        if self._build.log.commit(written, Batch(query, number), progress) or is_ours:
            for result in results:
                self.tally.add(result.tally)
        self._unanswered = None

    def _progress(
        self, running: MicroBatch, stamps: dict[str, Stamp], results: list[_Result]
    ) -> Progress:
        """The table's status once this batch is committed."""
        before, tally = self._build.log.progress(), Tally()
        for result in results:
            tally.add(result.tally)
        broken = {each.name: tally.broken[each.name] for each in self._table.expectations}
        batch = Totals(
            1,
            running.rows_in(),
            tally.rows,
            running.rows_dropped(),
            bad=tally.dead_letters,
            broken=broken,
        )
        return Progress(
            self._build.sources,
            _offsets(running),
            time.time(),
            tables=stamps,
            totals=before.totals.plus(batch) if before else batch,
            watermark=running.watermark(),
        )

    def _check_table(self) -> None:
        """Refuse to write, unless the table is the build's and has the columns that it had."""
        name, stamps = self._table.name, self._build.stamps
        table = table_named(self._client, name)
        record = table.record if table else None
        if table is None or (record and is_remade(record, stamps.get(name, UNKNOWN))):
            raise CheckpointError(
                f"the table {name!r} was deleted while the pipeline ran. Run it again, to compute "
                "the table afresh."
            )
        if record is not None:
            version = stamps.get(name, UNKNOWN)[1]
            # The fence moves with all but new and wider columns. The next start judges the change.
            if record.fence > version:
                raise table_changed(table.journal_names[0])
            stamps[name] = (record.id, record.version)

    def _task(self, frame: DataFrame, number: int) -> "_Task":
        table, brokers, log = self._table, self._client.url, self._build.log
        letters = None
        if journal := self._build.dead_letter_journal():
            options = SinkOptions(brokers, f"name={journal}")
            letters = Destination.open(options, spark_schema(SCHEMA))
            letters = letters.in_batch(log, number)
        options = SinkOptions(brokers, f"{TABLE}={table.name}", table.name, table.key)
        destination = Destination.open(options, frame.schema)
        rules = [(each.name, each.otherwise) for each in table.expectations]
        return _Task(table.name, destination.in_batch(log, number), letters, rules)


@dataclasses.dataclass(frozen=True)
class _Task:
    """The last columns of its batches say whether each of the `rules` holds."""

    table: str
    destination: Destination
    letters: Destination | None
    rules: list[tuple[str, str]]

    def write_rows(self, batches: Iterable[Any]) -> _Result:
        tally = Tally()
        try:
            with contextlib.ExitStack() as stack:
                letters = stack.enter_context(Attempt(self.letters)) if self.letters else None
                on_unfit = functools.partial(self._set_aside, letters)
                rows = stack.enter_context(Attempt(self.destination, on_unfit))
                for batch in batches:
                    rows.add(self._judged(batch, tally))
                tally.rows, tally.dead_letters = rows.rows, letters.rows if letters else 0
                return _Result(rows.finish() + (letters.finish() if letters else []), tally)
        except (RecordError, TableChangedError) as refusal:
            return _Result(refusal=refusal)

    def write_letters(self, batches: Iterable[Any]) -> _Result:
        assert self.letters is not None
        written, count = self.letters.write(
            letters for batch in batches for letters in dead_letters.letters_of(self.table, batch)
        )
        return _Result(written, Tally(dead_letters=count))

    def _set_aside(self, letters: Attempt | None, row: Any, reason: str) -> None:
        if letters is None:
            refuse_row(row, reason, HOW_TO_SET_ASIDE)
        else:
            letters.add(dead_letters.letter_of_row(self.table, reason, row_text(row)))

    def _judged(self, batch: Any, tally: Tally) -> Any:
        width = batch.num_columns - len(self.rules)
        rows, kept = batch.select(range(width)), None
        for (name, otherwise), holds in zip(self.rules, batch.columns[width:], strict=True):
            if not holds.false_count:
                continue
            tally.broken[name] += holds.false_count
            if otherwise == FAIL:
                row = row_text(rows.slice(pc.index(holds, False).as_py(), 1))[:SHOWN_CHARACTERS]
                raise ExpectationError(
                    f"the row {row} breaks the expectation {name!r}, so its batch is not written. "
                    "To go on, change the check, or give it `otherwise: drop` or `warn`."
                )
            if otherwise == DROP:
                kept = holds if kept is None else pc.and_(kept, holds)
        return rows if kept is None else rows.filter(kept)


def _holds(check: str) -> Column:
    """Null does not meet an expectation."""
    return functions.coalesce(functions.expr(check), functions.lit(False))


def _offsets(running: MicroBatch) -> dict[str, int]:
    """Where the batch that is under way ends in each journal."""
    offsets: dict[str, int] = {}
    for end in running.end_offsets():
        for name, position in StreamOffset.load(end).journals.items():
            offsets[name] = min(position.offset, offsets.get(name, position.offset))
    return offsets

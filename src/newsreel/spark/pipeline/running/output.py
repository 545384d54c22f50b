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

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import table_named
from newsreel.formats.errors import RecordError
from newsreel.model.errors import TableChangedError
from newsreel.model.labels import TABLE
from newsreel.model.table import Stamp, table_changed
from newsreel.spark.changes import UNKNOWN, is_remade
from newsreel.spark.errors import CheckpointError, SparkError
from newsreel.spark.jvm.gated_batch import GatedBatch
from newsreel.spark.jvm.gates import AHEAD, LATE, Gated
from newsreel.spark.jvm.streaming import MicroBatch, query_id
from newsreel.spark.options import SinkOptions
from newsreel.spark.pipeline import dead_letters
from newsreel.spark.pipeline.definition.tables import DROP, FAIL
from newsreel.spark.pipeline.planning.steps import holds
from newsreel.spark.pipeline.running.backlog import Backlog, later_of
from newsreel.spark.pipeline.running.snapshots import Snapshot, heads_of
from newsreel.spark.pipeline.running.untimely import Reasons, once_each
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
    """Of the `dead_letters`, some were `late` and some too far in the `future`.

    `broken` has the number of rows that broke each expectation, by its name.
    """

    rows_in: int = 0
    rows: int = 0
    dead_letters: int = 0
    late: int = 0
    future: int = 0
    broken: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def add(self, other: "Tally") -> None:
        self.rows_in += other.rows_in
        self.rows += other.rows
        self.dead_letters += other.dead_letters
        self.late += other.late
        self.future += other.future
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
        self._backlog = Backlog()

    def write(self, gated: Gated | None, frame: DataFrame, number: int) -> None:
        self._build.save_checkpoint()
        query = query_id(frame)
        assert query is not None
        running = MicroBatch(self._spark, query)
        if self.snapshot is not None:
            self.snapshot.check(_offsets(running))
        gates = GatedBatch(self._spark, query, gated) if gated else None
        self._check_table()
        task = self._task(frame, number)
        self._check_table()  # Now with the columns that the batch has added.
        stamps = dict(self._build.stamps)
        checks = map(holds, self._table.expectations)
        results = run_tasks(frame.select("*", *checks), task.write_rows)
        refusals = [result.refusal for result in results]
        for refusal in filter(None, [*refusals, _unrecorded_drops(gates)]):
            roll_back(self._client, [each for result in results for each in result.written])
            raise refusal
        if self._table.dead_letters:
            streams = self._build.query.streams
            bad = dead_letters.bad_records(frame, running, streams)
            results += [] if bad is None else run_tasks(bad, task.write_letters)
        if gates is not None:
            results += self._set_aside(gates, frame.sparkSession, number)
        written = [each for result in results for each in result.written]
        tally = Tally(rows_in=running.rows_in())
        for result in results:
            tally.add(result.tally)
        progress = self._progress(running, gates, stamps, tally)
        # A commit that an outage left unanswered may have landed, and is not yet counted.
        is_ours, self._unanswered = self._unanswered == number, number
        if self._build.log.commit(written, Batch(query, number), progress) or is_ours:
            self.tally.add(tally)
        self._unanswered = None
        if gates is not None:
            is_partial = any(StreamOffset.load(end).is_partial for end in running.end_offsets())
            gates.advance(
                self._backlog.released(
                    progress.latest, progress.offsets, is_partial=is_partial, heads=self._heads
                )
            )

    def _set_aside(self, gates: GatedBatch, spark: SparkSession, number: int) -> list[_Result]:
        with gates.uncounted():
            if not (found := gates.set_aside(spark)):
                return []
            reasons = Reasons(self._table.name, gates.watermark)
            task = functools.partial(_write_untimely, self._letters(number), reasons)
            return run_tasks(once_each(found), task)

    def _heads(self) -> dict[str, int]:
        return heads_of(self._client, self._build.sources.values())

    def _progress(
        self,
        running: MicroBatch,
        gates: GatedBatch | None,
        stamps: dict[str, Stamp],
        tally: Tally,
    ) -> Progress:
        """The table's status once this batch is committed."""
        before = self._build.log.progress()
        broken = {each.name: tally.broken[each.name] for each in self._table.expectations}
        bad = tally.dead_letters - tally.late - tally.future
        batch = Totals(1, tally.rows_in, tally.rows, tally.late, tally.future, bad, broken)
        return Progress(
            self._build.sources,
            _offsets(running),
            time.time(),
            tables=stamps,
            totals=before.totals.plus(batch) if before else batch,
            watermark=running.watermark(),
            latest=later_of(before.latest if before else {}, gates.latest_times() if gates else {}),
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
            # The fence moves with any change that outdates rows. The next start judges it.
            if record.fence > version:
                raise table_changed(table.journal_names[0])
            stamps[name] = (record.id, record.version)

    def _task(self, frame: DataFrame, number: int) -> "_Task":
        table, brokers, log = self._table, self._client.url, self._build.log
        letters = self._letters(number) if table.dead_letters or table.drops else None
        options = SinkOptions(brokers, f"{TABLE}={table.name}", table.name, table.key)
        destination = Destination.open(options, frame.schema)
        rules = [(each.name, each.otherwise) for each in table.expectations]
        destination = destination.in_batch(log, number)
        return _Task(table.name, destination, letters, rules, bool(table.dead_letters))

    def _letters(self, number: int) -> Destination:
        options = SinkOptions(self._client.url, f"name={self._build.dead_letter_journal()}")
        return Destination.open(options, spark_schema(SCHEMA)).in_batch(self._build.log, number)


@dataclasses.dataclass(frozen=True)
class _Task:
    """The last columns of its batches say whether each of the `rules` holds."""

    table: str
    destination: Destination
    letters: Destination | None
    rules: list[tuple[str, str]]
    sets_unfit_aside: bool

    def write_rows(self, batches: Iterable[Any]) -> _Result:
        tally = Tally()
        try:
            with contextlib.ExitStack() as stack:
                letters = stack.enter_context(Attempt(self.letters)) if self.letters else None
                on_unfit = functools.partial(self._set_aside, letters)
                rows = stack.enter_context(Attempt(self.destination, on_unfit))
                for batch in batches:
                    rows.add(self._judged(batch, tally, letters))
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
        if not self.sets_unfit_aside:
            refuse_row(row, reason, HOW_TO_SET_ASIDE)
        self._keep(letters, row, [reason.rstrip(".")])

    def _keep(self, letters: Attempt | None, rows: Any, reasons: Iterable[str]) -> None:
        assert letters is not None
        for batch in dead_letters.letters_of_rows(self.table, rows, reasons):
            letters.add(batch)

    def _judged(self, batch: Any, tally: Tally, letters: Attempt | None) -> Any:
        width = batch.num_columns - len(self.rules)
        rows, dropping = batch.select(range(width)), {}
        for (name, otherwise), is_met in zip(self.rules, batch.columns[width:], strict=True):
            if not is_met.false_count:
                continue
            tally.broken[name] += is_met.false_count
            if otherwise == FAIL:
                row = row_text(rows.slice(pc.index(is_met, False).as_py(), 1))[:SHOWN_CHARACTERS]
                raise ExpectationError(
                    f"the row {row} breaks the expectation {name!r}, so its batch is not written. "
                    "To go on, change the check, or give it `otherwise: drop` or `warn`."
                )
            if otherwise == DROP:
                dropping[name] = is_met
        if not dropping:
            return rows
        kept = functools.reduce(pc.and_, dropping.values())
        dropped = pc.invert(kept)
        verdicts = pa.record_batch(dropping).filter(dropped).to_pylist()
        broken = ([name for name, is_met in each.items() if not is_met] for each in verdicts)
        self._keep(letters, rows.filter(dropped), map(dead_letters.breaking, broken))
        return rows.filter(kept)


def _write_untimely(letters: Destination, reasons: Reasons, batches: Iterable[Any]) -> _Result:
    causes, broken = collections.Counter[str](), collections.Counter[str]()
    written, count = letters.write(
        each for batch in batches for each in reasons.letters(batch, causes, broken)
    )
    tally = Tally(dead_letters=count, late=causes[LATE], future=causes[AHEAD], broken=broken)
    return _Result(written, tally)


def _unrecorded_drops(gates: GatedBatch | None) -> SparkError | None:
    """The check refuses each kind of query that is known to get here."""
    if gates is None or not gates.dropped_by_spark():
        return None
    return SparkError(
        "a step of the query gives rows behind the watermark, which a later one drops with no "
        "record of them, so the batch is not written. Make each of those steps a table of its own."
    )


def _offsets(running: MicroBatch) -> dict[str, int]:
    """Where the batch that is under way ends in each journal."""
    offsets: dict[str, int] = {}
    for end in running.end_offsets():
        for name, position in StreamOffset.load(end).journals.items():
            offsets[name] = min(position.offset, offsets.get(name, position.offset))
    return offsets

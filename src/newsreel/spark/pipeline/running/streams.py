"""One query of a pipeline as a running Spark stream."""

import contextlib
import dataclasses
import functools
import re
import time
from collections.abc import Iterator

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.streaming.query import StreamingQuery

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import select_table
from newsreel.formats.errors import BadRecordError
from newsreel.model.errors import NewsreelError, TableChangedError
from newsreel.spark.changes import ATTEMPTS, despite_changes
from newsreel.spark.data_source import FORMAT
from newsreel.spark.errors import SparkError
from newsreel.spark.jvm import streaming
from newsreel.spark.jvm.checkpoint import read_watermark
from newsreel.spark.jvm.driver import is_local
from newsreel.spark.jvm.errors import SLOW_START
from newsreel.spark.options import SourceOptions
from newsreel.spark.pipeline import dead_letters
from newsreel.spark.pipeline.definition.tables import blamed_on
from newsreel.spark.pipeline.planning.plan import PipelinePlan, digest
from newsreel.spark.pipeline.planning.steps import compose, gated
from newsreel.spark.pipeline.planning.streamable import aggregate_key, output_mode
from newsreel.spark.pipeline.running.output import HOW_TO_SET_ASIDE, QueryOutput
from newsreel.spark.pipeline.running.snapshots import Snapshot
from newsreel.spark.pipeline.running.untimely import spelled
from newsreel.spark.pipeline.state import webhdfs
from newsreel.spark.pipeline.state.builds import Build
from newsreel.spark.schemas import GATE_TIME_COLUMN, JOURNAL_COLUMN, OFFSET_COLUMN
from newsreel.spark.source.journal_bytes import report_gaps
from newsreel.spark.sql.frames import batch_frame
from newsreel.spark.workers.driver import addresses

# The tasks that read a whole table hold signed URLs from the stream's start, which expire.
RENEW_SECONDS = 20 * 60.0
# A batch that fails is done again from its start, so a backlog is taken in parts.
DEFAULT_BATCH_BYTES = 4 << 30
# Each keeps state and runs a task in every batch. Spark's own 200 make a small batch slow.
CLUSTER_PARTITIONS = 16
_START_ATTEMPTS = 5
_STATE_SCHEMA = re.compile(r"STATE_STORE_\w*SCHEMA|\[STATE_STORE_(KEY|VALUE)_")
_PARTITIONS = "spark.sql.shuffle.partitions"


class QueryStream:
    def __init__(
        self, spark: SparkSession, client: BlockingJournalClient, plan: PipelinePlan, build: Build
    ) -> None:
        self.query = build.query
        self._spark = spark
        self._client = client
        self._plan = plan
        self._build = build
        self._place = self.query.table.node
        self._output = QueryOutput(spark, client, build)
        self.tally = self._output.tally
        self._sharing = contextlib.ExitStack()
        self._running: StreamingQuery | None = None
        self._started_at = 0.0
        self._follows = False
        self._slow_starts = 0
        self._changes = 0

    def catch_up(self) -> Iterator[None]:
        """Handle all the input that there is now, yielding a few times a second meanwhile."""
        first = Snapshot(self._client, self._plan, self.query)
        waiting = digest(list(first.heads.items()))
        last = self._build.log.progress() if self.query.has_watermark else None
        # Release 0.1.0 kept no latest times, and let any time move a watermark.
        if last and not last.latest:
            with self._reporting_errors():
                self._check_watermark()
        if self._build.is_caught_up(waiting):
            return
        yield
        self._start(follow=False)
        started_at = self._started_at
        while not self._wait(0.25):
            # Each restart takes in more input, which could go on for ever.
            progress = self._build.log.progress() if self._started_at != started_at else None
            if progress and first.is_reached_by(progress.offsets) and self._has_more_than(first):
                break
            if self._needs_renewal():
                self.stop()
                self._start(follow=False)
            yield
        self.stop()
        self._build.record_caught_up(waiting)

    def follow(self) -> None:
        """Start the stream, or see that it still runs on current tables. Call this often."""
        if self._running:
            self._wait(0.001)
            if self._needs_renewal():
                self.stop()
        if not self._running:
            self._start(follow=True)

    def stop(self) -> None:
        with self._sharing:
            if not self._running:
                return
            self._running.stop()
        self._forgive_restarts()
        has_failed = streaming.has_failed(self._running)
        self._running = None
        if not has_failed:
            self._build.save_checkpoint()  # Or the next run would do the last batch again.
        if self.query.table.skip_gaps:
            for name in (*self.query.streams, *self.query.statics):
                report_gaps(self._client, self._plan.selectors[name])

    def _has_more_than(self, earlier: Snapshot) -> bool:
        return self._output.snapshot is not None and self._output.snapshot.heads != earlier.heads

    def _needs_renewal(self) -> bool:
        """Not before Spark has reported a trigger, or a long batch would never get to its end."""
        assert self._running is not None
        if not self.query.statics or time.monotonic() - self._started_at <= RENEW_SECONDS:
            return False
        return streaming.has_reported(self._running)

    def _start(self, *, follow: bool) -> None:
        self._started_at = time.monotonic()
        self._output.snapshot = Snapshot(self._client, self._plan, self.query)
        self._follows = follow
        with self._reporting_errors():
            self._build.record_error(None)
            self._check_watermark()
            frame, gates = despite_changes(self._compose), None
            if self.query.has_watermark:
                gates = gated(frame, self.query.table)
                frame = gates.frame
            writer = (
                frame.writeStream.queryName(self.query.name)
                .outputMode(output_mode(self.query.shape.latest_per))
                .option("checkpointLocation", self._checkpoint_url())
                .foreachBatch(functools.partial(self._output.write, gates))
            )
            self._running = (writer if follow else writer.trigger(availableNow=True)).start()

    def _check_watermark(self) -> None:
        watermark = read_watermark(self._build.checkpoint()) if self.query.has_watermark else 0
        if watermark > time.time() + self.query.table.max_ahead:
            raise self._build.refusal(
                f"the watermark of {self.query.name!r} is at {spelled(round(watermark) * 10**6)}, "
                "far ahead of the clock, so every new row would be late. If its times are rightly "
                "in the future, raise its `max_ahead`"
            )

    def _compose(self) -> DataFrame:
        """The query over its tables as they are now, which may not be as they were planned."""
        query, build = self.query, self._build
        build.check_tables(self._spark)
        frame = compose(self._spark, query.table, self._plan.selectors, self._load)
        if build.have_tables_changed():
            raise TableChangedError("its tables keep changing. Try again.", journal="")
        is_as_planned = query.shape.latest_per is None or frame.columns == [*query.shape.schema]
        if not is_as_planned and aggregate_key(frame, final=False) != query.shape.latest_per:
            raise build.refusal(
                f"the input of {query.name!r} has other columns now, and so its query groups by "
                "others. Name the columns in the query"
            )
        return frame

    def _checkpoint_url(self) -> str:
        folder, context = self._build.checkpoint(), self._spark.sparkContext
        if is_local(str(context.master)):
            return f"file:{folder}"
        if self._spark.conf.get(_PARTITIONS, None) is None:
            self._spark.conf.set(_PARTITIONS, max(CLUSTER_PARTITIONS, context.defaultParallelism))
        if self._build.has_named_folder:
            return f"file:{folder}"
        webhdfs.admit(context)
        return self._sharing.enter_context(webhdfs.shared(folder, *addresses(context)))

    def _load(self, name: str) -> DataFrame:
        table, wanted = select_table(self._client, self._plan.selectors[name]), self.query.table
        options = SourceOptions(
            self._client.url,
            table.selector,
            skip_gaps=wanted.skip_gaps,
            record_columns=wanted.record_columns,
        )
        if name not in self.query.streams:
            return batch_frame(self._spark, table, options)
        options = dataclasses.replace(
            options, bad_records="keep" if wanted.dead_letters else "stop"
        )
        gate_time = [GATE_TIME_COLUMN] if self.query.has_watermark else []
        stream = self._spark.readStream.load(
            format=FORMAT,
            broker=self._client.url,
            selector=table.selector,
            start=wanted.start,
            recordColumns=",".join([*wanted.record_columns, *gate_time]),
            skipGaps=wanted.skip_gaps,
            badRecords=options.bad_records,
            withOffsets=self.query.has_watermark,
            reusedNames="read",  # The build has seen to those that the query uses.
            maxBytesPerTrigger=wanted.max_bytes_per_trigger or DEFAULT_BATCH_BYTES,
        )
        # The gates find what is dropped here again in the plan.
        if wanted.dead_letters:
            stream = dead_letters.good_rows(stream, name)
        return stream.drop(JOURNAL_COLUMN, OFFSET_COLUMN, *gate_time) if gate_time else stream

    def _wait(self, seconds: float) -> bool:
        """Whether the stream has ended. Raises what ended it, if that was an error."""
        assert self._running is not None
        try:
            with self._reporting_errors():
                ended = streaming.await_termination(self._running, seconds)
        except TableChangedError:
            self._changes += 1
            if self._changes >= ATTEMPTS:
                raise
        except SparkError as error:
            self._slow_starts += 1
            if SLOW_START not in str(error) or self._slow_starts >= _START_ATTEMPTS:
                raise
        else:
            self._forgive_restarts()
            return ended
        self.stop()
        self._start(follow=self._follows)
        return False

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            with blamed_on(self._place):
                yield
        except NewsreelError as error:
            if isinstance(error, BadRecordError):
                error.args = (self._with_our_remedy(str(error)),)
            elif _STATE_SCHEMA.search(str(error)):
                cause = (
                    "the state in the checkpoint has other columns or types than the query needs "
                    "now. Change the query so that it gives those that it did"
                )
                error.args = self._place.error(str(self._build.refusal(cause))).args
            with contextlib.suppress(NewsreelError):
                self._build.record_error(str(error))
            raise

    def _with_our_remedy(self, bad_record: str) -> str:
        cause = bad_record.rpartition(". ")[0]
        for name in self.query.statics:
            journals = self._client.journals(self._plan.selectors[name])
            if any(f" of {journal.name!r}" in cause for journal in journals):
                return (
                    f"{cause}. Only a table in `from` can have its records set aside. Read a copy "
                    f"of {name!r} that has `dead_letters: NAME`."
                )
        return f"{cause}. {HOW_TO_SET_ASIDE}"

    def _forgive_restarts(self) -> None:
        """Only those with no batch between them count towards giving up."""
        assert self._running is not None
        if streaming.has_reported(self._running):
            self._slow_starts = self._changes = 0

"""Bringing a pipeline's tables up to date, and keeping them so."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from pyspark.sql import SparkSession

from newsreel.client.blocking import BlockingJournalClient
from newsreel.model.errors import ConflictError, InvalidInputError, suggestion
from newsreel.spark.pipeline.definition.tables import (
    Expectation,
    FilesTable,
    Pipeline,
    QueryTable,
    blamed_on,
)
from newsreel.spark.pipeline.planning.plan import Shape, make_plan
from newsreel.spark.pipeline.running.heartbeat import heartbeat
from newsreel.spark.pipeline.running.outages import MAX_OUTAGE_SECONDS, ride_out
from newsreel.spark.pipeline.running.status_log import StatusLog
from newsreel.spark.pipeline.running.streams import QueryStream
from newsreel.spark.pipeline.state.builds import Build
from newsreel.spark.pipeline.state.file_options import check_options, record_options
from newsreel.spark.pipeline.state.lost_input import check_inputs, describe_loss, unread_gaps
from newsreel.spark.pipeline.state.meaning import Meaning

Show: TypeAlias = Callable[[str], None]

_POLL_SECONDS = 0.25

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Counts:
    """Of the `dead_letters`, some were `late` and some too far in the `future`.

    `broken` has the rows that broke each expectation.
    """

    table: str
    rows_in: int
    rows_out: int
    dead_letters: int = 0
    late: int = 0
    future: int = 0
    broken: Sequence[tuple[Expectation, int]] = ()


def check_computed(pipeline: Pipeline, rebuild: Collection[str], keep: Collection[str]) -> None:
    """Refuse to rebuild any but a computed table, or to keep any but that or one of files."""
    files = [name for name, table in pipeline.tables.items() if isinstance(table, FilesTable)]
    computed = [name for name, table in pipeline.tables.items() if isinstance(table, QueryTable)]
    for name in {*rebuild, *set(keep).difference(files)} - set(computed):
        raise InvalidInputError(
            f"{name!r} is not a table that this pipeline computes with sql or python."
            + suggestion(name, computed)
        )


class PipelineRun:
    """Making one checks the pipeline and writes nothing.

    `files` comes from `check_files`. A pipeline that has nothing else needs no `spark`.
    `losses` has the tables whose rebuild would lose rows, each with the causes. Ask the user
    about those before `execute`.
    """

    def __init__(
        self,
        spark: SparkSession | None,
        client: BlockingJournalClient,
        pipeline: Pipeline,
        files: dict[str, Shape],
        *,
        rebuild: Collection[str] = (),
        keep: Collection[str] = (),
    ) -> None:
        self.plan = plan = make_plan(spark, client, pipeline, files)
        self._spark = spark
        self._client = client
        self._rebuild = rebuild
        self._keep = keep
        self._builds = [Build(client, plan, query, pipeline.checkpoints) for query in plan.queries]
        self._streams = [QueryStream(spark, client, plan, each) for each in self._builds if spark]
        self._meanings = {
            each.query.name: Meaning(spark, client, plan, each) for each in self._builds if spark
        }
        self._ingested: list[Counts] = []
        self.replaced: list[str] = []
        self.losses = self._losses(self._tables_to_start())

    def counts(self) -> list[Counts]:
        return self._ingested + list(map(_counts, self._streams))

    def execute(
        self,
        show: Show = lambda _: None,
        follow_until: threading.Event | None = None,
        max_outage: float = MAX_OUTAGE_SECONDS,
        write_log: Show = lambda _: None,
    ) -> None:
        """Handle all input so far; then, if given an event, new input until that is set.

        It waits out an outage of the brokers for up to `max_outage` seconds. `show` is told what
        is under way, and `write_log` gets the lines of a run that follows.
        """
        stop = follow_until or threading.Event()
        status = StatusLog(self._client, write_log)

        def do(step: Callable[..., object], *arguments: object) -> None:
            """Each step is safe to repeat, as it is after a crash."""

            def afresh() -> None:
                for stream in self._streams:
                    stream.stop()
                step(*arguments)

            tallies = [stream.tally for stream in self._streams]
            ride_out(afresh, stop, max_outage, lambda: [each.rows_in for each in tallies])

        with contextlib.ExitStack() as stack:
            for build in self._builds:
                do(lambda each: stack.enter_context(each.exclusive()), build)
            logs = [build.log.journal for build in self._builds]
            stack.enter_context(heartbeat(self._client, logs))
            stack.callback(status.update, at_once=True)
            for stream in self._streams:
                stack.callback(stream.stop)
            # Another run may have come and gone before this one had the locks.
            fresh: set[str] = set()
            do(lambda: fresh.update(self._recheck()))
            for table in self.plan.files:
                do(self._ingest, table, show)
            do(self._prepare, fresh)
            if follow_until is not None:
                do(status.watch, {each.name: each.table.letters for each in self.plan.queries})
                status.say("Catching up with the input so far")
            for stream in self._streams:
                do(_catch_up, stream, show, stop, status)
            if follow_until is not None:
                do(self._follow, show, stop, status)

    def _tables_to_start(self) -> set[str]:
        """The tables that start afresh, which includes all that read one of them."""
        for table in self.plan.files:
            if table.name not in self._keep:
                with blamed_on(table.at("options")):
                    check_options(self._client, table)
        fresh: set[str] = set()
        for build in self._builds:
            query = build.query
            rebuild = query.name in self._rebuild or bool(fresh & {*query.streams, *query.statics})
            with blamed_on(query.table.node):
                if build.needs_start(rebuild=rebuild):
                    fresh.add(query.name)
                    if build.has_dead_letters():
                        fresh.add(query.table.letters)
                    continue
                assert self._spark is not None
                keep = query.name in self._keep
                build.check_tables(self._spark, keep=keep)
                self._meanings[query.name].check(keep=keep)
                if not query.table.skip_gaps:
                    check_inputs(self._client, query.name, build.sources, build.log.progress())
        starting = (build for build in self._builds if build.query.name in fresh)
        self.replaced = [build.query.name for build in starting if build.has_results()]
        return fresh

    def _losses(self, fresh: Collection[str]) -> dict[str, list[str]]:
        lost: dict[str, list[str]] = {}
        for build in (each for each in self._builds if each.query.name in fresh):
            query = build.query
            # An input that is rebuilt too has new journals, which lack only what it loses.
            above = (why for name in (*query.streams, *query.statics) for why in lost.get(name, ()))
            lost[query.name] = list(dict.fromkeys([*build.lost_inputs(but=fresh), *above]))
            if (letters := query.table.letters) in fresh:
                lost[letters] = [*lost.get(letters, ()), *lost[query.name]]
        return {name: lost[name] for name in self.replaced if lost[name]}

    def _recheck(self) -> set[str]:
        fresh = self._tables_to_start()
        for name, causes in self._losses(fresh).items():
            if not {*causes} <= {*self.losses.get(name, ())}:
                raise ConflictError(
                    f"the input of {name!r} changed after the check.{describe_loss(causes)} "
                    "Nothing was changed. Run it again."
                )
        for query in (each for each in self.plan.queries if each.name not in fresh):
            with blamed_on(query.table.node):
                self._meanings[query.name].check_replay()
        return fresh

    def _prepare(self, fresh: Collection[str]) -> None:
        # Readers first: if this is cut short, none goes on from a table that was replaced.
        for build in reversed(self._builds):
            with blamed_on(build.query.table.node):
                if build.query.name in fresh:
                    build.start()
                    continue
                if build.query.name in self._keep:
                    build.keep_rows()
                build.record_definition()
        for build in self._builds:
            with blamed_on(build.query.table.node):
                self._meanings[build.query.name].record()
                if build.query.name in fresh:
                    build.record_inputs()
                elif build.query.table.skip_gaps:
                    for gap in unread_gaps(self._client, build.sources, build.log.progress()):
                        log.warning("%r skips a gap: %s", build.query.name, gap)

    def _ingest(self, table: FilesTable, show: Show) -> None:
        def show_step(step: str, done: int, total: int) -> None:
            show(f"{table.name}: {step}" + (f" {done / total:.0%}" if total else ""))

        with blamed_on(table.at("files")):
            report = table.ingest(self._client, progress=show_step)
            record_options(self._client, table)
        warnings = [f"{file.name}: {text}" for file in report.files for text in file.warnings]
        for warning in (*report.warnings, *warnings):
            log.warning("%s", warning)
        rows_in = report.added + report.set_aside
        self._ingested.append(Counts(table.name, rows_in, report.added, report.set_aside))

    def _follow(self, show: Show, stop: threading.Event, status: StatusLog) -> None:
        if not stop.is_set():
            status.update(at_once=True)
            names = ", ".join(stream.query.name for stream in self._streams)
            status.say(f"Following until Ctrl-C: {names or 'no table has a query'}")
        while not stop.is_set():
            for stream in self._streams:
                stream.follow()
            written = sum(stream.tally.rows for stream in self._streams)
            show(f"Following until Ctrl-C: {written:,} rows written")
            status.update()
            time.sleep(_POLL_SECONDS)


def _counts(stream: QueryStream) -> Counts:
    query, tally = stream.query, stream.tally
    broken = [(each, tally.broken[each.name]) for each in query.table.expectations]
    set_aside = (tally.dead_letters, tally.late, tally.future)
    return Counts(query.name, tally.rows_in, tally.rows, *set_aside, broken)


def _catch_up(stream: QueryStream, show: Show, stop: threading.Event, status: StatusLog) -> None:
    for _ in stream.catch_up():
        if stop.is_set():
            return
        status.update()
        so_far = f": {rows:,} rows read" if (rows := stream.tally.rows_in) else ""
        show(f"Computing {stream.query.name}{so_far}")

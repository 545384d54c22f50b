"""One ingest from start to end: read every file, check every row, and only then append."""

import os
from collections.abc import Sequence
from typing import IO

import msgspec

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import Table, table_named
from newsreel.formats.framing import content_type_of
from newsreel.ingest.load.delivery import Delivery, count_missing, was_ingested_into
from newsreel.ingest.load.entries import Finished, Load
from newsreel.ingest.load.following import (
    is_outdated,
    sources_today,
)
from newsreel.ingest.load.headers import earlier_headers
from newsreel.ingest.load.history import History
from newsreel.ingest.load.intake import Intake
from newsreel.ingest.load.kinship import Kin, Prefix
from newsreel.ingest.load.ledger import Ledger
from newsreel.ingest.load.new_rows import Start, begun_by, find_start, new_load
from newsreel.ingest.load.overlap import Comparison, Overlap
from newsreel.ingest.load.target import Target
from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.content import scratch_file
from newsreel.ingest.read.scan import ScannedFile
from newsreel.ingest.report import IngestReport, Progress
from newsreel.ingest.types.columns import Column
from newsreel.ingest.types.plan import FilePlan, check_rows, make_plans
from newsreel.model.errors import ConflictError, InvalidInputError
from newsreel.tables import dead_letters
from newsreel.tables.making import ensure_table, table_specs
from newsreel.tables.names import check_table_name


def check_destination(table: str, partitions: int | None, options: IngestOptions) -> None:
    """Refuse a wrong name, count or framing before reading what may be gigabytes."""
    table_specs(table, None, 1 if partitions is None else partitions)
    if options.framing is not None:
        content_type_of(options.framing)
    if options.dead_letters is not None:
        check_table_name(options.dead_letters)
        if options.dead_letters.lower() == table.lower():
            raise InvalidInputError(f"--dead-letters names {table!r} itself. Name another table.")


def run_ingest(
    client: BlockingJournalClient,
    files: Sequence[str | os.PathLike[str]],
    table: str,
    options: IngestOptions,
    *,
    key: str | None = None,
    partitions: int | None = None,
    progress: Progress | None = None,
    dry_run: bool = False,
    home: str = "",
) -> IngestReport:
    """`newsreel.ingest.ingest`, for callers that have checked their options already.

    Files below the folder `home` are known by their paths from there, wherever it is.
    """
    check_destination(table, partitions, options)
    if not files:
        raise InvalidInputError("there is nothing to ingest. Name a file, a folder or '-'.")
    progress = progress or (lambda step, done, total: None)
    report = IngestReport(table, bad_rows_table=options.dead_letters, dry_run=dry_run)
    target = Target(client, options, key, partitions, report)
    run = _Run(client, target, options, report, progress, home)
    with scratch_file() as scratch:
        run.prepare(files, scratch)
        if not dry_run:
            run.append()
    run.note_losses()
    return report


class _Run:
    def __init__(
        self,
        client: BlockingJournalClient,
        target: Target,
        options: IngestOptions,
        report: IngestReport,
        progress: Progress,
        home: str,
    ) -> None:
        self._client = client
        self._target = target
        self._name = report.table
        self._options = options
        self._progress = progress
        self._ledger = Ledger(client, self._name, options.allow_changed, home)
        # The loads that hold the rows of this run's files, whichever run began them.
        self._loads: list[Load] = []
        # A file has no plan if loads cover it that were begun before the table changed.
        self._files: list[tuple[ScannedFile, FilePlan | None]] = []
        self._report = report
        self._intake = Intake(options, self._report, progress)
        self._places = self._intake.places
        self._comparison = Comparison(client, progress)
        # The files that begin with the rows of a load that is not finished.
        self._resumed: dict[ScannedFile, Load] = {}

    def prepare(self, files: Sequence[str | os.PathLike[str]], scratch: IO[bytes]) -> None:
        """Everything that can refuse a file. It writes nothing but `scratch`."""
        target = self._target
        self._ledger.follow(target.table)
        if self._options.start_over:
            self._ledger.check_not_newer()
        else:
            self._ledger.refresh()
        # With what this run would add, so that its files are held against one another too.
        draft = self._ledger.draft()
        self._intake.read(files, scratch, draft)
        scans = self._intake.scans
        self._loads += self._intake.unchanged
        self._report.schema = target.layout.schema
        kin = Kin(draft, self._places, self._options)
        begun_with = {scan: begun_by(kin.of(scan), self._options) for scan in scans}
        for scan, prefix in begun_with.items():
            if prefix and prefix.load.id not in draft.ends:
                self._resumed[scan] = prefix.load
                draft.add(Finished(id=prefix.load.id))
        to_plan = [scan for scan in scans if not self._is_covered(scan, begun_with[scan])]
        plans: list[FilePlan] = []
        if to_plan:
            begun = {scan: self._columns_begun(begun_with[scan]) for scan in to_plan}
            headers = earlier_headers(self._ledger.loads, target.table)
            self._report.schema, plans = make_plans(
                to_plan, target.layout, target.key, self._options, begun, headers
            )
        by_scan = {plan.scan: plan for plan in plans}
        self._files = [(scan, by_scan.get(scan)) for scan in scans]
        if plans:
            target.want(self._report.schema)
        for plan in plans:
            self._check(plan, draft)
        for scan, load in self._resumed.items() if self._report.dry_run else ():
            missing = count_missing(self._client, load, scan)
            scan.report.added += missing
            scan.report.already_there -= missing

    def _check(self, plan: FilePlan, draft: History) -> None:
        scan, report, rows = plan.scan, plan.scan.report, plan.scan.spill.rows
        start = self._find_start(scan, plan, draft, self._target.table)
        if start.load and start.load.id in self._ledger.history.loads:
            self._loads.append(start.load)
        if not self._options.dead_letters:
            check_rows(plan, start.row, self._progress)
        report.already_there = start.row + start.left_out_rows
        report.added = rows - report.already_there
        if start.is_news(scan):
            load = new_load(scan, start, plan, self._target.table)
            self._comparison.planned[load.id] = plan
            draft.add(load)
            draft.add(Finished(id=load.id))
        elif start.move:
            draft.add(start.move)
        if not rows and not scan.has_line_waiting:
            report.warnings.append("it has no rows.")

    def _find_start(
        self, scan: ScannedFile, plan: FilePlan | None, history: History, table: Table | None
    ) -> Start:
        def compare(loads: list[Load]) -> Overlap | None:
            return self._comparison.of(_planned(plan, self._name), loads, history, table)

        kin = Kin(history, self._places, self._options)
        return find_start(scan, kin.of(scan), history, self._options, compare)

    def _columns_begun(self, begun: Prefix | None) -> dict[str, str]:
        """A file that has grown goes on in the columns that its first rows went to."""
        table = self._target.table
        if begun and table and table.record and not table.record.is_stored_as_named:
            return sources_today(begun.load, table)
        return {}

    def _is_covered(self, scan: ScannedFile, begun: Prefix | None) -> bool:
        """A column that was renamed or dropped since must not come back for such a file."""
        if not (begun and self._target.table and begun.rows == scan.spill.rows):
            return False
        if not is_outdated(begun.load, self._target.table):
            return False
        self._loads.append(begun.load)
        scan.report.already_there = begun.rows
        return True

    def append(self) -> None:
        for move in self._intake.moves:
            self._ledger.record(move)
        if not self._files or not self._report.schema:
            return
        table = self._target.set_up(next((p.key for _, p in self._files if p and p.key), None))
        self._report.schema = table.schema or {}
        letters = None
        if name := self._options.dead_letters:
            letters = ensure_table(self._client, name, dead_letters.SCHEMA).journal_names[0]
        self._open_ledger(table)
        may_repeat = self._options.allow_changed
        delivery = Delivery(self._client, self._ledger, table, letters, self._progress, may_repeat)
        # Those first, since other files may have to be compared with all of their rows.
        for scan, plan in sorted(self._files, key=lambda file: file[0] not in self._resumed):
            report = scan.report
            report.added = 0
            self._append_file(scan, plan, delivery)
            report.already_there = scan.spill.rows - report.added - report.set_aside
        for load in self._ledger.loads:
            if load.id not in self._ledger.history.ends:
                self._report.warnings.append(
                    f"an ingest of {load.origin} into {self._name} is under way or was "
                    "interrupted. If it was, run it again to add the rest of its rows."
                )

    def note_losses(self) -> None:
        table = table_named(self._client, self._name) if self._loads else None
        for journal in table.journals if table else ():
            if any(load.may_have_lost(journal) for load in self._loads):
                self._report.warnings.append(
                    f"{journal.name} has lost bytes since these files were first ingested, so it "
                    "may not have each of their rows once. To be sure, ingest into a new table."
                )

    def _open_ledger(self, table: Table) -> None:
        ledger = self._ledger
        ledger.follow(table)
        ledger.create(like=table.journals[0].spec)
        if self._options.start_over:
            ledger.start_over()
        # Before the refresh, which then shows the entry of any run that this has seen.
        was_used = was_ingested_into(self._client, table.journal_names[0])
        ledger.refresh()
        ledger.accept_gaps()
        if was_used:
            ledger.check_present()

    def _append_file(self, scan: ScannedFile, plan: FilePlan | None, delivery: Delivery) -> None:
        """Finish the load that has the file's first rows, then begin one for the rest."""
        while True:
            start = self._find_start(scan, plan, self._ledger.history, delivery.table)
            if start.load and start.load.id not in self._ledger.finished:
                self._note_resumption(plan, start.load)
                self._loads.append(start.load)
                delivery.deliver(start.load, scan, start.row)
            elif not start.is_news(scan):
                if start.move:
                    self._ledger.record(start.move)
                return
            else:
                if start.row < scan.spill.rows:
                    _planned(plan, self._name)
                load = delivery.placed(new_load(scan, start, plan, delivery.table))
                if self._ledger.begin(load):
                    self._loads.append(load)
                    delivery.deliver(load, scan, load.rows)
                    return

    def _note_resumption(self, plan: FilePlan | None, load: Load) -> None:
        def reading(columns: list[Column]) -> list[object]:
            return [msgspec.structs.replace(column, proven=False, label=None) for column in columns]

        if load.bad_rows_journal and not self._report.bad_rows_table:
            self._report.bad_rows_table = load.bad_rows_journal
        if plan and (reading(load.columns), load.key) != (reading(plan.columns), plan.key):
            plan.scan.report.warnings.append(
                f"an earlier run began rows {load.first_row + 1:,} to {load.rows:,}, so they are "
                "finished with that run's types and key."
            )


def _planned(plan: FilePlan | None, table: str) -> FilePlan:
    if plan is None:
        raise ConflictError(f"another run has changed what {table} holds. Run this again.")
    return plan

"""Bringing an export up to date with its table."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import Table, find_table
from newsreel.formats.arrow.types import conform_fields, from_arrow_schema, to_arrow_schema
from newsreel.formats.bad_records import BadRecords
from newsreel.formats.errors import OnBad
from newsreel.lake.export.partitions import PartitionKey, split
from newsreel.lake.export.target import (
    LATEST_FILE,
    ExportFolder,
    Manifest,
    check_free,
    exclusive,
    read_manifest,
)
from newsreel.messages.blocking import Subscription
from newsreel.messages.inference import schema_of
from newsreel.messages.options import SubscribeOptions
from newsreel.messages.position import Position
from newsreel.model.errors import ConflictError, DamagedDataError, GapError, InvalidInputError
from newsreel.model.schema import Schema, merge_schemas, row_type
from newsreel.store.urls import open_store
from newsreel.tables.latest import keep_latest, latest_per

# Rows are held in memory until they take this much, and are then written and committed.
STEP_BYTES = 256 << 20
_REBUILD = "Export to a new place, or with --rebuild to replace this export."


@dataclasses.dataclass
class ExportReport:
    """The new `rows` and `files` that one run added to the export at `url`.

    `rewritten` files got the table's new columns. `missing` ones were deleted by others.
    `skipped` counts the bad records that it left out.
    """

    url: str
    rows: int = 0
    files: int = 0
    rewritten: int = 0
    missing: list[str] = dataclasses.field(default_factory=list)
    skipped: int = 0


def export(
    client: BlockingJournalClient,
    table: str,
    destination: str | os.PathLike[str],
    *,
    partition_by: Sequence[str] | str = (),
    rebuild: bool = False,
    skip_gaps: bool = False,
    bad_records: BadRecords | None = None,
    on_bad: OnBad = None,
    progress: Callable[[int], None] | None = None,
) -> ExportReport:
    """Copy the table's committed rows that `destination`, a folder or a bucket's URL, lacks.

    partition_by: columns, or units such as "day(time)". Later runs keep those of the first.
    rebuild: delete the exported files and begin again.
    skip_gaps: log and pass over bytes that were pruned or lost, instead of raising GapError.
    bad_records, on_bad: as in `subscribe`.
    progress: called with the number of rows read so far.
    """
    options = SubscribeOptions(
        follow=False, skip_gaps=skip_gaps, bad_records=bad_records, on_bad=on_bad
    )
    partition_by = [partition_by] if isinstance(partition_by, str) else partition_by
    source, store = find_table(client, table), open_store(destination)
    schema, key = schema_of(client, source), latest_per(source.journals[0].spec)
    wanted = Manifest(table, list(map(str, _keys(partition_by, schema, key))), key, schema)
    check_free(store)
    with exclusive(client, store) as check_claim:
        target = ExportFolder(store, check_claim)
        manifest = None
        with contextlib.suppress(DamagedDataError) if rebuild else contextlib.nullcontext():
            manifest = read_manifest(store)
        if manifest is None or rebuild:
            if manifest and manifest.table == table and not partition_by:
                _keys(manifest.partition_by, schema, key)
                wanted.partition_by = manifest.partition_by
            target.commit(manifest := wanted)
        _check_continues(client, source, manifest, wanted, skip_gaps)
        target.delete_unlisted(manifest)
        work = _Export(target, manifest, ExportReport(store.url))
        work.widen(schema)
        options = dataclasses.replace(options, start=manifest.start() or "beginning")
        try:
            with Subscription(client, source.selector, options) as subscription:
                work.copy(subscription, progress or (lambda _: None))
                work.report.skipped = subscription.skipped
        except GapError as gap:
            raise GapError(
                f"offsets {gap.begin} to {gap.end} of {gap.journal!r} were {gap.reason} before "
                "they were exported. Restore them, or go on without their rows with --skip-gaps.",
                **vars(gap),
            ) from None
        return work.report


class _Export:
    def __init__(self, target: ExportFolder, manifest: Manifest, report: ExportReport) -> None:
        self.report = report
        self._target = target
        self._manifest = manifest
        report.missing = sorted(set(manifest.files) - target.present)

    def widen(self, schema: Schema) -> None:
        """Give every file the table's columns: engines take those of one file for all."""
        manifest = self._manifest
        try:
            merged = merge_schemas(manifest.schema, schema)
            _keys(manifest.partition_by, merged, manifest.latest_per)
            if merged == manifest.schema:
                return
            # From the files, because retention may have taken their rows from the table.
            for path in sorted(self._target.present.intersection(manifest.files)):
                self._target.write(path, _conformed(self._target.read(path), merged))
                self.report.rewritten += 1
        except InvalidInputError as error:
            raise ConflictError(
                f"the columns of {manifest.table!r} changed in a way that the exported files "
                f"cannot follow: {str(error).partition('. ')[0]}. {_REBUILD}"
            ) from None
        manifest.schema = merged
        self._target.commit(manifest)

    def copy(self, subscription: Subscription, progress: Callable[[int], None]) -> None:
        held: list[Any] = []
        size = 0
        for batch in subscription.arrow():
            held.append(batch)
            size += batch.nbytes
            self.report.rows += batch.num_rows
            progress(self.report.rows)
            if size >= STEP_BYTES:
                self._commit(held, subscription.position())
                held, size = [], 0
        self._commit(held, subscription.position())

    def _commit(self, batches: list[Any], position: Position) -> None:
        manifest = self._manifest
        if batches:
            rows = pa.Table.from_batches(batches)
            self.widen(from_arrow_schema(rows.schema))  # The table may have changed just now.
            keys = _keys(manifest.partition_by, manifest.schema, manifest.latest_per)
            manifest.steps += 1
            written = [
                self._write(*each) for each in split(_conformed(rows, manifest.schema), keys)
            ]
            manifest.files = list(dict.fromkeys([*manifest.files, *written]))
            self.report.files += len(written)
        elif position.to_json() == manifest.position:
            return
        manifest.position = position.to_json()
        self._target.commit(manifest)

    def _write(self, folder: str, rows: Any) -> str:
        manifest = self._manifest
        if manifest.latest_per is None:
            path = folder + self._target.new_file_name(manifest.steps)
        else:
            # A key is in one file, which is replaced whole. Applying a change twice is harmless.
            path = folder + LATEST_FILE
            if path in self._target.present:
                rows = pa.concat_tables(
                    [_conformed(self._target.read(path), manifest.schema), rows]
                )
            rows = pa.Table.from_batches(keep_latest(rows.to_batches(), manifest.latest_per))
        self._target.write(path, rows)
        return path


def _conformed(rows: Any, schema: Schema) -> Any:
    target = to_arrow_schema(schema)
    if rows.schema.equals(target, check_metadata=True):
        return rows
    kind, batches = row_type(schema), []
    for batch in rows.to_batches():
        columns = conform_fields(kind, batch.schema.names, batch.columns, batch.num_rows)
        batches.append(pa.record_batch(columns, schema=target))
    return pa.Table.from_batches(batches, target)


def _keys(texts: Sequence[str], schema: Schema, key: list[str] | None) -> list[PartitionKey]:
    keys = list(dict.fromkeys(PartitionKey.parse(text, schema) for text in texts))
    for each in keys:
        if key is not None and each.column not in key:
            raise InvalidInputError(
                f"the table holds the latest row for each key, and a change of {each.column!r} "
                f"would leave a row in two folders. Partition by {' or '.join(key) or 'nothing'}."
            )
    return keys


def _check_continues(
    client: BlockingJournalClient, table: Table, found: Manifest, wanted: Manifest, skip_gaps: bool
) -> None:
    if found.table != wanted.table:
        raise ConflictError(f"this place holds an export of {found.table!r}. {_REBUILD}")
    if wanted.partition_by and wanted.partition_by != found.partition_by:
        before = ", ".join(found.partition_by) or "nothing"
        raise ConflictError(f"this export is partitioned by {before}. {_REBUILD}")
    offsets = start.offsets if (start := found.start()) else {}
    names = set(table.journal_names)
    gone = [name for name, offset in offsets.items() if offset and name not in names]
    shorter = [name for name in names & offsets.keys() if client.head(name).offset < offsets[name]]
    # The rows of a deleted journal can stay. A rebuilt table would add all its rows again.
    if skip_gaps and not names.isdisjoint(offsets):
        gone = []
    if gone or shorter or found.latest_per != wanted.latest_per:
        which = f" {(gone + shorter)[0]!r}, whose rows it holds, is gone." if gone + shorter else ""
        raise ConflictError(
            f"{table.name!r} was rebuilt or changed since this export.{which} {_REBUILD}"
        )

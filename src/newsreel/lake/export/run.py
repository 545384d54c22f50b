"""Bringing an export up to date with its table."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import find_table
from newsreel.formats.arrow.types import from_arrow_schema
from newsreel.formats.bad_records import BadRecords
from newsreel.formats.errors import OnBad
from newsreel.lake.export.columns import FieldIds
from newsreel.lake.export.manifest import Manifest, read_manifest
from newsreel.lake.export.moving import check_none_overwritten, move
from newsreel.lake.export.partitions import Part, PartitionKey, folder_keys, split
from newsreel.lake.export.place import check_free, exclusive, open_place
from newsreel.lake.export.target import LATEST_STEM, ExportFolder
from newsreel.messages.blocking import Subscription
from newsreel.messages.inference import schema_of
from newsreel.messages.options import Start, SubscribeOptions
from newsreel.messages.position import Position
from newsreel.model.errors import (
    ConflictError,
    DamagedDataError,
    GapError,
    InvalidInputError,
    TableChangedError,
)
from newsreel.model.schema import Schema, merge_schemas
from newsreel.model.table import table_changed
from newsreel.tables.latest import keep_latest, latest_per

# Rows are held in memory until they take this much, and are then written and committed.
STEP_BYTES = 256 << 20
# A run that meets a change of columns begins again from its last commit.
_MAX_ATTEMPTS = 10
_REBUILD = "Export to a new place, or with --rebuild to replace this export."


@dataclasses.dataclass
class ExportReport:
    """The new `rows` and `files` that one run added to the export at `url`.

    `rewritten` files got the table's new columns, and `moved` ones went to folders with new keys.
    `missing` ones were deleted by others. `skipped` counts the bad records that it left out.
    """

    url: str
    rows: int = 0
    files: int = 0
    rewritten: int = 0
    missing: list[str] = dataclasses.field(default_factory=list)
    skipped: int = 0
    moved: int = 0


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
    store = open_place(destination)
    source = _Source(client, table)
    _keys(partition_by, source.schema, source.latest_per)
    check_free(store, source.schema)
    report = ExportReport(store.url)
    with exclusive(client, store) as check_claim:
        target = ExportFolder(store, check_claim)
        for _ in range(_MAX_ATTEMPTS):
            manifest = None
            with contextlib.suppress(DamagedDataError) if rebuild else contextlib.nullcontext():
                manifest = read_manifest(store)
            wanted = source.first_manifest(partition_by, manifest if rebuild else None)
            if manifest is None or rebuild:
                if target.has_rows():
                    target.bar_readers(wanted.folder_keys)
                target.commit(manifest := wanted)
            _check_continues(client, source, manifest, wanted, skip_gaps)
            target.tidy(manifest)
            work = _Export(source, target, manifest, report)
            work.follow(source.schema)
            with contextlib.suppress(TableChangedError):
                _copy(client, work, options, progress or (lambda _: None))
                return report
            source, rebuild = _Source(client, table), False
    raise ConflictError(f"the columns of {table!r} keep changing. Export again to go on.")


class _Source:
    """The table as it is when an export begins."""

    def __init__(self, client: BlockingJournalClient, name: str) -> None:
        self._client = client
        self.table = find_table(client, name)
        self.id = self.table.record.id if self.table.record else ""
        self.ids = FieldIds(self.table.record)
        self.schema = schema_of(client, self.table)
        self.latest_per = latest_per(self.table.journals[0].spec)

    def first_manifest(self, partition_by: Sequence[str], replaced: Manifest | None) -> Manifest:
        name = self.table.name
        if replaced and replaced.table == name and not partition_by:
            keys = _keys(replaced.partition_by, replaced.schema, None)
            if replaced.table_id in ("", self.id):
                today = ((self.name_today(replaced, key.column), key.unit) for key in keys)
                keys = [PartitionKey(column, unit) for column, unit in today if column]
            partition_by = list(map(str, keys))
        keys = _keys(partition_by, self.schema, self.latest_per)
        return Manifest(
            name,
            list(map(str, keys)),
            self.latest_per,
            self.schema,
            table_id=self.id,
            field_ids=self.ids.by_name,
            folder_keys=folder_keys(keys, self.schema),
            generation=replaced.generation + 1 if replaced else 1,
        )

    def read(self, start: Start) -> Iterator[Any]:
        """The rows that can still be read."""
        options = SubscribeOptions(follow=False, start=start, skip_gaps=True, bad_records="skip")
        with Subscription(self._client, self.table.selector, options) as subscription:
            yield from subscription.arrow()

    def name_today(self, manifest: Manifest, column: str) -> str | None:
        return self.ids.name_today(column, manifest.field_ids.get(column))

    def check_unchanged(self) -> None:
        """Or the names of the columns just read may not be those that `ids` has."""
        then, now = self.table.record, find_table(self._client, self.table.name).record
        if then and (now is None or (then.id, then.columns) != (now.id, now.columns)):
            raise table_changed(self.table.journal_names[0])


def _copy(
    client: BlockingJournalClient,
    work: "_Export",
    options: SubscribeOptions,
    progress: Callable[[int], None],
) -> None:
    options = dataclasses.replace(options, start=work.manifest.start() or "beginning")
    try:
        with Subscription(client, work.source.table.selector, options) as subscription:
            work.copy(subscription, progress)
    except GapError as gap:
        raise GapError(
            f"offsets {gap.begin} to {gap.end} of {gap.journal!r} were {gap.reason} before "
            "they were exported. Restore them, or go on without their rows with --skip-gaps.",
            **vars(gap),
        ) from None


class _Export:
    def __init__(
        self, source: _Source, target: ExportFolder, manifest: Manifest, report: ExportReport
    ) -> None:
        self.source = source
        self.manifest = manifest
        self._report = report
        self._target = target
        report.missing = sorted(path for path in manifest.files if not target.has(path))

    def follow(self, schema: Schema) -> None:
        """Give every file the table's columns: engines take those of one file for all."""
        manifest, source = self.manifest, self.source
        today = {name: source.name_today(manifest, name) for name in manifest.schema}
        try:
            for key in _keys(manifest.partition_by, manifest.schema, None):
                if today[key.column] != key.column:
                    raise InvalidInputError(f"their folders are named after {key.column!r}")
            kept = {name: manifest.schema[old] for old, name in today.items() if name}
            merged = merge_schemas(kept, schema)
            keys = _keys(manifest.partition_by, merged, source.latest_per)
            if manifest.is_version_1:
                check_none_overwritten(self._target, manifest, source.read)
            columns = {name.casefold() for name in merged}
            if manifest.is_version_1 or columns & set(map(str.casefold, manifest.folder_keys)):
                names = folder_keys(keys, [*manifest.schema, *merged])
                self._report.moved += move(self._target, manifest, names)
            is_renamed = any(old != name for old, name in today.items())
            if is_renamed:
                # Readers match columns by name, so a mix of files would give nulls or swap values.
                self._target.bar_readers(manifest.folder_keys)
            if is_renamed or merged != manifest.schema or manifest.is_rewriting:
                self._rewrite(merged)
        except InvalidInputError as error:
            raise ConflictError(
                f"the columns of {manifest.table!r} changed in a way that the exported files "
                f"cannot follow: {str(error).partition('. ')[0]}. {_REBUILD}"
            ) from None
        before = copy.copy(manifest)
        manifest.schema, manifest.latest_per, manifest.is_rewriting = (
            merged,
            source.latest_per,
            False,
        )
        if source.id:
            manifest.table_id, manifest.field_ids = source.id, source.ids.by_name
        if manifest != before:
            self._target.commit(manifest)
        self._target.admit_readers()

    def _rewrite(self, schema: Schema) -> None:
        """From the files, because retention may have taken their rows from the table."""
        self.manifest.is_rewriting = True
        self._target.commit(self.manifest)
        for path in sorted(filter(self._target.has, self.manifest.files)):
            rows = self.source.ids.followed(self._target.read(path), schema)
            self._target.write(path, rows, self.manifest.folder_keys)
            self._report.rewritten += 1

    def copy(self, subscription: Subscription, progress: Callable[[int], None]) -> None:
        held: list[Any] = []
        size, count, skipped = 0, self._report.rows, self._report.skipped
        for batch in subscription.arrow():
            held.append(batch)
            size += batch.nbytes
            count += batch.num_rows
            progress(count)
            if size >= STEP_BYTES:
                self._commit(held, subscription.position())
                held, size, self._report.skipped = [], 0, skipped + subscription.skipped
        self._commit(held, subscription.position())
        self._report.skipped = skipped + subscription.skipped

    def _commit(self, batches: list[Any], position: Position) -> None:
        manifest = self.manifest
        self.source.check_unchanged()
        if batches:
            rows = pa.Table.from_batches(batches)
            self.follow(from_arrow_schema(rows.schema))  # Inferred columns may be new just now.
            rows = self.source.ids.conformed(rows, manifest.schema)
            self._report.rows += rows.num_rows
            keys = _keys(manifest.partition_by, manifest.schema, manifest.latest_per)
            manifest.steps += 1
            written = list(map(self._write, split(rows, keys, manifest.folder_keys)))
            manifest.files = list(dict.fromkeys([*manifest.files, *written]))
            self._report.files += len(written)
        elif position.to_json() == manifest.position:
            return
        manifest.position = position.to_json()
        self._target.commit(manifest)

    def _write(self, part: Part) -> str:
        manifest, rows = self.manifest, part.rows
        if manifest.latest_per is None:
            path = part.path(self._target.new_stem(manifest.steps))
        else:
            # A key is in one file, which is replaced whole. Applying a change twice is harmless.
            path = part.path(LATEST_STEM)
            if self._target.has(path):
                earlier = self.source.ids.followed(self._target.read(path), manifest.schema)
                rows = pa.concat_tables([earlier, rows])
            rows = pa.Table.from_batches(keep_latest(rows.to_batches(), manifest.latest_per))
        self._target.write(path, rows, manifest.folder_keys)
        return path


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
    client: BlockingJournalClient,
    source: _Source,
    found: Manifest,
    wanted: Manifest,
    skip_gaps: bool,
) -> None:
    table = source.table
    if found.table != wanted.table:
        raise ConflictError(f"this place holds an export of {found.table!r}. {_REBUILD}")
    if found.table_id and source.id not in ("", found.table_id):
        raise ConflictError(
            f"{table.name!r} was rebuilt or changed since this export. It is another table of the "
            f"same name. {_REBUILD}"
        )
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
    per = found.latest_per
    key = None if per is None else [source.name_today(found, name) for name in per]
    if gone or shorter or key != wanted.latest_per:
        which = f" {(gone + shorter)[0]!r}, whose rows it holds, is gone." if gone + shorter else ""
        raise ConflictError(
            f"{table.name!r} was rebuilt or changed since this export.{which} {_REBUILD}"
        )

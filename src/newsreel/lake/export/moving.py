"""Moving an export's files to folders with other keys.

Version 1 named folders after the columns themselves, and a new column may take a key's name.
Rows come from the files, because retention may have taken them from the table.
"""

import collections
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from newsreel.lake.export.manifest import Manifest
from newsreel.lake.export.partitions import HIVE_NULL, PartitionKey, split
from newsreel.lake.export.target import ExportFolder, stem_of
from newsreel.messages.options import Start
from newsreel.model.errors import ConflictError

log = logging.getLogger(__name__)


def move(target: ExportFolder, manifest: Manifest, folder_keys: list[str]) -> int:
    """Write every file anew and commit, which deletes the old. Returns how many changed place."""
    keys = [PartitionKey.parse(text, manifest.schema) for text in manifest.partition_by]
    files, moved = [], 0
    for old in manifest.files:
        if not target.has(old):
            files.append(old)  # So that it is still reported.
            continue
        for part in split(target.read(old), keys, folder_keys):
            files.append(new := part.path(stem_of(old)))
            if new != old:
                if not moved:
                    target.bar_readers(folder_keys)
                moved += 1
            target.write(new, part.rows, folder_keys)
    manifest.files, manifest.folder_keys = files, folder_keys
    manifest.generation += 1
    target.commit(manifest)
    return moved


def check_none_overwritten(
    target: ExportFolder, manifest: Manifest, read_table: Callable[[Start], Iterable[Any]]
) -> None:
    """Version 1 wrote Hive's marker to the same file as null and empty text, and kept one lot."""
    columns = [name for name in manifest.partition_by if manifest.schema.get(name) == "string"]
    shared = [path for path in manifest.files if f"={HIVE_NULL}/" in path and target.has(path)]
    if not columns or not shared or manifest.latest_per is not None:
        return
    held = _count(map(target.read, shared), columns)
    later = _count(read_table(manifest.start() or "beginning"), columns)
    due = _count(read_table("beginning"), columns) - later
    if not held["markers"] and not due["markers"]:
        return
    cause = f"release 0.1.0 wrote null, empty text and {HIVE_NULL} in {columns[0]!r} to one file"
    if lost := (due - held).total():
        raise ConflictError(
            f"this export lacks {lost:,} of the table's rows, because {cause}. Export to a new "
            "place, or with --rebuild to replace this export."
        )
    if held != due:
        log.warning("%s. Rows that have been pruned since cannot be checked for that loss.", cause)


def _count(batches: Iterable[Any], columns: Sequence[str]) -> collections.Counter[str]:
    """The rows with the marker in one of these columns, and the others with null or empty text."""
    counts: collections.Counter[str] = collections.Counter()
    for rows in batches:
        markers = blanks = pa.repeat(False, rows.num_rows)
        for name in columns:
            column = rows[name] if name in rows.schema.names else pa.nulls(rows.num_rows)
            texts = column.cast(pa.string()).fill_null("")
            markers = pc.or_(markers, pc.equal(texts, HIVE_NULL))
            blanks = pc.or_(blanks, pc.equal(texts, ""))
        counts["markers"] += pc.sum(markers, min_count=0).as_py()
        counts["blanks"] += pc.sum(pc.and_not(blanks, markers), min_count=0).as_py()
    return counts

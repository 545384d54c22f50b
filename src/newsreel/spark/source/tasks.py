"""Sharing work out among Spark's tasks, and reading what one task is given."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from pyspark.sql.datasource import InputPartition

from newsreel.formats.arrow.buffers import Numbers
from newsreel.formats.arrow.codec import Rows, decode_batch, decode_checking_all
from newsreel.formats.bad_records import Skipper
from newsreel.formats.errors import BadRecordError, OnBad
from newsreel.formats.framing import Framing
from newsreel.formats.keys.row_keys import Span
from newsreel.formats.undecoded import KEPT_BYTES, Oversized, Undecoded
from newsreel.model.errors import GapError, InvalidInputError
from newsreel.model.fragment import Fragment
from newsreel.spark.schemas import (
    ENVELOPE_COLUMNS,
    JOURNAL_COLUMN,
    NUMBER_COLUMN,
    OFFSET_COLUMN,
    PARTITION_COLUMN,
    REASON_COLUMN,
    RECORD_COLUMN,
    TIME_COLUMNS,
)
from newsreel.spark.source.envelopes import envelope_columns
from newsreel.spark.source.journal_bytes import JournalBytes, refusal_of
from newsreel.spark.source.numbering import BlockNumbers, commit_ends, numbers_of
from newsreel.spark.source.path_columns import path_values
from newsreel.spark.source.seeks import times_at
from newsreel.spark.source.sequencing import Clocks, delivered_mask, find_runs
from newsreel.spark.workers.connections import client_for
from newsreel.spark.workers.process import freeze_imports

T = TypeVar("T")

# Opening a file costs about as much as reading this many bytes.
OPENING_BYTES = 32 << 10
_SMALLEST_TASK = 16 << 20
_LARGEST_TASK = 64 << 20
_WANTED_TASKS = 8
_TIME = pa.timestamp("us", "UTC")
# A row's offset and what is wrong with it, under names that no column of a table has.
POSITION = "\0offset"
REASON = "\0reason"


@dataclasses.dataclass(frozen=True)
class Step:
    """A block to read: the clocks to deliver of each run, and whether to deliver the unstamped.

    Its runs were found `singly` or not. If rows' times are wanted, `ack_ends` has where the ACK of
    each run ends. Rows whose `numbers` are below `first_number` are left out.
    """

    journal: str
    begin: int
    end: int
    delivered: list[Clocks]
    unstamped: bool
    crc: int | None
    fragments: list[Fragment] = dataclasses.field(repr=False)  # Their URLs are secrets.
    oversized_end: int | None = None
    singly: bool = False
    numbers: BlockNumbers | None = None
    ack_ends: list[int] | None = None
    first_number: int = 0
    key_spans: list[Span] = dataclasses.field(default_factory=list)

    def as_oversized(self) -> "Step":
        """It is one record that is too large to read, so only its start is fetched."""
        end = self.begin + KEPT_BYTES
        fragments = [each for each in self.fragments if each.begin < end]
        return dataclasses.replace(self, end=end, fragments=fragments, oversized_end=self.end)


@dataclasses.dataclass
class Task(InputPartition):
    """With `is_repeat` another task has the same steps, and answers for their bad records."""

    broker: str
    framing: Framing
    steps: list[Step]
    is_repeat: bool = dataclasses.field(default=False, kw_only=True)

    def batches(self, names: Sequence[str], bad_records: str) -> Iterator[Any]:
        """Its rows. The `names` that the framing lacks say where and what each is."""
        keep_bad, on_bad = bad_records == "keep", Skipper() if bad_records == "skip" else None
        columns = [name for name in names if name in (self.framing.schema or ())]
        added = [name for name in names if name not in columns]
        for step, data in _with_bytes(self.steps, self.broker):
            yield _committed(self, step, data, columns, added, keep_bad, on_bad)


def pack(broker: str, framing: Framing, steps: Sequence[Step], size: int | None) -> list[Task]:
    """Tasks of about equal bytes, however many journals and files those lie in."""

    def cost(step: Step) -> int:
        opened = sum(file.stored and file.begin >= step.begin for file in step.fragments)
        return step.end - step.begin + (0 if size else opened * OPENING_BYTES)

    return [Task(broker, framing, each) for each in in_groups(steps, list(map(cost, steps)), size)]


def in_groups(items: Sequence[T], sizes: Sequence[int], target: int | None = None) -> list[list[T]]:
    """The items in order, in groups of about equal bytes."""
    total = sum(sizes)
    target = target or min(max(total // _WANTED_TASKS, _SMALLEST_TASK), _LARGEST_TASK)
    count = -(-total // target)
    groups: dict[int, list[T]] = {}
    packed = 0
    for item, size in zip(items, sizes, strict=True):
        groups.setdefault((packed + size // 2) * count // total, []).append(item)
        packed += size
    return list(groups.values())


def read_task(task: Task, target: Any, bad_records: str = "stop") -> Iterator[Any]:
    """The task's committed rows, as batches of the Arrow schema `target`."""
    freeze_imports()
    for batch in task.batches(target.names, bad_records):
        if batch.num_rows:
            cast = [_cast(batch, field) for field in target]
            yield pa.record_batch(cast, schema=target) if cast else batch.select([])


def bad_records_in(task: Task, most: int) -> tuple[int, list[tuple[str, int, str]]]:
    """How many `read_task` would skip, and the journal, offset and reason of the first of them."""
    count, first = 0, []
    for step, data in _with_bytes([] if task.is_repeat else task.steps, task.broker):
        found: list[BadRecordError] = []
        _committed(task, step, data, [], [], False, found.append)
        count += len(found)
        first += [(one.journal, one.offset, one.reason) for one in found[:most]]
        del first[most:]
    return count, first


def _committed(
    task: Task,
    step: Step,
    data: bytes,
    columns: list[str],
    added: list[str],
    keep_bad: bool,
    on_bad: OnBad,
) -> Any:
    framing, offset, large = task.framing, step.begin, None
    if step.oversized_end is not None:
        uuid = framing.uuid_of(data) if step.delivered else None
        large = Oversized(step.begin, step.oversized_end, data, uuid)
        offset, data = large.end, b""
    decode = decode_checking_all if keep_bad or on_bad else decode_batch
    rows = decode(framing, data, journal=step.journal, offset=offset, columns=columns, after=large)
    places = find_runs(rows, step.singly)[1]
    mask = delivered_mask(rows, places, step.delivered, step.unstamped)
    numbers = None if step.numbers is None else numbers_of(rows, places, mask, step.numbers)
    if numbers is not None:
        mask &= numbers >= step.first_number
    shown = dataclasses.replace(rows, bad={}) if keep_bad else rows
    kept = shown.kept(mask, on_bad)
    batch = shown.take(kept)
    enveloped = {}
    if not set(added).isdisjoint(ENVELOPE_COLUMNS):
        block = Undecoded(step.journal, offset, data, large)
        enveloped = envelope_columns(framing, step.key_spans, block, rows.offsets[kept].tolist())
    for name in added:
        if name in enveloped:
            column = enveloped[name]
        elif name == NUMBER_COLUMN:
            column = pa.nulls(len(kept), pa.int64()) if numbers is None else pa.array(numbers[kept])
        elif name in TIME_COLUMNS:
            column = _times(task.broker, step, rows, places, kept)
        else:
            column = _added(name, step, rows, kept)
        batch = batch.append_column(name, column)
    return batch


def _times(broker: str, step: Step, rows: Rows, places: Numbers, kept: Numbers) -> Any:
    if step.ack_ends is None:
        return pa.nulls(len(kept), _TIME)
    ends = commit_ends(rows, places, step.ack_ends)[kept]
    try:
        return pa.array(times_at(client_for(broker), step.journal, ends - 1), _TIME)
    except GapError as gap:
        raise refusal_of(gap) from None


def _added(name: str, step: Step, rows: Rows, kept: Numbers) -> Any:
    if name in (JOURNAL_COLUMN, PARTITION_COLUMN):
        return pa.repeat(step.journal, len(kept))
    if name in (OFFSET_COLUMN, POSITION):
        return pa.array(rows.offsets[kept])
    if name in (REASON_COLUMN, REASON, RECORD_COLUMN):
        kind = pa.binary() if name == RECORD_COLUMN else pa.string()
        if not rows.bad:
            return pa.nulls(len(kept), kind)
        errors = map(rows.bad.get, kept.tolist())
        if name != RECORD_COLUMN:
            reasons = (e and e.reason.encode(errors="backslashreplace") for e in errors)
            return pa.array(reasons, kind)
        return pa.array((e and e.data[:KEPT_BYTES] for e in errors), kind)
    # A record belongs to the file that it begins in.
    values = pa.array([*(path_values(file).get(name) for file in step.fragments), None], "string")
    ends = [file.end for file in step.fragments]
    return values.take(np.searchsorted(ends, rows.offsets[kept], side="right"))


def _cast(batch: Any, field: Any) -> Any:
    try:
        return batch.column(field.name).cast(field.type)
    except pa.ArrowException as error:
        raise InvalidInputError(
            f"cannot read the column {field.name!r} as {field.type}: {error}. If the table's "
            "schema has widened, load it again or restart the query."
        ) from None


def _with_bytes(steps: Sequence[Step], broker: str) -> Iterator[tuple[Step, bytes]]:
    for journal, group in itertools.groupby(steps, lambda step: step.journal):
        for stretch in _stretches(group):
            fragments = {fragment for step in stretch for fragment in step.fragments}
            source = JournalBytes(client_for(broker), journal, fragments)
            blocks = source.blocks(stretch[0].begin, [(step.end, step.crc) for step in stretch])
            try:
                yield from zip(stretch, blocks, strict=True)
            except GapError as gap:
                raise refusal_of(gap) from None


def _stretches(steps: Iterable[Step]) -> list[list[Step]]:
    """Steps that adjoin, which are read in one pass because a compressed file cannot seek."""
    stretches: list[list[Step]] = []
    for step in steps:
        if not stretches or stretches[-1][-1].end != step.begin:
            stretches.append([])
        stretches[-1].append(step)
    return stretches

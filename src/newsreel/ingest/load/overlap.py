"""Finds the rows of a file that earlier loads put in the table, by value and not by spelling."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import Table
from newsreel.formats.arrow.codec import decode_chunks, identities
from newsreel.formats.arrow.types import conform, to_arrow_schema
from newsreel.formats.errors import RecordError
from newsreel.ingest.load.entries import Load
from newsreel.ingest.load.following import names_today
from newsreel.ingest.load.history import History
from newsreel.ingest.report import Progress
from newsreel.ingest.types.columns import convert
from newsreel.ingest.types.plan import FilePlan
from newsreel.model.errors import GapError
from newsreel.model.schema import parse_type

_PROBE_ROWS = 1000
# In fewer rows than this, any column may happen to have no value twice.
_FEW_ROWS = 4


class Overlap(NamedTuple):
    """Each of the `earlier_rows` accounts for one equal row of the file at most.

    `size` counts the bytes of the different rows that are shared. `identifier` is a column that
    told the earlier rows apart, and most of whose values the file has too.
    """

    is_shared: np.ndarray
    earlier_rows: int
    size: int
    identifier: str | None


class Comparison:
    """`planned` has the loads that this run has yet to append, by id."""

    def __init__(self, client: BlockingJournalClient, progress: Progress) -> None:
        self._client = client
        self.planned: dict[str, FilePlan] = {}
        self._progress = progress

    def of(
        self, plan: FilePlan, loads: list[Load], history: History, table: Table | None
    ) -> Overlap | None:
        """Rows are compared in the columns that both files have. None if some cannot be."""
        types = {column.name: column.type for column in plan.columns}
        groups: dict[tuple[str, ...], list[Load]] = collections.defaultdict(list)
        for load in loads:
            had = {column.name for column in load.columns}
            if table and load.id not in self.planned:
                had = set(names_today(load, table).values())
            groups[tuple(name for name in types if name in had)] += [load] * load.has_rows
        overlap = Overlap(np.zeros(plan.scan.spill.rows, bool), 0, 0, None)
        try:
            for names in sorted(filter(groups.get, groups), key=len, reverse=True):
                if not names:
                    return None
                schema = {name: types[name] for name in names}
                earlier = self._rows_of(groups[names], list(names), history, table)
                overlap = self._add(overlap, plan, schema, (_as(schema, rows) for rows in earlier))
        except (GapError, RecordError):
            return None
        return overlap

    def _add(
        self,
        so_far: Overlap,
        plan: FilePlan,
        schema: dict[str, str],
        earlier: Iterator[pa.RecordBatch],
    ) -> Overlap:
        names, probe, parts = list(schema), _Probe(), [np.empty(0, np.int64)]
        for batch in earlier:
            probe.add_earlier(batch)
            parts.append(_hashes(batch, names))
        known = np.sort(np.concatenate(parts))
        scan, rows = plan.scan, plan.scan.spill.rows
        hashes, sizes = np.zeros(rows, np.int64), np.zeros(rows, np.int32)
        is_open = ~so_far.is_shared
        for first, block in scan.spill.blocks():
            batch, faults = convert(block, plan.columns)
            batch = _as(schema, batch)
            probe.look_in(batch)
            hashes[first : first + len(block)] = _hashes(batch, names)
            sizes[first : first + len(block)] = pc.binary_length(block.texts).to_numpy() + 1
            is_open[[first + row for row in faults]] = False
            self._progress(f"Comparing {scan.report.name}", first, rows)
        order = np.flatnonzero(is_open)
        order = order[np.argsort(hashes[order], kind="stable")]
        hashes = hashes[order]
        # How many equal rows come before each in the file, and how many there were before.
        rank = np.arange(len(order)) - np.searchsorted(hashes, hashes)
        count = np.searchsorted(known, hashes, "right") - np.searchsorted(known, hashes)
        so_far.is_shared[order[rank < count]] = True
        size = so_far.size + int(sizes[order[(rank == 0) & (count > 0)]].sum())
        identifier = so_far.identifier or probe.identifier()
        return Overlap(so_far.is_shared, so_far.earlier_rows + len(known), size, identifier)

    def _rows_of(
        self, loads: list[Load], names: list[str], history: History, table: Table | None
    ) -> Iterator[pa.RecordBatch]:
        for load in loads:
            if load.id in self.planned:
                yield from _planned_rows(load, self.planned[load.id])
        stored = [load for load in loads if load.id not in self.planned]
        for journal in table.journal_names if table and stored else ():
            assert table is not None
            for begin, end in self._ranges(journal, stored, history):
                chunks = (chunk.data for chunk in self._client.read(journal, begin, end=end))
                where = {"journal": journal, "offset": begin, "columns": names}
                for rows in decode_chunks(table.framing(), chunks, **where):  # type: ignore[arg-type]
                    # Others may have written in between. Ingest's own rows are in no transaction.
                    yield rows.take(rows.clocks == 0, on_bad=lambda _: None)

    def _ranges(
        self, journal: str, loads: list[Load], history: History
    ) -> Iterator[tuple[int, int]]:
        head, done = self._client.head(journal).offset, 0
        ranges: list[list[int]] = []
        for begin, end in sorted(
            (load.heads[journal], history.ends.get(load.id, {}).get(journal, head))
            for load in loads
            if journal in load.heads
        ):
            if not ranges or begin > done:
                ranges.append([begin, end])
            ranges[-1][1] = done = max(done, end)
        return ((begin, end) for begin, end in ranges if begin < end)


class _Probe:
    """Follows the values that the first earlier rows have in columns where none recurs."""

    def __init__(self) -> None:
        self._batches: list[pa.RecordBatch] = []
        self._rows = 0
        self._unseen: dict[str, pa.Array] | None = None

    def add_earlier(self, batch: pa.RecordBatch) -> None:
        if self._rows < _PROBE_ROWS:
            self._batches.append(batch[: _PROBE_ROWS - self._rows])
            self._rows += len(self._batches[-1])

    def look_in(self, batch: pa.RecordBatch) -> None:
        if self._unseen is None:
            earlier = pa.Table.from_batches(self._batches, batch.schema)
            self._unseen = {
                name: earlier[name].combine_chunks()
                for name in earlier.column_names[: 1 if self._rows < _FEW_ROWS else None]
                if not pa.types.is_nested(earlier[name].type)
                and pc.count_distinct(earlier[name]).as_py() == self._rows
            }
        for name, values in self._unseen.items():
            self._unseen[name] = values.filter(pc.invert(pc.is_in(values, batch[name])))

    def identifier(self) -> str | None:
        unseen = (self._unseen or {}).items()
        return next((name for name, values in unseen if len(values) * 2 < self._rows), None)


def _planned_rows(load: Load, plan: FilePlan) -> Iterator[pa.RecordBatch]:
    for first, block in plan.scan.spill.blocks(load.first_row):
        batch, faults = convert(block, plan.columns)
        yield batch.take(load.rows_to_add(first, len(block), faults) - first)


def _as(schema: dict[str, str], batch: pa.RecordBatch) -> pa.RecordBatch:
    columns = [conform(batch[name], parse_type(kind), name) for name, kind in schema.items()]
    return pa.record_batch(columns, schema=to_arrow_schema(schema))


def _hashes(batch: pa.RecordBatch, names: list[str]) -> np.ndarray:
    """Python's own, of 64 bits, which are good for as long as this process runs."""
    return np.fromiter(map(hash, identities(batch, names).to_pylist()), np.int64, batch.num_rows)

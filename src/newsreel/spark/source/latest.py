"""Reading a `latest-per` table: one row for each key, wherever its rows lie.

Of a key's rows, one beyond a cut beats one before it, and within a journal the last one counts.
Nothing orders those that lie in two journals with no cut between them, so that is refused.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.client.tables import Table
from newsreel.formats.arrow.buffers import Numbers
from newsreel.formats.arrow.codec import identities
from newsreel.formats.arrow.keys import (
    latest_partitions,
    partitions_of,
    table_partitions,
)
from newsreel.formats.errors import RecordError
from newsreel.formats.framing import Framing
from newsreel.formats.keys.latest_key import LatestKey
from newsreel.formats.keys.table_key import TableKey
from newsreel.model.errors import InvalidInputError
from newsreel.model.labels import TABLE
from newsreel.model.schema import column_named
from newsreel.model.table import TableRecord
from newsreel.model.table_changes import from_specs
from newsreel.model.values import Journal
from newsreel.spark.options import SourceOptions
from newsreel.spark.source.block_index import BlockIndex, JournalSpan
from newsreel.spark.source.journal_plan import JournalPlanner
from newsreel.spark.source.offsets import JournalOffset
from newsreel.spark.source.path_columns import path_keys
from newsreel.spark.source.tasks import POSITION, REASON, Step, Task
from newsreel.tables.latest import keep_latest, latest_per

# A task that reads all of a table keeps a share of its keys, so that they fit its memory.
_SHARE_BYTES = 1 << 30


@dataclasses.dataclass(frozen=True)
class LatestTable:
    """`journals` are those that are read, and `columns` those of `latest-per`."""

    record: TableRecord
    journals: list[str]
    columns: list[str]

    def is_divisible(self, spans: Iterable[JournalSpan]) -> bool:
        """Whether each journal can have a task, as writers should have kept each key in one."""
        record = self.record
        if len(self.journals) == 1:
            return True
        if record.next_cut or record.key not in (None, *self.columns):
            return False
        return not any(
            s.begin < cut.offsets.get(s.journal, 0) for s in spans for cut in record.cuts
        )

    def are_strays(self, journal: str, rows: Any) -> Numbers:
        """Which of a journal's rows today's writers would have put in another."""
        record = self.record
        with contextlib.suppress(RecordError, InvalidInputError):
            if record.key is None:
                found = latest_partitions(LatestKey(record), rows)
            else:
                found = table_partitions(TableKey(record), rows)
            return np.asarray(found != record.partitions.index(journal))
        return np.ones(rows.num_rows, bool)

    def refuse(self, row: Any, journals: Iterable[str]) -> NoReturn:
        key = ", ".join(f"{name}={row[name][0].as_py()!r:.80}" for name in self.columns)
        first, second, *_ = sorted(journals)
        raise InvalidInputError(
            f"the table {self.record.name!r} has rows{key and ' with '}{key} in both {first!r} and "
            f"{second!r}, and nothing says which is the latest. Give it a key among its latest-per "
            "columns, or one more partition: rows that you write after that replace all earlier "
            "ones. A stream or a subscription shows every row."
        )


def latest_tables(table: Table) -> list[LatestTable]:
    """Those among the journals that are read. A journal that is in no table stands alone."""
    groups: dict[tuple[str, str], list[Journal]] = {}
    for journal in table.journals:
        name = journal.spec.label(TABLE)
        groups.setdefault((name, "" if name else journal.name), []).append(journal)
    return [
        _latest_table(name or alone, journals)
        for (name, alone), journals in groups.items()
        if any(latest_per(one.spec) is not None for one in journals)
    ]


def _latest_table(name: str, journals: list[Journal]) -> LatestTable:
    record = journals[0].table or from_specs(name, [one.spec for one in journals])
    columns = [column_named(column, record.schema) for column in record.latest_per or ()]
    return LatestTable(record, [one.name for one in journals], columns)


def latest_tasks(
    table: LatestTable,
    source: Table,
    framing: Framing,
    options: SourceOptions,
    spans: list[JournalSpan],
    starts: Mapping[str, JournalOffset],
    steps: list[Step],
) -> list[Task]:
    """`spans` are what there is of each of its journals, and `steps` are in their order."""
    if not steps:
        return []
    known = {*(framing.schema or ()), *path_keys(source, ())}
    for name in set(table.columns) - known:
        raise InvalidInputError(
            f"{table.record.name!r} keeps the latest row for each {name!r}, which is not among "
            "its columns. Add that column, or mend the label latest-per."
        )
    if table.is_divisible(spans):
        read = [(span, starts[span.journal]) for span in spans]
        return [
            _JournalTask(options.broker, framing, list(own), table, read, options.skip_gaps)
            for _, own in itertools.groupby(steps, lambda step: step.journal)
        ]
    size = sum(step.end - step.begin for step in steps)
    shares = min(len(spans), -(-size // (options.task_bytes or _SHARE_BYTES)))
    return [
        _TableTask(options.broker, framing, steps, table, share, shares, is_repeat=share > 0)
        for share in range(shares)
    ]


@dataclasses.dataclass
class _LatestTask(Task):
    table: LatestTable

    def batches(self, names: Sequence[str], bad_records: str) -> Iterator[Any]:
        keeps_bad = bad_records == "keep"
        more = [*self.table.columns, POSITION, *([REASON] if keeps_bad else [])]
        wanted, bad = list(dict.fromkeys([*names, *more])), []

        def good(steps: Iterable[Step]) -> Iterator[Any]:
            for batch in Task(self.broker, self.framing, list(steps)).batches(wanted, bad_records):
                if keeps_bad:
                    bad.append(batch.filter(batch[REASON].is_valid()))
                    batch = batch.filter(batch[REASON].is_null())
                yield batch

        by_journal = itertools.groupby(self.steps, lambda step: step.journal)
        yield from self._latest((journal, good(steps)) for journal, steps in by_journal)
        if not self.is_repeat:
            yield from bad

    def _latest(self, journals: Iterator[tuple[str, Iterator[Any]]]) -> Iterable[Any]:
        raise NotImplementedError


@dataclasses.dataclass
class _JournalTask(_LatestTask):
    """Its steps are one journal. It reads the other `spans` only if it finds a stray."""

    spans: list[tuple[JournalSpan, JournalOffset]]
    skip_gaps: bool

    def _latest(self, journals: Iterator[tuple[str, Iterator[Any]]]) -> Iterable[Any]:
        journal, batches = next(journals)
        latest = keep_latest(batches, self.table.columns)
        if len(self.spans) > 1:
            strays = [rows.filter(self.table.are_strays(journal, rows)) for rows in latest]
            if keys := [identities(rows, self.table.columns) for rows in strays if rows.num_rows]:
                self._check_nowhere_else(journal, pa.concat_arrays(keys))
        return latest

    def _check_nowhere_else(self, journal: str, keys: Any) -> None:
        index, columns = BlockIndex(self.broker, self.framing, None), self.table.columns
        for span, start in (one for one in self.spans if one[0].journal != journal):
            plan = JournalPlanner(index, span.journal, start, self.skip_gaps).plan_all(span.end)
            other = Task(self.broker, self.framing, plan.steps)
            # Its own task deals with a journal's bad records.
            for batch in other.batches([*columns, POSITION, REASON], "keep"):
                rows = batch.filter(batch[REASON].is_null())
                if (twice := rows.filter(pc.is_in(identities(rows, columns), keys))).num_rows:
                    self.table.refuse(twice, (journal, span.journal))


@dataclasses.dataclass
class _TableTask(_LatestTask):
    """Its steps are the whole table, of whose keys it gives one share."""

    share: int
    shares: int

    def _latest(self, journals: Iterator[tuple[str, Iterator[Any]]]) -> Iterable[Any]:
        table, kept, names, eras = self.table, [], [], []
        for journal, batches in journals:
            cuts = [cut.offsets.get(journal, 0) for cut in table.record.cuts]
            for rows in keep_latest(map(self._own_share, batches), table.columns):
                kept.append(rows)
                names.append(journal)
                offsets = rows[POSITION].to_numpy()
                eras.append(sum((offsets >= cut for cut in cuts), np.zeros(len(offsets), np.int64)))
        if not kept:
            return []
        keys = pa.concat_arrays([identities(rows, table.columns) for rows in kept])
        key, era = pc.dictionary_encode(keys).indices.to_numpy(), np.concatenate(eras)
        last_era = np.zeros(len(key), np.int64)
        np.maximum.at(last_era, key, era)
        wins = era == last_era[key]
        every = pa.Table.from_batches(kept)
        if (counts := np.bincount(key[wins])).max() > 1:
            tied = np.flatnonzero(wins & (key == counts.argmax()))
            places = np.repeat(np.arange(len(kept)), list(map(len, kept)))[tied]
            table.refuse(every.take(tied), (names[place] for place in places))
        return list(every.filter(wins).to_batches())

    def _own_share(self, rows: Any) -> Any:
        if self.shares == 1:
            return rows
        found = partitions_of(identities(rows, self.table.columns), [""] * self.shares)
        return rows.filter(found == self.share)

"""Appends the rows of a load so that each lands once, whoever else is at work or was killed.

Each journal has a register for the load, which says up to which row of the file it has its share.
An append moves that register and is conditional on it, so of two that offer a row, one fails.

Appends state the table's version. Once its partitions have changed, the old registers cannot move,
so the ledger records where they stand, and the other rows are dealt anew, under another register.
"""

import concurrent.futures
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from newsreel.client.blocking import BlockingJournalClient, submit_on
from newsreel.client.tables import Table, framing_of
from newsreel.formats.arrow.codec import encode_frames, join_frames
from newsreel.formats.arrow.keys import partitions_of, split_by_partition, table_partitions
from newsreel.formats.errors import RecordError
from newsreel.formats.framing import Framing
from newsreel.formats.keys.table_key import TableKey
from newsreel.ingest.load.entries import Deal, Finished, Load
from newsreel.ingest.load.following import is_dealt_as, key_today, names_today, table_now
from newsreel.ingest.load.ledger import Ledger
from newsreel.ingest.read.blocks import BLOCK_CELLS, Fault, RawRows
from newsreel.ingest.read.scan import ScannedFile
from newsreel.ingest.report import Progress
from newsreel.ingest.types.columns import convert
from newsreel.model.errors import (
    DamagedDataError,
    InvalidInputError,
    JournalNotFoundError,
    RegisterMismatchError,
    TableChangedError,
)
from newsreel.model.registers import RESET, make_conditions
from newsreel.model.spec import JournalSpec
from newsreel.model.table_changes import from_specs
from newsreel.model.values import Commit, Journal
from newsreel.tables import dead_letters

_REGISTER = "ingest/load/"
# Counts the times that finished loads' registers were cleared away. Without it, a process that
# stalled before its first append would take a cleared register for a load not yet begun.
_SWEEPS = "ingest/sweeps"


class _Share(NamedTuple):
    """A journal's part of the rows before `end`: their numbers in the file, and their frames."""

    rows: np.ndarray
    frames: pa.Array
    end: int


class _Destination:
    """One journal, with at most one append under way."""

    def __init__(
        self,
        client: BlockingJournalClient,
        journal: Journal,
        load: Load,
        ledger: Ledger,
        may_repeat: bool,
    ) -> None:
        self._client = client
        self._name = journal.name
        self._stamp = journal.table and journal.table.stamp
        self._is_keyed = load.key is not None and journal.name != load.bad_rows_journal
        self._load = load
        self._ledger = ledger
        self._may_repeat = may_repeat
        self._register = _register_of(load, journal.name)
        self._pending: tuple[concurrent.futures.Future[Commit], _Share] | None = None
        self.appended = 0
        self._look()

    def _look(self) -> None:
        head = self._client.head(self._name)
        self._registers = {name: str(value) for name, value in head.registers.items()}
        self.next_row = int(self._registers.get(self._register, self._load.first_row))
        self.end = head.offset

    def check_not_reset(self) -> None:
        """A reset clears the register, which would pass for a load not yet begun.

        Refresh the ledger first, since the register of a finished load is cleared too.
        """
        load = self._load
        if self._register in self._registers or load.id in self._ledger.finished:
            return
        if not self._may_repeat and load.may_have_lost(self._client.journal(self._name)):
            raise DamagedDataError(
                f"cannot tell which of rows {load.first_row + 1:,} to {load.rows:,} of "
                f"{load.origin} are in {self._name}: it was reset while they were being added. "
                "Pass --allow-changed to add its share again, which repeats any that it has, "
                "or ingest into a new table."
            )

    def offer(self, share: _Share) -> None:
        self.settle()
        skipped = int(np.searchsorted(share.rows, self.next_row))
        if skipped == len(share.rows) or self._load.id in self._ledger.finished:
            return
        share = _Share(share.rows[skipped:], share.frames[skipped:], share.end)
        check = ",".join(
            f"{name}={self._registers[name]}" if name in self._registers else f"!{name}"
            for name in (self._register, _SWEEPS, RESET)
        )
        changes = self._sweep() | {self._register: str(share.end)}
        conditions = make_conditions(None, check, changes)
        assert conditions is not None
        stamped = replace(conditions, table=self._stamp, keyed=self._is_keyed)
        future = submit_on(self._client, self._name, join_frames(share.frames), stamped)
        self._pending = future, share
        self._registers = {n: v for n, v in (self._registers | changes).items() if v is not None}
        self.next_row = share.end

    def _sweep(self) -> dict[str, str | None]:
        if RESET in self._registers:
            # A reset swept them all. Its offset is a count that no stalled process has seen.
            return {RESET: None, _SWEEPS: self._registers[RESET]}
        stale = [
            name
            for name in self._registers
            if name.startswith(_REGISTER)
            and name.removeprefix(_REGISTER).partition("/")[0] in self._ledger.finished
        ]
        if not stale:
            return {}
        return {**dict.fromkeys(stale), _SWEEPS: str(int(self._registers.get(_SWEEPS, 0)) + 1)}

    def settle(self) -> None:
        while self._pending:
            (future, share), self._pending = self._pending, None
            try:
                self.end = future.result().end
                self.appended += len(share.rows)
            except RegisterMismatchError:
                # In this order: a register that is gone by now has its load finished by then.
                self._look()
                self._ledger.refresh()
                self.check_not_reset()
                self.offer(share)


def _register_of(load: Load, journal: str) -> str:
    is_dealt_anew = load.earlier and journal != load.bad_rows_journal
    return _REGISTER + load.id + (f"/{len(load.earlier)}" if is_dealt_anew else "")


def count_missing(client: BlockingJournalClient, load: Load, scan: ScannedFile) -> int:
    """How many rows it would take to finish the load."""
    reached = dict.fromkeys(load.journals, load.first_row)
    for name in reached:
        with contextlib.suppress(JournalNotFoundError):
            registers = client.head(name).registers
            reached[name] = int(str(registers.get(_register_of(load, name), load.first_row)))
    deals = (*load.earlier, Deal(load.journals, load.key, list(reached.values()), load.by_value))
    count = 0
    for first, block in scan.spill.blocks(min(reached.values()), load.rows):
        batch, faults = convert(block.with_constants(load.folders), load.columns_to_finish)
        rows = load.rows_to_add(first, len(block), faults)
        count += len(_not_reached(load, deals, batch, rows, first))
    return count


def was_ingested_into(client: BlockingJournalClient, journal: str) -> bool:
    return any(name.startswith(_REGISTER) for name in client.head(journal).registers)


class Delivery:
    """Appends the loads of one run. `letters` is the journal for bad rows that the run has."""

    def __init__(
        self,
        client: BlockingJournalClient,
        ledger: Ledger,
        table: Table,
        letters: str | None,
        progress: Progress,
        may_repeat: bool,
    ) -> None:
        self.table = table
        self.letters = letters
        self._client = client
        self._ledger = ledger
        self._progress = progress
        self._may_repeat = may_repeat

    def placed(self, load: Load) -> Load:
        """A new load, with the journals that its rows are to go to."""
        names = [*self.table.journal_names, *filter(None, [self.letters])]
        return replace(
            load,
            key=key_today(load, self.table),
            journals=self.table.journal_names,
            bad_rows_journal=self.letters,
            heads={name: self._client.head(name).offset for name in names},
        )

    def deliver(self, load: Load, scan: ScannedFile, end_row: int) -> None:
        """Append what is still missing of the load's rows before `end_row`, and finish it."""
        while True:
            # In this order, so that the table is no older than what the ledger says of it.
            self._ledger.refresh()
            if load.id in self._ledger.finished:
                return
            load, table = self._ledger.latest(load), table_now(self._client, self.table)
            try:
                letters = self._letters_journal(load)
                if not is_dealt_as(load, table):
                    self._ledger.begin(self._dealt_anew(load, table))
                elif load.bad_rows_journal and letters is None:
                    self._ledger.begin(self._with_new_letters(load))
                else:
                    self._append(load, table, letters, scan, end_row)
                    return
            except TableChangedError:
                pass
            except JournalNotFoundError as error:
                if error.journal not in table.journal_names:
                    raise

    def _letters_journal(self, load: Load) -> Journal | None:
        with contextlib.suppress(JournalNotFoundError):
            return self._client.journal(load.bad_rows_journal) if load.bad_rows_journal else None
        return None

    def _with_new_letters(self, load: Load) -> Load:
        if self.letters in (None, load.bad_rows_journal):
            raise InvalidInputError(
                f"{load.bad_rows_journal}, which was to take the bad rows of {load.origin}, has "
                "been deleted. Run this again with --dead-letters."
            )
        assert self.letters is not None
        heads = load.heads | {self.letters: self._client.head(self.letters).offset}
        return replace(load, bad_rows_journal=self.letters, heads=heads)

    def _dealt_anew(self, load: Load, table: Table) -> Load:
        """A journal that has left the table took its share along, which is then added again."""
        reached = dict.fromkeys(load.journals, load.first_row)
        for journal in table.journals:
            if journal.name in reached:
                destination = self._destination(journal, load)
                destination.check_not_reset()
                reached[journal.name] = destination.next_row
        heads = {name: self._client.head(name).offset for name in table.journal_names}
        return replace(
            load,
            version=2,
            journals=table.journal_names,
            key=key_today(load, table),
            heads=heads | load.heads,
            table=table.record.id if table.record else "",
            named_at=load.versions_in(table)[0],
            dealt_at=table.record.version if table.record else 1,
            earlier=(
                *load.earlier,
                Deal(load.journals, load.key, list(reached.values()), load.by_value),
            ),
        )

    def _destination(self, journal: Journal, load: Load) -> _Destination:
        return _Destination(self._client, journal, load, self._ledger, self._may_repeat)

    def _append(
        self, load: Load, table: Table, letters: Journal | None, scan: ScannedFile, end_row: int
    ) -> None:
        partitions = [self._destination(journal, load) for journal in table.journals]
        aside = [self._destination(letters, load)] if letters else []
        self._ledger.refresh()
        if load.id in self._ledger.finished:
            return
        for destination in (*partitions, *aside):
            destination.check_not_reset()
        framing, names = table.framing(), names_today(load, table)
        begin = min(destination.next_row for destination in (*partitions, *aside))
        most_rows = BLOCK_CELLS // max(len(framing.schema or ()), 1)
        try:
            for first, block in _blocks(scan, begin, end_row, most_rows):
                batch, faults = convert(block.with_constants(load.folders), load.columns_to_finish)
                if faults and not letters:
                    raise scan.refusal_of(block, faults)
                end = first + len(block)
                good = load.rows_to_add(first, len(block), faults)
                for index, rows, frames in _shares(load, framing, names, batch, good, first):
                    partitions[index].offer(_Share(rows, frames, end))
                if faults and letters:
                    bad = encode_frames(
                        framing_of(letters), _letters(table.name, scan, block, faults)
                    )
                    aside[0].offer(_Share(first + np.array(sorted(faults)), bad, end))
                self._progress(f"Appending {scan.report.name}", end - begin, end_row - begin)
            for destination in (*partitions, *aside):
                destination.settle()
        except (TableChangedError, JournalNotFoundError):
            for destination in (*partitions, *aside):
                with contextlib.suppress(TableChangedError, JournalNotFoundError):
                    destination.settle()
            raise
        finally:
            scan.report.added += sum(one.appended for one in partitions)
            scan.report.set_aside += sum(one.appended for one in aside)
        ends = {name: one.end for name, one in zip(table.journal_names, partitions, strict=True)}
        self._ledger.record(Finished(id=load.id, ends=ends))


def _blocks(
    scan: ScannedFile, begin: int, end: int, most_rows: int
) -> Iterator[tuple[int, RawRows]]:
    for first, block in scan.spill.blocks(begin, end):
        for start in range(0, len(block), most_rows):
            yield first + start, block.slice(start, start + most_rows)


def _shares(
    load: Load,
    framing: Framing,
    names: dict[str, str],
    batch: pa.RecordBatch,
    rows: np.ndarray,
    first: int,
) -> Iterator[tuple[int, np.ndarray, pa.Array]]:
    """Each partition's part of `rows`, with their frames. The batch begins at the row `first`."""
    rows = _not_reached(load, load.earlier, batch, rows, first)
    if not len(rows):
        return
    batch = _rows_of(batch, rows - first)
    columns = {new: batch[old] for old, new in names.items()}
    blank = {next(iter(framing.schema or ())): pa.nulls(len(rows))}
    try:
        frames = encode_frames(framing, pa.record_batch(columns or blank))
    except RecordError as error:
        if all(
            framing.schema and framing.schema.get(names.get(c.name, ""), c.type) == c.type
            for c in load.columns
        ):
            raise
        raise RecordError(
            f"the table's types have changed since {load.origin} was begun, and its other rows no "
            f"longer fit: {error} To have them all, ingest it into a new table."
        ) from None
    if len(load.journals) == 1:
        yield 0, rows, frames
        return
    for index, chosen in split_by_partition(_partitions(load, load, batch, rows)):
        yield index, rows[chosen], frames.take(chosen)


def _not_reached(
    load: Load, deals: tuple[Deal, ...], batch: pa.RecordBatch, rows: np.ndarray, first: int
) -> np.ndarray:
    for deal in deals:
        keys = _rows_of(batch, rows - first)
        rows = rows[rows >= np.array(deal.reached)[_partitions(load, deal, keys, rows)]]
    return rows


def _rows_of(batch: pa.RecordBatch, indices: np.ndarray) -> pa.RecordBatch:
    is_whole = len(indices) == batch.num_rows or not batch.num_columns
    return batch if is_whole else batch.take(indices)


def _partitions(
    load: Load, deal: Load | Deal, batch: pa.RecordBatch, rows: np.ndarray
) -> np.ndarray:
    if deal.key is None or not len(rows):
        return np.asarray(rows % len(deal.journals))
    if deal.key and deal.by_value:
        spec = JournalSpec(deal.journals[0], schema={c.name: c.type for c in load.columns})
        record = replace(from_specs("", [spec]), key=deal.key, partitions=tuple(deal.journals))
        return table_partitions(TableKey(record), batch)
    return partitions_of(batch[deal.key] if deal.key else pa.nulls(len(rows)), deal.journals)


def _letters(
    table: str, scan: ScannedFile, block: RawRows, faults: dict[int, Fault]
) -> pa.RecordBatch:
    return dead_letters.as_batch(
        [
            dead_letters.dead_letter(
                fault.reason,
                block.texts[row].as_py().encode(),
                table_name=table,
                file=scan.report.name,
                line=block.lines[row].as_py(),
                column_name=None if fault.column is None else str(fault.column),
            )
            for row, fault in sorted(faults.items())
        ]
    )

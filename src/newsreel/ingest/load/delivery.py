"""Appends the rows of a load so that each lands once, whoever else is at work or was killed.

Each journal has a register for the load, which says up to which row of the file it has its share.
An append moves that register and is conditional on it, so of two that offer a row, one fails.
"""

import concurrent.futures
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from newsreel.client.blocking import BlockingJournalClient
from newsreel.client.tables import framing_of
from newsreel.formats.arrow.codec import encode_frames, join_frames
from newsreel.formats.arrow.keys import partitions_of, split_by_partition
from newsreel.formats.framing import Framing
from newsreel.ingest.load.ledger import Ledger, Load
from newsreel.ingest.read.blocks import BLOCK_CELLS, Fault, RawRows
from newsreel.ingest.read.scan import ScannedFile
from newsreel.ingest.report import Progress
from newsreel.ingest.types.columns import convert
from newsreel.model.errors import DamagedDataError, RegisterMismatchError
from newsreel.model.registers import RESET
from newsreel.model.values import Commit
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
        self, client: BlockingJournalClient, name: str, load: Load, ledger: Ledger, may_repeat: bool
    ) -> None:
        self._client = client
        self._name = name
        self._load = load
        self._ledger = ledger
        self._may_repeat = may_repeat
        self._register = _REGISTER + load.id
        self._pending: tuple[concurrent.futures.Future[Commit], _Share] | None = None
        self.appended = 0
        self._look()

    def _look(self) -> None:
        head = self._client.head(self._name)
        self._registers = {name: str(value) for name, value in head.registers.items()}
        self.next_row = int(self._registers.get(self._register, self._load.first_row))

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
        future = self._client.submit(
            self._name, join_frames(share.frames), check_registers=check, set_registers=changes
        )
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
            if name.startswith(_REGISTER) and name.removeprefix(_REGISTER) in self._ledger.finished
        ]
        if not stale:
            return {}
        return {**dict.fromkeys(stale), _SWEEPS: str(int(self._registers.get(_SWEEPS, 0)) + 1)}

    def settle(self) -> None:
        while self._pending:
            (future, share), self._pending = self._pending, None
            try:
                future.result()
                self.appended += len(share.rows)
            except RegisterMismatchError:
                # In this order: a register that is gone by now has its load finished by then.
                self._look()
                self._ledger.refresh()
                self.check_not_reset()
                self.offer(share)


def was_ingested_into(client: BlockingJournalClient, journal: str) -> bool:
    return any(name.startswith(_REGISTER) for name in client.head(journal).registers)


def deliver(
    client: BlockingJournalClient,
    ledger: Ledger,
    load: Load,
    scan: ScannedFile,
    table: str,
    end_row: int,
    progress: Progress,
    may_repeat: bool,
) -> None:
    """Append what is still missing of the load's rows before `end_row`, and finish it."""
    names = [*load.journals, *filter(None, [load.bad_rows_journal])]
    destinations = [_Destination(client, name, load, ledger, may_repeat) for name in names]
    ledger.refresh()
    if load.id in ledger.finished:
        return
    for destination in destinations:
        destination.check_not_reset()
    framings = [framing_of(client.journal(name)) for name in (names[0], names[-1])]
    begin = min(destination.next_row for destination in destinations)
    width = len(framings[0].schema or ())
    for first, block in _blocks(scan, begin, end_row, BLOCK_CELLS // max(width, 1)):
        batch, faults = convert(block, load.columns)
        if faults and not load.bad_rows_journal:
            raise scan.refusal_of(block, faults)
        for index, share in _shares(load, framings[0], batch, faults, first, len(block)):
            destinations[index].offer(share)
        if faults:
            frames = encode_frames(framings[1], _letters(table, scan, block, faults))
            rows = first + np.array(sorted(faults))
            destinations[-1].offer(_Share(rows, frames, first + len(block)))
        progress(f"Appending {scan.report.name}", first + len(block) - begin, end_row - begin)
    for destination in destinations:
        destination.settle()
    scan.report.added += sum(one.appended for one in destinations[: len(load.journals)])
    scan.report.set_aside += destinations[-1].appended if load.bad_rows_journal else 0
    ledger.finish(load)


def _blocks(
    scan: ScannedFile, begin: int, end: int, most_rows: int
) -> Iterator[tuple[int, RawRows]]:
    for first, block in scan.spill.blocks(begin, end):
        for start in range(0, len(block), most_rows):
            yield first + start, block.slice(start, start + most_rows)


def _shares(
    load: Load,
    framing: Framing,
    batch: pa.RecordBatch,
    faults: dict[int, Fault],
    first: int,
    count: int,
) -> Iterator[tuple[int, _Share]]:
    if not batch.num_columns:
        batch = pa.record_batch({next(iter(framing.schema or ())): pa.nulls(count)})
    good = np.delete(np.arange(count), list(faults))
    batch = batch.take(good) if faults else batch
    rows, frames = first + good, encode_frames(framing, batch)
    if len(load.journals) == 1 or not len(rows):
        yield 0, _Share(rows, frames, first + count)
        return
    if load.key is None:
        partitions = rows % len(load.journals)
    else:
        partitions = partitions_of(batch[load.key], load.journals)
    for index, chosen in split_by_partition(partitions):
        yield index, _Share(rows[chosen], frames.take(chosen), first + count)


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

"""Blocks for a subscription that yields Arrow batches. An item is a row's offset."""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from newsreel.formats.arrow.buffers import Numbers
from newsreel.formats.arrow.codec import Rows, decode_batch, decode_checking_all
from newsreel.formats.errors import OnBad
from newsreel.formats.framing import Framing
from newsreel.formats.undecoded import Undecoded
from newsreel.formats.uuids import ACK_TXN, CONTINUE_TXN
from newsreel.messages.subscribe.blocks import LONG_RUN, Block, Blocks, Owed
from newsreel.records.sequencer import Stamps

ALL_COLUMNS = "*"


def _partitions(journal: str, owed: Owed, places: Numbers) -> Any:
    return pa.repeat(journal, len(places))


def _numbers(journal: str, owed: Owed, places: Numbers) -> Any:
    if owed.number is None:
        return pa.nulls(len(places), pa.int64())
    return pa.array(places + owed.number, pa.int64())


def _times(journal: str, owed: Owed, places: Numbers) -> Any:
    times = np.array(owed.times, np.int64)[places]
    return pa.array(times, pa.timestamp("us", "UTC"), mask=times == 0)


# Columns that a reader gets only by naming them. A table's own of these names come first.
_ADDED = {"_partition": _partitions, "_number": _numbers, "_time": _times}


class ArrowBlocks(Blocks):
    def __init__(
        self, journal: str, framing: Framing, on_bad: OnBad, columns: Sequence[str] | None
    ) -> None:
        super().__init__(journal, framing, on_bad)
        self._asked = columns
        self._added = [
            one for one in columns or () if one in _ADDED and one not in (framing.schema or ())
        ]
        own = [name for name in columns or () if name not in self._added]
        self._columns = None if columns is None or ALL_COLUMNS in own else own
        self._stored: list[Rows] = []

    def decode(self, undecoded: Undecoded, final: bool) -> Block:
        decode = decode_batch if self.on_bad is None else decode_checking_all
        rows = decode(
            self.framing,
            undecoded.data,
            journal=self.journal,
            offset=undecoded.offset,
            columns=self._columns,
            final=final,
            after=undecoded.oversized,
        )
        offsets, ends = rows.offsets.tolist(), rows.ends.data
        if offsets:
            # These are decoded again after a look for a newer schema.
            if self._stored and np.array_equal(self._stored[-1].offsets, rows.offsets):
                self._stored.pop()
            hidden = self.sieve(undecoded, final) if self.sieve else None
            self._stored.append(_without(rows, hidden) if hidden else rows)
        if not rows.clocks.any():
            return Block(offsets, None, rows.end, not rows.bad, ends)
        sizes = (rows.ends - rows.offsets).tolist()
        fields = (rows.producers.tolist(), rows.clocks.tolist(), rows.flags.tolist())
        return Block(offsets, Stamps(*fields, offsets, sizes), rows.end, not rows.bad, ends)

    def offsets(self, items: Sequence[Any]) -> list[int]:
        return list(items)

    def long_runs(self, stamps: Stamps) -> list[tuple[int, int]]:
        rows = self._stored[-1]
        pending = rows.flags == CONTINUE_TXN
        follows = pending[1:] & pending[:-1] & (rows.producers[1:] == rows.producers[:-1])
        follows &= rows.clocks[1:] > rows.clocks[:-1]
        edges = [0, *(np.flatnonzero(~follows) + 1).tolist(), len(rows)]
        return [(first, stop) for first, stop in pairwise(edges) if stop - first >= LONG_RUN]

    def deliver(self, owed: Owed) -> tuple[Any, int]:
        batch, places, used = self._take(np.array(owed.items, np.int64))
        if self._asked is None or not (self._added or self._columns is None):
            return batch, used
        added = {name: _ADDED[name](self.journal, owed, places) for name in self._added}
        own = batch.schema.names
        asked = chain.from_iterable(own if one == ALL_COLUMNS else [one] for one in self._asked)
        return pa.record_batch(
            {one: added[one] if one in added else batch[one] for one in asked}
        ), used

    def _take(self, wanted: Numbers) -> tuple[Any, Numbers, int]:
        """A batch, the places of its rows among `wanted`, and how many of those it used."""
        last = self._stored[-1]
        if not last.bad and np.array_equal(wanted, last.offsets):
            return last.take(kept := last.kept()), kept, len(wanted)
        if self.on_bad is None:
            bad = [error.offset for rows in self._stored for error in rows.bad.values()]
            if len(hits := np.flatnonzero(np.isin(wanted, bad))):
                wanted = wanted[: max(1, hits[0])]
        unfound = np.ones(len(wanted), bool)
        batches, places = [], []
        # A replay decodes rows again, so the same offset may be stored twice.
        for rows in reversed(self._stored):
            indices = np.searchsorted(rows.offsets, wanted).clip(max=len(rows) - 1)
            here = np.flatnonzero(unfound & (rows.offsets[indices] == wanted))
            unfound[here] = False
            kept = rows.kept(indices[here], self.on_bad)
            batches.append(rows.take(kept))
            places.append(here[np.isin(indices[here], kept)] if len(kept) < len(here) else here)
            if not unfound.any():
                break
        batch = pa.concat_batches(batches[::-1])
        order = np.concatenate(places[::-1])
        if (np.diff(order) < 0).any() and batch.num_columns:
            batch = batch.take(np.argsort(order))
        return batch, np.sort(order), len(wanted)

    def keep_only(self, items: Callable[[], list[Any]]) -> None:
        wanted = np.array(items(), np.int64)
        if not len(wanted):
            self._stored.clear()
        subsets = (
            rows.subset(np.flatnonzero(np.isin(rows.offsets, wanted))) for rows in self._stored
        )
        self._stored = [rows for rows in subsets if len(rows)]


def _without(rows: Rows, offsets: set[int]) -> Rows:
    """These pass for ACKs, which are never taken."""
    hidden = np.isin(rows.offsets, list(offsets))
    bad = {index: error for index, error in rows.bad.items() if not hidden[index]}
    return dataclasses.replace(rows, flags=np.where(hidden, ACK_TXN, rows.flags), bad=bad)

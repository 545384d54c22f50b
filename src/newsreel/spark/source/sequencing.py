"""Read-committed sequencing over runs of messages, so that tasks can read a journal in parallel.

A run is one producer's consecutive messages with the same flags and rising clocks. The rules
accept a range of clocks from each run, so a few numbers a run decide what every task delivers,
with exactly the outcome of reading message by message. No I/O.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import msgspec
import numpy as np

from newsreel.formats.arrow.buffers import Numbers
from newsreel.formats.arrow.codec import Rows
from newsreel.formats.uuids import ACK_TXN, CONTINUE_TXN

# The clocks of a run that are delivered: above the first number, and up to the second.
Clocks: TypeAlias = tuple[int, int]
NO_CLOCKS = (0, 0)


class MessageRun(msgspec.Struct, frozen=True, array_like=True, gc=False):
    offset: int
    last_offset: int
    producer: int
    flags: int
    first_clock: int
    last_clock: int


class ProducerClocks(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """`open_at` is the offset from which the producer has messages that wait for an ACK."""

    acked: int
    high: int
    open_at: int | None = None


def find_runs(rows: Rows) -> tuple[list[MessageRun], Numbers]:
    """The runs by offset, and each record's place in that list: -1 if it has no clock."""
    stamped = np.flatnonzero(rows.clocks)
    places = np.full(len(rows), -1, np.int64)
    if not len(stamped):
        return [], places
    order = stamped[np.argsort(rows.producers[stamped], kind="stable")]
    producers, flags, clocks = rows.producers[order], rows.flags[order], rows.clocks[order]
    starts = np.ones(len(order), bool)
    starts[1:] = (
        (producers[1:] != producers[:-1])
        | (flags[1:] != flags[:-1])
        | (clocks[1:] <= clocks[:-1])
        | (flags[1:] == ACK_TXN)
    )
    firsts, lasts = order[starts], order[np.roll(starts, -1)]
    by_offset = np.argsort(firsts)
    places[order] = np.argsort(by_offset)[np.cumsum(starts) - 1]
    firsts, lasts = firsts[by_offset], lasts[by_offset]
    fields = (
        *(rows.offsets[firsts], rows.offsets[lasts]),
        *(rows.producers[firsts], rows.flags[firsts]),
        *(rows.clocks[firsts], rows.clocks[lasts]),
    )
    return list(map(MessageRun, *(field.tolist() for field in fields))), places


def delivered_mask(rows: Rows, delivered: Sequence[Clocks], unstamped: bool) -> Numbers:
    """Which records to deliver, given the clocks for each run and the fate of those with none."""
    runs, places = find_runs(rows)
    assert len(runs) == len(delivered), "these are not the bytes that were planned"
    above, up_to = np.array([*delivered, NO_CLOCKS], np.uint64)[places].T
    return np.where(places < 0, unstamped, (rows.clocks > above) & (rows.clocks <= up_to))


class RunSequencer:
    """Takes runs in order of offset.

    `producers` is their state so far, least recently active first. `delivered` has the clocks of
    each run that commits, by the run's offset. A span that was already open at the start has no
    runs here: if it commits, `resumed` has the clock of its producer's ACK.
    """

    def __init__(self, producers: Mapping[int, ProducerClocks] | None = None) -> None:
        self.producers = dict(producers or {})
        self.delivered: dict[int, Clocks] = {}
        self.resumed: dict[int, int] = {}
        self._carried = {id: s for id, s in self.producers.items() if s.open_at is not None}
        self._undecided = set(self._carried)
        self._spans: dict[int, list[tuple[int, int]]] = {}

    def add(self, runs: Iterable[MessageRun]) -> None:
        for run in runs:
            state = self.producers.pop(run.producer, None)
            state = state or ProducerClocks(run.first_clock - 1, run.first_clock - 1)
            self.producers[run.producer] = self._step(run, state)

    def _step(self, run: MessageRun, state: ProducerClocks) -> ProducerClocks:
        clock = run.last_clock
        if run.flags == CONTINUE_TXN:
            if clock <= state.high:
                return state
            self._spans.setdefault(run.producer, []).append((run.offset, state.high))
            open_at = run.offset if state.open_at is None else state.open_at
            return ProducerClocks(state.acked, clock, open_at)
        if run.flags != ACK_TXN:
            if clock <= state.acked:
                return state
            self.delivered[run.offset] = (state.acked, clock)
        span = self._spans.pop(run.producer, ())
        if run.flags == ACK_TXN and clock > state.acked:
            self.delivered.update((offset, (above, clock)) for offset, above in span)
            if run.producer in self._undecided:
                self.resumed[run.producer] = clock
        self._undecided.discard(run.producer)
        return ProducerClocks(clock, clock)

    @property
    def resumed_from(self) -> int | None:
        """Where the earliest of the resumed spans begins."""
        return min((self._carried[id].open_at or 0 for id in self.resumed), default=None)

    def add_earlier(self, runs: Iterable[MessageRun]) -> None:
        """Decide on the runs from `resumed_from` up to the start."""
        high = {id: self._carried[id].acked for id in self.resumed}
        for run in runs:
            if run.producer not in high or run.flags != CONTINUE_TXN:
                continue
            if run.last_offset >= (self._carried[run.producer].open_at or 0):
                self.delivered[run.offset] = (high[run.producer], self.resumed[run.producer])
                high[run.producer] = max(high[run.producer], run.last_clock)

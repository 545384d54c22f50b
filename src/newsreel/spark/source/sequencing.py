"""Read-committed sequencing over runs of messages, so that tasks can read a journal in parallel.

A run is one producer's consecutive messages with the same flags and rising clocks. The rules
accept a range of clocks from each run, so a few numbers a run decide what every task delivers,
with exactly the outcome of reading message by message. No I/O.

Only `Sequencer` knows when a producer is forgotten. Runs cannot show that, so where it could
change the outcome they raise a doubt, and that block is sequenced again a message at a time.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import msgspec
import numpy as np

from newsreel.formats.arrow.buffers import Numbers
from newsreel.formats.arrow.codec import Rows
from newsreel.formats.uuids import ACK_TXN, CONTINUE_TXN
from newsreel.records import sequencer
from newsreel.records.sequencer import ProducerState, Sequencer, Stamps

# The clocks of a run that are delivered: above the first number, and up to the second.
Clocks: TypeAlias = tuple[int, int]
NO_CLOCKS = (0, 0)
LAST_CLOCK = (1 << 64) - 1


class MessageRun(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Its last message ends at `end`. Its block has so many rows before it that are `alone`."""

    offset: int
    end: int
    producer: int
    flags: int
    first_clock: int
    last_clock: int
    count: int
    alone: int

    def count_of(self, clocks: Clocks) -> int | None:
        """How many of its messages have these clocks; None if only they can tell."""
        above, up_to = clocks
        if above < self.first_clock and self.last_clock <= up_to:
            return self.count
        return 0 if above >= min(up_to, self.last_clock) or up_to < self.first_clock else None


class ProducerClocks(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """`open_at` is the offset from which the producer has messages that wait for an ACK."""

    acked: int
    high: int
    open_at: int | None = None


def clocks_of(states: Iterable[ProducerState]) -> dict[int, ProducerClocks]:
    """In the order of their clocks, as if that were the order in which they were active."""
    return {
        one.producer: ProducerClocks(one.acked, one.high, one.begin if one.begin >= 0 else None)
        for one in sorted(states, key=lambda one: one.high)
    }


def states_of(producers: Mapping[int, ProducerClocks]) -> list[ProducerState]:
    return [
        ProducerState(id, one.acked, one.high, -1 if one.open_at is None else one.open_at)
        for id, one in producers.items()
    ]


def are_alone(rows: Rows) -> Numbers:
    """Which are outside any transaction, and so commit where they lie, unless they are repeats."""
    return np.asarray((rows.clocks == 0) | ~np.isin(rows.flags, (CONTINUE_TXN, ACK_TXN)))


def find_runs(rows: Rows, singly: bool = False) -> tuple[list[MessageRun], Numbers]:
    """The runs by offset, and each record's place in that list: -1 if it has no clock."""
    stamped = np.flatnonzero(rows.clocks)
    places = np.full(len(rows), -1, np.int64)
    if not len(stamped):
        return [], places
    order = stamped[np.argsort(rows.producers[stamped], kind="stable")]
    producers, flags, clocks = rows.producers[order], rows.flags[order], rows.clocks[order]
    starts = np.ones(len(order), bool)
    if not singly:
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
    alone = are_alone(rows)
    fields = (
        *(rows.offsets[firsts], rows.ends[lasts]),
        *(rows.producers[firsts], rows.flags[firsts]),
        *(rows.clocks[firsts], rows.clocks[lasts]),
        *(np.bincount(places[stamped]), (np.cumsum(alone) - alone)[firsts]),
    )
    return list(map(MessageRun, *(field.tolist() for field in fields))), places


def delivered_mask(
    rows: Rows, places: Numbers, delivered: Sequence[Clocks], unstamped: bool
) -> Numbers:
    """Which records to deliver, given the clocks for each run and the fate of those with none."""
    assert places.max(initial=-1) + 1 == len(delivered), "these are not the bytes that were planned"
    above, up_to = np.array([*delivered, NO_CLOCKS], np.uint64)[places].T
    return np.where(places < 0, unstamped, (rows.clocks > above) & (rows.clocks <= up_to))


class Transaction(msgspec.Struct, gc=False):
    """`runs` are in order, each with the clock above which its messages are no repeats.

    One that was `carried` in, with that state, lacks its runs from before the offset `met_at`.
    """

    runs: list[tuple[MessageRun, int]]
    carried: ProducerClocks | None = None
    met_at: int = 0
    is_hidden: bool = False


class RunSequencer:
    """Takes runs in order of offset, from `offset` on. No run has a clock above `newest`.

    `producers` is their state so far, least recently active first. None that it leaves out matters
    to a message whose clock is above `forgotten`. `hidden` has, by its producer, the beginning of
    each open transaction that is not to be delivered. `acks` are those that have committed any.
    `commits` has them with their transactions: all if it `keeps_all`, or else those carried in.
    """

    def __init__(
        self,
        offset: int,
        producers: Mapping[int, ProducerClocks],
        hidden: Mapping[int, int],
        forgotten: int,
        newest: int,
        keeps_all: bool = False,
    ) -> None:
        self.hidden = dict(hidden)
        self.commits: list[tuple[MessageRun, Transaction]] = []
        self.acks: list[MessageRun] = []
        self._keeps_all = keeps_all
        self._settled: dict[int, Clocks] = {}
        self.adopt(offset, producers)
        self.forgotten = forgotten
        self._newest = max(newest, forgotten, *(state.high for state in producers.values()))
        self._has_many_open = False

    def adopt(self, offset: int, producers: Mapping[int, ProducerClocks]) -> None:
        """Go on from this state, which is the whole of it at `offset`."""
        self.producers, self.forgotten = dict(producers), 0
        opened = {id: state for id, state in producers.items() if state.open_at is not None}
        self.hidden = {id: self.hidden[id] for id in opened if id in self.hidden}
        self._open = {
            id: Transaction([], state, offset, self.hidden.get(id) == state.open_at)
            for id, state in opened.items()
        }

    def add(self, runs: Sequence[MessageRun]) -> bool:
        """Whether the outcome is sure, whichever producers have been forgotten by now."""
        doubts, stale = 0, self._newest - sequencer.OPEN_HORIZON
        # A run may outlast the first message of any other.
        is_crowded = self.forgotten or len(self.producers) + len(runs) > sequencer.FEW_PRODUCERS
        for run in runs:
            if (state := self.producers.pop(run.producer, None)) is None:
                if run.first_clock <= self.forgotten:
                    doubts += run.flags != ACK_TXN or self.forgotten == LAST_CLOCK
                state = ProducerClocks(run.first_clock - 1, run.first_clock - 1)
            elif is_crowded and (state.acked < stale or run.first_clock <= state.high):
                doubts += self._may_be_forgotten(run, state)
            self.producers[run.producer] = self._step(run, state)
        return not doubts

    def add_exactly(self, messages: Iterable[MessageRun]) -> None:
        """Each run is one message. Call it just after `adopt`."""
        rule = Sequencer(states_of(self.producers))
        for one in messages:
            fields = (one.producer, one.last_clock, one.flags, one.offset, one.end - one.offset)
            rule.feed(Stamps(*zip(fields)), [None])
            self.add([one])
            if len(rule) != len(self.producers):
                self.adopt(one.end, clocks_of(rule.states()))

    def _may_be_forgotten(self, run: MessageRun, state: ProducerClocks) -> bool:
        """And whether that would matter."""
        if run.flags != ACK_TXN and run.first_clock > state.high:
            return False
        age, transaction = self._newest - state.acked, self._open.get(run.producer)
        if transaction is None:
            return run.flags != ACK_TXN and age > sequencer.IDLE_HORIZON
        if run.flags != ACK_TXN:
            return run.flags != CONTINUE_TXN
        was_among_many = self._has_many_open or transaction.carried is not None
        return was_among_many and age > sequencer.OPEN_HORIZON

    def _step(self, run: MessageRun, state: ProducerClocks) -> ProducerClocks:
        clock = run.last_clock
        if run.flags == CONTINUE_TXN:
            if clock <= state.high:
                return state
            if state.open_at is not None:
                self._open[run.producer].runs.append((run, state.high))
                return ProducerClocks(state.acked, clock, state.open_at)
            self._open[run.producer] = Transaction([(run, state.high)])
            if len(self._open) > sequencer.FEW_PRODUCERS:
                self._has_many_open = True
            return ProducerClocks(state.acked, clock, run.offset)
        if run.flags != ACK_TXN:
            if clock <= state.acked:
                return state
            self._settled[run.offset] = (state.acked, clock)
        if transaction := self._open.pop(run.producer, None):
            if self.hidden:
                self.hidden.pop(run.producer, None)
            if run.flags == ACK_TXN and clock > state.acked:
                self.acks.append(run)
                if self._keeps_all or transaction.carried:
                    self.commits.append((run, transaction))
                else:
                    for held, above in transaction.runs:
                        self._settled[held.offset] = (above, clock)
        return ProducerClocks(clock, clock)

    def resumed(self) -> list[tuple[int, int, Transaction]]:
        """Those to deliver that lack earlier runs, each with its producer and where it begins."""
        return [
            (ack.producer, one.carried.open_at or 0, one)
            for ack, one in self.commits
            if one.carried and not one.is_hidden
        ]

    def add_earlier(self, runs: Iterable[MessageRun]) -> None:
        """Complete the resumed transactions, given all runs from the first one's beginning on."""
        resumed = self.resumed()
        found: dict[int, list[MessageRun]] = {producer: [] for producer, _, _ in resumed}
        for run in runs:
            if run.flags == CONTINUE_TXN and run.producer in found:
                found[run.producer].append(run)
        for producer, begin, transaction in resumed:
            assert transaction.carried is not None
            high, earlier = transaction.carried.acked, []
            for run in found[producer]:
                if begin < run.end and run.offset < transaction.met_at:
                    earlier.append((run, high))
                    high = max(high, run.last_clock)
            transaction.runs[:0], transaction.carried = earlier, None

    def delivered(self) -> dict[int, Clocks]:
        """The clocks of each run that commits, by the run's offset."""
        return self._settled | {
            run.offset: (above, ack.last_clock)
            for ack, transaction in self.commits
            if not transaction.is_hidden
            for run, above in transaction.runs
        }

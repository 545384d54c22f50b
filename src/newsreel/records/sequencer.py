"""Read-committed sequencing for one journal: Gazette's rules, with no I/O and no clock.

Messages go in with their UUIDs' fields and come out in commit order, each once. What a message
is does not matter here. An open transaction that was dropped from memory comes out as a
`Replay`, which tells the caller what to read again.

Records' numbers rest on these rules, so the outcome depends on nothing but the messages: not on
how they are batched, on where a reader began, or on when it reads.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import msgspec

from newsreel.formats.uuids import ACK_TXN, CLOCKS_PER_SECOND, CONTINUE_TXN

# Of idle producers, and of those with a transaction open, so many of the latest are remembered.
# So is any that is within its horizon: an idle one of the very latest, an open one of those many.
FEW_PRODUCERS = 1024
IDLE_HORIZON = 600 * CLOCKS_PER_SECOND
OPEN_HORIZON = 30 * 86400 * CLOCKS_PER_SECOND
_FORGET_EVERY = 256
# An open transaction notes where so many of others' stretches lie within it, if they are so long.
MAX_SKIPS = 4096
LEAST_SKIP_BYTES = 16 << 10
_UNKNOWN_END = 1 << 63
_UNKNOWN_COUNT = -1 << 62


class Stamps(NamedTuple):
    """The UUID fields of consecutive messages, where each begins, and its size in bytes."""

    producers: Sequence[int]
    clocks: Sequence[int]
    flags: Sequence[int]
    offsets: Sequence[int]
    sizes: Sequence[int]


class Run(NamedTuple):
    """One producer's uncommitted messages, whose clocks rise from `first` to `last`."""

    producer: int
    first: int
    last: int
    begin: int
    end: int
    messages: int


class Replay(msgspec.Struct, tag="replay", omit_defaults=True):
    """Committed messages to read again: the producer's, from `begin` to `end`, whose clocks
    rise above `after` and do not pass `through`. None of them lies in the ranges `skips`.
    `count` is how many there are, or -1 if only reading them can tell."""

    producer: int
    begin: int
    end: int
    after: int
    through: int
    skips: tuple[tuple[int, int], ...] = ()
    count: int = -1

    def pick(self, stamps: Stamps, items: Iterable[Any]) -> list[Any]:
        """Those of the next messages that belong. The caller then moves `begin` and `count` on."""
        picked = []
        for producer, clock, flag, item in zip(*stamps[:3], items, strict=True):
            if producer == self.producer and flag == CONTINUE_TXN and clock > self.after:
                self.after = clock
                if clock <= self.through:
                    picked.append(item)
        return picked


class ProducerState(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """`begin` is where its open transaction starts, or -1 if it has none.

    `count` is how many messages that has, or -1 in what release 0.1.0 saved.
    """

    producer: int
    acked: int
    high: int
    begin: int
    count: int = -1


class _Span(msgspec.Struct, gc=False):
    """An open transaction. `held` alternates clocks and messages; it is None once spilled."""

    begin: int
    end: int
    high: int
    size: int
    held: list[Any] | None
    count: int
    skips: list[tuple[int, int]] | None = None

    def skip_to(self, offset: int) -> None:
        self.skips = self.skips or []
        if len(self.skips) < MAX_SKIPS:
            self.skips.append((self.end, offset))

    def replay(self, producer: int, ack_offset: int, after: int, through: int) -> Replay:
        end = min(self.end, ack_offset)
        count = max(self.count, -1) if self.high <= through else -1
        return Replay(producer, self.begin, end, after, through, tuple(self.skips or ()), count)


Committed: TypeAlias = list[list[Any] | Replay]


class Sequencer:
    def __init__(self, states: Iterable[ProducerState] = ()) -> None:
        self._acked: dict[int, int] = {}
        self._spans: dict[int, _Span] = {}
        for state in states:
            self._acked[state.producer] = state.acked
            if state.begin >= 0:
                count = _UNKNOWN_COUNT if state.count < 0 else state.count
                span = _Span(state.begin, _UNKNOWN_END, state.high, 0, None, count)
                self._spans[state.producer] = span

    def __len__(self) -> int:
        """How many producers it remembers."""
        return len(self._acked)

    @property
    def has_open_transactions(self) -> bool:
        return bool(self._spans)

    def feed(
        self, stamps: Stamps, items: Iterable[Any], commits: list[int] | None = None
    ) -> Committed:
        """Take the journal's next messages, and return those that are now committed.

        For each of those, or Replay, `commits` gets the offset of the frame that committed it.
        This is one flat loop because a call per message would double its cost.
        """
        acked, spans = self._acked, self._spans
        ready: list[Any] = []
        committed: Committed = [ready]
        for producer, clock, flag, offset, size, item in zip(*stamps, items, strict=True):
            if not clock:
                ready.append(item)
                if commits is not None:
                    commits.append(offset)
            elif flag == CONTINUE_TXN:
                span = spans.get(producer)
                if span is None:
                    if producer not in acked:
                        self._meet(producer, clock - 1)
                    if clock > acked[producer]:
                        held = [clock, item]
                        spans[producer] = _Span(offset, offset + size, clock, size, held, 1)
                elif clock > span.high:
                    if offset - span.end >= LEAST_SKIP_BYTES:
                        span.skip_to(offset)
                    span.end = offset + size
                    span.high = clock
                    span.size += size
                    span.count += 1
                    if span.held is not None:
                        span.held += (clock, item)
            elif flag == ACK_TXN:
                span = spans.pop(producer, None)
                if span is None:
                    if producer not in acked:
                        self._meet(producer, clock)
                elif span.held is not None:
                    # Every held clock is above `acked`, so a rollback keeps none of them.
                    held = span.held[1::2] if span.high <= clock else _through(span.held, clock)
                    ready += held
                    if commits is not None:
                        commits += [offset] * len(held)
                elif clock > acked[producer]:
                    ready = []
                    committed += (span.replay(producer, offset, acked[producer], clock), ready)
                    if commits is not None:
                        commits.append(offset)
                acked[producer] = clock
            elif clock > (last := acked.get(producer, -1)):
                if last < 0:
                    self._meet(producer, clock)
                acked[producer] = clock
                if spans:
                    spans.pop(producer, None)
                ready.append(item)
                if commits is not None:
                    commits.append(offset)
        return [part for part in committed if part]

    def feed_run(self, stamps: Stamps, items: Sequence[Any]) -> None:
        """`feed`, without a loop, for one producer's uncommitted messages with rising clocks."""
        clocks, offsets, size = stamps.clocks, stamps.offsets, sum(stamps.sizes)
        end = offsets[-1] + stamps.sizes[-1]
        run = Run(stamps.producers[0], clocks[0], clocks[-1], offsets[0], end, len(items))
        if (span := self._extend(run, size)) is None:
            self.feed(stamps, items)
        elif span.held is not None:
            pairs: list[Any] = [None] * (2 * len(items))
            pairs[::2], pairs[1::2] = clocks, items
            span.held += pairs

    def count_run(self, run: Run) -> bool:
        """As `feed_run`, with no messages to hold. If it says False, `feed` them instead."""
        if (span := self._extend(run, run.end - run.begin)) is not None:
            span.held = None
        return span is not None

    def _extend(self, run: Run, size: int) -> _Span | None:
        """None if the run begins with duplicates, or has no clock."""
        span = self._spans.get(run.producer)
        if run.first <= (span.high if span else self._acked.get(run.producer, 0)):
            return None
        if span is None:
            if run.producer not in self._acked:
                self._meet(run.producer, run.first - 1)
            span = self._spans[run.producer] = _Span(run.begin, run.begin, run.first, 0, [], 0)
        elif run.begin - span.end >= LEAST_SKIP_BYTES:
            span.skip_to(run.begin)
        span.end, span.high = run.end, run.last
        span.size += size
        span.count += run.messages
        return span

    def spill(self, max_bytes: int) -> None:
        """Drop the largest open transactions from memory until the rest fit."""
        held = [span for span in self._spans.values() if span.held is not None]
        excess = sum(span.size for span in held) - max_bytes
        if excess > 0:
            held.sort(key=lambda span: span.size)
        while excess > 0:
            span = held.pop()
            span.held = None
            excess -= span.size

    def held(self) -> list[Any]:
        """The uncommitted messages that are in memory."""
        return list(chain.from_iterable(s.held[1::2] for s in self._spans.values() if s.held))

    def open_begins(self) -> list[int]:
        return [span.begin for span in self._spans.values()]

    def spilled_begins(self) -> Iterator[int]:
        yield from (span.begin for span in self._spans.values() if span.held is None)

    def _meet(self, producer: int, acked: int) -> None:
        if len(self._acked) > FEW_PRODUCERS and not len(self._acked) % _FORGET_EVERY:
            self._forget()
        self._acked[producer] = acked

    def _forget(self) -> None:
        """An idle producer is remembered to recognise a retry's duplicates, which come soon or
        never. An open transaction may be one whose writer will send the ACK when it restarts."""
        acked, spans = self._acked, self._spans
        idle = {producer: clock for producer, clock in acked.items() if producer not in spans}
        if len(clocks := sorted(idle.values())) > FEW_PRODUCERS:
            cutoff = min(clocks[-FEW_PRODUCERS], clocks[-1] - IDLE_HORIZON)
            for producer in [one for one, clock in idle.items() if clock < cutoff]:
                del acked[producer]
        if len(clocks := sorted(span.high for span in spans.values())) > FEW_PRODUCERS:
            cutoff = clocks[-FEW_PRODUCERS] - OPEN_HORIZON
            for producer in [one for one, span in spans.items() if span.high < cutoff]:
                del acked[producer], spans[producer]

    def states(self) -> list[ProducerState]:
        """All that a new sequencer needs to carry on from here."""
        return [
            ProducerState(producer, acked, span.high, span.begin, max(span.count, -1))
            if (span := self._spans.get(producer))
            else ProducerState(producer, acked, acked, -1, 0)
            for producer, acked in self._acked.items()
        ]


def _through(held: list[Any], last: int) -> list[Any]:
    return [item for clock, item in zip(held[::2], held[1::2], strict=True) if clock <= last]

"""Read-committed sequencing for one journal: Gazette's rules, with no I/O and no clock.

Messages go in with their UUIDs' fields and come out in commit order, each once. What a message
is does not matter here. An open transaction that was dropped from memory comes out as a
`Replay`, which tells the caller what to read again.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import msgspec

from newsreel.formats.uuids import ACK_TXN, CLOCKS_PER_SECOND, CONTINUE_TXN

DAY = 86400 * CLOCKS_PER_SECOND
IDLE_HORIZON = DAY
# Longer, because an open transaction may be one whose writer has committed and will send the
# ACK when it restarts.
OPEN_HORIZON = 30 * DAY
# `thin` keeps so many idle producers, and any more that wrote within its shorter horizon.
FEW_PRODUCERS = 1024
CROWDED_HORIZON = 600 * CLOCKS_PER_SECOND
# An open transaction notes where so many of others' stretches lie within it, if they are so long.
MAX_SKIPS = 4096
LEAST_SKIP_BYTES = 16 << 10
_UNKNOWN_END = 1 << 63


class Stamps(NamedTuple):
    """The UUID fields of consecutive messages, where each begins, and its size in bytes."""

    producers: Sequence[int]
    clocks: Sequence[int]
    flags: Sequence[int]
    offsets: Sequence[int]
    sizes: Sequence[int]


class Replay(msgspec.Struct, tag="replay", omit_defaults=True):
    """Committed messages to read again: the producer's, from `begin` to `end`, whose clocks
    rise above `after` and do not pass `through`. None of them lies in the ranges `skips`."""

    producer: int
    begin: int
    end: int
    after: int
    through: int
    skips: tuple[tuple[int, int], ...] = ()

    def pick(self, stamps: Stamps, items: Iterable[Any]) -> list[Any]:
        """Those of the next messages that belong. The caller then moves `begin` past them."""
        picked = []
        for producer, clock, flag, item in zip(*stamps[:3], items, strict=True):
            if producer == self.producer and flag == CONTINUE_TXN and clock > self.after:
                self.after = clock
                if clock <= self.through:
                    picked.append(item)
        return picked


class ProducerState(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """`begin` is where its open transaction starts, or -1 if it has none."""

    producer: int
    acked: int
    high: int
    begin: int


class _Span(msgspec.Struct, gc=False):
    """An open transaction. `held` alternates clocks and messages; it is None once spilled."""

    begin: int
    end: int
    high: int
    size: int
    held: list[Any] | None
    skips: list[tuple[int, int]] | None = None

    def skip_to(self, offset: int) -> None:
        self.skips = self.skips or []
        if len(self.skips) < MAX_SKIPS:
            self.skips.append((self.end, offset))

    def replay(self, producer: int, ack_offset: int, after: int, through: int) -> Replay:
        end = min(self.end, ack_offset)
        return Replay(producer, self.begin, end, after, through, tuple(self.skips or ()))


Committed: TypeAlias = list[list[Any] | Replay]


class Sequencer:
    def __init__(self, states: Iterable[ProducerState] = ()) -> None:
        self._acked: dict[int, int] = {}
        self._spans: dict[int, _Span] = {}
        for state in states:
            self._acked[state.producer] = state.acked
            if state.begin >= 0:
                self._spans[state.producer] = _Span(state.begin, _UNKNOWN_END, state.high, 0, None)

    def __len__(self) -> int:
        """How many producers it remembers."""
        return len(self._acked)

    @property
    def has_open_transactions(self) -> bool:
        return bool(self._spans)

    def feed(self, stamps: Stamps, items: Iterable[Any]) -> Committed:
        """Take the journal's next messages, and return those that are now committed.

        This is one flat loop because a call per message would double its cost.
        """
        acked, spans = self._acked, self._spans
        ready: list[Any] = []
        committed: Committed = [ready]
        for producer, clock, flag, offset, size, item in zip(*stamps, items, strict=True):
            if not clock:
                ready.append(item)
            elif flag == CONTINUE_TXN:
                span = spans.get(producer)
                if span is None:
                    if clock > acked.setdefault(producer, clock - 1):
                        spans[producer] = _Span(offset, offset + size, clock, size, [clock, item])
                elif clock > span.high:
                    if offset - span.end >= LEAST_SKIP_BYTES:
                        span.skip_to(offset)
                    span.end = offset + size
                    span.high = clock
                    span.size += size
                    if span.held is not None:
                        span.held += (clock, item)
            elif flag == ACK_TXN:
                span = spans.pop(producer, None)
                if span is None:
                    pass
                elif span.held is not None:
                    # Every held clock is above `acked`, so a rollback keeps none of them.
                    ready += span.held[1::2] if span.high <= clock else _through(span.held, clock)
                elif clock > acked[producer]:
                    ready = []
                    committed += (span.replay(producer, offset, acked[producer], clock), ready)
                acked[producer] = clock
            elif clock > acked.get(producer, 0):
                acked[producer] = clock
                if spans:
                    spans.pop(producer, None)
                ready.append(item)
        return [part for part in committed if part]

    def feed_run(self, stamps: Stamps, items: Sequence[Any]) -> None:
        """`feed`, without a loop, for one producer's uncommitted messages with rising clocks."""
        producer, first, offset = stamps.producers[0], stamps.clocks[0], stamps.offsets[0]
        span = self._spans.get(producer)
        if first <= (span.high if span else self._acked.get(producer, 0)):
            self.feed(stamps, items)  # It begins with duplicates, or has no clock.
            return
        if span is None:
            self._acked.setdefault(producer, first - 1)
            span = self._spans[producer] = _Span(offset, offset, first, 0, [])
        elif offset - span.end >= LEAST_SKIP_BYTES:
            span.skip_to(offset)
        span.end = stamps.offsets[-1] + stamps.sizes[-1]
        span.high = stamps.clocks[-1]
        span.size += sum(stamps.sizes)
        if span.held is not None:
            pairs: list[Any] = [None] * (2 * len(items))
            pairs[::2], pairs[1::2] = stamps.clocks, items
            span.held += pairs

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

    def forget(self, now: int) -> None:
        """Forget producers long silent. `now` keeps one wrong clock from ageing all the others."""
        latest = min(now, max(self._acked.values(), default=0))
        cutoff, spans = latest - IDLE_HORIZON, self._spans
        for producer in [p for p, acked in self._acked.items() if acked < cutoff]:
            if producer not in spans or spans[producer].high < latest - OPEN_HORIZON:
                del self._acked[producer]
                spans.pop(producer, None)

    def thin(self, now: int) -> None:
        """Forget most of a crowd of idle producers, for a reader that saves its position often.

        They are remembered only to recognise a retry's duplicates, which come soon or never.
        """
        acked, spans = self._acked, self._spans
        if len(acked) - len(spans) > FEW_PRODUCERS:
            clocks = sorted(clock for producer, clock in acked.items() if producer not in spans)
            cutoff = min(clocks[-FEW_PRODUCERS], min(now, clocks[-1]) - CROWDED_HORIZON)
            self._acked = {p: clock for p, clock in acked.items() if clock >= cutoff or p in spans}

    def states(self) -> list[ProducerState]:
        """All that a new sequencer needs to carry on from here."""
        return [
            ProducerState(producer, acked, span.high, span.begin)
            if (span := self._spans.get(producer))
            else ProducerState(producer, acked, acked, -1)
            for producer, acked in self._acked.items()
        ]


def _through(held: list[Any], last: int) -> list[Any]:
    return [item for clock, item in zip(held[::2], held[1::2], strict=True) if clock <= last]

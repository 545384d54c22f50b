"""A journal's bytes as blocks of decoded items, for a subscription to sequence and hand over."""

import abc
import collections
import datetime
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, compress, count, islice, repeat
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import force_setattr

from newsreel.formats import uuids
from newsreel.formats.envelope import NO_ENVELOPE, Envelope, spelled_headers, spelled_key
from newsreel.formats.errors import OnBad, bad_record, newer_record
from newsreel.formats.framing import JSON_LINES, NOTHING, Framing, Unreadable, without_envelope
from newsreel.formats.headers import NO_HEADERS, Headers
from newsreel.formats.keys.row_keys import RowKeys
from newsreel.formats.undecoded import Undecoded, decode_frames
from newsreel.model.errors import NewerFormatError
from newsreel.model.units import as_datetime
from newsreel.records.sequencer import Replay, Sequencer, Stamps

# A shorter run of one transaction's rows is cheaper in the sequencer's plain loop.
LONG_RUN = 64
_DATETIMES = list[datetime.datetime]
# The value of a record that a sieve took out. Unlike a blank line, it has a number.
_SIFTED: Any = object()
_KEY, _HEADERS = operator.attrgetter("key"), operator.attrgetter("headers")
_UNCOMMITTED_RUN = re.compile(b"%s+" % (bytes([uuids.CONTINUE_TXN]) * LONG_RUN))


class Message(msgspec.Struct, frozen=True, gc=False):
    """A committed record. `offset` is where its frame begins in `journal`.

    `number` counts that journal's committed records from 0, and `time` is when it was committed.
    """

    value: Any
    journal: str
    offset: int
    key: Any = None
    headers: Headers = NO_HEADERS
    number: int | None = None
    time: datetime.datetime | None = None


def with_metadata(message: Message) -> dict[str, Any]:
    """As commands and HTTP give it in JSON."""
    return {
        "partition": message.journal,
        "number": message.number,
        "time": message.time,
        "key": spelled_key(message.key),
        "headers": spelled_headers(message.headers.items()),
        "value": message.value,
    }


class Owed(NamedTuple):
    """Committed items with the time of each, and the number of the first, if that is known."""

    items: list[Any]
    times: list[int]
    number: int | None

    def first(self, count: int) -> "Owed":
        return Owed(self.items[:count], self.times[:count], self.number)


class Block(NamedTuple):
    """Whole frames up to the offset `end`. It has no `stamps` if none of them has a UUID.

    Blank frames are left out, so `ends` says where each of the others ends.
    """

    items: list[Any]
    stamps: Stamps | None
    end: int
    readable: bool
    ends: Sequence[int] = ()


class Blocks(abc.ABC):
    """One journal's items, in the form that the subscriber asked for.

    A `sieve` is given what `decode` is, and names by offset the records that are never delivered.
    """

    sieve: Callable[[Undecoded, bool], set[int]] | None = None

    def __init__(self, journal: str, framing: Framing, on_bad: OnBad) -> None:
        self.journal = journal
        self.framing = framing
        self.on_bad = on_bad

    @abc.abstractmethod
    def decode(self, undecoded: Undecoded, final: bool) -> Block: ...

    @abc.abstractmethod
    def offsets(self, items: Sequence[Any]) -> list[int]: ...

    @abc.abstractmethod
    def deliver(self, owed: Owed) -> tuple[Any, int]:
        """A batch of the first items, and how many it used.

        Without `on_bad` it ends before a bad record, and raises if that comes first.
        """

    def sequence(
        self, sequencer: Sequencer, block: Block, times: list[int]
    ) -> Iterator[tuple[list[Any] | Replay, list[int]]]:
        """What a block commits, and when each did. `times` has those of its frames."""
        stamps, done = block.stamps, 0
        assert stamps is not None

        def part(cut: slice) -> tuple[Stamps, list[Any]]:
            return Stamps(*(field[cut] for field in stamps)), block.items[cut]

        for first, stop in [*self.long_runs(stamps), (len(times), len(times))]:
            if done < first:
                yield from _committed(sequencer, *part(slice(done, first)), times[done:first])
            if first < stop:
                sequencer.feed_run(*part(slice(first, stop)))
            done = stop

    @abc.abstractmethod
    def long_runs(self, stamps: Stamps) -> list[tuple[int, int]]:
        """Ranges of the last block that `Sequencer.feed_run` can take."""

    @abc.abstractmethod
    def keep_only(self, items: Callable[[], list[Any]]) -> None:
        """Release what it stores for any other items."""


class MessageBlocks(Blocks):
    # Set for a journal whose rows hold their own keys.
    row_keys: RowKeys | None = None
    _saw_unreadable = False

    @property
    def _checks_types(self) -> bool:
        """So that all who skip leave out the same records. Other framings check as they parse."""
        framing = self.framing
        is_plain_json = framing.content_type == JSON_LINES and not framing.type
        return self.on_bad is not None and is_plain_json and bool(framing.schema)

    def decode(self, undecoded: Undecoded, final: bool) -> Block:
        offset = undecoded.offset
        try:
            sizes, values, found, clean, envelopes = decode_frames(
                self.framing, undecoded.data, final, self._checks_types
            )
        except NewerFormatError as error:
            raise newer_record(self.journal, error) from None
        if (large := undecoded.oversized) is not None:
            if found or large.uuid:
                found = (large.uuid or uuids.NIL) + (found or uuids.NIL * len(sizes))
            values = [Unreadable(large.reason, large.start), *values]
            envelopes = envelopes and [NO_ENVELOPE, *envelopes]
            sizes, offset, clean = [large.end - large.offset, *sizes], large.offset, False
        offsets = list(accumulate(sizes, initial=offset))
        ends, end = offsets[1:], offsets.pop()
        carried = self._keys_and_headers(undecoded, final, values, offsets, envelopes)
        is_kept = None if clean else [value is not NOTHING for value in values]
        if self.sieve and (hidden := self.sieve(undecoded, final)):
            pairs = zip(offsets, values, strict=True)
            values, clean = [_SIFTED if at in hidden else value for at, value in pairs], False
        items = list(map(Message, values, repeat(self.journal), offsets, *carried))
        self._saw_unreadable |= not clean
        readable = clean or Unreadable not in map(type, values)
        stamps = Stamps(*uuids.parse_all(found), offsets, sizes) if found else None
        if is_kept and not all(is_kept):
            items, ends = list(compress(items, is_kept)), list(compress(ends, is_kept))
            stamps = stamps and Stamps(*(list(compress(field, is_kept)) for field in stamps))
        return Block(items, stamps, end, readable, ends)

    def _keys_and_headers(
        self,
        undecoded: Undecoded,
        final: bool,
        values: list[Any],
        offsets: list[int],
        envelopes: Sequence[Envelope],
    ) -> list[Iterable[Any]]:
        """Those of each value, as far as any has them."""

        def again(framing: Framing) -> list[Any]:
            rows = decode_frames(framing, undecoded.data, final, False).values
            return [NOTHING] * (len(values) - len(rows)) + rows

        given, headers = map(_KEY, envelopes), map(_HEADERS, envelopes)
        if self.row_keys is None:
            return [given, headers] if envelopes else []
        own = self.row_keys.of(values, offsets, again if self.framing.type else None)
        if not envelopes:
            return [own]
        return [[b if a is None else a for a, b in zip(given, own, strict=True)], headers]

    def offsets(self, items: Sequence[Any]) -> list[int]:
        return [message.offset for message in items]

    def long_runs(self, stamps: Stamps) -> list[tuple[int, int]]:
        if not isinstance(stamps.flags, bytes):
            return []
        runs = []
        for match in _UNCOMMITTED_RUN.finditer(stamps.flags):
            first, stop = match.span()
            producers, clocks = stamps.producers[first:stop], stamps.clocks[first:stop]
            if producers.count(producers[0]) == stop - first and all(
                map(operator.lt, clocks, clocks[1:])
            ):
                runs.append((first, stop))
        return runs

    def deliver(self, owed: Owed) -> tuple[Any, int]:
        items = owed.items
        if owed.number is not None:
            _each(force_setattr, items, repeat("number"), count(owed.number))
        if owed.times[-1]:
            _each(force_setattr, items, repeat("time"), _datetimes(owed.times))
        if not self._saw_unreadable:
            return items, len(items)
        batch: list[Message] = []
        for used, message in enumerate(items):
            if type(message.value) is Unreadable:
                data = without_envelope(self.framing, message.value.data)
                error = bad_record(self.journal, message.offset, message.value.reason, data)
                if self.on_bad is not None:
                    self.on_bad(error)
                elif used:
                    return batch, used
                else:
                    raise error
            elif message.value is not _SIFTED:
                batch.append(message)
        return batch, len(items)

    def keep_only(self, items: Callable[[], list[Any]]) -> None:
        """Messages carry their own values."""


def _committed(
    sequencer: Sequencer, stamps: Stamps, items: list[Any], times: list[int]
) -> Iterator[tuple[list[Any] | Replay, list[int]]]:
    when: Iterator[int]
    if times[0] == times[-1]:
        parts, when = sequencer.feed(stamps, items), repeat(times[0])
    else:
        commits: list[int] = []
        parts = sequencer.feed(stamps, items, commits)
        when = map(dict(zip(stamps.offsets, times, strict=True)).__getitem__, commits)
    for part in parts:
        yield part, list(islice(when, len(part) if isinstance(part, list) else 1))


def _each(function: Callable[..., object], *arguments: Iterable[Any]) -> None:
    """A loop that runs in C."""
    collections.deque(map(function, *arguments), 0)


def _datetimes(times: list[int]) -> Iterable[datetime.datetime]:
    if times[0] == times[-1]:
        return repeat(as_datetime(times[0]))
    # A quarter of the cost of `datetime`'s own arithmetic. A float holds microseconds until 2242.
    distinct = set(times)
    made = msgspec.convert([one / 1e6 for one in distinct], _DATETIMES, strict=False)
    return map(dict(zip(distinct, made, strict=True)).__getitem__, times)

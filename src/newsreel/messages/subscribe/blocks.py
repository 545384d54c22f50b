"""A journal's bytes as blocks of decoded items, for a subscription to sequence and hand over."""

import abc
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import msgspec

from newsreel.formats import uuids
from newsreel.formats.envelope import NO_ENVELOPE, Envelope
from newsreel.formats.errors import OnBad, bad_record, newer_record
from newsreel.formats.framing import JSON_LINES, NOTHING, Framing, Unreadable
from newsreel.formats.headers import NO_HEADERS, Headers
from newsreel.formats.keys.row_keys import RowKeys
from newsreel.formats.undecoded import Undecoded, decode_frames
from newsreel.model.errors import NewerFormatError
from newsreel.records.sequencer import Committed, Sequencer, Stamps

# A shorter run of one transaction's rows is cheaper in the sequencer's plain loop.
LONG_RUN = 64
_KEY, _HEADERS = operator.attrgetter("key"), operator.attrgetter("headers")
_UNCOMMITTED_RUN = re.compile(b"%s+" % (bytes([uuids.CONTINUE_TXN]) * LONG_RUN))


class Message(msgspec.Struct, frozen=True, gc=False):
    """A committed record. `offset` is where its frame begins in `journal`."""

    value: Any
    journal: str
    offset: int
    key: Any = None
    headers: Headers = NO_HEADERS


class Block(NamedTuple):
    """Whole frames up to the offset `end`. It has no `stamps` if none of them has a UUID."""

    items: list[Any]
    stamps: Stamps | None
    end: int
    readable: bool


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
    def deliver(self, items: list[Any]) -> tuple[Any, int]:
        """A batch of the first items, and how many it used.

        Without `on_bad` it ends before a bad record, and raises if that comes first.
        """

    def sequence(self, sequencer: Sequencer, stamps: Stamps, items: list[Any]) -> Committed:
        def part(first: int, stop: int) -> tuple[Stamps, list[Any]]:
            return Stamps(*(field[first:stop] for field in stamps)), items[first:stop]

        committed: Committed = []
        done = 0
        for first, stop in self.long_runs(stamps):
            committed += sequencer.feed(*part(done, first))
            sequencer.feed_run(*part(first, stop))
            done = stop
        return committed + sequencer.feed(*(part(done, len(items)) if done else (stamps, items)))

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
        end = offsets.pop()
        if self.sieve and (hidden := self.sieve(undecoded, final)):
            pairs = zip(offsets, values, strict=True)
            values, clean = [NOTHING if at in hidden else value for at, value in pairs], False
        carried = self._keys_and_headers(undecoded, final, values, offsets, envelopes)
        items = list(map(Message, values, repeat(self.journal), offsets, *carried))
        self._saw_unreadable |= not clean
        readable = clean or Unreadable not in map(type, values)
        if not found:
            return Block(items, None, end, readable)
        stamps = Stamps(*uuids.parse_all(found), offsets, sizes)
        return Block(items, stamps, end, readable)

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

    def deliver(self, items: list[Any]) -> tuple[Any, int]:
        if not self._saw_unreadable:
            return items, len(items)
        batch: list[Message] = []
        for used, message in enumerate(items):
            if type(message.value) is Unreadable:
                error = bad_record(self.journal, message.offset, *message.value)
                if self.on_bad is not None:
                    self.on_bad(error)
                elif used:
                    return batch, used
                else:
                    raise error
            elif message.value is not NOTHING:
                batch.append(message)
        return batch, len(items)

    def keep_only(self, items: Callable[[], list[Any]]) -> None:
        """Messages carry their own values."""

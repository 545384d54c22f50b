"""How many records journals hold, and how far a reader of them is behind."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from newsreel.client.journals import JournalClient, seek
from newsreel.model.epoch import PRUNED
from newsreel.model.errors import NewsreelError, UnavailableError
from newsreel.model.fragment import LAST_OFFSET
from newsreel.model.gaps import Range, intersect, join, subtract
from newsreel.model.times import MICROS
from newsreel.model.units import format_duration, format_size
from newsreel.model.values import Journal
from newsreel.records.marks import Mark
from newsreel.records.sequencer import ProducerState

# History that has no index takes longer, and its counting goes on for the next who asks.
_COUNT_SECONDS = 4.0
_FILES_AT_ONCE = 256


class Lag(NamedTuple):
    """What a reader has yet to read. `seconds` is the age of the oldest of those `records`.

    Both are None while they cannot be had. Pruned and lost ranges do not count.
    """

    bytes: int = 0
    records: int | None = 0
    seconds: float | None = 0.0

    @classmethod
    def of_all(cls, lags: Iterable["Lag"]) -> "Lag":
        sizes, records, seconds = zip(Lag(), *lags, strict=True)
        if None in records:
            return cls(sum(sizes), None, None)
        return cls(sum(sizes), sum(records), max(seconds))

    def __str__(self) -> str:
        if self.records is None or self.seconds is None:
            return format_size(self.bytes)
        if not self.records:
            return "0 records"
        records = f"{self.records:,} record{'s' * (self.records > 1)}"
        return f"{records}, {format_duration(round(self.seconds))}, {format_size(self.bytes)}"


def lag_fields(lag: Lag | None) -> dict[str, float | None]:
    """As JSON output has them."""
    return {f"lag_{unit}": getattr(lag, unit, None) for unit in Lag._fields}


async def count_records(client: JournalClient, journals: Sequence[Journal]) -> int | None:
    """As many as a subscription from the beginning would give. None if that cannot be had now."""
    try:
        async with asyncio.timeout(_COUNT_SECONDS):
            counts = await asyncio.gather(*(_records(client, one, 0) for one in journals))
    except (NewsreelError, TimeoutError):
        return None
    return None if None in counts else sum(filter(None, counts))


async def lag_at(client: JournalClient, journal: Journal, offset: int, head: int) -> Lag:
    """For a reader that has reached this offset. `journal` was described after `head` was had."""
    size = _size(subtract([(offset, max(offset, head))], ((g.begin, g.end) for g in journal.gaps)))
    try:
        async with asyncio.timeout(_COUNT_SECONDS):
            if not (size := _size(await _present(client, journal, offset, head))):
                return Lag()
            if not (records := await _records(client, journal, offset, head)):
                return Lag(size, records, None if records is None else 0.0)
            number = (await seek(client, journal.name, offset=offset)).number
            oldest = await seek(client, journal.name, number=number)
    except (NewsreelError, TimeoutError):
        return Lag(size, None, None)
    return Lag(size, records, _age(oldest))


async def lag_at_number(client: JournalClient, journal: Journal, number: int) -> tuple[int, Lag]:
    """For a reader whose next record has this number. With it, the first that it can still get.

    It raises if the records cannot be counted now.
    """
    try:
        async with asyncio.timeout(_COUNT_SECONDS):
            if (head := await seek(client, journal.name)).number is None:
                raise UnavailableError("the brokers lack its framing.")
            if number >= head.number:
                return number, Lag()
            mark = await seek(client, journal.name, number=number)
            size = _size(await _present(client, journal, mark.offset, head.offset))
            records = await _records(client, journal, mark.offset, head.offset) or 0
    except TimeoutError:
        raise UnavailableError("its records cannot be counted yet.") from None
    reached = mark.number or 0
    # Inside a transaction, the mark lies before all of it.
    records = max(0, records - max(0, number - reached))
    return max(number, reached), Lag(size, records, _age(mark) if records else 0.0)


def _age(mark: Mark) -> float:
    return max(0.0, time.time() - mark.time / MICROS)


def _size(ranges: Iterable[Range]) -> int:
    return sum(end - begin for begin, end in ranges)


async def _present(client: JournalClient, journal: Journal, begin: int, end: int) -> list[Range]:
    """A lost range may have files in part, which readers get."""
    holes: list[Range] = []
    for gap in journal.gaps:
        stored: list[Range] = []
        at = max(begin, gap.begin)
        while gap.reason != PRUNED and at < min(end, gap.end):
            files = await client.fragments(journal.name, at, limit=_FILES_AT_ONCE)
            stored += ((one.begin, one.end) for one in files)
            at = files[-1].end if len(files) == _FILES_AT_ONCE else end
        holes += subtract([(gap.begin, gap.end)], join(stored))
    return intersect(subtract([(0, LAST_OFFSET)], holes), (begin, end))


async def _records(
    client: JournalClient, journal: Journal, offset: int, head: int = LAST_OFFSET
) -> int | None:
    total = 0
    for begin, end in await _present(client, journal, offset, head):
        last = await seek(client, journal.name, offset=end)
        if last.number is None:
            return None
        total += last.count
        if begin:
            first = await seek(client, journal.name, offset=begin)
            total -= first.count
            gone = max((gap.end for gap in journal.gaps if gap.end <= begin), default=0)
            for state in first.producers:
                if 0 <= state.begin < gone and not _is_open(state, last):
                    total -= await _committed_by(client, journal.name, state, first, last)
    return total


def _is_open(state: ProducerState, mark: Mark) -> bool:
    return any((one.producer, one.begin) == (state.producer, state.begin) for one in mark.producers)


async def _committed_by(
    client: JournalClient, name: str, state: ProducerState, before: Mark, after: Mark
) -> int:
    """The rows of a transaction that ends between two marks, which readers leave out."""
    low, high, reach = before.offset, after.offset, 4096
    while after.count > before.count and high - low > 1:
        middle = min(low + reach, (low + high) // 2)
        mark = await seek(client, name, offset=middle)
        if _is_open(state, mark):
            low, before, reach = middle, mark, 8 * reach
        else:
            high, after = mark.offset, mark
    return after.count - before.count

"""Where a read starts and ends in each journal. A start means what it does to a subscription."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from newsreel.client.blocking import BlockingJournalClient, inner
from newsreel.client.tables import Table
from newsreel.messages.options import Last, Start
from newsreel.messages.position import JournalPosition
from newsreel.messages.subscribe.places import has_passed_gap
from newsreel.messages.subscribe.starts import resolve
from newsreel.messages.subscribe.whole import whole_heads
from newsreel.model.errors import InvalidInputError
from newsreel.model.values import Journal
from newsreel.records.marks import Mark
from newsreel.spark.jvm.needs import Range
from newsreel.spark.options import SourceOptions
from newsreel.spark.source.journal_bytes import check_unchanged
from newsreel.spark.source.offsets import JournalOffset, with_producers
from newsreel.spark.source.seeks import mark_at
from newsreel.spark.source.sequencing import clocks_of


@dataclasses.dataclass(frozen=True)
class Narrowing:
    """A query uses no row whose time, in microseconds, or whose number is outside these."""

    times: Range = (None, None)
    numbers: Range = (None, None)


EVERY_ROW = Narrowing()


class Edges(NamedTuple):
    """By journal. An end may have yet to be moved past a transaction's ACKs."""

    starts: dict[str, JournalOffset]
    ends: dict[str, int]


def edges_of(
    client: BlockingJournalClient,
    table: Table,
    options: SourceOptions,
    heads: dict[str, int],
    *,
    follow: bool = False,
) -> Edges:
    _check_offsets(options.start, heads)
    # A plan finds no ACK in a journal that a filter leaves out, so an end at a time is found here.
    if isinstance(options.start, Last) or (options.until is not None and not follow):
        return shared_edges(client, [table], options)
    starts = starts_at(client, table.journals, options.start, follow, options.skip_gaps)
    return _edges(starts, heads)


def shared_edges(
    client: BlockingJournalClient, tables: Sequence[Table], options: SourceOptions
) -> Edges:
    """Those that no transaction across these tables straddles. `Last` is of each table."""
    start, journals = options.start, [journal for table in tables for journal in table.journals]
    try:
        marks = inner(client).call(whole_heads, journals, until=options.until)
    finally:
        for table in tables:
            check_unchanged(client, table)
    ends = {name: mark.offset for name, mark in marks.items()}
    starts: dict[str, JournalOffset] = {}
    if options.until is None:
        _check_offsets(start, ends)
    for group in [table.journals for table in tables] if isinstance(start, Last) else [journals]:
        own = {journal.name: marks[journal.name] for journal in group}
        starts |= starts_at(client, group, start, False, options.skip_gaps, own)
    return _edges(starts, ends)


def _edges(starts: dict[str, JournalOffset], ends: dict[str, int]) -> Edges:
    return Edges(starts, {name: max(end, starts[name].offset) for name, end in ends.items()})


def _check_offsets(start: Start, heads: Mapping[str, int]) -> None:
    if isinstance(start, Mapping):
        for name in (name for name, head in heads.items() if start.get(name, 0) > head):
            raise InvalidInputError(
                f"the option start asks for offset {start[name]} of {name!r}, "
                f"which ends at {heads[name]}."
            )


def starts_at(
    client: BlockingJournalClient,
    journals: Sequence[Journal],
    start: Start,
    follow: bool = True,
    skip_gaps: bool = False,
    heads: Mapping[str, Mark] | None = None,
) -> dict[str, JournalOffset]:
    found = inner(client).call(
        resolve, journals, start, follow=follow, skip_gaps=skip_gaps, heads=heads
    )
    return {name: _as_offset(position) for name, position in found.items()}


def ends_of(
    client: BlockingJournalClient, options: SourceOptions, heads: dict[str, int]
) -> dict[str, int]:
    """Of a stream."""
    if (until := options.until) is None:
        return heads
    return {name: _offset_at(client, name, until, head) for name, head in heads.items()}


def narrowed(
    client: BlockingJournalClient, journal: str, start: JournalOffset, end: int, to: Narrowing
) -> tuple[JournalOffset, int]:
    """Rows that commit outside the result are outside `to`."""
    (earliest, latest), (least, most) = to.times, to.numbers
    marks = []
    # If rows that it asks for are gone, the read is to meet that gap.
    if earliest is not None:
        mark = mark_at(client, journal, time=earliest)
        marks += [] if has_passed_gap(mark, earliest) else [mark]
    if least is not None:
        mark = mark_at(client, journal, number=least)
        marks += [] if (mark.number or 0) > least else [mark]
    for mark in marks:
        # A transaction that is hidden at the start is known by its beginning, which stays.
        if mark.number is not None and start.offset < mark.offset:
            moved = replace(start, offset=min(mark.offset, end))
            start = with_producers(moved, clocks_of(mark.producers))
    if latest is not None:
        end = _offset_at(client, journal, latest + 1, end)
    if most is not None:
        mark = mark_at(client, journal, number=most)
        if mark.number is not None and mark.time:
            end = _offset_at(client, journal, mark.time + 1, end)
    return start, max(start.offset, end)


def _offset_at(client: BlockingJournalClient, journal: str, time: int, head: int) -> int:
    mark = mark_at(client, journal, time=time)
    return min(head, mark.offset) if mark.time else head


def _as_offset(start: JournalPosition) -> JournalOffset:
    offset = JournalOffset(
        start.offset,
        first=start.offset,
        hidden=dict(start.hidden),
        first_number=start.first_number if (start.number or 0) < start.first_number else 0,
        since=start.since,
    )
    return with_producers(offset, clocks_of(start.producers))

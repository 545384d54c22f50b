"""Gives numbers to saved positions that lack them, as those of release 0.1.0 do."""

import contextlib

from msgspec.structs import replace

from newsreel.client.journals import JournalClient, seek
from newsreel.formats.uuids import CONTINUE_TXN
from newsreel.messages.position import JournalPosition, Reread
from newsreel.messages.subscribe.frames import stamps_of
from newsreel.messages.subscribe.places import at_number, at_offset, counted
from newsreel.model.errors import (
    GapError,
)
from newsreel.model.values import Journal
from newsreel.records.sequencer import Replay, Sequencer


async def resumed(
    client: JournalClient, journal: Journal, saved: JournalPosition
) -> JournalPosition:
    """The same place with its number, which release 0.1.0 did not save."""
    if saved.number is not None:
        return saved
    if not (saved.producers or saved.owed):
        found = await at_offset(client, journal, saved.offset)
        hidden = sorted({*saved.hidden, *found.hidden})
        found = replace(found, first_number=saved.first_number, since=saved.since, hidden=hidden)
        return found if found.offset == saved.offset else saved
    mark = await counted(seek(client, journal.name, offset=saved.offset))
    if mark is None or mark.number is None or mark.offset != saved.offset:
        return saved
    # The read of a transaction whose beginning is gone must say so, even if no index knows of it.
    states = {one.producer: one for one in mark.producers}
    states |= {one.producer: one for one in saved.producers if 0 <= one.begin < journal.first}
    drained = replace(saved, producers=list(states.values()), number=mark.number, owed=[], times=[])
    if not saved.owed:
        return drained
    with contextlib.suppress(GapError):
        if (number := await _first_owed(client, journal, saved)) is None:
            return drained
        return await at_number(client, journal, number, True, False)
    return saved


async def _first_owed(
    client: JournalClient, journal: Journal, saved: JournalPosition
) -> int | None:
    """The number of the first message that a position owes, if it owes any."""
    for due in saved.owed:
        span = (due.offsets[0], saved.offset) if isinstance(due, Reread) else (due.begin, due.end)
        async with contextlib.aclosing(stamps_of(client, journal, *span)) as blocks:
            async for stamps in blocks:
                places = range(len(stamps.offsets))
                if (
                    picked := replace(due).pick(stamps, places)
                    if isinstance(due, Replay)
                    else places
                ):
                    is_held = stamps.flags[picked[0]] == CONTINUE_TXN
                    producer = stamps.producers[picked[0]] if is_held else None
                    return await _number_of(client, journal, stamps.offsets[picked[0]], producer)
    return None


async def _number_of(
    client: JournalClient, journal: Journal, offset: int, producer: int | None
) -> int | None:
    """Of the record at this offset, which may be in a transaction of `producer`."""
    mark = await seek(client, journal.name, offset=offset)
    for state in mark.producers:
        if state.producer == producer and state.begin >= 0:
            mark = await seek(client, journal.name, offset=state.begin)
    number, sequencer = mark.number or 0, Sequencer(mark.producers)
    async with contextlib.aclosing(stamps_of(client, journal, mark.offset, None)) as blocks:
        async for stamps in blocks:
            for due in sequencer.feed(stamps, stamps.offsets):
                if isinstance(due, Replay):
                    number += await _count(client, journal, due)
                elif offset in due:
                    return number + due.index(offset)
                else:
                    number += len(due)
    raise GapError(f"a message that {journal.name!r} had at offset {offset} is gone.")


async def _count(client: JournalClient, journal: Journal, replay: Replay) -> int:
    if replay.count >= 0:
        return replay.count
    blocks = stamps_of(client, journal, replay.begin, replay.end)
    return sum([len(replay.pick(stamps, stamps.offsets)) async for stamps in blocks])

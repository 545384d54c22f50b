"""What plans and tasks ask of the journals' indexes, which brokers or a bucket have."""

import asyncio
import contextlib

import numpy as np

from newsreel.client.blocking import BlockingJournalClient, inner
from newsreel.client.journals import JournalClient, read_times, seek
from newsreel.formats.arrow.buffers import Numbers
from newsreel.model.errors import GapError
from newsreel.records.marks import Mark


def mark_at(client: BlockingJournalClient, journal: str, **target: int) -> Mark:
    """As `seek`: of an `offset`, a `number` or a `time`."""
    return inner(client).call(seek, journal, **target)


def times_at(client: BlockingJournalClient, journal: str, offsets: Numbers) -> Numbers:
    """In microseconds. It asks only for the stretches that hold these bytes."""
    times = np.zeros(len(offsets), np.int64)
    left = np.arange(len(offsets))
    while len(left):
        wanted = offsets[left]
        begin, end = int(wanted.min()), int(wanted.max()) + 1
        page, reached = inner(client).call(read_times, journal, begin, end)
        is_known = wanted < reached
        places = np.searchsorted(page.offsets, wanted[is_known], "right") - 1
        times[left[is_known]] = np.asarray(page.micros)[np.maximum(places, 0)]
        left = left[~is_known]
    return times


def head_beyond(client: BlockingJournalClient, journal: str, offset: int, seconds: float) -> int:
    """The head, once it has passed `offset` or the time is up."""

    async def wait(aio: JournalClient) -> None:
        with contextlib.suppress(TimeoutError, GapError):
            chunks = aio.read(journal, offset, follow=True)
            async with asyncio.timeout(seconds), contextlib.aclosing(chunks):
                await anext(chunks)

    inner(client).call(wait)
    return client.head(journal).offset

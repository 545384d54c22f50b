"""Gives chunks their times. Those from a spool come with them, and others' are asked for."""

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable

from newsreel.model.times import Times
from newsreel.model.values import Chunk
from newsreel.records.marks import TimedChunk


async def with_times(
    chunks: AsyncGenerator[Chunk], ask: Callable[[int], Awaitable[tuple[bytes, int]]]
) -> AsyncGenerator[Chunk]:
    """`ask` gives packed times from an offset on, and the offset up to which they hold."""
    times, known_end = Times(), 0
    async with contextlib.aclosing(chunks):
        async for chunk in chunks:
            if type(chunk) is TimedChunk:
                yield chunk
                continue
            while known_end < chunk.end:
                is_begun = known_end > chunk.offset
                times = times.between(chunk.offset, known_end) if is_begun else Times()
                packed, known_end = await ask(max(known_end, chunk.offset))
                times.extend(Times.unpack(packed))
            yield TimedChunk(chunk.offset, chunk.data, times.between(chunk.offset, chunk.end))

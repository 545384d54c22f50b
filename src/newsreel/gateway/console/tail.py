"""A journal's bytes as lines: the start of each of the newest, and all of any one."""

import contextlib
from typing import Any

import msgspec

from newsreel.broker.scheduling import turns
from newsreel.client.journals import JournalClient
from newsreel.formats.undecoded import MAX_FRAME_BYTES
from newsreel.model.errors import GapError

MAX_LINES = 200
# Enough for the 2,000 characters that are shown, in most scripts.
START_BYTES = 6000
# It reads back this far, and then on to the start of the line that it is in.
TAIL_BYTES = 4 << 20
PIECE_BYTES = 1 << 20
# A file with no index is checked whole before any of it is read, which a glance is not worth.
MAX_TAILED_FILE_BYTES = 256 << 20
_FIRST_BLOCK_BYTES = 64 << 10


class Line(msgspec.Struct, gc=False):
    """The bytes from `begin` to `end`, with their line break. Only their `start` is kept."""

    begin: int
    end: int
    start: bytes = b""
    ended: bool = False


async def tail(client: JournalClient, name: str, offset: int | None) -> dict[str, Any]:
    """The newest lines after `offset`. The first may be the rest of one that began before it."""
    head = (await client.head(name)).offset
    floor = min(head, offset or 0)
    lines = [Line(head, head)]
    size = _FIRST_BLOCK_BYTES
    while (end := lines[-1].begin) > floor:
        begin = max(floor, end - size)
        if offset is None or end < head:
            floor = max(floor, await _end_of_large_file(client, name, begin, end))
        try:
            data = await _read(client, name, max(begin, floor), end)
        except GapError as gap:
            floor = min(end, gap.end)
            continue
        _take_backwards(lines, data)
        if len(lines) > MAX_LINES or (len(lines) > 1 and head - lines[-1].end > TAIL_BYTES):
            lines.pop()
            break
        if lines[-1].end - lines[-1].begin > MAX_FRAME_BYTES:
            break
        size = min(4 * size, TAIL_BYTES)
    return {"head": head, "lines": [line for line in reversed(lines) if line.end > line.begin]}


async def line_from(client: JournalClient, name: str, offset: int) -> dict[str, Any]:
    """The next piece of a line, without its line break, and whether more of it follows."""
    head = (await client.head(name)).offset
    end = min(head, offset + PIECE_BYTES)
    data, newline, _ = (await _read(client, name, offset, end)).partition(b"\n")
    return {"data": data, "more": not newline and end < head}


def _take_backwards(lines: list[Line], data: bytes) -> None:
    """`lines` are newest first, and `data` ends where the last of them is known from."""
    base, stop = lines[-1].begin - len(data), len(data)
    while stop and len(lines) <= MAX_LINES:
        line = lines[-1]
        start = data.rfind(b"\n", 0, stop) + 1
        line.start = (data[start : min(stop, start + START_BYTES)] + line.start)[:START_BYTES]
        line.begin = base + start
        if line.begin == line.end:
            lines.pop()
        if start:
            lines.append(Line(base + start - 1, base + start, ended=True))
        stop = max(0, start - 1)


async def _end_of_large_file(client: JournalClient, name: str, begin: int, end: int) -> int:
    for file in await client.fragments(name, begin, limit=1):
        if file.stored and file.end - file.begin > MAX_TAILED_FILE_BYTES:
            return min(end, file.end)
    return 0


async def _read(client: JournalClient, name: str, begin: int, end: int) -> bytes:
    data = bytearray()
    if begin < end:
        async with contextlib.aclosing(client.read(name, begin, end=end)) as chunks:
            async for chunk in chunks:
                data += chunk.data
                await turns().wait()
    return bytes(data)

"""Reading a file from its middle, by the places where its compression starts afresh."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from newsreel.model.errors import DamagedDataError
from newsreel.model.fragment import Codec, Fragment
from newsreel.store.base import Buffer, Pieces, in_blocks
from newsreel.store.codecs import BLOCK_BYTES, compress, decompress_from, snappy_contents

# A smaller file is as quickly read whole.
LEAST_SEEKABLE_BYTES = 2 * BLOCK_BYTES


class Blocks(NamedTuple):
    """For each BLOCK_BYTES of a file's content: where it is in the stored file, and its CRC-32.

    In a file that another wrote, a block begins so many `skips` bytes into what is there.
    """

    positions: list[int]
    crcs: list[int]
    skips: list[int] | None = None


def compress_in_blocks(codec: Codec, content: Iterable[Buffer], blocks: Blocks) -> Iterator[bytes]:
    """The file's bytes. By their end, `blocks` has been filled."""
    from isal import isal_zlib

    def summed() -> Iterator[bytes]:
        size = 0
        for piece in in_blocks(content):
            if not size % BLOCK_BYTES:
                blocks.crcs.append(0)
            blocks.crcs[-1] = isal_zlib.crc32(piece, blocks.crcs[-1])
            size += len(piece)
            yield piece

    def begin_block() -> None:
        blocks.positions.append(position)

    position = 0
    begin_block()
    for piece in compress(codec, summed(), begin_block):
        position += len(piece)
        yield piece


def find_blocks(file: Fragment, get: Callable[[], Pieces]) -> Blocks | None:
    """Those of a file that another wrote. None if it is damaged, or its codec has no way in."""
    from isal import isal_zlib

    if file.codec not in (Codec.NONE, Codec.SNAPPY):
        return None
    positions: list[int] = []
    skips: list[int] = []
    digest = hashlib.sha1(usedforsecurity=False)

    def content(stored: Pieces) -> Iterator[bytes]:
        plain = ((len(piece), piece) for piece in in_blocks(stored))
        position = reached = 0
        for size, data in snappy_contents(stored) if file.codec == Codec.SNAPPY else plain:
            while (skip := len(positions) * BLOCK_BYTES - reached) < len(data):
                # The first block is read with the stream's header.
                positions.append(position if positions else 0)
                skips.append(skip)
            digest.update(data)
            position, reached = position + size, reached + len(data)
            yield data

    with contextlib.suppress(DamagedDataError), contextlib.closing(get()) as stored:
        crcs = [isal_zlib.crc32(block) for block in in_blocks(content(stored), BLOCK_BYTES)]
        if digest.hexdigest() == file.sha1 and len(crcs) == -(
            (file.begin - file.end) // BLOCK_BYTES
        ):
            return Blocks(positions, crcs, skips)
    return None


def read_blocks(
    file: Fragment, blocks: Blocks, get: Callable[[int], Pieces], offset: int, end: int
) -> Pieces:
    """The bytes between two journal offsets. Each block is checked before any of it is yielded."""
    from isal import isal_zlib

    first = (offset - file.begin) // BLOCK_BYTES
    with contextlib.closing(get(blocks.positions[first])) as stored:
        content = decompress_from(file.codec, stored, is_start=not first)
        left = next(content, b"")[blocks.skips[first] if blocks.skips else 0 :]
        for number, begin in enumerate(
            range(file.begin + first * BLOCK_BYTES, end, BLOCK_BYTES), first
        ):
            size, pieces = min(BLOCK_BYTES, file.end - begin), [left]
            while sum(map(len, pieces)) < size and (piece := next(content, b"")):
                pieces.append(piece)
            joined = b"".join(pieces)
            block, left = joined[:size], joined[size:]
            if isal_zlib.crc32(block) != blocks.crcs[number]:
                raise DamagedDataError(f"the file {file.path!r} differs from its index.")
            yield from in_blocks([block[max(0, offset - begin) : end - begin]])

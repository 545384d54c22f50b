"""Reading a file of ours from its middle, by the places where its compression starts afresh."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from newsreel.model.errors import DamagedDataError
from newsreel.model.fragment import Codec, Fragment
from newsreel.store.base import Buffer, Pieces, in_blocks
from newsreel.store.codecs import BLOCK_BYTES, compress, decompress_from


class Blocks(NamedTuple):
    """For each BLOCK_BYTES of a file's content: where it is in the stored file, and its CRC-32."""

    positions: list[int]
    crcs: list[int]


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


def read_blocks(
    file: Fragment, blocks: Blocks, get: Callable[[int], Pieces], offset: int, end: int
) -> Pieces:
    """The bytes between two journal offsets. Each block is checked before any of it is yielded."""
    from isal import isal_zlib

    first = (offset - file.begin) // BLOCK_BYTES
    with contextlib.closing(get(blocks.positions[first])) as stored:
        content, left = decompress_from(file.codec, stored, is_start=not first), b""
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

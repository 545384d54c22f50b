"""The codecs of fragment files, as streams.

Memory is bounded however well the data compresses. Each library is imported on first use, and
works without the GIL.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from newsreel.model.errors import DamagedDataError
from newsreel.model.fragment import Codec
from newsreel.store.base import PIECE_BYTES, Buffer, in_blocks

__all__ = ["compress", "decompress", "decompress_from", "snappy_contents"]

# Compression starts afresh after so much content, so that a reader can start there too.
BLOCK_BYTES = 4 * PIECE_BYTES

_GZIP_MAGIC = b"\x1f\x8b"
_SNAPPY_IDENTIFIER = b"\xff\x06\x00\x00sNaPpY"
_SNAPPY_HEADER_BYTES = 4
# Every reader holds one window, stalled or not.
_ZSTD_WINDOW_LOG = 20


def compress(
    codec: Codec, pieces: Iterable[Buffer], on_block: Callable[[], None] = lambda: None
) -> Iterator[bytes]:
    """The file that holds these bytes. It does not depend on how they were cut into pieces.

    `on_block` is called between the bytes of each block and those of the next.
    """
    start, add, end_block, end = _compressor(codec)
    if start:
        yield start
    for number, piece in enumerate(in_blocks(pieces)):
        if number and not number * PIECE_BYTES % BLOCK_BYTES:
            yield from filter(None, [end_block()])
            on_block()
        yield from filter(None, [add(piece)])
    yield from filter(None, [end()])


def _compressor(
    codec: Codec,
) -> tuple[bytes, Callable[[bytes], bytes], Callable[[], bytes], Callable[[], bytes]]:
    match codec:
        case Codec.NONE:
            return b"", bytes, bytes, bytes
        case Codec.GZIP | Codec.GZIP_OFFLOAD_DECOMPRESSION:
            from isal import isal_zlib

            # It stays one member, since some readers stop after the first.
            gzip = isal_zlib.compressobj(wbits=16 + isal_zlib.MAX_WBITS)
            return b"", gzip.compress, lambda: gzip.flush(isal_zlib.Z_FULL_FLUSH), gzip.flush
        case Codec.ZSTANDARD:
            parameter = _zstd().CompressionParameter
            options = {parameter.checksum_flag: 1, parameter.window_log: _ZSTD_WINDOW_LOG}
            zstd = _zstd().ZstdCompressor(options=options)
            return b"", zstd.compress, zstd.flush, zstd.flush
        case Codec.SNAPPY:
            return _SNAPPY_IDENTIFIER, _snappy_compressed, bytes, bytes


def decompress_from(codec: Codec, pieces: Iterable[bytes], *, is_start: bool) -> Iterator[bytes]:
    """As `decompress`, from where a block begins. The caller must stop at the content's end."""
    if not is_start and codec == Codec.GZIP:
        from isal import igzip_lib

        inflate = functools.partial(igzip_lib.IgzipDecompressor, flag=igzip_lib.DECOMP_DEFLATE)
        return _members(inflate, igzip_lib.IsalError, pieces)
    if not is_start and codec == Codec.SNAPPY:
        pieces = itertools.chain([_SNAPPY_IDENTIFIER], pieces)
    return decompress(codec, pieces)


def decompress(codec: Codec, pieces: Iterable[bytes]) -> Iterator[bytes]:
    """A file's content, in pieces of at most PIECE_BYTES. Raises DamagedDataError."""
    match codec:
        case Codec.NONE:
            return in_blocks(pieces)
        case Codec.GZIP:
            from isal import igzip_lib

            return _members(
                lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP),
                igzip_lib.IsalError,
                pieces,
            )
        case Codec.GZIP_OFFLOAD_DECOMPRESSION:
            return _gunzipped_if_need_be(in_blocks(pieces))
        case Codec.ZSTANDARD:
            zstd = _zstd()
            return _members(zstd.ZstdDecompressor, zstd.ZstdError, pieces)
        case Codec.SNAPPY:
            return (content for _, content in snappy_contents(pieces) if content)


def _zstd() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd


def _members(
    new_decompressor: Callable[[], Any], failure: Any, pieces: Iterable[bytes]
) -> Iterator[bytes]:
    """Decompress gzip members or zstd frames, one after another."""
    member = None
    for data in filter(None, pieces):
        while data or (member is not None and not member.needs_input):
            member = member or new_decompressor()
            try:
                content = member.decompress(data, PIECE_BYTES)
            except failure as error:
                raise _unreadable(error) from None
            data = b""
            if member.eof:
                data, member = member.unused_data, None
            if content:
                yield content
    if member is not None:
        raise _unreadable("it ends too soon")


def _gunzipped_if_need_be(blocks: Iterator[bytes]) -> Iterator[bytes]:
    # Tools that copy a bucket often undo its Content-Encoding on the way.
    first = next(blocks, b"")
    codec = Codec.GZIP if first.startswith(_GZIP_MAGIC) else Codec.NONE
    yield from decompress(codec, itertools.chain([first], blocks))


def _snappy_compressed(piece: bytes) -> bytes:
    import cramjam

    return bytes(cramjam.snappy.compress(piece)).removeprefix(_SNAPPY_IDENTIFIER)


def snappy_contents(pieces: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each chunk's size in the file, and its content."""
    import cramjam

    # cramjam keeps all of a stream's output, so it gets one chunk (64 KiB at most) at a time.
    identifier = b""
    for chunk in _snappy_chunks(pieces):
        try:
            content = bytes(cramjam.snappy.decompress(identifier + chunk))
        except cramjam.DecompressionError as error:
            raise _unreadable(error) from None
        identifier = _SNAPPY_IDENTIFIER
        yield len(chunk), content


def _snappy_chunks(pieces: Iterable[bytes]) -> Iterator[bytearray]:
    held = bytearray()
    for piece in pieces:
        held += piece
        while len(held) >= (size := _SNAPPY_HEADER_BYTES + int.from_bytes(held[1:4], "little")):
            yield held[:size]
            del held[:size]
    if held:
        raise _unreadable("it ends too soon")


def _unreadable(cause: object) -> DamagedDataError:
    return DamagedDataError(f"it cannot be decompressed ({cause})")

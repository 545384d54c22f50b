"""Digests of a file's bytes and rows, by which the ledger knows its content."""

import functools
import hashlib
import zlib
from collections.abc import Iterable

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.arrow.codec import join_frames
from newsreel.ingest.read.blocks import Spill
from newsreel.ingest.read.content import Content, pieces

_HEX_DIGITS = 32
# Two files may have this much in common by chance. More suggests that one came from the other.
CHANCE_BYTES = 1024
SAMPLE_ROWS = 64
# Of a file's own rows, so that one 64 times the size of another still meets all of its sample.
_KEPT_ROWS = SAMPLE_ROWS * 64
_CHECKSUM = np.dtype("<i8")
_CHECKSUMS = 2**62


class Sample(msgspec.Struct, frozen=True):
    """The lowest checksums of a load's rows, each of which stands for `weight` rows.

    Only rows that occur once are in it. Those that recur in a file will recur in others by nature.
    """

    packed: bytes = b""
    weight: float = 1.0

    @property
    def checksums(self) -> list[int]:
        return list(np.frombuffer(self.packed, _CHECKSUM).tolist())


def byte_digests(content: Content, sizes: Iterable[int]) -> dict[int, str]:
    """For the whole content, and for each of `sizes` that it reaches."""
    whole = content.size
    digest, digests, done = hashlib.sha256(), {}, 0
    for size in sorted({size for size in sizes if size < whole} | {whole}):
        for piece in pieces(content.file, done, size):
            digest.update(piece)
        digests[size], done = digest.hexdigest()[:_HEX_DIGITS], size
    return digests


class RowDigests:
    """Digests of a file's header and first so many rows, however the file spells or packs them."""

    def __init__(self, header: list[str], spill: Spill) -> None:
        self._header = "\0".join(header).encode()
        self._spill = spill
        self._known: dict[int, str] = {}
        self._lowest: dict[int, tuple[dict[int, int], int]] = {}

    @functools.cached_property
    def first(self) -> str | None:
        return self.of([1]).get(1)

    @functools.cached_property
    def opening_rows(self) -> int | None:
        """How many first rows are too much for chance. None if all of them are not."""
        size = 0
        for first, block in self._spill.blocks(0, CHANCE_BYTES + 1):
            sizes = size + np.cumsum(pc.binary_length(block.texts).to_numpy() + 1)
            if (size := sizes[-1]) > CHANCE_BYTES:
                return first + int(np.searchsorted(sizes, CHANCE_BYTES, "right")) + 1
        return None

    @functools.cached_property
    def opening(self) -> str | None:
        return self.of([self.opening_rows])[self.opening_rows] if self.opening_rows else None

    def sample(self, begin: int) -> Sample:
        checksums = sorted(self.lowest(begin))[:SAMPLE_ROWS]
        is_all = len(checksums) < SAMPLE_ROWS
        # The lower the last of them, the more rows there are for each.
        reach = self._lowest[begin][1] if is_all else checksums[-1] + 1
        return Sample(np.array(checksums, _CHECKSUM).tobytes(), round(_CHECKSUMS / reach, 2))

    def lowest(self, begin: int) -> dict[int, int]:
        """The sizes of the rows from `begin` on that occur once, by their lowest checksums."""
        if begin not in self._lowest:
            kept, limit = np.empty((3, 0), np.int64), _CHECKSUMS
            for _, block in self._spill.blocks(begin):
                new = _checksums_below(limit, block.texts.cast(pa.binary()).to_pylist())
                both = np.concatenate([kept, new], axis=1)
                sums, at, inverse = np.unique(both[0], return_index=True, return_inverse=True)
                counts = np.bincount(inverse, both[2]).astype(np.int64)
                kept = np.stack([sums, both[1][at], counts])[:, :_KEPT_ROWS]
                limit = int(sums[_KEPT_ROWS]) if len(sums) > _KEPT_ROWS else limit
            self._lowest[begin] = dict(kept[:2, kept[2] == 1].T.tolist()), limit
        return self._lowest[begin][0]

    def of(self, counts: Iterable[int]) -> dict[int, str]:
        """Leaves out the counts that the file does not reach."""
        counts = {count for count in counts if count <= self._spill.rows}
        if wanted := sorted(counts - self._known.keys(), reverse=True):
            self._compute(wanted)
        return {count: self._known[count] for count in counts}

    def _compute(self, descending: list[int]) -> None:
        digest = hashlib.sha256(self._header)
        if descending[-1] == 0:
            self._known[descending.pop()] = digest.hexdigest()[:_HEX_DIGITS]
        for first, block in self._spill.blocks(0, descending[0] if descending else 0):
            texts = pc.binary_join_element_wise("\n", block.texts, "").cast(pa.large_binary())
            done = 0
            while descending and descending[-1] <= first + len(block):
                count = descending.pop()
                digest.update(join_frames(texts[done : count - first]))
                self._known[count], done = digest.hexdigest()[:_HEX_DIGITS], count - first
            digest.update(join_frames(texts[done:]))


def _checksums_below(limit: int, texts: list[bytes]) -> np.ndarray:
    """With their rows' sizes, and ones. A quick CRC gives the high bits and rules most rows out."""
    high = np.fromiter(map(zlib.crc32, texts), np.int64, len(texts)) << 30
    # One more than is kept shows where the next limit lies.
    chosen = np.flatnonzero(high <= min(limit, np.unique(high)[: _KEPT_ROWS + 1][-1]))
    rows = [texts[row] for row in chosen.tolist()]
    low = [int.from_bytes(hashlib.blake2b(row, digest_size=4).digest()) >> 2 for row in rows]
    sums = high[chosen] | np.array(low, np.int64)
    sizes = np.array([len(row) + 1 for row in rows], np.int64)
    return np.stack([sums, sizes, np.ones_like(sums)])[:, sums < limit]

"""Digests of a file's bytes and rows, by which the ledger knows its content."""

import hashlib
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from newsreel.formats.arrow.codec import join_frames
from newsreel.ingest.read.blocks import Spill
from newsreel.ingest.read.content import Content, pieces

_HEX_DIGITS = 32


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

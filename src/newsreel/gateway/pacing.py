"""A reader of committed records that a broker steps on its threads, a little at a time."""

from collections.abc import Generator
from typing import Any

from newsreel.messages.subscribe.reader import CommittedReader, Track
from newsreel.model.values import Chunk

OPEN_TRANSACTION_BYTES = 2 << 20
_LONG_BYTES = 128 << 10


class Paced(CommittedReader):
    """Gives an empty batch before each piece, since a long run of bytes may commit no row."""

    is_next_long = False

    def _take(self, track: Track, chunk: Chunk) -> Generator[Any]:
        for piece in track.cursor.pieces(chunk):
            self.is_next_long = piece.end - track.cursor.offset > _LONG_BYTES
            yield []
            yield from super()._take(track, piece)
        self.is_next_long = False
